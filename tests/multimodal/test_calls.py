"""A multimodal model gives stock's results for text and for images."""

import copy
import pickle

import pytest
import torch
import transformers

from inference import init_inference
from inference.families import multimodal
from inference.hf.conversion.tolerance import SelfCheckError
from inference.hf.patching.forward import BodyForward

from .. import tiny
from ..families.backends import TOLERANCE, on_torch
from ..hf.compare import CACHE, assert_same, cache_of
from ..linear.compare import record_unpacking
from . import models
from .models import DECODERS, IMAGE, KINDS, NEW_TOKENS, quick


def pair(kind, **options):
    stock = models.model(kind, **options)
    return stock, init_inference(copy.deepcopy(stock))


def runs_our_loop(engine, **request):
    """Return the tokens, and whether the scheduler made them."""
    before = engine._runner.decode_steps
    return engine.generate(**request, **NEW_TOKENS), engine._runner.decode_steps > before


def test_the_table_covers_every_multimodal_family():
    assert set(KINDS) == set(multimodal.MODEL_TYPES)


@on_torch
@quick(KINDS, "embedding_gemma2", "gemma3", "qwen3_5")
def test_text_reaches_the_fused_stack_as_tokens(kind, device, monkeypatch):
    (stock, engine), batch, seen, run = pair(kind), models.text(kind), [], BodyForward.run
    monkeypatch.setattr(
        BodyForward, "run", lambda self, given, *a, **k: seen.append(given) or run(self, given, *a, **k)
    )
    real = batch["attention_mask"].bool()
    assert_same(engine(**batch, output_hidden_states=True), stock(**batch, output_hidden_states=True), real)
    assert_same(engine.base_model(**batch, return_dict=False)[0], stock.base_model(**batch)[0], real)
    assert [(given["input_ids"].dim(), given["attention_mask"].dim()) for given in seen] == [(2, 2)] * 2
    assert engine.coverage == "fused"


@on_torch
@quick(DECODERS, "gemma4", "mistral3", "qwen3_5")
def test_text_is_generated_on_the_scheduler(kind, device):
    (stock, engine), batch = pair(kind), models.text(kind)
    for options in {}, {"num_beams": 2}:
        tokens, ours = runs_our_loop(engine, **batch, **options)
        assert ours and torch.equal(tokens, stock.generate(**batch, **options, **NEW_TOKENS))
    prompt = batch["input_ids"][1:]
    expected = stock.generate(prompt, **NEW_TOKENS)
    assert torch.equal(engine.generate(prompt, **NEW_TOKENS), expected)
    (output,) = engine.generate_batch(prompt.tolist(), transformers.GenerationConfig(**NEW_TOKENS)).values()
    assert output.generated_tokens == expected[0, prompt.shape[1] :].tolist()


@on_torch
@quick(KINDS, "gemma4", "qwen3_5")
def test_images_match_stock_and_text_is_still_fused_after_them(kind, device):
    (stock, engine), batch = pair(kind), models.with_images(kind)
    assert_same(engine(**batch)[0], stock(**batch)[0], batch["attention_mask"].bool())
    if kind in DECODERS:
        for request in batch, models.text(kind):
            tokens, ours = runs_our_loop(engine, **request)
            assert ours and torch.equal(tokens, stock.generate(**request, **NEW_TOKENS))
    assert engine.coverage == "fused"


@on_torch
@quick(DECODERS, "qwen3_5")
def test_text_continues_the_cache_of_an_image(kind, device):
    """Qwen shifts the positions of all that follows an image."""

    def continued(model):
        batch = models.with_images(kind)
        ids = torch.cat([batch["input_ids"], torch.tensor([[20, 21], [22, 23]])], 1)
        mask, caches = (ids > 0).long(), [cache_of(model(**batch, use_cache=True)) for _ in range(2)]
        logits = model(ids[:, -2:-1], **{CACHE: caches[0]}).logits
        return logits, model.generate(ids, attention_mask=mask, **{CACHE: caches[1]}, **NEW_TOKENS)

    stock, engine = pair(kind)
    assert_same(continued(engine), continued(stock))


@on_torch
@quick(DECODERS, "gemma4")
def test_placeholders_token_types_and_packed_sequences_without_an_image_match_stock(kind, device):
    stock, engine = pair(kind)
    batch = {name: x for name, x in models.with_images(kind).items() if not name.startswith(("pixel", "image"))}
    plain = batch["input_ids"].clamp(max=IMAGE - 1)
    for request in batch | {"input_ids": plain}, {name: batch[name] for name in ("input_ids", "attention_mask")}:
        assert_same(engine(**request).logits, stock(**request).logits, batch["attention_mask"].bool())
        assert torch.equal(engine.generate(**request, **NEW_TOKENS), stock.generate(**request, **NEW_TOKENS))
    packed = {"input_ids": plain[1:], "position_ids": torch.arange(9)[None] % 5}
    assert_same(engine(**packed).logits, stock(**packed).logits)
    if kind.startswith("gemma"):
        with pytest.raises(ValueError, match=f"inputs.0. has the token {IMAGE}, a placeholder"):
            engine.generate_batch([[5, IMAGE]], max_new_tokens=1)


