"""What to compile for the GPU. The CUDA runtime is linked statically, so the module imports with no GPU or driver."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ..env import Flags
from .builder import SOURCES, BuildError, Recipe, Unit, bindings, compiler_version, host_compiler

_WITHOUT_GPU = "8.0 9.0+PTX"
_NAMES = {
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    headers: Path
    runtime: Path
    """libcudart_static.a"""


def toolkit(flags: Flags) -> Toolkit:
    """The one in CUDA_HOME if that is set, else nvcc's on PATH, else /usr/local/cuda."""
    if flags.cuda_home:
        nvcc = shutil.which(Path(flags.cuda_home, "bin", "nvcc"))
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        place = f"in CUDA_HOME={flags.cuda_home}" if flags.cuda_home else "on PATH or in /usr/local/cuda"
        raise BuildError(f"nvcc was not found {place}. Install the CUDA toolkit, or point CUDA_HOME at it.")
    return _locate(Path(nvcc).absolute())


@cache
def _locate(nvcc: Path) -> Toolkit:
    """Asks nvcc where its files are, since it may be a wrapper script, and installers lay them out differently."""
    compiler_version(str(nvcc))
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True, errors="replace").stderr
    tops = [Path(top.strip()) for top in re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)]
    named = [Path(folder) for folder in re.findall(r'"-[IL]([^"]+)"', plan)]
    usual = [top / name for top in (*tops, nvcc.parent.parent) for name in ("include", "lib64", "lib")]
    folders = [*named, *usual, *nvcc.parent.parent.glob("lib/*-linux-gnu")]

    def find(name: str) -> Path:
        for folder in folders:
            if (folder / name).is_file():
                return folder.resolve() / name
        raise BuildError(f"The CUDA toolkit of {nvcc} has no {name}. Point CUDA_HOME at a whole toolkit.")

    return Toolkit(nvcc, find("cuda_fp16.h").parent, find("libcudart_static.a"))


def architectures(flags: Flags) -> tuple[str, ...]:
    """Such as "9.0" or "9.0+PTX": those of TORCH_CUDA_ARCH_LIST, else of the GPUs present, else 8.0 and 9.0."""
    text = flags.cuda_archs.lower().replace(";", " ").replace(",", " ")
    if text in ("", "native"):
        present = (torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count()))
        text = " ".join(f"{major}.{minor}" for major, minor in present) or _WITHOUT_GPU
    found = {each.lower() for word in text.split() for each in _NAMES.get(word, word).split()}
    if not found or not all(re.fullmatch(r"\d+\.\d[af]?(\+ptx)?", each) for each in found):
        raise BuildError(f"TORCH_CUDA_ARCH_LIST={flags.cuda_archs!r} is not a list such as '8.0;9.0+PTX'.")
    return tuple(sorted(each.replace("ptx", "PTX") for each in found))


def sources() -> list[str]:
    return [f"cuda/{path.name}" for path in sorted(SOURCES.glob("cuda/*.cu"))]


def recipe(flags: Flags, options: tuple[str, ...] = ()) -> Recipe:
    """`options` are added to nvcc's."""
    cuda, host = toolkit(flags), host_compiler(flags)
    targets = set()
    for each in architectures(flags):
        number = each.removesuffix("+PTX").replace(".", "")
        kinds = ("sm", "compute") if each.endswith("+PTX") else ("sm",)
        targets |= {f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds}
    # nvcc takes one program as its host compiler: of "ccache g++", the last.
    program = next(filter(None, map(shutil.which, reversed(host))))
    host_options = "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing"
    command = (str(cuda.nvcc), "-ccbin", program, "-std=c++17", "-O2", host_options, *sorted(targets), *options)
    units = [Unit(source, command) for source in sources()]
    # Keeping the runtime's symbols private stops them from binding to torch's copy, which may be another version.
    libraries = (str(cuda.runtime), "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL")
    return Recipe("cuda", (bindings(flags), *units), host, libraries)
