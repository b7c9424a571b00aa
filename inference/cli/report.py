"""`report`: describes this machine. Nothing is compiled, and a probe that fails prints the reason on its line."""

import glob
import json
import os
import platform
import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

from .. import __version__, env
from . import describe

_PACKAGES = ("torch", "transformers", "pydantic", "pybind11", "ninja")


def run(args: Namespace) -> int:
    probes: dict[str, Callable[[], str]] = {
        "fused-inference": lambda: f"{__version__} in {Path(env.__file__).parent}",
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        **{name: partial(metadata.version, name) for name in _PACKAGES},
        "C++ compiler": _compiler,
        "nvcc": _nvcc,
        "CPU": _processor,
        "Threads": _threads,
        "GPUs": _gpus,
        "NVIDIA driver": _driver,
        "torch's CUDA": _torch_cuda,
        "CUDA fit": _cuda_compatibility,
        "Ops on torch": lambda: ", ".join(sorted(env.read().fallback)) or "none",
        "Cache": _cache,
        "CPU kernels": lambda: _cpu_kernels()[0],
        "CPU variant": lambda: _cpu_kernels()[1],
    }
    results = {name: _run_probe(probe) for name, probe in probes.items()}
    lines = (f"{key:<17}{text}".replace("\n", f"\n{'':17}") for key, text in results.items())
    print(json.dumps(results, indent=2) if args.json else "\n".join(lines))
    return 0


def _run_probe(probe: Callable[[], str]) -> str:
    try:
        return probe()
    except Exception as error:
        return f"unavailable: {describe(error)}"


# Each probe imports what it needs, so that one broken package spoils only its own lines.
def _compiler() -> str:
    from ..build import builder

    flags = env.read()
    command = builder.program(builder.host_compiler(flags))
    if shutil.which(command[0]) is None:
        raise builder.BuildError(builder.missing_host_tools(flags))
    return f"{' '.join(command)}: {builder.compiler_version(*command).splitlines()[0]}"


def _nvcc() -> str:
    import torch

    from ..build import builder, cuda_fit, cuda_recipe

    flags = env.read()
    path = str(cuda_recipe.toolkit(flags).nvcc)
    gpus = cuda_fit.driver().gpus if torch.version.cuda else ()  # Asking torch raises if the driver is too old.
    targets = " ".join(cuda_recipe.architectures(flags, gpus))
    return f"{path}: {builder.compiler_version(path).splitlines()[-1]}, compiling for {targets}"


def _processor() -> str:
    from ..build import cpu_recipe

    best = cpu_recipe.best_variant(env.read())
    return f"{platform.machine()}, {best.isa} kernels ({' '.join(best.features) or 'no vector extensions'})"


def _threads() -> str:
    from ..system import container, threads

    quota = container.cpu_quota()
    return f"{threads.count()}, on {os.cpu_count()} logical cores" + (f" with a quota of {quota}" if quota else "")


def _gpus() -> str:
    import torch

    if not torch.cuda.is_available():
        return "none that torch can use" if torch.version.cuda else "none (this build of torch has no CUDA)"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return "; ".join(f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB" for card in cards)


def _driver() -> str:
    from ..build import cuda_fit

    driver = cuda_fit.driver()
    gpus = " ".join(f"sm_{gpu}" for gpu in driver.gpus) or "no GPU"
    return f"for CUDA {cuda_fit.dotted(driver.release)}, with {gpus}" if driver.release else "none"


def _torch_cuda() -> str:
    import torch

    code = " ".join(torch.cuda.get_arch_list())
    return f"{torch.version.cuda}{code and f', compiled for {code}'}" if torch.version.cuda else "none"


def _cuda_compatibility() -> str:
    import torch

    from ..build import cuda_fit, cuda_recipe

    driver, release = cuda_fit.driver(), cuda_fit.parse(torch.version.cuda)
    torch_build = cuda_fit.Build(release, tuple(torch.cuda.get_arch_list()) if release else ())
    if incompatibilities := list(
        cuda_fit.incompatibilities(driver, torch_build, cuda_recipe.planned(env.read(), driver.gpus))
    ):
        return "\n".join(f"no: {misfit}" for misfit in incompatibilities)
    if not torch.cuda.is_available():
        return "no: The versions fit, but torch cannot use a GPU. torch.cuda.init() says why."
    return "yes: the driver, the GPUs, torch and nvcc fit each other"


def _cache() -> str:
    from ..build import builder

    folder = env.read().cache_dir.absolute()
    libraries = glob.glob("*.so", root_dir=folder)
    size = sum((folder / name).stat().st_size for name in (*libraries, *glob.glob("objects/*.o", root_dir=folder)))
    access = "writable" if builder.is_writable(folder) else "not writable: set DS_KI_CACHE_DIR"
    return f"{folder} ({len(libraries)} builds in {size / 1e6:.1f} MB, {access})"


def _cpu_kernels() -> tuple[str, str]:
    """Return the path of the kernel library that a model would run on, and a description of its variant."""
    from ..build import cpu_recipe, lookup

    flags = env.read()
    recipe = cpu_recipe.recipe(flags)
    library = lookup.find(recipe, flags, cpu_recipe.weaker_recipes(flags))
    if library is None:
        return "not built yet: the first use, or `build`, does it", f"{recipe.name}, to be built"
    return str(library.path), f"{library}. {library.shortfall}" if library.shortfall else str(library)
