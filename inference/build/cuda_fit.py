"""Checks that the driver, the GPUs, torch and nvcc are compatible. A compute capability is an int: 86 for 8.6."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

Release = tuple[int, ...]

_LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_NO_GPU = 100
_FAULTS = {
    34: f"{_LIBRARY} is a toolkit's stub, not a driver. Take its folder out of LD_LIBRARY_PATH.",
    _NO_GPU: "The driver finds no GPU. Check CUDA_VISIBLE_DEVICES and nvidia-smi.",
    803: f"{_LIBRARY} and the kernel's driver differ in version. Reboot, or reinstall the driver.",
}
_JETSONS = (53, 62, 72, 87, 101)


@dataclass(frozen=True)
class Driver:
    release: Release = ()
    """The newest CUDA release that the driver supports. Empty if there is no driver."""
    gpus: tuple[int, ...] = ()
    fault: str = ""


@dataclass(frozen=True)
class Build:
    """The GPU code in a build of torch, or of our kernels."""

    release: Release = ()
    """The CUDA release. Empty for a CPU build of torch, and for our kernels if there is no nvcc."""
    code: tuple[str, ...] = ()
    """Binaries such as "sm_90a", and PTX such as "compute_90"."""
    known: frozenset[int] = frozenset()
    """The compute capabilities that nvcc can make binaries for."""
    unavailable_reason: str = ""
    """Why no usable nvcc was found, or ""."""


def parse(release: str | None) -> Release:
    return tuple(map(int, release.split(".")[:2])) if release else ()


def decode(version: int) -> Release:
    """Convert CUDA's version number, such as 12080, to a release, such as (12, 8)."""
    return divmod(version // 10, 100)


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


def driver() -> Driver:
    """Query the driver directly, since torch just reports no GPU for most incompatibilities."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return Driver(fault=f"{_LIBRARY} does not load. Install NVIDIA's driver, or give the container a GPU.")

    def check(status: int) -> None:
        if status:
            raise OSError(_FAULTS.get(status, f"The driver fails with CUDA error {status}. Check nvidia-smi."))

    def query(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        check(getattr(library, function)(ctypes.byref(answer), *arguments))
        return answer.value

    def capability(device: int) -> int:
        return 10 * query("cuDeviceGetAttribute", _MAJOR, device) + query("cuDeviceGetAttribute", _MINOR, device)

    release: Release = ()
    try:
        release = decode(query("cuDriverGetVersion"))
        check(library.cuInit(0))
        gpus = tuple(capability(query("cuDeviceGet", index)) for index in range(query("cuDeviceGetCount")))
    except OSError as error:
        return Driver(release, fault=str(error))
    return Driver(release, gpus, "" if gpus else _FAULTS[_NO_GPU])


def incompatibilities(driver: Driver, torch: Build, ours: Build) -> Iterator[str]:
    """Yield each problem that keeps the kernels from running on one of the GPUs, with its remedy."""
    if driver.fault:
        yield driver.fault
    if driver.release:
        major = driver.release[0]
        if not torch.release:
            yield f"This build of torch has no CUDA. Install one for CUDA {major}."
        builds = ("torch", torch), ("nvcc", ours)
        if newer := [f"{name} ({dotted(build.release)})" for name, build in builds if build.release[:1] > (major,)]:
            yield (
                f"The driver supports CUDA {dotted(driver.release)}, which is too old for {' and '.join(newer)}. "
                f"Update it, or use a torch and a toolkit of CUDA {major}."
            )
    if ours.unavailable_reason and (driver.release or torch.release):
        yield f"Only a cached build can load: {ours.unavailable_reason}"
    for gpu in sorted(set(driver.gpus)):
        if torch.code:
            yield from _coverage_problems(gpu, driver, "torch's", torch, "Install a build of torch that covers it")
        if gpu < min(ours.known, default=0):
            yield f"sm_{gpu} is too old for nvcc {dotted(ours.release)}. Use a torch and a toolkit of an older CUDA."
        else:
            add_to_list = f"Add {gpu / 10:.1f} to TORCH_CUDA_ARCH_LIST"
            # Listing a GPU that nvcc does not know yields only PTX.
            needs_newer_nvcc = ours.known and gpu not in ours.known and _covers(ours, "compute", gpu)
            yield from _coverage_problems(
                gpu, driver, "our", ours, "Use an nvcc that knows it" if needs_newer_nvcc else add_to_list
            )


def _coverage_problems(gpu: int, driver: Driver, whose: str, build: Build, remedy: str) -> Iterator[str]:
    if _covers(build, "sm", gpu):
        return
    if not _covers(build, "compute", gpu):
        yield f"sm_{gpu} runs none of {whose} code ({' '.join(build.code) or 'there is none'}). {remedy}."
    elif driver.release < build.release:
        yield (
            f"sm_{gpu} gets only PTX of {whose} code, which a driver of CUDA {dotted(driver.release)} cannot compile. "
            f"{remedy}, or update the driver to CUDA {dotted(build.release)}."
        )


def _covers(build: Build, kind: str, gpu: int) -> bool:
    def runs(target: str) -> bool:
        number = int(target.rstrip("af"))
        if target.endswith("a"):
            return gpu == number
        if kind == "compute" and not target.endswith("f"):
            return gpu >= number
        if number in _JETSONS or (gpu in _JETSONS and build.release < (13, 2)):  # Outside their major's family.
            return gpu == number
        return gpu >= number and gpu // 10 == number // 10

    return any(runs(entry.removeprefix(f"{kind}_")) for entry in build.code if entry.startswith(kind))
