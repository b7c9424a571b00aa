"""The hardware capability bits (AT_HWCAP) of an AArch64 process select the compiler's options."""

import ctypes
import platform
from types import SimpleNamespace

import pytest

from inference import env
from inference.build import cpu_recipe

CORTEX_A53 = 0x8FB  # As qemu reports them.
NEOVERSE_N1 = 0x119FFB


@pytest.mark.parametrize(
    ("capabilities", "cap", "name", "options"),
    [
        (CORTEX_A53, "", "cpu-neon", ["-DFI_NEON"]),
        (NEOVERSE_N1, "", "cpu-neon+dotprod", ["-DFI_NEON", "-march=armv8.2-a+dotprod"]),
        (NEOVERSE_N1, "neon", "cpu-neon+dotprod", ["-DFI_NEON", "-march=armv8.2-a+dotprod"]),
        (NEOVERSE_N1, "portable", "cpu-portable", []),
        (0, "", "cpu-portable", []),
    ],
)
def test_the_recipe_follows_the_capabilities(capabilities, cap, name, options, monkeypatch):
    libc = SimpleNamespace(getauxval=lambda entry: {16: capabilities}[entry.value])
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    monkeypatch.setattr(cpu_recipe, "features", cpu_recipe.features.__wrapped__)
    monkeypatch.setenv("DS_KI_CPU_ISA", cap)
    recipe = cpu_recipe.recipe(env.read())
    assert recipe.name == name
    assert [word for word in recipe.units[-1].command if word.startswith(("-m", "-DFI_NEON"))] == options


def test_x86_capped_at_neon_runs_the_portable_code(monkeypatch):
    monkeypatch.setattr(cpu_recipe, "features", lambda: frozenset({"avx2", "fma", "f16c"}))
    monkeypatch.setenv("DS_KI_CPU_ISA", "neon")
    assert cpu_recipe.instruction_set(env.read()) == "portable"
