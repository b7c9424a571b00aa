"""Which path a public op takes: under the flags, autograd, torch.compile and the other tracers."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from inference import InferenceConfig
from inference.build.builder import BuildError
from inference.nn import LayerNorm1P, LPLayerNorm, MatchedScaleMaskSoftmax, SpecAugment, fuse_add_softmax_dropout
from inference.ops import BaseOp, LayerNormOp, MaskOp, RMSNormOp, SoftmaxOp

KERNELS = {"softmax", "layer_norm", "rms_norm", "mask", "mask_attention", "mask_spans"}


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Return a set that records the kernels that run. The fallback is off unless the test turns it on."""
    monkeypatch.delenv("DS_KI_FALLBACK", raising=False)
    names, launch = set(), BaseOp._launch
    monkeypatch.setattr(BaseOp, "_launch", lambda op, name, *a, **k: (names.add(name), launch(op, name, *a, **k)))
    return names


class EveryOp(torch.nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.softmax, self.mask = SoftmaxOp(config), MaskOp(config)
        self.layer_norm, self.rms_norm = LayerNormOp(config), RMSNormOp(config)

    def forward(self, x, vector, keep):
        alibi = vector.expand(x.shape[1], 1, -1)
        x = self.softmax(x, self.mask.attention(keep, x.shape[2]), alibi, True, False, True, 4, False, 0.5, 0)
        x, total = self.layer_norm.layer_norm_residual_store_pre_ln_res(x, vector, x, vector, None, 1e-5)
        x = self.rms_norm(self.layer_norm(x, vector, vector, 1e-5, out=x.detach().clone()), vector, 1e-5)
        x = self.mask(x + total, vector > 1, 2.0).flatten(1, 2)
        return self.mask.spans(x, keep.sum(1), keep, keep, 2 * keep, keep, -1.0)


def inputs(batch=2, keys=7):
    return torch.randn(batch, 3, 5, keys), torch.randn(keys), torch.randint(5, (batch, keys)).clamp(max=1)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    ("flag", "expected"), [("", KERNELS), ("True", set()), ("softmax,mask", {"layer_norm", "rms_norm"})]
)
def test_the_flag_is_read_when_an_op_is_built(monkeypatch, launched, flag, expected):
    monkeypatch.setenv("DS_KI_FALLBACK", flag)
    model = EveryOp()
    monkeypatch.setenv("DS_KI_FALLBACK", str(not flag))
    model(*inputs())
    assert launched == expected


def test_a_config_can_turn_the_kernels_off(launched):
    EveryOp(InferenceConfig(replace_with_kernel_inject=False))(*inputs())
    assert not launched


def test_a_call_on_the_class_follows_the_present_flag(monkeypatch, launched):
    x = torch.randn(2, 4)
    for flag, expected in (("True", set()), ("False", {"layer_norm"})):
        monkeypatch.setenv("DS_KI_FALLBACK", flag)
        LayerNormOp.layer_norm_residual(x, None, x, None, None, 1e-5)
        assert launched == expected


def test_a_device_with_no_kernels_is_refused_unless_the_flag_is_set(monkeypatch):
    arguments = [tensor.to("meta") for tensor in inputs()]
    with pytest.raises(BuildError, match=r"meta.*DS_KI_FALLBACK"):
        EveryOp()(*arguments)
    monkeypatch.setenv("DS_KI_FALLBACK", "True")
    assert EveryOp()(*arguments).shape == (2, 15, 7)


def test_kernels_run_only_where_no_gradient_is_needed(launched):
    x, vector, keep = inputs()
    with_gradient = EveryOp()(x, vector.requires_grad_(), keep)
    assert with_gradient.requires_grad
    assert launched == {"mask_attention"}
    with torch.inference_mode():
        torch.testing.assert_close(EveryOp()(x, vector, keep), with_gradient.detach())
    assert launched == KERNELS


def test_forward_gradients_and_vmap_take_the_torch_path():
    op, (x, tangent) = LayerNormOp(), torch.randn(2, 3, 8)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        got, exact = op(dual, None, None, 1e-5), torch.nn.functional.layer_norm(dual, [8])
        torch.testing.assert_close(forward_ad.unpack_dual(got).tangent, forward_ad.unpack_dual(exact).tangent)
    torch.testing.assert_close(torch.vmap(lambda row: op(row, None, None, 1e-5))(x), op(x, None, None, 1e-5))


