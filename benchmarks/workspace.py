"""The folder that holds the other engines, their copies of the models, and the models with random weights."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from inference.bench import random_model

from .records import Contender, Model, Setup

REPOSITORY = Path(__file__).resolve().parent.parent
LLAMA_CPP_PYTHON = "0.3.38"
_TORCH = "torch==2.13.0"  # Only the converters use it.
# optimum pins transformers 4, which is why the other engines cannot share the caller's environment.
_PACKAGES = ["optimum-intel[openvino]", "optimum-onnx[onnxruntime]", "faster-whisper"]
_PACKAGES += ["sentencepiece", "diskcache", "scikit-learn", "pillow"]
_PEER_MODULES = ("llama_cpp", "onnxruntime", "openvino", "ctranslate2")


def is_peer(adapter: str) -> bool:
    """Return whether this adapter runs in the other engines' environment, on a converted model."""
    return adapter.partition(".")[0] in _PEER_MODULES


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def _llama_source(self) -> Path:
        return self.root / "src" / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"

    def python(self, for_peers: bool) -> str:
        return str(self.root / "venv" / "bin" / "python") if for_peers else sys.executable

    def environ(self, for_peers: bool) -> dict[str, str]:
        """Return the variables of a worker process."""
        blas = {"OPENBLAS_NUM_THREADS": "1"} if for_peers else {}  # numpy's idle threads would slow the engine's.
        return (
            os.environ
            | blas
            | {
                "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, self._llama_source])),
                "LLAMA_CPP_SOURCE": str(self._llama_source / "vendor" / "llama.cpp"),
                "LLAMA_CPP_LIB_PATH": str(self._llama_source / "build-server" / "bin"),
                "TORCHINDUCTOR_CACHE_DIR": str(self.root / "inductor"),
                "PYTHONDONTWRITEBYTECODE": "",  # Users' imports find compiled modules.
                "ORT_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_PROGRESS_BARS": "1",
                "TRANSFORMERS_VERBOSITY": "error",
            }
        )

    def setup(self, model: Model, contender: Contender) -> Setup:
        models = self.root / "models" / re.sub(r"[^\w.]+", "-", model.label)
        checkpoint = str(models / "checkpoint") if model.shape else model.hub_id
        exporter, weights = contender.config.get("file", (contender.adapter.partition(".")[0], contender.format))
        folder = models / f"{exporter}-{weights}"
        config = {key: value for key, value in contender.config.items() if key != "file"}
        return Setup(model, contender.adapter, contender.format, config, checkpoint, folder, torch.get_num_threads())

    def install_peers(self) -> None:
        """Install the other engines and build llama.cpp for this processor, unless that has been done."""
        stamp, wanted = self.root / "installed.txt", " ".join([_TORCH, *_PACKAGES, LLAMA_CPP_PYTHON])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        pip = (self.python(for_peers=True), "-m", "pip", "--quiet")
        _call(sys.executable, "-m", "venv", self.root / "venv")
        _call(*pip, "install", _TORCH, *_PACKAGES)
        # OpenVINO's tokenizers are not used, and would hold it back from its newest release.
        _call(*pip, "uninstall", "--yes", "openvino-telemetry", "openvino-tokenizers")
        _call(*pip, "install", "--upgrade", "--no-deps", "openvino")
        if not (source := self._llama_source).exists():  # It holds llama.cpp, its converter and the bindings.
            options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", source.parent)
            _call(*pip, "download", *options, f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
            with tarfile.open(source.with_name(source.name + ".tar.gz")) as archive:
                archive.extractall(source.parent, filter="data")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON"]
        flags += [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES")]
        _call("cmake", "-S", source / "vendor" / "llama.cpp", "-B", build := source / "build-server", *flags)
        _call("cmake", "--build", build, "--target", "llama-server", "--parallel", str(os.cpu_count() or 1))
        stamp.write_text(wanted)


def save_random_weights(model: Model, folder: Path) -> None:
    """Save a model of this shape in bf16, as real checkpoints are."""
    config = transformers.AutoConfig.for_model(**model.shape or {})
    random_model.build(config, torch.bfloat16).save_pretrained(folder, max_shard_size="1GB")


def produce(target: Path, write: Callable[[Path], object]) -> None:
    """Fill the folder `target` unless it exists. It appears only when complete, so an interrupted run can go on."""
    if not target.exists():
        print(f"Writing {target}", file=sys.stderr, flush=True)
        staging = target.with_name(target.name + "-partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        write(staging)
        staging.rename(target)


def _call(*command: str | Path) -> None:
    print("+", *command, file=sys.stderr, flush=True)
    subprocess.run(command, stdout=sys.stderr, check=True)
