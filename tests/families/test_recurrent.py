"""Recurrent state, in a caller's cache and in the engine, against stock transformers."""

import copy
from contextlib import suppress
from unittest import mock

import pytest
import torch
import transformers

from inference import families, from_pretrained, init_inference

from .. import tiny
from ..cases import cases
from ..engine.running import HYBRIDS
from ..hf.compare import CACHE, assert_same, cache_of, ids
from ..hf.test_generate import ENDS, SCORES, StopAtMultiple, in_loop
from .backends import on_main_backends

LONG = {family: options | {"max_position_embeddings": 32_000} for family, options in HYBRIDS.items()}
each_kind = pytest.mark.parametrize("family", LONG)


def pair(family="lfm2", device="cpu", **options):
    return tiny.pair(family, device, **LONG[family] | options)


def assert_same_states(actual, expected):
    assert int(actual.get_seq_length()) == int(expected.get_seq_length())
    for index in 0, 2:
        for kind in "conv_states", "recurrent_states":
            assert_same(getattr(actual.layers[index], kind)[0], getattr(expected.layers[index], kind)[0])


MASKS = {
    "none": [[1] * 9] * 2,
    "left": [[0, 0, 0, 0, 0, 1, 1, 1, 1], [1] * 9],
    "right, and then more": [[1, 1, 1, 0, 0, 1, 1, 1, 1], [1] * 9],
    "holes": [[1, 0, 1, 1, 1, 1, 0, 1, 1], [0, 1, 1, 0, 1, 1, 1, 1, 1]],
}


@on_main_backends
@pytest.mark.parametrize(
    ("family", "name", "skip_padding"),
    cases(LONG, MASKS, [False, True], quick=lambda family, name, skips: skips == (name in ("left", "holes"))),
)
def test_a_forward_continues_its_cache_across_chunks_and_padding(family, name, skip_padding, device):
    stock = tiny.model(family, **LONG[family]).to(device)
    engine = init_inference(copy.deepcopy(stock), skip_padding=skip_padding)
    engine._runner.chunk_size = 4
    tokens, mask, caches = ids(2, 9).to(device), torch.tensor(MASKS[name], device=device), [None, None]
    for start, stop in (0, 5), (5, 8), (8, 9):
        call = {"input_ids": tokens[:, start:stop], "attention_mask": mask[:, :stop], "use_cache": True}
        ours, theirs = (model(**call, **{CACHE: cache}) for model, cache in zip((engine, stock), caches, strict=True))
        caches = [cache_of(ours), cache_of(theirs)]
        assert_same(ours.logits, theirs.logits, mask[:, start:stop].bool())
        assert_same_states(*caches)


@each_kind
def test_a_forward_without_a_cache_keeps_rows_apart_and_packed_sequences_as_stock_does(family):
    stock, engine = pair(family)
    engine._runner.chunk_size = 4
    tokens, restarting = ids(3, 9), (torch.arange(9) % 3).expand(3, -1)
    for options in {}, {"position_ids": restarting}, {"output_attentions": True, "output_hidden_states": True}:
        assert_same(engine(tokens, use_cache=False, **options), stock(tokens, use_cache=False, **options))


@each_kind
def test_a_cache_passes_between_stock_and_ours(family):
    stock, engine = pair(family)
    tokens, cache = ids(2, 12), transformers.DynamicCache(config=stock.config)
    turns = [(stock, 0, 1), (engine, 1, 3), (stock, 3, 4), (engine, 4, 5), (stock, 5, 9), (engine, 9, 12)]
    logits = [model(tokens[:, start:stop], **{CACHE: cache}).logits for model, start, stop in turns]
    assert_same(torch.cat(logits, 1), stock(tokens).logits)


