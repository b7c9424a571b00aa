"""The kernel check, which must pass before a build gives its first result on each kind of GPU."""

import json
from dataclasses import replace

import pytest
import torch

from inference import InferenceConfig, env, init_inference
from inference.ops import SoftmaxOp
from inference.ops.verify import verdicts
from inference.runtime import backend
from inference.runtime.target import Target
from inference.weights.groupwise import VARIANTS

from .. import tiny
from . import emulator


@pytest.fixture
def fresh(emulated, monkeypatch, tmp_path):
    """Return a function that restarts the check as a new process would, with a build and flags. The cache stays."""
    monkeypatch.setattr(
        verdicts, "verdicts_file", lambda target, real=verdicts.verdicts_file: tmp_path / real(target).name
    )

    def start(build=None, fallback=""):
        monkeypatch.setenv("DS_KI_FALLBACK", fallback)
        emulator.install(monkeypatch, replace(build or emulator.build(), trusted=set()))
        return Target.resolve(InferenceConfig())

    return start


def probe_only(monkeypatch, *ops):
    monkeypatch.setattr(verdicts, "PROBES", {op: verdicts.PROBES[op] for op in ops})


def test_every_op_with_a_cuda_kernel_has_probes():
    assert {*verdicts.PROBES, "all_reduce"} == set(env.OPS)


def test_every_groupwise_format_has_a_probe_for_each_kernel():
    names = "\n".join(str(probe) for op in ("linear", "embedding") for probe in verdicts.PROBES[op]())
    for kernel in "linear", "mma_linear", "linear_prologue", "embedding":
        assert all(f"\n{kernel}_groupwise ({format.name}," in names for format in VARIANTS)


@pytest.mark.emulated
def test_the_probes_pass_and_between_them_launch_every_kernel(fresh, monkeypatch):
    with emulator.schedule("shuffled"):
        verdicts.require(fresh())
        on_hopper = emulator.kernels()
    assert len(on_hopper) > 100
    # What is left serves only GPUs without tensor cores.
    left = {name for name, launched in on_hopper.items() if not launched}
    assert all(("gemv_kernel" in name and ", 4, " in name) or "PlainArithmetic" in name for name in left)
    probe_only(monkeypatch, "attention", "linear")
    with emulator.schedule(architecture=70):
        target = fresh()
        monkeypatch.setattr(backend, "describe", lambda device: "another kind")
        verdicts.require(target)
        assert not {name for name in left if not emulator.kernels()[name]}


@pytest.mark.emulated
def test_a_verdict_is_remembered_for_each_kind_of_gpu(fresh, monkeypatch, capsys):
    def checks(target):
        verdicts.require(target)
        return "checking the CUDA kernels" in capsys.readouterr().err

    probe_only(monkeypatch, "mask", "residual")
    assert [checks(fresh(fallback="mask")), checks(fresh()), checks(fresh())] == [True, True, False]
    for damage in b"", b"[1]", b"\xff":
        verdicts.verdicts_file(fresh()).write_bytes(damage)
        assert checks(fresh())
    target = fresh()
    monkeypatch.setattr(backend, "describe", lambda device: "another kind")
    assert checks(target)
    unwritable = verdicts.verdicts_file(target) / "below a file"
    monkeypatch.setattr(verdicts, "verdicts_file", lambda target: unwritable)
    assert checks(fresh()) and checks(fresh())


@pytest.mark.emulated
def test_the_check_neither_depends_on_nor_changes_the_callers_state(fresh, monkeypatch):
    probe_only(monkeypatch, "embedding", "moe", "rope", "sample")
    target, before = fresh(), torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            verdicts.require(target)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), before) and target.kernels().trusted


@pytest.mark.emulated
def test_an_injected_fault_is_named_and_blocks_every_call(fresh, monkeypatch, capsys):
    probe_only(monkeypatch, "linear", "mask", "softmax")
    # The mistake of misreading the tensor cores' layout, for one format in one height of tile.
    right = "mma<T>(sums[part], a[1], x.words[2], x.words[3]);"
    wrong = "mma<T>(sums[part], a[1], x.words[2], x.words[std::is_same_v<W, Nibble> && kParts == 4 ? 2 : 3]);"
    faulty = emulator.build(mutant=emulator.mutant("mma.cu", right, wrong))
    message = (
        r"on the emulator: mma_linear_int4 \(20 x 1100 x 13\), mma_linear_int4 \(experts.*DS_KI_FALLBACK=linear,mask "
    )
    model, ids = tiny.model("llama"), torch.tensor([[5, 6, 7]])
    expected = model(ids).logits
    for checked in True, False:
        target = fresh(faulty, "mask")
        for use in lambda: init_inference(model), lambda: SoftmaxOp()(torch.ones(1, 1, 1, 4)):
            with pytest.raises(verdicts.KernelError, match=message):
                use()
        assert ("checking" in capsys.readouterr().err) == checked
    assert json.loads(verdicts.verdicts_file(target).read_text())["softmax"] == []
    fresh(faulty, "linear,mask")
    assert tiny.relative_error(init_inference(model)(ids).logits, expected) < 1e-5


FAULTS = {
    "attention_tiles_fp32": ("attention", "attention_tiles.cu", "key_at(n / 2, n % 2)", "key_at(n / 2, 1 - n % 2)"),
    "attention_tiles_int8": ("attention", "attention_tiles.cu", "*= method.unit;", "*= 1;"),
    "attention_fp32": ("attention", "attention.cu", "begin + share, keys)", "begin + share - 1, keys)"),
    "linear_fp32": ("linear", "gemv.cu", "carried += sum", "carried = sum"),
    "mma_linear_int8": ("linear", "staging.cu", "at % 64 / 16 * 8", "(at % 64 / 16 ^ 1) * 8"),
    "linear_prologue_int8": ("linear", "staging.cu", "operands(w, i + 3)", "operands(w, i + 2)"),
    "linear_prologue_fp16": ("linear", "staging.cu", "values[i] * terms.scale", "values[i] * 1"),
    "linear_groupwise": ("linear", "gemv.cu", "+= x.x + x.y + x.z + x.w;", "+= x.x + x.y + x.z;"),
    "sample_fp32": ("sample", "sample.cu", "kept += sum_of_bins(row.bins.masses, bin)", "kept += 0"),
    "softmax_fp32": ("softmax", "softmax.cu", "k * gap + i >= end ?", "k * gap + i > end ?"),
}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("kernel", FAULTS)
def test_faults_in_other_kernels_are_caught(fresh, monkeypatch, kernel):
    op, *change = FAULTS[kernel]
    probe_only(monkeypatch, op)
    with pytest.raises(verdicts.KernelError, match=rf"emulator: {kernel} .*DS_KI_FALLBACK={op} "):
        verdicts.require(fresh(emulator.build(mutant=emulator.mutant(*change))))


@pytest.mark.emulated
def test_a_kernel_that_fails_is_named_but_not_remembered(fresh, monkeypatch):
    def fail(*args):
        raise RuntimeError("an illegal memory access")

    probe_only(monkeypatch, "residual")
    target = fresh()
    with (
        monkeypatch.context() as patch,
        pytest.raises(verdicts.KernelError, match=r"residual_fp32.*illegal.*=residual"),
    ):
        patch.setattr(backend.Backend, "launch", fail)
        verdicts.require(target)
    verdicts.require(target)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("op", verdicts.PROBES)
def test_the_probes_pass_on_a_gpu(op):
    assert verdicts._disagreeing(op, Target.resolve(InferenceConfig(), torch.device("cuda", 0))) == []
