"""What to compile for the GPU. The CUDA runtime is linked statically, so the module imports with no GPU or driver."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ..env import Flags
from . import cuda_fit
from .builder import SOURCES, BuildError, Recipe, Unit, bindings, compiler_version, host_compiler, missing_host_tools

_SYSTEM = Path("/usr/local")
_RUNTIME = "libcudart_static.a"
_DEFAULT_ARCHS = "8.0 9.0+PTX"
_NAMED_ARCHS = {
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
    """The path of libcudart_static.a."""


def toolkit(flags: Flags) -> Toolkit:
    """Return the first complete toolkit of torch's CUDA release, else of its major version, or any for a CPU torch.

    The driver is only known to run torch's major version; a newer runtime would build, and then find no GPU.
    """
    wanted = torch.version.cuda or ""
    major = wanted.partition(".")[0]
    usable, faults = [], []
    for nvcc in _candidates(flags, major):
        try:
            release = _release(nvcc)
            if major and release.partition(".")[0] != major:
                faults.append(f"{nvcc} is of CUDA {release}, but torch was built for CUDA {wanted}.")
            else:
                usable.append(_locate(nvcc))
        except BuildError as error:
            faults.append(error.cause)
    if usable:
        return min(usable, key=lambda candidate: _release(candidate.nvcc) != wanted)
    searched = f"in CUDA_HOME={flags.cuda_home}" if flags.cuda_home else "in site-packages, on PATH or in /usr/local"
    remedy = f"Point CUDA_HOME at a whole CUDA {major + ' ' if major else ''}toolkit"
    if not major or int(major) >= 13:  # The nvcc wheels of CUDA 12 hold only ptxas.
        remedy += f", or {'unset it and ' if flags.cuda_home else ''}install this package's `cuda` extra"
    raise BuildError(f"{' '.join(faults) or f'nvcc was not found {searched}.'} {remedy}.")


def _candidates(flags: Flags, major: str) -> list[Path]:
    """Return the nvcc in CUDA_HOME if that is set; else those in NVIDIA's wheels, on PATH and in /usr/local."""
    if flags.cuda_home:
        names: list[Path | str] = [Path(flags.cuda_home, "bin", "nvcc")]
    else:
        wheels = [path for entry in sys.path for path in sorted(Path(entry).glob("nvidia/cu*/bin/nvcc"))]
        versioned = sorted(_SYSTEM.glob(f"cuda-{major}*/bin/nvcc"), reverse=True)
        names = [*wheels, "nvcc", _SYSTEM / "cuda/bin/nvcc", *versioned]
    return list(dict.fromkeys(Path(found).absolute() for found in map(shutil.which, names) if found))


def _release(nvcc: Path) -> str:
    found = re.search(r"release (\d+\.\d+)", compiler_version(str(nvcc)))
    if found is None:
        raise BuildError(f"{nvcc} does not name its CUDA release.")
    return found[1]


@cache
def _locate(nvcc: Path) -> Toolkit:
    """Ask nvcc where its files are, since it may be a wrapper script, and installers lay them out differently."""
    dry_run = subprocess.run(
        [nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True, errors="replace"
    ).stderr
    tops = [Path(top.strip()) for top in re.findall(r"^#\$ TOP=(.+)$", dry_run, re.MULTILINE)]
    named = [Path(folder) for folder in re.findall(r'"-(?:[IL]|isystem" ")([^"]+)"', dry_run)]
    usual = [top / name for top in (*tops, nvcc.parent.parent) for name in ("include", "lib64", "lib")]
    folders = [*named, *usual, *nvcc.parent.parent.glob("lib/*-linux-gnu")]

    def find(name: str) -> Path:
        for folder in folders:
            if (folder / name).is_file():
                return folder.resolve() / name
        raise BuildError(f"The CUDA toolkit of {nvcc} has no {name}.")

    find("nv/target")  # From CCCL, which the nvcc wheel does not bring.
    # Installing another torch replaces the runtime's wheel, and leaves nvcc's as it was.
    version = re.search(rb"#define CUDART_VERSION\s+(\d+)", find("cuda_runtime_api.h").read_bytes())
    if version and (runtime := cuda_fit.dotted(cuda_fit.decode(int(version[1])))) != _release(nvcc):
        raise BuildError(f"{nvcc} is of CUDA {_release(nvcc)}, but its runtime is of CUDA {runtime}.")
    return Toolkit(nvcc, find("cuda_fp16.h").parent, find(_RUNTIME))


def architectures(flags: Flags, gpus: Iterable[int] | None = None) -> tuple[str, ...]:
    nvcc, wanted = toolkit(flags).nvcc, requested_architectures(flags, gpus)
    known = _known_architectures(nvcc)
    chosen = _limit_to_known(wanted, known)
    if not chosen:  # One GPU that is too old, such as a display's, does not stop the build for the others.
        raise BuildError(f"{nvcc} compiles for {min(known) / 10:.1f} and later, not for {' or '.join(wanted)}.")
    return chosen


def _limit_to_known(wanted: tuple[str, ...], known: frozenset[int]) -> tuple[str, ...]:
    """Replace each architecture that nvcc does not know by the newest older one, with PTX for the driver's JIT."""
    chosen = set()
    for arch in wanted:
        number = int(re.sub(r"\D", "", arch))
        if number in known:
            chosen.add(arch)
        elif older := max((other for other in known if other < number), default=0):
            chosen.add(f"{older / 10:.1f}+PTX")
    return tuple(sorted(arch for arch in chosen if f"{arch}+PTX" not in chosen))


@cache
def _known_architectures(nvcc: Path) -> frozenset[int]:
    listing = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, errors="replace").stdout
    known = frozenset(map(int, re.findall(r"sm_(\d+)", listing)))
    if not known:
        raise BuildError(f"{nvcc} --list-gpu-code names no architecture.")
    return known