@pytest.mark.parametrize(
    "options",
    [{}, ENDS, {"stopping_criteria": [StopAtMultiple()]}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}],
    ids=["plain", "end tokens", "criterion", "beams", "drafts"],
)
@pytest.mark.parametrize(
    ("family", "lengths"),
    cases(LONG, [(1,), (2,), (2, 7, 70)], quick=lambda family, lengths: family == "qwen3_5_text" or len(lengths) > 1),
)
def test_generate_returns_a_cache_that_it_can_continue(family, lengths, options):
    stock, engine = pair(family)
    reference = {name: value for name, value in options.items() if name != "prompt_lookup_num_tokens"}
    options = reference if len(lengths) > 1 else options
    request = tiny.padded(lengths, "left") | {"max_new_tokens": 9, "return_dict_in_generate": True}
    with in_loop("ours", engine.module):
        ours, theirs = engine.generate(**request, **options), stock.generate(**request, **reference)
    assert_same(ours.sequences, theirs.sequences)
    assert_same_states(cache_of(ours), cache_of(theirs))
    if "num_beams" not in options:
        longer = torch.cat([theirs.sequences, ids(len(lengths), 3)], 1)
        mask = torch.nn.functional.pad(request["attention_mask"], (0, longer.shape[1] - max(lengths)), value=1)
        again = SCORES | {"input_ids": longer, "attention_mask": mask, "max_new_tokens": 4}
        with in_loop("ours", engine.module):
            continued = engine.generate(**again, **{CACHE: cache_of(ours)})
        assert_same(continued, stock.generate(**again, **{CACHE: cache_of(theirs)}))


def test_a_cache_for_another_model_or_batch_is_refused():
    stock, engine = pair()
    with pytest.raises(ValueError, match=r"Layer 0 of the cache is a \w+, unlike the model's"):
        engine(ids(1, 2), **{CACHE: cache_of(tiny.model("llama")(ids(1, 3)))})
    with pytest.raises(ValueError, match="The cache holds"):
        engine(ids(2, 2), **{CACHE: cache_of(stock(ids(1, 3)))})


def test_sequence_boundaries_for_the_convolution_go_to_the_stock_forward():
    with pytest.warns(UserWarning, match="cannot fuse seq_idx"), suppress(ValueError):  # Stock needs a GPU library.
        pair()[1](ids(1, 4), seq_idx=torch.tensor([[0, 0, 1, 1]]))


def test_a_folder_from_before_the_family_was_fused_opens_and_says_so(tmp_path):
    with mock.patch.dict(families.FAMILIES, clear=True), pytest.warns(UserWarning, match="no fused path"):
        engine = init_inference(tiny.model("lfm2", **LONG["lfm2"]), dtype="int8")
        engine.save_packed(tmp_path / "packed")
    with pytest.warns(UserWarning, match="pack the original model again"):
        reopened = from_pretrained(tmp_path / "packed")
    assert torch.equal(reopened(tokens := ids(1, 9)).logits, engine(tokens).logits)


def test_biased_convolutions_keep_the_stock_forward():
    with pytest.warns(UserWarning, match="conv_bias=True"):
        stock, engine = pair(conv_bias=True)
    batch = tiny.padded([2, 5], "left")
    assert_same(engine(**batch).logits, stock(**batch).logits, batch["attention_mask"].bool())


@pytest.mark.parametrize(
    ("family", "dtype"), [("lfm2", "bf16"), ("qwen3_5_text", "int4"), ("granitemoehybrid", "int8")]
)
def test_a_packed_folder_generates_the_same_bits(family, dtype, tmp_path):
    engine = init_inference(tiny.model(family, **LONG[family]), dtype=dtype)
    engine.save_packed(tmp_path / "packed")
    request = tiny.padded([2, 70], "left") | SCORES | {"max_new_tokens": 5}
    reopened = from_pretrained(tmp_path / "packed")
    assert reopened.coverage == "fused"
    assert all(map(torch.equal, reopened.generate(**request).scores, engine.generate(**request).scores))


@pytest.mark.slow
@each_kind
def test_twenty_thousand_tokens_do_not_drift_from_stock(family):
    stock = tiny.model(family, **LONG[family])
    for name, parameter in stock.named_parameters():
        if name.endswith("A_log"):  # The heads' decays run from nearly 1 to nearly 0.
            parameter.copy_(torch.tensor([-14.0, -7.0, 0.0, 3.0]))
    engine = init_inference(copy.deepcopy(stock))
    stock.set_attn_implementation("sdpa")
    request = SCORES | {"input_ids": ids(1, 20_000), "max_new_tokens": 8, "min_new_tokens": 8}
    ours, theirs = engine.generate(**request), stock.generate(**request)
    assert_same(ours.sequences, theirs.sequences)
    assert tiny.relative_error(torch.stack(ours.scores)[..., 3:], torch.stack(theirs.scores)[..., 3:]) < 1e-4