@pytest.mark.parametrize("spans", [False, True])
def test_autograd_notices_a_write_over_a_saved_tensor(spans):
    saved, one = torch.ones(1, 2, 2), torch.ones(1, 1, dtype=torch.int64)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    MaskOp().spans(saved, None, one, one, one, one, 0) if spans else RMSNormOp()(saved, None, 1.0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_view_is_read_with_its_sign():
    x = torch.randn(1, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert MaskOp()(x, torch.tensor(False), 0).item() == x.item()


def test_ops_survive_copying_and_pickling():
    model, arguments = EveryOp(), inputs()
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(*arguments), model(*arguments))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_runs_the_kernels_at_every_size(launched, backend):
    model = EveryOp()
    fast = compiled(model, backend, dynamic=True)
    for arguments, stance in ((inputs(2, 7), "default"), (inputs(4, 9), "fail_on_recompile")):
        exact = model(*arguments)
        launched.clear()
        with torch.compiler.set_stance(stance):
            assert torch.equal(fast(*arguments), exact)
        assert launched == KERNELS


def test_the_torch_path_compiles_with_its_gradient():
    model, (x, vector, keep) = EveryOp(), inputs()
    results = [run(x.requires_grad_(), vector, keep) for run in (compiled(model), model)]
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.square().sum(), x)) for y in results])


@pytest.mark.parametrize("flag", ["False", "True"])
def test_the_drop_ins_and_class_calls_compile(monkeypatch, launched, flag):
    monkeypatch.setenv("DS_KI_FALLBACK", flag)
    norms = torch.nn.Sequential(LayerNorm1P(7), LPLayerNorm((5, 7)))
    softmax, augment = MatchedScaleMaskSoftmax(False, False, "causal", True, None, True, 0.5), SpecAugment(1, 1, 2, 0.5)

    def function(x, vector, keep):
        x = LayerNormOp.layer_norm_residual(softmax(norms(x), vector > 1), vector, x, vector, vector, 1e-5)
        return augment(fuse_add_softmax_dropout(True, None, vector, x, 4, 0.5).flatten(1, 2), keep.sum(1))

    arguments, results = inputs(), []
    for run in (function, compiled(function)):
        launched.clear()
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(run(*arguments))
    torch.testing.assert_close(*results)
    assert launched == (set() if flag == "True" else {"softmax", "layer_norm", "mask_spans"})


@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_other_tracers_record_the_ops(tracer):
    model, arguments = EveryOp(), inputs()
    graph = make_fx(model)(*inputs()) if tracer == "make_fx" else torch.export.export(model, inputs()).module()
    assert torch.equal(graph(*arguments), model(*arguments))


def operator_arguments(name, x):
    vector, spans = torch.randn(7), torch.randint(4, (2, 2))
    if "norm" in name:
        return x, vector, x.detach() + 1, vector, None, 1e-5, True
    return {
        "softmax": (x, vector, vector, 0.5, True, 3, torch.tensor([1, 2]), 0.25),
        "mask_fill": (x, vector > 0, 2.0),
        "mask_attention": (spans, 2, True, 0, torch.float16),
        "mask_spans": (x.detach().clone(), spans[0], spans, spans, spans, spans, 2.0),
    }[name]


NORMS = ["layer_norm", "layer_norm_and_sum", "rms_norm", "rms_norm_and_sum"]


@pytest.mark.parametrize("name", ["softmax", *NORMS, "mask_fill", "mask_attention", "mask_spans"])
def test_registered_operators_pass_opcheck(name):
    operator, x = getattr(torch.ops.fused_inference, name).default, torch.randn(7, 3, 2).transpose(0, 2)
    results = torch.library.opcheck(operator, operator_arguments(name, x))
    assert set(results.values()) == {"SUCCESS"}
    arguments = operator_arguments(name, x.requires_grad_())
    torch.library.opcheck(operator, arguments, test_utils="test_autograd_registration")


def test_a_registered_operator_checks_its_own_arguments():
    with pytest.raises(ValueError, match="gamma must have the shape"):
        torch.ops.fused_inference.layer_norm(torch.zeros(2, 8), None, None, torch.zeros(4), None, 1e-5, False)


def test_the_ops_load_neither_transformers_nor_the_compiler():
    program = (
        "import sys, torch, inference.nn, inference.ops\n"
        "inference.ops.SoftmaxOp()(torch.zeros(1, 1, 1, 2))\n"
        "assert not {'transformers', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
