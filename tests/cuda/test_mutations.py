"""The emulator must notice broken kernels: each barrier is taken out in turn, and an index is moved past the end."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch

from inference import env
from inference.build import builder

from ..ops import test_linear
from ..test_sanitizers import runtime_library
from . import emulator, test_kernels

pytestmark = pytest.mark.emulated
CASES = {
    "attention.cu": partial(test_kernels.test_keys_split_over_blocks, dtype=torch.float32),
    "gemv.cu": partial(test_linear.check, dtype=torch.float32, rows=2, inputs=4100, outputs=16),
    "sample.cu": partial(test_kernels.test_sampling_among_many_equal_logits, vocabulary=700),
    "team.cuh": partial(test_kernels.test_norms_in_teams_of_every_size, dtype=torch.float32),
}
# Emulated blocks never overlap, so a barrier that only orders one block against another cannot be missed.
BARRIERS = [
    (path.name, number)
    for path in sorted(builder.SOURCES.glob("cuda/*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line and "// Between blocks." not in line
]


@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_a_missing_barrier_is_caught(emulated, file, line):
    def passes(order):
        torch.manual_seed(0)
        with emulator.schedule(order, dropped=(file, line)), suppress(AssertionError, RuntimeError):
            CASES[file](emulated)
            return True
        return False

    assert not all(map(passes, emulator.ORDERS))


# One process serves both runs, since importing torch under the sanitizer is slow.
PROGRAM = """
import functools, pathlib, sys, pytest
from tests.cuda import emulator
build, options = emulator.build, ["-qxs", "-p", "no:cacheprovider", "-k", "shuffled"]
emulator.build = functools.partial(build, emulator.SANITIZERS)
status = pytest.main([*options, "tests/cuda/test_kernels.py", "tests/cuda/test_engine.py"])
print(f"unchanged sources: {int(status)}", flush=True)
emulator.build = functools.partial(build, emulator.SANITIZERS, pathlib.Path(sys.argv[1]))
pytest.main([*options, "tests/cuda/test_kernels.py::test_masks_end_with_their_rows"])
"""


@pytest.mark.slow
def test_the_sanitizers_pass_the_kernels_and_catch_an_index_past_the_end(emulated):
    flags, right = env.read(), "count = narrow(width - column);"
    source = (builder.SOURCES / "cuda" / "mask.cu").read_text()
    assert source.count(right) == 1
    mutant = flags.cache_dir / "mutant" / "mask.cu"
    mutant.parent.mkdir(parents=True, exist_ok=True)
    mutant.write_text(source.replace(right, "count = narrow(width - column + 1);"))
    preload = " ".join(runtime_library(flags, name) for name in ("libasan.so", "libstdc++.so"))
    for each in None, mutant:  # The compiler would be slow under the sanitizer.
        builder.build(emulator.recipe(emulator.SANITIZERS, each), flags)
    options = "detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0"
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, mutant],
        cwd=emulator.HERE.parent.parent,
        env=os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": options, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert "unchanged sources: 0" in done.stdout, done.stdout[-4000:] + done.stderr[:8000]
    assert "AddressSanitizer: heap-buffer-overflow" in done.stderr
    assert "fill_kernel" in done.stderr
