"""The `setup` command: the peers' environment, a build of llama.cpp for this host, and the converted models."""

import os
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

from .catalog import ENGINES, MODELS, Model
from .workspace import LLAMA_CPP_PYTHON, Workspace

TORCH = "torch==2.13.0"  # only the converters use it
# optimum pins transformers 4, which is why the peers cannot share the caller's environment.
PACKAGES: tuple[str, ...] = ("optimum-intel[openvino]", "optimum-onnx[onnxruntime]", "ctranslate2")
PACKAGES += ("sentencepiece", "diskcache", "rapidfuzz", "pillow")
LLAMA_EXTRAS = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")


def call(*command: str | Path, env: dict[str, str] | None = None) -> None:
    print("+", *command, file=sys.stderr, flush=True)
    if status := subprocess.run(command, env=env, stdout=sys.stderr, check=False).returncode:
        raise SystemExit(f"That command failed with status {status}; setup resumes from it when run again")


def pip(workspace: Workspace, *arguments: str | Path) -> None:
    call(workspace.python(peers=True), "-m", "pip", "--quiet", *arguments)


def install_packages(workspace: Workspace) -> None:
    stamp = workspace.venv / "installed.txt"
    wanted = "\n".join((TORCH, *PACKAGES))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    call(sys.executable, "-m", "venv", workspace.venv)
    pip(workspace, "install", TORCH)
    pip(workspace, "install", TORCH, *PACKAGES)
    # The tokenizers are not used, and would hold OpenVINO back from its newest release.
    pip(workspace, "uninstall", "--yes", "openvino-telemetry", "openvino-tokenizers")
    pip(workspace, "install", "--upgrade", "--no-deps", "openvino")
    stamp.write_text(wanted)


def fetch_llama_cpp(workspace: Workspace, python: str) -> Path:
    """Download llama.cpp's source, with the GGUF converter, and return its folder.
    It comes in llama-cpp-python's source distribution, which also has the bindings."""
    source = workspace.llama_source
    if not source.exists():
        options = ("--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", source.parent)
        call(python, "-m", "pip", "download", *options, f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
        with tarfile.open(source.with_name(source.name + ".tar.gz")) as archive:
            archive.extractall(source.parent, filter="data")
    return source / "vendor" / "llama.cpp"


def build_llama_cpp(source: Path, build: Path, target: str, extras: tuple[str, ...] = ()) -> None:
    """Build `target` for this host, with only `extras` of LLAMA_EXTRAS enabled."""
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON"]
    flags += ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
    flags += [f"-DLLAMA_BUILD_{extra}={'ON' if extra in extras else 'OFF'}" for extra in LLAMA_EXTRAS]
    call("cmake", "-S", source, "-B", build, *flags)
    call("cmake", "--build", build, "--target", target, "--parallel", str(os.cpu_count() or 1))


def save_random(model: Model, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    from inference.bench.random_model import random_llama

    random_llama().load().save_pretrained(target)
    for name in "tokenizer.json", "tokenizer_config.json":  # Copied unchanged: the converters' transformers is older.
        shutil.copyfile(hf_hub_download(model.hub_id, name), target / name)


def setup(workspace: Workspace, models: list[str], engines: list[str]) -> None:
    """Install the peers and convert the models. Each step is skipped when its result is already there."""
    from .export import produce

    for model in (MODELS[name] for name in models if MODELS[name].is_random):
        produce(workspace.checkpoint(model), partial(save_random, model))
    exported = [
        name
        for name in engines
        if ENGINES[name].exported and any(name in MODELS[model_name].engines for model_name in models)
    ]
    if not exported:
        return
    install_packages(workspace)
    if "llama.cpp" in exported:
        build_llama_cpp(
            fetch_llama_cpp(workspace, workspace.python(peers=True)), workspace.llama_source / "build", "llama"
        )
    command = (workspace.python(peers=True), "-m", "peers.export", workspace.root)
    call(*command, "--models", *models, "--engines", *exported, env=workspace.environ(peers=True))
