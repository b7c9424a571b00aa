"""On a CPU, a 16-bit model on the linear tier computes in fp32, and its outputs keep their dtype."""

import copy
import pickle

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inference import from_pretrained, init_inference
from inference.hf.conversion import layers

from .. import tiny
from . import test_composite
from .compare import NEW_TOKENS, TOKENS, converted, model, packed_names

BF16 = torch.bfloat16


def unfused_lfm2(*args, **options):
    return model("lfm2", *args, conv_bias=True, **options)


class NarrowHead(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype))


class NarrowArithmetic(TorchDispatchMode):
    """Collects the ops, other than casts, that torch runs on 16-bit tensors."""

    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        narrow = any(getattr(leaf, "dtype", None) in (BF16, torch.float16) for leaf in tree_leaves(args))
        if narrow and any(name in str(func) for name in ("mm", "conv", "attention", "norm", "mul", "softmax")):
            self.ops.add(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("model_dtype", "dtype"), [(BF16, None), (BF16, "int8"), (torch.float16, "int4")], ids=str)
@pytest.mark.parametrize("kind", ["lfm2_moe", "mamba"])
def test_torch_computes_in_fp32_and_the_outputs_keep_their_dtypes(kind, model_dtype, dtype):
    stock = model(kind, **({"conv_bias": True} if kind == "lfm2_moe" else {})).to(model_dtype)  # That is not fused.
    engine, request = converted(stock, dtype=dtype), {"labels": TOKENS, "output_hidden_states": True}
    with NarrowArithmetic() as recorder:
        ours = engine(TOKENS, **request)
    theirs = stock(TOKENS, **request)
    assert not recorder.ops and engine.dtype == model_dtype
    assert (ours.loss.dtype, ours.logits.dtype) == (theirs.loss.dtype, theirs.logits.dtype)
    assert ours.hidden_states[-1].dtype == engine.base_model(TOKENS)[0].dtype == model_dtype
    scores = engine.generate(TOKENS, **NEW_TOKENS, output_scores=True, return_dict_in_generate=True).scores
    assert scores[0].dtype == torch.float32


def test_the_result_is_that_of_the_model_in_fp32_rounded_once():
    stock = unfused_lfm2().to(BF16)
    engine, wide = converted(stock, dtype="int8"), converted(copy.deepcopy(stock).float(), dtype="int8")
    embeddings = torch.randn(2, 5, stock.config.hidden_size).to(BF16)
    assert torch.equal(engine(inputs_embeds=embeddings).logits, wide(inputs_embeds=embeddings.float()).logits.to(BF16))
    assert torch.equal(engine.generate(TOKENS, **NEW_TOKENS), wide.generate(TOKENS, **NEW_TOKENS))


def test_a_composite_model_takes_16_bit_images_in_each_entry_point(unknown_wrapper):
    stock, request = test_composite.vision_language("llava").to(BF16), test_composite.request("llava")
    engine, pixels = converted(stock, "a fused"), request["pixel_values"].to(BF16)
    request |= {"pixel_values": pixels}
    expected = copy.deepcopy(stock).float()(**request | {"pixel_values": pixels.float()}).logits
    assert engine(**request).logits.dtype == BF16 and tiny.relative_error(engine(**request).logits, expected) < 0.02
    assert {x.dtype for x in tree_leaves(engine.get_image_features(pixels)) if torch.is_tensor(x)} == {BF16}
    assert engine.generate(**request, **NEW_TOKENS).shape[1] == request["input_ids"].shape[1] + 4


def test_the_parts_fit_together_when_they_are_called_one_by_one():
    engine = converted(unfused_lfm2().to(BF16))
    body = engine.base_model
    states = body(inputs_embeds=body.embed_tokens(TOKENS), output_hidden_states=True).hidden_states
    parts = [body.embed_tokens(TOKENS), body.embedding_norm(states[1]), body.layers[0].feed_forward(states[0])]
    assert {part.dtype for part in parts} == {BF16}
    assert tiny.relative_error(engine.lm_head(states[-1]), engine(TOKENS).logits) < 0.01


