"""The emulator must notice broken kernels: each barrier is taken out in turn, and indices are moved past the end."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch

from inference import env
from inference.build import builder

from ..ops import test_linear, test_lora
from ..test_sanitizers import runtime_library
from . import emulator, test_kernels

pytestmark = pytest.mark.emulated
CASES = {
    "attention.cu": partial(test_kernels.test_keys_split_over_blocks, dtype=torch.float32),
    "attention.cuh": partial(test_kernels.test_keys_split_over_blocks, dtype=torch.float32),
    "attention_tiles.cu": partial(test_kernels.test_tiles_of_every_width, dtype=torch.float16, size=64),
    "lora.cu": partial(test_lora.test_several_adapters_and_none_match_float64, "stacked", torch.float32),
    "mma.cu": partial(test_linear.check, dtype=torch.float16, rows=9, inputs=1100, outputs=16),
    "gemv.cu": partial(test_linear.check, dtype=torch.float32, rows=2, inputs=4100, outputs=16),
    "sample.cu": partial(test_kernels.test_sampling_among_many_equal_logits, vocabulary=700),
    "process_logits.cu": test_kernels.test_logits_are_processed_over_several_blocks,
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


# Importing torch under the sanitizer is slow, so one process runs the tests, and forks for each overrun.
PROGRAM = """
import functools, os, pathlib, sys, pytest
from tests.cuda import emulator
build, options = emulator.build, ["-qxs", "-p", "no:cacheprovider", "-k", "shuffled or probes_pass_and"]
emulator.build = functools.partial(build, emulator.SANITIZERS)
files = [f"tests/cuda/test_{name}.py" for name in ("kernels", "groupwise", "engine", "verify")]
print(f"unchanged sources: {int(pytest.main([*options, *files]))}", flush=True)
for mutant, test in zip(sys.argv[1::2], sys.argv[2::2]):
    if not os.fork():
        emulator.build = functools.partial(build, emulator.SANITIZERS, pathlib.Path(mutant))
        os._exit(pytest.main([*options, f"tests/cuda/test_kernels.py::test_{test}"]))
    os.wait()
"""
OVERRUNS = {
    "fill_kernel": ("mask.cu", "narrow(width - column);", "narrow(width - column + 1);", "masks_end_with_their_rows"),
    "mma_kernel": ("mma.cu", "turns - 1) * kChunks", "turns) * kChunks", "experts_on_the_tensor_cores"),
    "widen_kernel": (
        "staging.cu",
        "kPerPack<W> >= p.width",
        "kPerPack<W> > p.width",
        "products_on_both_sides_of_cublas",
    ),
    "tile_kernel": ("attention_tiles.cu", "M::kRows * M", "(M::kRows - 1) * M", "tiles_of_every_width"),
    "largest_kernel": ("sample.cu", "at, left - at);", "at, 4);", "sampling_among_many_equal_logits"),
}


@pytest.mark.slow
def test_the_sanitizers_pass_the_kernels_and_catch_indices_past_the_end(emulated):
    flags, mutants = env.read(), {emulator.mutant(*change): test for *change, test in OVERRUNS.values()}
    preload = " ".join(runtime_library(flags, name) for name in ("libasan.so", "libstdc++.so"))
    for mutant_path in None, *mutants:  # The compiler would be slow under the sanitizer.
        builder.build(emulator.recipe(emulator.SANITIZERS, mutant_path), flags)
    # An overrun by a whole row would pass the default red zone, and meet whatever the heap holds next.
    options = "detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0:redzone=1024"
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *(word for pair in mutants.items() for word in pair)],
        cwd=emulator.HERE.parent.parent,
        env=os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": options, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert "unchanged sources: 0" in done.stdout, done.stdout[-4000:] + done.stderr[:8000]
    reports = done.stderr.split("AddressSanitizer: heap-buffer-overflow on")[1:]
    summaries = [line for line in done.stderr.splitlines() if "SUMMARY" in line or "runtime error" in line]
    assert len(reports) == len(OVERRUNS), "\n".join(summaries) + done.stdout[-2000:]
    assert all(kernel in report for kernel, report in zip(OVERRUNS, reports, strict=True))
