"""Prompts with images run on the scheduler, and give stock's tokens and logits."""

import copy
import threading
from unittest import mock

import peft
import pytest
import torch
import transformers

from inference import init_inference
from inference.engine.batch import ScheduledBatch

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends, on_torch
from ..hf.compare import CACHE, cache_of
from . import models
from .models import DECODERS, IMAGE, NEW_TOKENS, UNDESCRIBED, quick

PICTURE = [IMAGE] * 4
TWO_IMAGES = [[*range(3, 12), *PICTURE, 13, *PICTURE, *range(20, 30)]]
DETAILS = {"output_logits": True, "return_dict_in_generate": True}
BIDIRECTIONAL = {"use_bidirectional_attention": "vision", "layer_types": ["full_attention", "sliding_attention"] * 2}
OPTIONS = {
    "gemma3": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "gemma4": BIDIRECTIONAL | {"num_hidden_layers": 4},
    "gemma4_unified": BIDIRECTIONAL | {"num_hidden_layers": 4},
    "qwen3_5": {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5}},
}
"""With enough layers, the last token's logits depend on which layers let an image's tokens see each other."""


def pair(kind, device="cpu", **settings):
    stock = models.model(kind, **OPTIONS.get(kind, {})).to(device)
    return stock, init_inference(copy.deepcopy(stock), **settings)


def check(stock, engine, request, **options):
    """Compare the tokens and the logits, and check that the scheduler made them."""
    request = {name: x.to(stock.device) for name, x in request.items()} | NEW_TOKENS | options
    expected = stock.generate(**request, **DETAILS)
    for details in {}, DETAILS:
        before = engine._runner.decode_steps
        actual = engine.generate(**request, **details)
        assert engine._runner.decode_steps > before
        assert torch.equal(actual.sequences if details else actual, expected.sequences)
    assert tiny.relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE["fp32"]


def prefilled_tokens(engine, request):
    """Generate, and return how many prompt tokens had to run."""
    counts, prepare = [], ScheduledBatch.prepare
    spy = lambda batch, *given: counts.append(batch.num_prefill_tokens) or prepare(batch, *given)  # noqa: E731
    with mock.patch.object(ScheduledBatch, "prepare", spy):
        engine.generate(**request, **NEW_TOKENS)
    return sum(counts)


@on_main_backends
@quick([*DECODERS, *UNDESCRIBED], "gemma4", "qwen3_vl")
def test_a_batch_with_images_and_text_after_them(kind, device):
    check(*pair(kind, device), models.with_images(kind))


@on_torch
@quick(DECODERS, "gemma3", "gemma4", "qwen2_5_vl", "qwen3_5")
def test_an_image_may_lie_across_the_edge_of_a_chunk(kind, device):
    stock, engine = pair(kind, prefix_cache_mb=0)
    for engine._runner.chunk_size in 2, 11, 16:
        check(stock, engine, models.with_images(kind, TWO_IMAGES))


@on_torch
@quick([*DECODERS, *UNDESCRIBED], "smolvlm", "vipllava", "qwen3_5")
def test_the_same_ids_with_another_image(kind, device):
    stock, engine = pair(kind)
    for seed in 0, 1, 0:
        check(stock, engine, models.with_images(kind, TWO_IMAGES, seed))


@on_torch
@quick(DECODERS, "gemma3", "idefics3", "qwen3_5")
def test_a_second_question_runs_neither_the_tower_nor_the_images_tokens(kind, device):
    (stock, engine), first = pair(kind), models.with_images(kind, TWO_IMAGES)
    second = models.with_images(kind, [[*TWO_IMAGES[0][:18], 40, 41, 42]])
    assert prefilled_tokens(engine, first) == 27
    with mock.patch("inference.hf.patching.parameter.Values.read", autospec=True) as read:
        read.side_effect = lambda values: pytest.fail("a tower ran") if "Tower" in repr(values) else values._source()
        assert prefilled_tokens(engine, second) == 2
    check(stock, engine, second)


@on_torch
def test_the_first_image_is_reused_when_only_the_second_differs(device):
    (stock, engine), request = pair("llava"), models.with_images("llava", TWO_IMAGES)
    prefilled_tokens(engine, request)
    request["pixel_values"][1, 0, 0, 0] += 0.5  # In place, so the tensor is the same object.
    assert prefilled_tokens(engine, request) == 27 - 14
    check(stock, engine, request)


@on_torch
@quick(["qwen2_5_vl", "qwen3_5", "qwen3_vl"], "qwen3_vl")
def test_images_of_different_sizes_beside_a_video_and_a_row_of_text(kind, device):
    rows = [[3, *[IMAGE] * 6, 4, *[IMAGE] * 2, 5, 6], [*[0] * 9, 7, 8, 9], [*[0] * 5, 7, *[models.VIDEO] * 4, 8, 9]]
    ids = torch.tensor(rows)
    request = {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == models.VIDEO),
        "pixel_values": torch.rand(32, 96),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 4, 2]]),
        "pixel_values_videos": torch.rand(16, 96),
        "video_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    check(*pair(kind), request)


