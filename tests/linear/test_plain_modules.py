"""`init_inference` on modules that are not transformers models, against the unconverted module."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inference import UnsupportedModel, init_inference
from inference.hf.conversion.tolerance import SelfCheckError
from inference.hf.patching.parameter import PackedParameter

from .. import tiny
from .compare import converted, packed_names, record_unpacking

WIDTH = 64
LIMITS = {"fp32": 1e-5, "bf16": 0.02, "fp16": 0.003, "int8": 0.03, "int4": 0.25}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Dropout(), nn.Linear(96, WIDTH))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, WIDTH), nn.Linear(WIDTH, 100, bias=False)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(F.glu(self.gate(self.table(ids))))


class DirectUse(nn.Module):
    """Never calls its layer. It also has a bare matrix and a second method, as CLIP does."""

    def __init__(self):
        super().__init__()
        self.layer, self.projection = nn.Linear(WIDTH, 96), nn.Parameter(torch.randn(WIDTH, 8))

    def forward(self, x):
        weight = self.layer.weight
        parts = x @ weight.T, F.linear(x, weight[5:70]), F.linear(x, weight[::2]), F.linear(x[..., 3:], weight[:, 3:])
        return torch.cat([*parts, torch.einsum("...i,oi->...o", x, weight / weight.norm())], -1)

    def project(self, x):
        return x @ self.projection


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, WIDTH, 3), nn.BatchNorm1d(WIDTH))
        self.recurrent, self.mlp = nn.LSTM(WIDTH, WIDTH), mlp()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.normed(self.mlp(self.recurrent(self.stem(x).mT)[0]))


X, MEMORY = randn(2, 5, WIDTH), randn(2, 7, WIDTH, seed=1)
CASES = {
    "one layer": (lambda: nn.Linear(WIDTH, 40), (X,), 1),
    "mlp": (mlp, (X,), 2),
    "tied": (Tied, (torch.arange(12).view(2, 6),), 2),
    "direct use": (DirectUse, (X,), 1),
    "convolutional": (Convolutional, (randn(2, 3, 9),), 2),
    "transformer": (lambda: nn.Transformer(WIDTH, 4, 1, 1, 96, batch_first=True), (MEMORY, X), 10),
}


def build(make):
    torch.manual_seed(0)
    return make().eval()


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_results_are_close_to_stock(case, dtype):
    make, inputs, matrices = CASES[case]
    stock = build(make)
    engine = converted(stock, f"with {matrices} packed linear layers", dtype=dtype)
    output = engine(*inputs)
    assert engine.coverage == "linear" and "Only transformers models" in repr(engine)
    assert output.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype, torch.float32)
    assert error(output, stock(*inputs)) < LIMITS[dtype]


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_multiplies_on_the_packed_weights(mode, dtype, device, monkeypatch):
    """Stock takes torch's fused fast path here, and cross-attention splits its matrix."""
    stock = build(CASES["transformer"][0]).to(device)
    inputs, padding = (
        (MEMORY.to(device), X.to(device)),
        torch.arange(7, device=device) >= torch.tensor([[7], [4]]).to(device),
    )
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    engine, unpacked = converted(stock, dtype=dtype), record_unpacking(monkeypatch)
    with mode():
        actual = engine(*(x.to(next(engine.parameters()).dtype) for x in inputs), **masks)
    assert not unpacked
    assert error(actual, stock(*inputs, **masks)) < LIMITS[dtype]


@torch.no_grad()
def test_attention_with_keys_of_another_width():
    stock = build(lambda: nn.MultiheadAttention(WIDTH, 4, kdim=48, vdim=48, batch_first=True))
    inputs = X, MEMORY[..., :48], MEMORY[..., 16:]
    torch.testing.assert_close(converted(stock, "with 4 packed")(*inputs), stock(*inputs))


@pytest.mark.parametrize("dtype", ["int8", "bf16"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda engine: pickle.loads(pickle.dumps(engine))])
@pytest.mark.parametrize("case", ["tied", "transformer", "direct use"])
def test_a_copy_stays_packed_and_gives_the_same_bits(case, clone, dtype):
    make, inputs, _ = CASES[case]
    engine = converted(build(make), dtype=dtype)
    expected, other = engine(*inputs), clone(engine)
    assert packed_names(other) == packed_names(engine)
    assert torch.equal(other(*inputs), expected)


def test_tied_weights_stay_tied_and_read_only():
    stock = build(Tied)
    engine = converted(stock)
    assert engine.head.weight is engine.table.weight
    torch.testing.assert_close(engine.module.state_dict(), stock.state_dict())
    for change in engine.module.half, lambda: engine.module.load_state_dict(stock.state_dict()):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            change()
    assert engine.gate.bias.dtype == torch.float32


def test_a_table_that_lookups_change_is_not_packed():
    stock, ids = build(Tied), CASES["tied"][1][0]
    stock.table.max_norm = 1.0
    with torch.no_grad():
        torch.testing.assert_close(converted(stock, "with 1 packed")(ids), stock(ids))


def test_keep_precision():
    stock = build(mlp)
    engine = converted(stock, dtype="int4", keep_precision=["3"])
    assert torch.equal(engine[3].weight, stock[3].weight) and not torch.equal(engine[0].weight, stock[0].weight)
    with pytest.raises(ValueError, match="matches no module"):
        init_inference(stock, dtype="int4", keep_precision=["4"])


