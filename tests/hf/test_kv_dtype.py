import copy

import pytest
import torch

from inference import UnsupportedModel, init_inference
from inference.engine.core import EngineCore

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends
from .compare import CACHE

REQUEST = tiny.padded([9, 4], "left") | {"max_new_tokens": 5, "eos_token_id": None}


def engine_of(stock, **settings):
    return init_inference(copy.deepcopy(stock), **settings)


@on_main_backends
@pytest.mark.parametrize("kv_dtype", ["fp16", "int8"])
@pytest.mark.parametrize("family", ["llama", "bloom", "gemma2"])
def test_prefill_and_decode_stay_within_the_caches_error(family, kv_dtype, device):
    stock = tiny.model(family).to(device)
    engine, ids = engine_of(stock, kv_dtype=kv_dtype), tiny.padded([40], "left", device)["input_ids"]
    cache, logits = None, []
    for part in ids.split([20, 1, 1, 18], 1):  # The last outgrows the buffers.
        output = engine(part, use_cache=True, **{CACHE: cache})
        cache = output[CACHE]
        logits.append(output.logits)
    assert 1e-5 < tiny.relative_error(torch.cat(logits, 1), stock(ids).logits) < TOLERANCE[kv_dtype] / 2


@pytest.mark.parametrize(
    ("model_dtype", "settings", "internal", "returned"),
    [
        (torch.float32, {}, torch.float32, torch.float32),
        (torch.float32, {"dtype": "int8"}, torch.bfloat16, torch.float32),
        (torch.float32, {"dtype": "int4"}, torch.bfloat16, torch.float32),
        (torch.bfloat16, {"dtype": "int8"}, torch.bfloat16, torch.bfloat16),
        (torch.float32, {"dtype": "int8", "kv_dtype": "fp32"}, torch.float32, torch.float32),
        (torch.bfloat16, {"kv_dtype": "int8"}, torch.int8, torch.int8),
    ],
)
def test_internal_and_returned_caches_have_the_expected_dtypes(
    model_dtype, settings, internal, returned, monkeypatch, device
):
    engine, found, add = engine_of(tiny.model("llama").to(model_dtype), **settings), [], EngineCore.add
    monkeypatch.setattr(
        EngineCore, "add", lambda self, request: (found.append(request.layout.dtype), add(self, request))
    )
    for _ in range(2):  # The same buckets serve both in turn.
        engine.generate(**REQUEST)
        output = engine.generate(**REQUEST, return_dict_in_generate=True)
    assert found == [internal, returned] * 2
    assert output[CACHE].layers[0].keys.dtype == (returned if returned.is_floating_point else torch.float32)


def test_a_caller_reads_copies_and_crops_an_int8_cache_as_floats(device):
    stock, ids = tiny.model("llama"), tiny.padded([12], "left")["input_ids"]
    engine = engine_of(stock, kv_dtype="int8")
    ours, theirs = (model(ids[:, :9], use_cache=True)[CACHE] for model in (engine, stock))
    untouched = engine(ids[:, :9], use_cache=True)[CACHE]
    assert tiny.relative_error(ours.layers[0].keys, theirs.layers[0].keys) < 0.01
    expected = engine(ids[:, 9:], **{CACHE: untouched}).logits
    assert tiny.relative_error(engine(ids[:, 9:], **{CACHE: copy.deepcopy(ours)}).logits, expected) < 1e-4
    untouched.crop(-3)
    assert torch.equal(engine(ids[:, 9:], **{CACHE: untouched}).logits, expected)
    assert tiny.relative_error(engine(ids[:, 9:], **{CACHE: theirs}).logits, expected) < TOLERANCE["int8"]


@pytest.mark.parametrize("kv_dtype", ["int8", "fp32"])
def test_the_stock_forward_continues_our_cache(kv_dtype):
    stock, ids = tiny.model("llama").bfloat16(), tiny.padded([12], "left")["input_ids"]
    cache = engine_of(stock, kv_dtype=kv_dtype)(ids[:, :9], use_cache=True)[CACHE]
    assert tiny.relative_error(stock(ids[:, 9:], **{CACHE: cache}).logits, stock(ids).logits[:, 9:]) < TOLERANCE["int8"]


def test_beams_and_attention_weights_stay_close_with_an_int8_cache(device):
    stock = tiny.model("gpt2")
    engine, batch = engine_of(stock, kv_dtype="int8"), tiny.padded([9, 4], "left")
    scored = REQUEST | {"num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    assert tiny.relative_error(*(model.generate(**scored).sequences_scores for model in (engine, stock))) < 0.02
    weights = (model(**batch, output_attentions=True).attentions[1][0] for model in (engine, stock))
    assert tiny.relative_error(*weights) < 0.02


def test_keys_past_the_range_of_fp16_are_held_by_default():
    stock = tiny.model("llama")
    for attention in (layer.self_attn for layer in stock.model.layers):
        attention.k_proj.weight *= 2**17
        attention.q_proj.weight /= 2**17
    scaled, plain = (engine_of(model, dtype="int8") for model in (stock, tiny.model("llama")))
    assert torch.equal(scaled.generate(**REQUEST), plain.generate(**REQUEST))


def test_a_model_that_is_not_fused_refuses_kv_dtype():
    with pytest.raises(ValueError, match="kv_dtype needs replace_with_kernel_inject"):
        init_inference(tiny.model("gpt2"), kv_dtype="int8", replace_with_kernel_inject=False)
    with pytest.raises(UnsupportedModel, match="leave kv_dtype out"):
        init_inference(tiny.model("gpt2", activation_function="mish"), kv_dtype="int8")
