"""The linear tier: models that keep their stock forward, with packed linear layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from inference import UnsupportedModel, from_pretrained, init_inference
from inference.hf.conversion.tolerance import SelfCheckError
from inference.hf.patching import products
from inference.ops.plan.projection import Projection

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends
from ..hf.compare import assert_same
from ..hf.test_model import assert_refused
from .compare import NEW_TOKENS, TOKENS, converted, model, packed_names, record_unpacking

TWO_LAYERS = {"num_hidden_layers": 2}


@on_main_backends
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_dtype_matches_stock_without_unpacking(dtype, device, monkeypatch):
    stock, tokens = model("glm4", **TWO_LAYERS).to(device), TOKENS.to(device)
    engine, unpacked = converted(stock, dtype=dtype), record_unpacking(monkeypatch)
    assert engine.coverage == "linear" and "'glm4' family has no fused path" in repr(engine)
    assert packed_names(engine) == {
        name for name in stock.state_dict() if name.endswith(("proj.weight", "head.weight"))
    }
    logits, new = engine(tokens).logits, engine.generate(tokens, **NEW_TOKENS)
    assert logits.dtype == engine.dtype and tiny.relative_error(logits, stock(tokens).logits) < TOLERANCE[dtype]
    assert dtype != "fp32" or torch.equal(new, stock.generate(tokens, **NEW_TOKENS))
    assert not unpacked


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("kind", ["gpt_oss", "glm4_moe"])
def test_expert_tensors_run_on_the_kernels(kind, implementation, device, monkeypatch):
    """gpt-oss stores its expert tensors transposed, and with biases. Dynamic RoPE keeps it from being fused."""
    unfused = {"layer_types": None, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    stock = model(kind, **TWO_LAYERS, **(unfused if kind == "gpt_oss" else {}))
    stock.set_experts_implementation(implementation)
    engine, unpacked = converted(stock), record_unpacking(monkeypatch)
    assert "model.layers.1.mlp.experts.down_proj" in packed_names(engine)
    assert not any("router" in name or "gate." in name for name in packed_names(engine))
    assert_same(engine(TOKENS).logits, stock(TOKENS).logits)
    assert not unpacked


def test_an_encoder_decoder_keeps_its_tied_weights(device, monkeypatch):
    stock = model("umt5", transformers.AutoModelForSeq2SeqLM, num_decoder_layers=2, decoder_start_token_id=0)
    engine, unpacked = converted(stock), record_unpacking(monkeypatch)
    assert engine.lm_head.weight is engine.shared.weight is engine.encoder.embed_tokens.weight
    assert_same(*(network(TOKENS, labels=TOKENS).logits for network in (engine, stock)))
    assert_same(*(network.generate(TOKENS, **NEW_TOKENS, num_beams=2) for network in (engine, stock)))
    with pytest.raises(ValueError, match="input_ids is out of range"):
        engine(TOKENS + 1000, labels=TOKENS)
    assert not unpacked


def test_conv1d_layers_that_share_a_matrix_still_share_it(device, monkeypatch):
    stock = model("openai-gpt")
    stock.transformer.h[1].mlp.c_fc.weight = stock.transformer.h[0].mlp.c_fc.weight
    engine, unpacked = converted(stock), record_unpacking(monkeypatch)
    assert engine.transformer.h[1].mlp.c_fc.weight is engine.transformer.h[0].mlp.c_fc.weight
    assert_same(engine(TOKENS).logits, stock(TOKENS).logits)
    assert not unpacked
    torch.testing.assert_close(engine.module.state_dict(), stock.state_dict(), rtol=0, atol=0)


class Reader(transformers.PreTrainedModel):
    """A model with one layer, whose forward is `use(layer, embeddings)`."""

    def __init__(self, use, layer=None):
        super().__init__(transformers.PreTrainedConfig(vocab_size=101))
        self.embed, self.layer, self.use = torch.nn.Embedding(101, 64), layer or torch.nn.Linear(64, 64), use
        self.eval().requires_grad_(False)

    def forward(self, input_ids):
        return self.use(self.layer, self.embed(input_ids))


ON_KERNELS = {
    "F.linear": lambda layer, x: F.linear(x, weight=layer.weight, bias=2 * layer.bias),
    "@": lambda layer, x: x @ layer.weight.T,
    "on the left": lambda layer, x: layer.weight @ x.mT,
    "addmm": lambda layer, x: torch.addmm(layer.bias, x[0], layer.weight.t()),
    "data": lambda layer, x: F.linear(x, layer.weight.data.to(x.dtype)),
}
UNPACKED = {
    "not transposed": lambda layer, x: x @ layer.weight,
    "sliced": lambda layer, x: F.linear(x[..., :40], layer.weight[8:, :40]),
    "normalized": lambda layer, x: F.linear(x, F.normalize(layer.weight)),
    "einsum": lambda layer, x: torch.einsum("bsi,hoi->bsho", x, layer.weight.view(4, 16, 64)),
    "scaled addmm": lambda layer, x: torch.addmm(layer.bias, x[0], layer.weight.t(), alpha=2),
    "in float64": lambda layer, x: F.linear(x.double(), layer.weight.double()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", ON_KERNELS | UNPACKED)
def test_a_forward_that_reads_the_weight_uses_the_kernels_or_unpacks_once(use, mode, device, monkeypatch):
    stock = Reader((ON_KERNELS | UNPACKED)[use])
    engine, unpacked = converted(stock), record_unpacking(monkeypatch)
    with mode():
        assert_same(engine(TOKENS), stock(TOKENS))
        assert bool(unpacked) == (use in UNPACKED)
        monkeypatch.setattr(Projection, "unpack", None)  # It is unpacked once, not at every call.
        assert_same(engine(TOKENS), stock(TOKENS))


def test_a_forward_that_writes_to_its_weights_is_refused():
    stock = Reader(lambda layer, x: F.linear(x, layer.weight.mul_(0.5)))
    before = stock.layer.weight.clone()
    with pytest.raises(UnsupportedModel, match="Reader writes to its own weights"):
        init_inference(stock)
    assert torch.equal(stock.layer.weight, before)


def test_a_model_with_no_linear_layer_is_left_to_torch():
    stock = Reader(lambda layer, x: layer(x), torch.nn.Conv1d(7, 7, 3))
    engine = converted(stock, "no linear layer that packing in int8 would speed up", dtype="int8")
    assert not packed_names(engine) and torch.equal(engine(TOKENS), stock(TOKENS))


@pytest.mark.real_thresholds
def test_in_fp32_only_large_matrices_are_packed(monkeypatch):
    stock = model("glm4", num_hidden_layers=1, intermediate_size=4096)
    assert packed_names(converted(stock)) == {"model.layers.0.mlp.gate_up_proj.weight"}
    monkeypatch.setenv("DS_KI_FALLBACK", "1")
    assert not packed_names(converted(stock, "no linear layer"))


@pytest.mark.parametrize("fault", ["matrix", "rule"])
def test_the_self_check_finds_a_fault_and_leaves_the_model(fault, monkeypatch):
    stock, call = model("glm4", **TWO_LAYERS), Projection.__call__
    if fault == "matrix":
        monkeypatch.setattr(Projection, "__call__", lambda *args, **kwargs: 1.5 * call(*args, **kwargs))
    else:
        monkeypatch.setitem(products.FUNCTIONS, F.linear, lambda *args: products._linear(*args).flip(-1))
    with pytest.raises(SelfCheckError, match="q_proj"):
        init_inference(stock)
    assert all(type(parameter) is torch.nn.Parameter for parameter in stock.parameters())


def test_what_needs_a_fused_model_is_refused():
    assert_refused(model("glm4", **TWO_LAYERS), "'glm4' family")
    with pytest.raises(UnsupportedModel, match="Only a fused model can be split by mp_size"):
        init_inference(model("glm4", **TWO_LAYERS), mp_size=2)


def test_coverage_names_the_fused_and_stock_tiers():
    assert tiny.pair("gpt2")[1].coverage == "fused"
    assert init_inference(model("glm4", **TWO_LAYERS), replace_with_kernel_inject=False).coverage == "stock"


def test_gradients_pass_through_to_the_input():
    stock = model("glm4", **TWO_LAYERS)
    x = torch.randn(1, 4, 64, requires_grad=True)
    assert_same(
        *(
            torch.autograd.grad(network(inputs_embeds=x).logits.square().sum(), x)
            for network in (converted(stock), stock)
        )
    )


def test_deepcopy_and_torch_compile_match_stock():
    stock = model("glm4", num_hidden_layers=1)
    engine = converted(stock)
    for variant in copy.deepcopy(engine), torch.compile(engine.module, backend="eager"):
        assert_same(variant(TOKENS).logits, stock(TOKENS).logits)
    assert copy.deepcopy(engine).coverage == "linear"


@pytest.mark.parametrize("path", ["", "model", "model.layers.0", "model.layers.0.self_attn.q_proj"])
def test_a_refused_change_changes_nothing(path):
    stock = model("glm4", num_hidden_layers=1)
    part = (engine := converted(stock)).module.get_submodule(path)
    zeros = {name: torch.zeros_like(weight) for name, weight in stock.get_submodule(path).state_dict().items()}
    for change in part.half, lambda: part.load_state_dict(zeros):
        with pytest.raises(RuntimeError, match="converted by init_inference"):
            change()
    assert_same(engine(TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.parametrize("kind", ["glm4_moe", "openai-gpt", "mamba"])
def test_int4_is_calibrated_and_keeps_what_it_is_told(kind, tmp_path):
    """Each token uses all the experts, so that rounding cannot change the routing."""
    stock = model(kind, **({"n_routed_experts": 8, "num_experts_per_tok": 8} if kind == "glm4_moe" else {}))
    kept = [name for name, module in stock.named_modules() if getattr(module, "weight", TOKENS).shape[-1] >= 32][-3]
    engine, dequantized = converted(stock, dtype="int4", keep_precision=kept), copy.deepcopy(stock)
    dequantized.load_state_dict(engine.module.state_dict())
    assert torch.equal(dequantized.get_submodule(kept).weight, stock.get_submodule(kept).weight)
    assert tiny.relative_error(engine(TOKENS).logits, dequantized(TOKENS).logits) < TOLERANCE["int8"]
    in_int4 = [matrix for matrix in engine._linear[0].store.matrices.values() if matrix.format.name == "int4"]
    assert sum("columns" in matrix.parts for matrix in in_int4) > len(in_int4) / 2
    engine.save_packed(tmp_path)
    with pytest.warns(UserWarning, match="stock forward"):
        assert torch.equal(from_pretrained(tmp_path)(TOKENS).logits, engine(TOKENS).logits)


def test_a_model_that_takes_none_of_our_inputs_says_that_it_is_not_calibrated(monkeypatch):
    monkeypatch.setattr("inference.hf.conversion.clone_model.spectrogram_shape", lambda config: None)
    stock = model("whisper", transformers.AutoModelForSpeechSeq2Seq, activation_function="mish")
    with pytest.warns(UserWarning, match="without calibration"), pytest.warns(UserWarning, match="stock forward"):
        init_inference(copy.deepcopy(stock), dtype="int4")
    features = torch.randn(1, stock.config.num_mel_bins, 2 * stock.config.max_source_positions)
    engine = converted(stock, dtype="int4", calibrate={"input_features": features, "decoder_input_ids": TOKENS[:1]})
    assert all("columns" in matrix.parts for matrix in engine._linear[0].store.matrices.values())
