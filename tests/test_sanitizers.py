"""Runs the CPU kernels' tests again under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from inference import env
from inference.build import builder, cpu_recipe

from .conftest import ISAS

FILES = [
    "tests/nn/test_softmax.py",
    "tests/ops/test_attention.py",
    "tests/ops/test_embedding.py",
    "tests/ops/test_groupwise.py",
    "tests/ops/test_layer_norm.py",
    "tests/ops/test_linear.py",
    "tests/ops/test_mask.py",
    "tests/ops/test_moe.py",
    "tests/ops/test_projection.py",
    "tests/ops/test_residual.py",
    "tests/ops/test_rope.py",
    "tests/ops/test_sample.py",
    "tests/ops/test_softmax.py",
    "tests/weights/test_packing.py",
]
"""Each test in these that takes the `device` fixture is run, unless it is marked slow or large."""

OPTIONS = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
PROGRAM = f"""
import functools, sys, pytest
from inference.build import cpu_recipe
cpu_recipe.recipe = functools.partial(cpu_recipe.recipe, options={OPTIONS!r})
sys.exit(pytest.main(sys.argv[1:]))
"""


def runtime_library(flags, name):
    command = [*builder.host_compiler(flags), f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not Path(path).is_absolute():
        pytest.skip(f"the compiler has no {name}")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
def test_the_sanitizers_find_no_error_in_the_kernels(isa, monkeypatch):
    """The sanitizer does not see AVX-512's masked loads and stores. The other sets copy their tails."""
    monkeypatch.setenv("DS_KI_CPU_ISA", isa)
    flags = env.read()
    if cpu_recipe.instruction_set(flags) != isa:
        pytest.skip(f"this processor has no {isa}")
    # Python is not linked to libstdc++, and the sanitizer must find __cxa_throw when it starts.
    preload = " ".join(runtime_library(flags, name) for name in ("libasan.so", "libstdc++.so"))
    library = builder.build(cpu_recipe.recipe(flags, OPTIONS), flags)
    assert b"__asan_report_load" in library.read_bytes()

    selection = ["-k", isa, "-m", "not slow and not large"]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, "-qxs", "-p", "no:cacheprovider", *selection, *FILES],
        cwd=Path(__file__).parent.parent,
        env=os.environ
        | {
            "LD_PRELOAD": preload,
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0",
            "DS_KI_VERBOSE": "1",
            "PYTEST_ADDOPTS": "",
        },
        capture_output=True,
        text=True,
        errors="replace",
    )
    report = "\n".join(line for line in done.stderr.splitlines() if not line.startswith("fused-inference:"))
    assert done.returncode == 0, done.stdout[-4000:] + report[:8000]
    assert f"loaded {library}" in done.stderr