def test_a_fused_part_returns_the_models_dtype_and_stays_fused(unknown_wrapper, recwarn):
    stock, pixels = test_composite.vision_language("llava").to(BF16), torch.randn(2, 3, 16, 16).to(BF16)
    body = converted(stock, "a fused").base_model
    features = body.vision_tower(pixels).last_hidden_state
    parts = [features, body.multi_modal_projector(features), body.language_model(TOKENS)[0]]
    assert {part.dtype for part in (*parts, body.get_input_embeddings()(TOKENS))} == {BF16}
    assert not [warning for warning in recwarn if "cannot fuse" in str(warning.message)]


def test_an_activation_that_all_models_share_is_left_alone():
    stock = model("xlm").to(BF16)
    stock.transformer.ffns[0].act = shared = transformers.activations.gelu
    with pytest.warns(UserWarning, match="stock forward"):
        init_inference(stock)
    assert shared(torch.ones(2)).dtype == torch.float32


def test_only_a_cast_to_the_models_own_dtype_is_accepted():
    engine = converted(unfused_lfm2().to(BF16))
    before = engine(TOKENS).logits
    assert torch.equal(engine.to(engine.dtype)(TOKENS).logits, before)
    with pytest.raises(RuntimeError, match="cannot be changed, cast or moved"):
        engine.half()


def test_a_gradient_reaches_the_hidden_states():
    stock = unfused_lfm2().to(BF16)
    embeddings = torch.randn(1, 3, stock.config.hidden_size).to(BF16)

    def gradient(network, inputs):
        with torch.enable_grad():
            output = network(inputs_embeds=inputs.requires_grad_(), output_hidden_states=True)
            return torch.autograd.grad(output.logits.sum(), output.hidden_states[1])[0]

    ours = gradient(converted(stock), embeddings.clone())
    assert tiny.relative_error(ours, gradient(stock.float(), embeddings.float())) < 0.01


def test_a_16_bit_model_runs_under_torch_compile():
    engine = converted(unfused_lfm2().to(BF16))
    assert torch.equal(torch.compile(engine, backend="eager")(TOKENS).logits, engine(TOKENS).logits)


@pytest.mark.parametrize("kind", ["beam", "dory", "ergo", "hy_v4"])
def test_logits_that_stock_gives_in_fp32_stay_fp32(kind, tmp_path):
    """Each model upcasts its logits in a different place. Ergo's first weight stays fp32, so its `dtype` says fp32."""
    model(kind).save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16)
    engine = converted(stock)
    assert engine.dtype == BF16 and engine(TOKENS).logits.dtype == stock(TOKENS).logits.dtype == torch.float32


def test_a_model_whose_parts_have_different_dtypes_passes_the_self_check():
    stock = unfused_lfm2(tie_word_embeddings=False)
    stock.lm_head.to(BF16)
    stock.lm_head.__class__ = NarrowHead
    assert tiny.relative_error(converted(stock, "stock forward")(TOKENS).logits, stock(TOKENS).logits) < 0.01


def test_an_adapter_around_the_model_gets_its_dtype():
    stock = get_peft_model(unfused_lfm2().to(BF16), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    engine = converted(stock.eval())
    logits = engine(input_ids=TOKENS).logits
    assert logits.dtype == BF16 and tiny.relative_error(logits, stock.float()(input_ids=TOKENS).logits) < 0.02


def test_a_patched_forward_still_runs():
    stock = unfused_lfm2(transformers.AutoModel).to(BF16)
    stock.forward = lambda input_ids, **_: (torch.ones(1, 3),)
    assert converted(stock)(TOKENS)[0].tolist() == [[1, 1, 1]]


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_large_table_stays_in_16_bits_in_folders_and_copies_too(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_MIN_TABLE_ELEMENTS", 1000)
    unfused_lfm2(tie_word_embeddings=False).save_pretrained(tmp_path / "stock")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock", dtype=BF16)
    engine = converted(stock, dtype=dtype)
    assert "model.embed_tokens.weight" in packed_names(engine)
    assert torch.equal(engine.get_input_embeddings()(TOKENS), stock.get_input_embeddings()(TOKENS))
    engine.save_packed(tmp_path / "packed")
    for other in from_pretrained(tmp_path / "packed"), pickle.loads(pickle.dumps(engine)), copy.deepcopy(engine):
        assert other._linear[0].store.matrices["model.embed_tokens.weight"].format.name == "bf16"
        torch.testing.assert_close(other(TOKENS).logits, engine(TOKENS).logits, rtol=0, atol=0)
