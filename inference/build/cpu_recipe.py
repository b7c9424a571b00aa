"""What to compile for this processor. Code is chosen by feature, since compilers misname new processors."""

import re
from functools import cache
from pathlib import Path

from ..env import ISAS, Flags
from .builder import SOURCES, Recipe, Unit, bindings, host_compiler

_AVX2 = ("avx2", "fma", "f16c")
_NEEDS = {"avx512": (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"), "avx2": _AVX2, "portable": ()}
_EXTRAS = {"avx512": ("avx512_vnni", "avx512_bf16"), "avx2": ("avx_vnni",), "portable": ()}


@cache
def features() -> frozenset[str]:
    """The x86 features that the kernel reports; none on other systems, which run the portable code."""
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
    target = [f"-m{feature.replace('_', '')}" for feature in used_features(flags)]
    command = (*compiler, "-O2", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", *target, *options)
    units = [Unit(f"cpu/{path.name}", command) for path in sorted(SOURCES.glob("cpu/*.cpp"))]
    return Recipe(f"cpu-{instruction_set(flags)}", (bindings(flags), *units), (*compiler, "-fopenmp", *options))