@on_torch
@quick(DECODERS, "qwen3_vl", "smolvlm")
def test_beams_drafts_and_penalties(kind, device):
    (stock, engine), request = pair(kind), models.with_images(kind)
    check(stock, engine, request, repetition_penalty=1.5)
    beams = request | NEW_TOKENS | {"num_beams": 2}
    assert torch.equal(engine.generate(**beams), stock.generate(**beams))
    request = models.with_images(kind, TWO_IMAGES) | NEW_TOKENS
    assert torch.equal(engine.generate(**request, assistant_model=engine), stock.generate(**request))


@on_torch
@quick(DECODERS, "gemma3", "qwen3_vl")
def test_an_image_may_follow_the_callers_cache(kind, device):
    def continued(model):
        request = models.with_images(kind, TWO_IMAGES)
        cache = cache_of(model(request["input_ids"][:, :7], use_cache=True))
        return torch.stack(model.generate(**request, **NEW_TOKENS, **DETAILS, **{CACHE: cache}).logits)

    stock, engine = pair(kind)
    assert tiny.relative_error(continued(engine), continued(stock)) < TOLERANCE["fp32"]
    assert engine._runner.decode_steps


@quick(DECODERS, "gemma4")
def test_threads_with_different_images_share_steps_and_keep_their_own_tokens(kind):
    _, engine = pair(kind, dtype="int8")
    requests = [models.with_images(kind, TWO_IMAGES, seed) | NEW_TOKENS for seed in range(4)]
    alone, together = [engine.generate(**request) for request in requests], [None] * 4
    engine.destroy()
    threads = [
        threading.Thread(target=lambda i=i: together.__setitem__(i, engine.generate(**requests[i]))) for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(map(torch.equal, alone, together))


def test_a_sound_is_generated_on_the_scheduler():
    sound = {"input_features": torch.randn(1, 16, 16), "input_features_mask": torch.ones(1, 16, dtype=torch.bool)}
    check(*pair("gemma4"), {"input_ids": torch.tensor([[5, *[models.AUDIO] * 4, 7]])} | sound)


@on_torch
@quick(["gemma3", "llava", "qwen3_vl"], "gemma3", "llava")
def test_a_prompt_may_end_with_an_image(kind, device):
    stock, engine = pair(kind)
    request = models.with_images(kind, [[5, *PICTURE, 6, *PICTURE]]) | NEW_TOKENS
    assert torch.equal(engine.generate(**request), stock.generate(**request))


@on_torch
def test_a_tower_that_is_changed_gives_no_stale_features(device):
    (stock, engine), request = pair("llava"), models.with_images("llava")
    check(stock, engine, request)
    for model in stock, engine.module:
        model.config.vision_feature_layer = -1
    check(stock, engine, request)
    for model in stock, engine.module:
        model.model.multi_modal_projector.register_forward_hook(lambda module, inputs, output: -output)
    check(stock, engine, request)


@on_torch
@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
def test_an_adapters_own_projector_gives_no_stale_features(device):
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["multi_modal_projector"])
    stock, request = peft.get_peft_model(models.model("llava"), config).eval(), models.with_images("llava")
    stock.requires_grad_(False).model.model.multi_modal_projector.modules_to_save["default"].linear_2.weight.neg_()
    engine = init_inference(copy.deepcopy(stock))
    check(stock, engine, request)
    with stock.disable_adapter(), engine.disable_adapter():
        check(stock, engine, request)


@on_torch
def test_features_are_not_kept_under_autocast_or_after_destroy(device):
    (stock, engine), request = pair("mistral3"), models.with_images("mistral3")
    with torch.autocast("cpu"):
        engine.generate(**request, **NEW_TOKENS)
    check(stock, engine, request)
    ((features, _),) = engine._runner.prefix_cache.image_features._entries.values()
    assert list(features) == ["pooler_output"]
    engine.destroy()
    assert not engine._runner.prefix_cache.image_features._entries


@on_torch
def test_too_few_placeholders_get_stocks_error(device):
    request = models.with_images("llava", [[5, *PICTURE, 6]])
    with pytest.raises(ValueError, match="Image features and image tokens do not match"):
        pair("llava")[1].generate(**request, **NEW_TOKENS)


@on_torch
def test_an_unknown_wrapper_that_changes_text_takes_the_linear_tier(device, monkeypatch):
    stock, request = models.model("vipllava"), models.with_images("vipllava") | NEW_TOKENS
    embed = stock.get_input_embeddings()
    monkeypatch.setattr(transformers.VipLlavaModel, "get_input_embeddings", lambda self: lambda ids: 2 * embed(ids))
    monkeypatch.setattr("inference.hf.conversion.audit.check_code", lambda *arguments: None)
    expected = stock.generate(**request)
    with pytest.warns(UserWarning, match="on text alone it does not give its text model's results"):
        engine = init_inference(stock, self_check=False)
    assert torch.equal(engine.generate(**request), expected)
