"""What to compile for this processor. Code is chosen by feature, since compilers misname new processors."""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path

from ..env import ISAS, Flags
from .builder import SOURCES, Recipe, Unit, bindings, host_compiler

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEEDS = {"avx512": _AVX512, "avx2": _AVX2, "neon": ("asimd",), "portable": ()}
_EXTRAS = {"avx512": ("avx512_vnni", "avx512_bf16"), "avx2": ("avx_vnni",), "neon": ("asimddp",), "portable": ()}
# Every AArch64 compiler targets NEON unasked, so only a macro can tell it from the portable code.
_ARM_OPTIONS = {"asimd": "-DFI_NEON", "asimddp": "-march=armv8.2-a+dotprod"}
_ARM_BITS = {"asimd": 1, "asimddp": 20}  # From Linux's asm/hwcap.h.
_AT_HWCAP = 16


@cache
def features() -> frozenset[str]:
    """The x86 or AArch64 features that Linux reports; none on other systems, which run the portable code."""
    if platform.machine() == "aarch64":  # Under an emulator, /proc/cpuinfo may describe the host.
        capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
        return frozenset(name for name, bit in _ARM_BITS.items() if capabilities >> bit & 1)
    info = Path("/proc/cpuinfo")
    found = re.search(r"^flags\s*:(.*)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return frozenset(found[1].split() if found else ())


def instruction_set(flags: Flags) -> str:
    """The best set that the processor has and DS_KI_CPU_ISA allows."""
    return next(isa for isa in ISAS[ISAS.index(flags.cpu_isa) :] if features().issuperset(_NEEDS[isa]))


def used_features(flags: Flags) -> tuple[str, ...]:
    isa = instruction_set(flags)
    return (*_NEEDS[isa], *(extra for extra in _EXTRAS[isa] if extra in features()))


def recipe(flags: Flags, options: tuple[str, ...] = ()) -> Recipe:
    """`options` are added to the kernels' compile commands and to the link."""
    compiler = host_compiler(flags)
    target = [_ARM_OPTIONS.get(feature, f"-m{feature.replace('_', '')}") for feature in used_features(flags)]
    command = (*compiler, "-O2", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", *target, *options)
    units = [Unit(f"cpu/{path.name}", command) for path in sorted(SOURCES.glob("cpu/*.cpp"))]
    return Recipe(f"cpu-{instruction_set(flags)}", (bindings(flags), *units), (*compiler, "-fopenmp", *options))
