"""A query whose keys are all masked gets the stock model's result, under each attention implementation."""

import copy

import pytest
import torch

from inference import from_pretrained, init_inference

from .. import tiny
from ..families.backends import on_main_backends
from ..tasks import models
from .compare import CACHE, assert_same, cache_of, ids

QUICK = ("llama", "mistral", "gpt_neo", "bloom", "bert", "modernbert")
MASKS = {
    "left padding": [[0] * 5 + [1] * 7, [1] * 12],
    "right padding past the window": [[1] * 2 + [0] * 10, [1] * 12],
    "holes": [[0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1], [1] * 12],
    "an empty row": [[0] * 12, [1] * 9 + [0] * 3],
}


def pairs(stock):
    """Yield the model and an engine made from a copy, under each implementation that its family has."""
    for implementation in ["eager", "sdpa"] if stock._supports_sdpa else ["eager"]:
        config = copy.deepcopy(stock.config)
        config._attn_implementation = implementation
        model = type(stock)(config).eval().requires_grad_(False).to(stock.device)
        model.load_state_dict(stock.state_dict())
        yield model, init_inference(copy.deepcopy(model), allow_linear=False, self_check=False)


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in tiny.CONFIGS]
)
def test_logits_and_loss_at_padding_match_stock(family):
    tokens, options = ids(2, 12), {"attn_logit_softcapping": None} if family == "gemma2" else {}
    for stock, engine in pairs(tiny.model(family, **options)):
        for mask in MASKS.values():
            request = {"input_ids": tokens, "attention_mask": torch.tensor(mask), "labels": tokens}
            assert_same(engine(**request), stock(**request))


@on_main_backends
def test_t5_with_its_start_token_masked_matches_stock(device):
    for stock, engine in pairs(models.model("t5").to(device)):
        labels = tiny.padded([3, 6, 5], "right", device)["input_ids"]
        shifted = stock._shift_right(labels)
        request = models.source(stock) | {"labels": labels, "decoder_attention_mask": shifted != 0}
        assert_same(engine(**request), stock(**request))


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_masked_decoder_tokens_and_an_empty_source_match_stock(name):
    for stock, engine in pairs(models.model(name)):
        request = models.inputs(stock) | {"decoder_attention_mask": tiny.padded([2, 5, 4], "left")["attention_mask"]}
        assert_same(engine(**request), stock(**request))
        if "attention_mask" in request:
            request["attention_mask"][0] = 0
            assert_same(engine(**request), stock(**request))
            del request["decoder_attention_mask"]
            assert_same(engine(**request), stock(**request))


def test_t5_generates_from_a_masked_start_token():
    stock, engine = models.pair("t5")
    request = models.source(stock) | {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    request |= dict.fromkeys(["decoder_input_ids", "decoder_attention_mask"], torch.zeros(3, 1, dtype=torch.int64))
    assert_same(engine.generate(**request).logits, stock.generate(**request).logits)


def test_attention_weights_and_a_cached_pass_match_stock():
    (stock, engine), tokens, mask = tiny.pair("llama"), ids(2, 12), torch.tensor(MASKS["left padding"])
    assert_same(*(model(tokens, mask, output_attentions=True) for model in (engine, stock)))
    results = []
    for model in engine, stock:
        cache = cache_of(model(tokens[:, :3], mask[:, :3], use_cache=True))
        results.append(model(tokens[:, 3:], mask, **{CACHE: cache}).logits)
    assert_same(*results)


def test_an_additive_4d_mask_with_rows_at_the_minimum_matches_stock():
    tokens, visible = ids(2, 12), torch.ones(12, 12).tril() * torch.tensor(MASKS["left padding"])[:, None, None]
    mask = (1 - visible) * torch.finfo(torch.float32).min
    for stock, engine in pairs(tiny.model("llama")):
        assert_same(engine(tokens, mask), stock(tokens, mask))


def test_a_packed_folder_keeps_the_attention_implementation(tmp_path):
    tokens, mask = ids(2, 12), torch.tensor(MASKS["left padding"])
    for stock, engine in pairs(tiny.model("llama")):
        engine.save_packed(tmp_path)
        assert_same(from_pretrained(tmp_path)(tokens, mask), stock(tokens, mask))