@pytest.mark.parametrize("as_batch", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
@torch.no_grad()
def test_calibration_takes_the_users_inputs(as_batch):
    stock, sizes = build(mlp), torch.logspace(-1, 2, WIDTH)
    stock[0].weight /= sizes
    sample, x = randn(300, WIDTH) * sizes, randn(50, WIDTH, seed=1) * sizes
    plain = converted(stock, "without calibration", dtype="int8")
    calibrated = converted(stock, r"fused path\.$", dtype="int8", calibrate=[as_batch(sample)])
    assert error(calibrated(x), stock(x)) < min(0.02, error(plain(x), stock(x)) / 5)


@torch.no_grad()
def test_int4_with_inputs_keeps_sensitive_matrices_in_8_bits():
    stock, x = build(mlp), randn(300, WIDTH)
    assert error(converted(stock, dtype="int4", calibrate=[x])(x), stock(x)) < 0.07
    assert error(converted(stock, dtype="int4")(x), stock(x)) > 0.1


def test_the_self_check_runs_the_first_batch(monkeypatch):
    monkeypatch.setattr("inference.ops.plan.projection.Projection.part", lambda self, rows: self)
    with pytest.raises(SelfCheckError, match="DirectUse failed the self-check"):
        init_inference(build(DirectUse), calibrate=[X])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, state):
        state["total"].add_(y := self.layer(x))
        state["history"].append(y)
        state["calls"] += 1
        return y


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_16_bit_module_changes_its_arguments_as_stock_does(mode):
    stock, x, states = build(Stateful).bfloat16(), X.bfloat16(), []
    for model in stock, converted(stock):
        with mode():
            total, history = torch.zeros_like(x), [x]
            state = {"total": total, "history": history, "calls": 0}
            model(x, state), model(x, state)
        assert state["total"] is total and state["history"] is history and history[0] is x and state["calls"] == 2
        states.append(torch.stack([total, *history]))
    assert error(states[1], states[0]) < LIMITS["bf16"]


def test_other_methods_of_a_16_bit_module_take_and_return_its_dtype():
    stock = build(lambda: nn.Sequential(DirectUse())).bfloat16()
    engine, x = converted(stock), X.bfloat16()
    for run in lambda model: model[0].project(x), lambda model: model.forward(x):
        assert run(engine.module).dtype == torch.bfloat16 and error(run(engine.module), run(stock)) < LIMITS["bf16"]


def test_a_buffer_that_modules_share_stays_shared():
    model, counter = build(mlp), torch.zeros(())
    model[0].register_buffer("counter", counter), model[3].register_buffer("counter", counter)
    with pytest.warns(UserWarning, match="stock forward"):
        init_inference(model, dtype="int8")
    assert model[0].counter is model[3].counter is counter


class Renormalizing(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.renorm(2, 0, 0.1)
        return super().forward(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (nn.GELU, {}, "no floating-point parameters"),
        (lambda: nn.Sequential(mlp(), nn.LazyLinear(4)), {}, "1.weight of Sequential has no values yet"),
        (lambda: nn.Sequential(mlp(), torch.jit.script(mlp())), {}, "1 is a TorchScript module"),
        (lambda: nn.Sequential(mlp(), nn.Linear(4, 4, device="meta")), {}, "1.weight has no values"),
        (lambda: mlp().double(), {}, "pass dtype="),
        (mlp, {"allow_linear": False}, "Only transformers models"),
        (mlp, {"kv_dtype": "int8"}, "leave kv_dtype out"),
        (mlp, {"dtype": "int8", "calibrate": True}, "calibrate=True needs inputs"),
        (mlp, {"dtype": "int8", "calibrate": "thorough"}, "needs a fused"),
        (mlp, {"dtype": "int8", "calibrate": [X, X[..., :3]]}, "does not take batch 1"),
        (mlp, {"dtype": "bf16", "calibrate": [X[..., :3]]}, "does not take batch 0"),
        (lambda: Renormalizing(WIDTH, WIDTH), {"calibrate": [X]}, "writes to its own weights"),
        (lambda: Renormalizing(WIDTH, WIDTH), {"dtype": "int8", "calibrate": [X]}, "writes to its own weights"),
    ],
)
def test_a_refused_module_is_left_as_it_was(make, settings, cause):
    model = make()
    before = [(weight, weight.dtype, weight.requires_grad) for weight in model.parameters()]
    with pytest.raises(ValueError, match=cause):
        init_inference(model, **settings)
    after = [(weight, weight.dtype, weight.requires_grad) for weight in model.parameters()]
    assert model.training and all(
        old[0] is new[0] and old[1:] == new[1:] for old, new in zip(before, after, strict=True)
    )


def test_an_object_that_is_no_module_is_told_its_modules():
    with pytest.raises(UnsupportedModel, match=r"not SimpleNamespace.*converted: unet, vae"):
        init_inference(SimpleNamespace(unet=mlp(), steps=4, vae=mlp()))


def test_a_module_is_converted_only_once_and_cannot_be_saved_packed(tmp_path):
    engine = converted(build(mlp))
    with pytest.raises(UnsupportedModel, match="already been converted"):
        init_inference(engine.module)
    with pytest.raises(TypeError, match="save_packed saves a transformers model"):
        engine.save_packed(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()


def test_the_layers_beside_a_transformers_model_stay_ordinary():
    holder = nn.ModuleDict({"model": tiny.model("gpt2"), "head": mlp()})
    assert init_inference(holder, dtype="int8").coverage == "fused"
    assert not any(isinstance(weight, PackedParameter) for weight in holder["head"].parameters())
    with pytest.warns(UserWarning, match="with 2 packed linear layers"):
        init_inference(holder["head"], dtype="int8")


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "linear.md").read_text(encoding="utf-8")
    with pytest.warns(UserWarning, match="packed linear layers"):
        exec(
            page.split("## Any module\n\n```python")[1]
            .split("```")[0]
            .replace("batch_first", "512, 8, 1, 1, batch_first"),
            {},
        )
