"""No hot loop of a CPU kernel may keep vectors on the stack. Every instruction set compiles on any x86-64."""

import platform
import re
import subprocess

import pytest

from inference import env
from inference.build import builder, cpu_recipe

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 assembly")

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
PRODUCTS = ["attention", "linear", "linear_groupwise", "linear_quantized"]
KERNELS = [*PRODUCTS, "embedding", "norm", "quantize", "rope_and_cache", "sample", "scan", "softmax"]
PROCESSORS = {
    "avx2": (AVX2, KERNELS),
    "avx2-vnni": (AVX2 | {"avx_vnni"}, ["attention", "linear_groupwise", "linear_quantized"]),
    "avx512": (AVX512, KERNELS),
    "avx512-vnni-bf16": (AVX512 | {"avx512_vnni", "avx512_bf16"}, PRODUCTS),
}
MULTIPLY_ADD = re.compile(r"\b(vfn?m(add|sub)\d+ps|vpdpbusd|vpdpwssd|vpmaddubsw|vpmaddwd|vdpbf16ps)\b")
# A spill goes to a fixed stack offset, whereas a store to a local array is indexed. Unaligned frames use %rbp.
SPILL = re.compile(r"\bvmov\w+\s+%[yz]mm\d+,\s*-?\w*\(%r[sb]p\)")
MIN_HOT_MULTIPLY_ADDS = 8  # A loop with fewer multiply-adds is memory-bound.
# AVX2's bf16 tile is one register short, and stores one sum for every 96. Loading its weights twice instead is slower.
MAX_SPILL_RATIO = 1 / 64


def hot_loops(assembly):
    """Yield the function name and the text of each innermost loop that has enough multiply-adds."""
    for name, body in re.findall(r"^(\w+):.*?$(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL):
        labels = {found[1]: found.start() for found in re.finditer(r"^(\.L\w+):", body, re.MULTILINE)}
        jumps = re.finditer(r"^\s+j(?!mp)\w+\s+(\.L\w+)", body, re.MULTILINE)
        loops = [(labels[jump[1]], jump.end()) for jump in jumps if labels.get(jump[1], len(body)) < jump.start()]
        loops = [(start, end) for start, end in loops if MULTIPLY_ADD.search(body, start, end)]
        for start, end in loops:
            innermost = sum(start <= first and last <= end for first, last in loops) == 1
            text = body[start:end]
            # Code that was moved out of line also jumps back, over all that lies between.
            if (
                innermost
                and not re.search(r"\b(ret|call|jmp)", text)
                and len(MULTIPLY_ADD.findall(text)) >= MIN_HOT_MULTIPLY_ADDS
            ):
                yield name, text


def compiled(source, features, monkeypatch):
    monkeypatch.setenv("DS_KI_CPU_ISA", "avx512")
    monkeypatch.setattr(cpu_recipe, "features", lambda: frozenset(features))
    command = cpu_recipe.recipe(env.read()).units[-1].command
    return subprocess.check_output([*command, "-I", builder.SOURCES, "-S", source, "-o", "-"], text=True)


def spills(source, features, monkeypatch):
    """Return the number of hot loops in the source, and the names of the functions whose hot loops spill."""
    assembly = compiled(source, features, monkeypatch)
    shares = [(name, len(SPILL.findall(text)) / len(MULTIPLY_ADD.findall(text))) for name, text in hot_loops(assembly)]
    return len(shares), [name for name, share in shares if share > MAX_SPILL_RATIO]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "kernel"), [(name, kernel) for name in PROCESSORS for kernel in PROCESSORS[name][1]]
)
def test_no_hot_loop_spills(processor, kernel, monkeypatch):
    count, spilling = spills(builder.SOURCES / "cpu" / f"{kernel}.cpp", PROCESSORS[processor][0], monkeypatch)
    assert spilling == []
    assert count > 0 or kernel not in PRODUCTS


@pytest.mark.parametrize("processor", ["avx2", "avx512"])
def test_a_tile_too_tall_for_the_registers_is_caught(processor, tmp_path, monkeypatch):
    source = tmp_path / "tall.cpp"
    source.write_text("""
        #include "cpu/lanes.h"
        using namespace fi;
        void tall(vf* out, const float* a, const vf* b, int64_t count) {
          vf sums[2 * kRegisters];
          _Pragma("GCC unroll 64") for (vf& sum : sums) sum = vf{};
          for (int64_t k = 0; k < count; ++k)
            _Pragma("GCC unroll 64") for (int r = 0; r < 2 * kRegisters; ++r) sums[r] += b[k] * a[64 * k + r];
          _Pragma("GCC unroll 64") for (int r = 0; r < 2 * kRegisters; ++r) out[r] = sums[r];
        }
    """)
    assert spills(source, PROCESSORS[processor][0], monkeypatch)[1]


def test_a_function_that_only_prefetches_is_still_called(tmp_path, monkeypatch):
    source = tmp_path / "fetch.cpp"
    source.write_text("""
        #include "cpu/lanes.h"
        static __attribute__((noinline)) void fetch(const float* x, int64_t count) { fi::prefetch(x, count); }
        void caller(const float* x, int64_t count) { fetch(x, count); }
    """)
    assert "prefetcht1" in compiled(source, AVX2, monkeypatch)
