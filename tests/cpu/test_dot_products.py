"""The VNNI and BF16 paths, on a processor that may have neither."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from inference import env
from inference.build import builder, cpu_recipe
from inference.runtime import backend
from inference.weights.groupwise import VARIANTS

from ..conftest import select_backend
from ..ops import test_attention, test_groupwise, test_linear
from .test_spills import PRODUCTS


def product_kernels(*options):
    """Return a recipe for only the quantizer and the linear and attention kernels. `options` apply to the last two."""
    recipe = cpu_recipe.recipe(env.read())
    units = {Path(unit.source).stem: unit for unit in recipe.units}
    products = [replace(units[name], command=(*units[name].command, *options)) for name in PRODUCTS]
    return replace(recipe, units=(units["bindings"], units["team"], units["quantize"], *products))


def test_the_paths_match_float64_with_the_instructions_emulated(monkeypatch):
    device = select_backend("avx512", monkeypatch)
    if {"avx512_vnni", "avx512_bf16"} <= cpu_recipe.features():
        pytest.skip("the other tests run the real instructions on this processor")
    emulation_header = Path(__file__).with_name("dot_twins.h")
    module = builder.import_library(builder.build(product_kernels("-include", str(emulation_header), "-w"), env.read()))
    monkeypatch.setattr(backend, "get", lambda device, flags: backend.Backend(module))
    for dtype in torch.bfloat16, torch.int8, torch.int4:
        test_linear.test_every_tile_height_matches_float64(dtype, device)
        test_linear.test_several_cache_blocks_match_float64((14, 4200, 300), dtype, device)
        test_linear.test_a_nan_reaches_its_own_row_only(dtype, device)
    for format in VARIANTS:
        test_groupwise.test_every_tile_height_matches_float64(format, device)
    test_linear.test_integers_do_not_saturate(torch.int8, device)
    test_linear.test_a_split_int8_head_matches_float64(device)
    test_linear.test_fp32_weights_that_are_bf16_values_lose_nothing(device)
    for case in test_attention.CASES:
        test_attention.test_matches_float64(case, torch.int8, device)


@pytest.mark.parametrize(
    ("isa", "options", "instructions"),
    [
        ("avx512", ["-mavx512vnni", "-mavx512bf16"], [b"vpdpbusd", b"vdpbf16ps"]),
        ("avx2", ["-mavxvnni"], [b"{vex} vpdpbusd"]),
    ],
    ids=["avx512", "avx2"],
)
def test_the_real_instructions_compile(isa, options, instructions, monkeypatch):
    select_backend(isa, monkeypatch)
    command = product_kernels(*options).units[-1].command
    source = builder.SOURCES / "cpu" / "limits.cpp"  # It is small, and uses each format's instruction.
    assembly = subprocess.check_output([*command, "-I", builder.SOURCES, "-S", source, "-o", "-"])
    assert all(instruction in assembly for instruction in instructions)
