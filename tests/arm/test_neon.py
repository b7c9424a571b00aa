"""Checks what `make test-arm` built.

If the CPU features were misread, the other tests could run other code, or skip.
"""

import os
import re
import subprocess

import pytest

from inference import env
from inference.build import builder, cpu_recipe

FEATURES = {"cortex-a53": ("asimd",), "neoverse-n1": ("asimd", "asimddp")}
PROCESSOR = os.environ.get("QEMU_CPU")

pytestmark = pytest.mark.skipif(PROCESSOR not in FEATURES, reason="for `make test-arm`")


@pytest.fixture(scope="module")
def tiles():
    """Return the disassembly of each GEMM and attention register tile, by function name."""
    library = builder.build(cpu_recipe.recipe(env.read()), env.read())
    text = subprocess.check_output(["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", library], text=True)
    functions = (function.partition("\n") for function in text.split("\n\n"))
    return {name: body for name, _, body in functions if "multiply_tile<" in name or "multiply_rows<" in name}


def test_detected_features_match_the_emulated_processor():
    assert cpu_recipe.best_variant(env.read()).features == FEATURES[PROCESSOR]


def test_the_integer_products_use_what_the_processor_has(tiles):
    integer = {name: body for name, body in tiles.items() if re.search("Int[48]|HighNibbles", name)}
    assert {"\tsdot\t" in body for body in integer.values()} == {"asimddp" in FEATURES[PROCESSOR]}
    assert {"\ttbl\t" in body for name, body in integer.items() if "::Int4" in name} == {True}


def test_no_tile_keeps_vectors_on_the_stack(tiles):
    assert tiles
    assert [name for name, body in tiles.items() if re.search(r"\tst(r|ur|p)\tq\d+,.*\[sp", body)] == []
