"""Latent attention and its compressed cache, against stock transformers."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

from inference import families, from_pretrained, init_inference

from .. import tiny
from ..hf.compare import CACHE, assert_same, cache_of, ids
from ..hf.conftest import no_silent_detour  # noqa: F401
from ..hf.test_cache import branch_by_cropping, branch_by_restoring, cache_tensors, edit_in_place
from .backends import TOLERANCE, on_main_backends, on_torch
from .variants import CHANGED, every_expert

FAMILY, KEY_SIZE = "deepseek_v3", 20 + 8
GREEDY = {"max_new_tokens": 6, "eos_token_id": None, "do_sample": False}


@on_main_backends
@pytest.mark.parametrize("interleaved", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_cache_passes_between_stock_and_ours(interleaved, device):
    stock, engine = tiny.pair(FAMILY, device, rope_interleave=interleaved)
    tokens, cache = ids(2, 12).to(device), transformers.DynamicCache(config=stock.config)
    turns = [(stock, 0, 1), (engine, 1, 3), (engine, 3, 4), (stock, 4, 8), (engine, 8, 12)]
    logits = [model(tokens[:, start:stop], **{CACHE: cache}).logits for model, start, stop in turns]
    expected = stock(tokens)
    assert_same(torch.cat(logits, 1), expected.logits)
    assert_same(cache_tensors(copy.deepcopy(cache)), cache_tensors(cache_of(expected)))


@on_torch
@pytest.mark.parametrize("use", [branch_by_restoring, branch_by_cropping, edit_in_place])
def test_cache_tensors_that_the_caller_keeps_or_edits_behave_as_in_stock(use, device):
    (prompt, first, second, last), outputs = ids(4, 2, 3), []
    for model in tiny.pair(FAMILY):
        use(model, cache := cache_of(model(prompt)), first, second)
        outputs.append(model(last, **{CACHE: cache}))
    assert_same(*outputs)


@on_torch
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_continues_a_cache_that_is_read_meanwhile(beams, device):
    tokens, results = ids(1, 70), []
    for model in tiny.pair(FAMILY, max_position_embeddings=128):
        cache = cache_of(model(tokens[:, :61].expand(beams, -1)))
        peek = transformers.LogitsProcessorList([lambda _, scores, cache=cache: cache_tensors(cache) and scores])
        generated = model.generate(tokens, num_beams=beams, logits_processor=peek, **GREEDY, **{CACHE: cache})
        results.append((generated, cache_tensors(cache)))
    assert_same(*results)


@on_torch
def test_a_cache_of_full_keys_and_values_is_refused(device):
    _, engine = tiny.pair(FAMILY)
    cache = cache_of(tiny.model("llama")(ids(1, 3)))
    with pytest.raises(ValueError, match=r"\(1, 2, 12\); this call needs \(1, 1, 20\)"):
        engine(ids(1, 2), **{CACHE: cache})


@on_main_backends
@pytest.mark.parametrize(("kv_dtype", "key_bytes"), [("bf16", 2 * KEY_SIZE), ("int8", KEY_SIZE + 4)])
def test_each_token_is_cached_once_in_a_narrow_dtype(kv_dtype, key_bytes, device):
    stock = tiny.model(FAMILY, **every_expert(FAMILY)).to(device)
    engine, tokens = init_inference(copy.deepcopy(stock), kv_dtype=kv_dtype), ids(1, 12).to(device)
    cache = cache_of(engine(tokens[:, :9]))
    assert sum(part.buffer.nbytes for layer in cache.layers for part in layer.parts) == 2 * 9 * key_bytes
    assert engine._runner.model.internal_cache_layout.paged.page_bytes == 2 * 64 * key_bytes
    assert tiny.relative_error(cache.layers[0].values, cache_of(stock(tokens[:, :9])).layers[0].values) < 0.02
    continued = engine(tokens[:, 9:], **{CACHE: cache}).logits
    assert tiny.relative_error(continued, stock(tokens).logits[:, 9:]) < TOLERANCE[kv_dtype]
    scored = engine.generate(tokens, **GREEDY, output_logits=True, return_dict_in_generate=True)
    expected = stock(scored.sequences).logits[:, 11:-1]
    assert tiny.relative_error(torch.stack(scored.logits, 1), expected) < TOLERANCE[kv_dtype]


@on_torch
def test_attention_weights_and_a_4d_mask_match_stock(device):
    stock, engine = tiny.pair(FAMILY)
    call = {"input_ids": ids(2, 7), "attention_mask": torch.randn(2, 4, 7, 7), "output_attentions": True}
    assert_same(engine(**call), stock(**call))


@on_torch
def test_the_weights_read_back_and_run_the_stock_forward(device):
    (stock, engine), tokens = tiny.pair(FAMILY), ids(2, 5)
    assert_same(dict(engine.module.state_dict()), dict(stock.state_dict()))
    engine.module.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="stock forward"):
        assert_same(engine(tokens).logits, stock(tokens).logits)


@on_main_backends
@pytest.mark.parametrize("dtype", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_a_quantized_checkpoint_matches_its_own_weights_and_its_packed_folder(dtype, device, tmp_path):
    stock, tokens = tiny.model(FAMILY, **CHANGED[FAMILY] | every_expert(FAMILY)), ids(2, 9).to(device)
    copy.deepcopy(stock).bfloat16().save_pretrained(tmp_path / "bf16")
    engine = from_pretrained(tmp_path / "bf16", dtype=dtype, device=device)
    stock.to(device).load_state_dict(engine.module.state_dict())
    assert tiny.relative_error(logits := engine(tokens).logits, stock(tokens).logits) < TOLERANCE["int8"]
    engine.save_packed(tmp_path / "packed")
    assert torch.equal(from_pretrained(tmp_path / "packed", device=device)(tokens).logits, logits)


@pytest.mark.slow
@on_main_backends
def test_real_head_sizes_match_stock_past_a_chunk(device):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
    stock = tiny.model("glm4_moe_lite", **sizes, num_hidden_layers=1, max_position_embeddings=256).to(device)
    for name, parameter in stock.named_parameters():
        parameter *= 0.2 if "_b_proj" in name else 1  # So many channels would otherwise saturate the softmax.
    engine, batch = init_inference(copy.deepcopy(stock)), tiny.padded([70, 9], "left", device)
    engine._runner.chunk_size = 32
    real = batch["attention_mask"].bool()
    assert tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real]) < TOLERANCE["fp32"]
    assert torch.equal(engine.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))


@pytest.mark.slow
@on_main_backends
def test_beams_drafts_and_a_reused_prefix_give_stocks_tokens(device):
    stock, engine = tiny.pair(FAMILY, device, max_position_embeddings=256)
    repetitive = ids(1, 10).repeat(1, 9).to(device)
    calls = [
        tiny.padded([62, 5], "left", device) | {"num_beams": 3},
        {"input_ids": repetitive, "prompt_lookup_num_tokens": 4},
        {"input_ids": torch.cat([repetitive[:, :75], ids(1, 4).to(device)], 1)},
    ]
    for call in calls:
        assert torch.equal(engine.generate(**call, **GREEDY), stock.generate(**call, **GREEDY))


def test_fewer_kv_heads_than_heads_are_refused():
    with pytest.raises(ValueError, match="num_key_value_heads=2"):
        init_inference(tiny.model(FAMILY, num_key_value_heads=2), allow_linear=False)


def test_the_spec_refuses_a_field_that_absorption_cannot_follow():
    (attention, _) = families.describe(tiny.model(FAMILY).model).stack.attentions
    with pytest.raises(ValueError, match=r"needs clip=0\.0"):
        replace(attention, clip=1.0)