@on_torch
@quick(["gemma3", "gemma4", "gemma4_unified"], "gemma3")
def test_the_soft_cap_is_applied_only_where_the_wrapper_applies_it(kind, device):
    (stock, engine), batch = pair(kind, final_logit_softcapping=1.5), models.text(kind)
    details = {"output_logits": True, "return_dict_in_generate": True} | NEW_TOKENS
    assert_same(engine.generate(**batch, **details).logits, stock.generate(**batch, **details).logits)


@quick([kind for kind in DECODERS if not kind.endswith("_vl")], "gemma3")
def test_quantized_text_has_the_bits_of_the_text_only_class(kind):
    stock, batch = models.model(kind), models.text(kind)
    alone = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(stock.config.text_config))
    alone.model.load_state_dict(multimodal.text_model(stock.model).state_dict())
    # Calibration's random tokens include placeholders, which some wrappers embed as padding.
    ours, expected = (init_inference(model, dtype="int4", calibrate="gemma" not in kind) for model in (stock, alone))
    assert torch.equal(ours(**batch).logits, expected(batch["input_ids"], batch["attention_mask"]).logits)


def test_a_sound_matches_stock():
    stock, engine = pair("gemma4")
    sound = {"input_features": torch.randn(1, 16, 16), "input_features_mask": torch.ones(1, 16, dtype=torch.bool)}
    ids = torch.tensor([[5, *[models.AUDIO] * 4, 7]])
    assert_same(engine(ids, **sound).logits, stock(ids, **sound).logits)


@on_torch
def test_ministral_3_is_fused_in_its_wrapper(device):
    (stock, engine), batch = pair("mistral3", text_family="ministral3"), models.text("mistral3")
    tokens, ours = runs_our_loop(engine, **batch)
    assert ours and torch.equal(tokens, stock.generate(**batch, **NEW_TOKENS))


@on_torch
@pytest.mark.parametrize("task", [None, transformers.AutoModel])
def test_the_self_check_catches_a_wrapper_that_changes_text(task, device, monkeypatch):
    stock = models.model("mistral3", task)
    embed = stock.get_input_embeddings()
    monkeypatch.setattr(type(stock.base_model), "get_input_embeddings", lambda self: lambda ids: embed(ids).flip(-1))
    monkeypatch.setattr("inference.hf.conversion.audit.check_code", lambda *arguments: None)
    with pytest.raises(SelfCheckError, match="the prefill differs"):
        init_inference(stock)


@on_torch
def test_a_wrapper_that_is_changed_after_conversion_is_called(device, monkeypatch):
    stock, engine = pair("mistral3")
    batch, forward = models.text("mistral3"), type(stock.model).forward

    def reversed_tokens(self, input_ids, **given):
        return forward(self, input_ids.flip(0).clamp(min=1), **given)

    monkeypatch.setattr(type(stock.model), "forward", reversed_tokens)
    assert_same(engine(**batch).logits, stock(**batch).logits, batch["attention_mask"].bool())
    assert not runs_our_loop(engine, **batch)[1]


def test_a_text_model_that_cannot_be_fused_says_why(recwarn):
    stock, batch = models.model("gemma3", hidden_activation="mish"), models.with_images("gemma3")
    engine = init_inference(copy.deepcopy(stock))
    assert str(recwarn.pop().message).count("'mish'") == 1 and "model.vision_tower is fused" in repr(engine)
    assert_same(engine(**batch).logits, stock(**batch).logits, batch["attention_mask"].bool())


@quick(KINDS, "gemma3", "gemma4")
def test_a_16_bit_model_keeps_its_dtype_and_packs_its_towers_on_first_use(kind, monkeypatch):
    stock, batch = models.model(kind, **models.no_routing(kind)).bfloat16(), models.with_images(kind)
    dtype = "int8" if kind == "gemma3" else "bf16"
    engine, real = init_inference(copy.deepcopy(stock), dtype=dtype), batch["attention_mask"].bool()
    assert engine.module.to(torch.bfloat16).dtype == engine.dtype == torch.bfloat16
    unpacked, received = record_unpacking(monkeypatch), pickle.loads(pickle.dumps(engine))
    output = engine(**batch)[0]
    assert output.dtype == torch.bfloat16 and (40, 32) not in unpacked
    assert tiny.relative_error(output[real], stock.float()(**batch)[0][real]) < TOLERANCE[dtype]
    assert torch.equal(received(**batch)[0], output)
