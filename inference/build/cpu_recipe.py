"""What to compile for this processor. Code is chosen by feature, since compilers misname new processors."""

import ctypes
import platform
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..env import ISAS, Flags
from .builder import SOURCES, BuildError, Recipe, Unit, bindings, host_compiler, missing_host_tools, program

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_REQUIRED_FEATURES = {"avx512": _AVX512, "avx2": _AVX2, "neon": ("asimd",), "portable": ()}
_EXTRAS = {"avx512": ("avx512_vnni", "avx512_bf16"), "avx2": ("avx_vnni",), "neon": ("asimddp",), "portable": ()}
_SHORT_NAMES = {"avx512_vnni": "vnni", "avx512_bf16": "bf16", "avx_vnni": "vnni", "asimddp": "dotprod"}
# Every AArch64 compiler targets NEON by default, so only a macro can select it over the portable code.
_ARM_OPTIONS = {"asimd": "-DFI_NEON", "asimddp": "-march=armv8.2-a+dotprod"}
_ARM_BITS = {"asimd": 1, "asimddp": 20}  # From Linux's asm/hwcap.h.
_AT_HWCAP = 16


@dataclass(frozen=True)
class Variant:
    """An instruction set, and some of its optional features."""

    isa: str
    extras: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "+".join([f"cpu-{self.isa}", *(_SHORT_NAMES[extra] for extra in self.extras)])

    @property
    def features(self) -> tuple[str, ...]:
        return (*_REQUIRED_FEATURES[self.isa], *self.extras)

    @property
    def options(self) -> list[str]:
        return [_ARM_OPTIONS.get(feature, f"-m{feature.replace('_', '')}") for feature in self.features]


@cache
def features() -> frozenset[str]:
    """Return the x86 or AArch64 features that Linux reports. Other systems get none, and run the portable code."""
    if platform.machine() == "aarch64":  # Under an emulator, /proc/cpuinfo may describe the host.
        capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
        return frozenset(name for name, bit in _ARM_BITS.items() if capabilities >> bit & 1)
    info = Path("/proc/cpuinfo")
    found = re.search(r"^flags\s*:(.*)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return frozenset(found[1].split() if found else ())


def instruction_set(flags: Flags) -> str:
    """Return the best instruction set that the processor has and DS_KI_CPU_ISA allows."""
    return next(isa for isa in ISAS[ISAS.index(flags.cpu_isa) :] if features().issuperset(_REQUIRED_FEATURES[isa]))


def best_variant(flags: Flags) -> Variant:
    isa = instruction_set(flags)
    return Variant(isa, tuple(extra for extra in _EXTRAS[isa] if extra in features()))


def recipe(flags: Flags, options: tuple[str, ...] = (), variant: Variant | None = None) -> Recipe:
    """Return the recipe of `variant`, by default the best. `options` go to the kernels' compiles and the link."""
    compiler, variant = host_compiler(flags), variant or best_variant(flags)
    command = (*compiler, "-O2", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", *variant.options, *options)
    units = (bindings(flags), *(Unit(f"cpu/{path.name}", command) for path in sorted(SOURCES.glob("cpu/*.cpp"))))
    link = (*compiler, "-fopenmp", *options)
    return Recipe(variant.name, units, link, unavailable_reason=missing_host_tools(flags), pinned=flags.cxx_is_set)


def weaker_recipes(flags: Flags) -> Iterator[Recipe]:
    """Yield the recipes of the slower variants that this processor can also run, best first."""
    for variant in _variants(flags):
        if variant != best_variant(flags) and features().issuperset(variant.features):
            yield recipe(flags, variant=variant)


def all_recipes(flags: Flags) -> list[Recipe]:
    """Return the recipes for every processor of this architecture, or raise if the compiler is too old for one."""
    if unavailable_reason := missing_host_tools(flags):
        raise BuildError(unavailable_reason)
    compiler = host_compiler(flags)
    isas = {"x86_64": ("avx512", "avx2"), "aarch64": ("neon",)}.get(platform.machine(), ())
    variants = [variant for variant in _variants(flags) if variant.isa in (*isas, "portable")]
    for variant in variants:
        command = [*compiler, *variant.options, "-fsyntax-only", "-xc++", "-"]
        result = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
        if result.returncode:
            cause = result.stderr.strip().partition("\n")[0]
            raise BuildError(
                f"{' '.join(program(compiler))} cannot compile the {variant.name} kernels ({cause}). "
                "GCC 11 or Clang 12, or a later one, knows every variant's options: point CXX at one."
            )
    return [recipe(flags, variant=variant) for variant in variants]


def _variants(flags: Flags) -> list[Variant]:
    """Return every variant that DS_KI_CPU_ISA allows, best first. Processors gained the extras in `_EXTRAS` order."""
    allowed = ISAS[ISAS.index(flags.cpu_isa) :]
    return [Variant(isa, _EXTRAS[isa][:count]) for isa in allowed for count in range(len(_EXTRAS[isa]), -1, -1)]