def requested_architectures(flags: Flags, gpus: Iterable[int] | None = None) -> tuple[str, ...]:
    """Return architectures such as "9.0+PTX".

    They come from TORCH_CUDA_ARCH_LIST, else from `gpus` (by default torch's), and are otherwise 8.0 and 9.0.
    """
    text = flags.cuda_archs.lower().replace(";", " ").replace(",", " ")
    if text in ("", "native"):
        if gpus is None:
            present = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
            gpus = [10 * major + minor for major, minor in present]
        text = " ".join(f"{gpu / 10:.1f}" for gpu in gpus) or _DEFAULT_ARCHS
    found = {arch.lower() for word in text.split() for arch in _NAMED_ARCHS.get(word, word).split()}
    if not found or not all(re.fullmatch(r"\d+\.\d[af]?(\+ptx)?", arch) for arch in found):
        raise BuildError(f"TORCH_CUDA_ARCH_LIST={flags.cuda_archs!r} is not a list such as '8.0;9.0+PTX'.")
    return tuple(sorted(arch.replace("ptx", "PTX") for arch in found))


def _gencode_targets(chosen: tuple[str, ...]) -> tuple[str, ...]:
    """Convert architectures to nvcc's names: "9.0+PTX" gives sm_90 and compute_90."""
    code = set()
    for arch in chosen:
        kinds = ("sm", "compute") if arch.endswith("+PTX") else ("sm",)
        code |= {f"{kind}_{arch.removesuffix('+PTX').replace('.', '')}" for kind in kinds}
    return tuple(sorted(code))


def planned(flags: Flags, gpus: Iterable[int]) -> cuda_fit.Build:
    """Return the GPU code that the module would contain on a machine with these GPUs."""
    wanted = requested_architectures(flags, gpus)
    try:
        nvcc = toolkit(flags).nvcc
        known = _known_architectures(nvcc)
    except BuildError as error:
        return cuda_fit.Build(code=_gencode_targets(wanted), unavailable_reason=error.cause)
    return cuda_fit.Build(cuda_fit.parse(_release(nvcc)), _gencode_targets(_limit_to_known(wanted, known)), known)


def sources() -> list[str]:
    return [f"cuda/{path.name}" for path in sorted(SOURCES.glob("cuda/*.cu"))]


def recipe(flags: Flags, options: tuple[str, ...] = ()) -> Recipe:
    """Return the recipe of the CUDA module. `options` are added to nvcc's command."""
    host = host_compiler(flags)
    try:
        cuda = toolkit(flags)
    except BuildError as error:
        if flags.cuda_home:
            raise
        cuda, unavailable_reason = Toolkit(Path("nvcc"), Path(), Path(_RUNTIME)), error.cause
        chosen = requested_architectures(flags)
    else:
        chosen, unavailable_reason = architectures(flags), missing_host_tools(flags)
    targets = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in _gencode_targets(chosen)]
    # nvcc takes one program as its host compiler: of "ccache g++", the last. Left alone, it takes the one that its
    # installer chose, which may be older than `c++` because nvcc refuses compilers newer than itself.
    ccbin = ("-ccbin", next(filter(None, map(shutil.which, reversed(host))))) if flags.cxx_is_set else ()
    host_options = "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing"
    # torch's CUDA release selects the toolkit, and represents it in the library's identity.
    release = f"-DFI_TORCH_CUDA={torch.version.cuda}"
    command = (str(cuda.nvcc), "-std=c++17", "-O2", host_options, release, *sorted(targets), *options)
    units = (bindings(flags), *(Unit(source, command, ccbin) for source in sources()))
    # Keeping the runtime's symbols private stops them from binding to torch's copy, which may be another version.
    libraries = (str(cuda.runtime), "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL")
    return Recipe(
        "cuda",
        units,
        host,
        libraries,
        unavailable_reason=unavailable_reason,
        pinned=flags.cxx_is_set or bool(flags.cuda_home),
    )
