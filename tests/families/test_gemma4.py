"""Gemma 4's shared KV, per-layer embeddings and own forward arguments, and EmbeddingGemma 2, against transformers."""

import copy
import inspect
import random

import pytest
import torch
import transformers

from inference import from_pretrained, init_inference
from inference.layers.layer_inputs import LayerInputs
from inference.layers.transformer import Transformer

from .. import tiny
from ..engine.running import run_alone, runner_of
from ..engine.test_cache_manager import reused, text  # noqa: F401
from ..engine.test_schedules import FlawedDrafter
from ..hf.compare import CACHE, assert_same, cache_of, ids
from ..hf.test_generate import SCORES, in_loop
from .backends import MAIN, TOLERANCE, on_main_backends, on_torch
from .variants import GEMMA4_EXPERTS, SHARED_KV

pytestmark = pytest.mark.filterwarnings("error:fused-inference cannot fuse", "error:.*keeps its stock forward")
on_best_backend = pytest.mark.parametrize("device", MAIN[:1], indirect=True)
WINDOWED = SHARED_KV | {"sliding_window": 20, "hidden_size": 48, "intermediate_size": 72}


def pair(device="cpu", task=None, family="gemma4_text", **options):
    return tiny.pair(family, device, task, **SHARED_KV | options)


def embedded(model, tokens):
    """Return the arguments that a multimodal model passes to its text model."""
    body = model.base_model
    return {"inputs_embeds": body.embed_tokens(tokens), "per_layer_inputs": body.get_per_layer_inputs(tokens, None)}


@on_torch
@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_a_cache_has_stocks_layers_and_passes_between_stock_and_ours(family, device):
    stock, engine = pair(device, family=family)
    tokens, cache = ids(2, 12), transformers.DynamicCache(config=stock.config)
    turns = [(stock, 0, 2), (engine, 2, 7), (stock, 7, 8), (engine, 8, 9), (stock, 9, 11), (engine, 11, 12)]
    logits = [model(tokens[:, start:stop], **{CACHE: cache}).logits for model, start, stop in turns]
    expected = stock(tokens)
    assert_same(torch.cat(logits, 1), expected.logits)
    for ours, theirs in zip(cache.layers, cache_of(expected).layers, strict=True):
        assert_same(ours.keys if ours.keys is None else ours.keys[:, :, -theirs.keys.shape[2] :], theirs.keys)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["plain", "beams"])
def test_generate_returns_a_cache_that_it_can_continue(options):
    stock, engine = pair()
    request = tiny.padded([2, 7], "left") | SCORES | {"max_new_tokens": 6, "min_new_tokens": 6}
    with in_loop("ours", engine.module):
        ours, theirs = (model.generate(**request, **options) for model in (engine, stock))
    assert_same(ours, theirs)
    assert len(cache_of(ours).layers) == len(cache_of(theirs).layers)
    if not options:
        mask = torch.nn.functional.pad(request["attention_mask"], (0, 9), value=1)
        request |= {"input_ids": torch.cat([theirs.sequences, ids(2, 3)], 1), "attention_mask": mask}
        with in_loop("ours", engine.module):
            continued = engine.generate(**request, **{CACHE: cache_of(ours)})
        assert_same(continued, stock.generate(**request, **{CACHE: cache_of(theirs)}))


@on_main_backends
def test_prefix_reuse_and_drafts_change_nothing_after_a_shared_window_lost_pages(device, reused):  # noqa: F811
    runner, plain = (runner_of("gemma4_text", device, options=WINDOWED, prefix_cache_mb=size) for size in (50, 0))
    prompt = text(200)
    assert reused(runner, plain, prompt) == 0
    assert reused(runner, plain, prompt[:195] + text(9, 1)) == 195
    assert reused(runner, plain, prompt[:30] + text(9, 2)) == 0  # Its window's page is gone.

    tokens, _ = run_alone(plain, prompt[:185], 14)
    drafter = FlawedDrafter(tokens, random.Random(0))
    drafted, logits = run_alone(runner, prompt[:185], 14, drafter=drafter, return_logits=True)
    expected = tiny.model("gemma4_text", **WINDOWED)(torch.tensor([tokens])).logits[0, 184:-1]
    assert drafted == tokens and tiny.relative_error(torch.stack(logits).cpu(), expected) < TOLERANCE["fp32"]


@on_torch
def test_a_prompt_runs_nothing_of_the_sharing_layers(device, monkeypatch):
    engine, counts = pair(device)[1], []
    for owner, name in (Transformer, "finish"), (LayerInputs, "project_late"):
        method = getattr(owner, name)
        record = lambda self, arena, *more, method=method: counts.append(arena.step.count) or method(self, arena, *more)  # noqa: E731
        monkeypatch.setattr(owner, name, record)
    engine.generate(ids(1, 20), max_new_tokens=1)
    assert counts == [1, 1]
    if "logits_to_keep" in inspect.signature(transformers.Gemma4TextModel.forward).parameters:
        engine(ids(1, 20), logits_to_keep=2)
        assert counts[2:] == [2, 2]


@on_best_backend
@pytest.mark.parametrize("count", [1, 3, 20, torch.tensor([0, 4])], ids=str)
def test_logits_to_keep_gives_stocks_results(count, device):
    stock, engine = pair(device)
    engine._runner.chunk_size = 4
    batch = tiny.padded([6, 9], "left" if isinstance(count, int) and count < 9 else "right") | {"logits_to_keep": count}
    for use_cache in True, False:
        assert_same(engine(**batch, use_cache=use_cache), stock(**batch, use_cache=use_cache))
    assert_same(engine.model(**batch), stock.model(**batch))


@on_main_backends
def test_per_layer_inputs_stand_for_the_tables_rows(device):
    stock, engine = pair(device, hidden_size_per_layer_input=36)
    engine._runner.chunk_size = 4
    batch = tiny.padded([6, 9], "left", device)
    given = embedded(engine.module, tokens := batch.pop("input_ids"))
    assert_same(given, embedded(stock, tokens))
    batch |= {name: values + torch.randn_like(values) for name, values in given.items()} | {"logits_to_keep": 5}
    assert_same(engine(**batch), stock(**batch))


@on_torch
def test_bad_per_layer_inputs_are_refused(device):
    stock, engine = pair(device)
    embeddings, rows = embedded(stock, tokens := ids(2, 5)).values()
    with pytest.raises(ValueError, match="cannot be given with input_ids"):
        engine(tokens, per_layer_inputs=rows)
    with pytest.raises(ValueError, match=r"per_layer_inputs has shape \[2, 5, 3, 16\], not \[2, 5, 4, 16\]"):
        engine(inputs_embeds=embeddings, per_layer_inputs=rows[:, :, :3])
    with pytest.raises(TypeError, match="per_layer_inputs must be a floating tensor"):
        engine(inputs_embeds=embeddings, per_layer_inputs=rows.long())
    with pytest.raises(RuntimeError, match="do not exactly match the embedding weights"):
        engine(inputs_embeds=embeddings + 1)


@on_torch
def test_the_keys_for_an_assistant_model_come_from_the_stock_forward(device):
    (stock, engine), tokens = pair(device), ids(1, 7)
    with pytest.warns(UserWarning, match="cannot fuse return_shared_kv_states"):
        ours = engine(tokens, return_shared_kv_states=True)
    assert_same(dict(ours.shared_kv_states), dict(stock(tokens, return_shared_kv_states=True).shared_kv_states))


@on_best_backend
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "options",
    [{"use_bidirectional_attention": "all"}, {"use_bidirectional_attention": "vision"}, GEMMA4_EXPERTS],
    ids=["all", "vision", "experts"],
)
def test_bidirectional_attention_and_experts_match_stock(options, attention, device):
    stock = tiny.model("gemma4_text", **SHARED_KV | options)
    stock.set_attn_implementation(attention)
    engine, batch = init_inference(copy.deepcopy(stock)), tiny.padded([5, 12], "right")
    assert_same(engine(**batch), stock(**batch), batch["attention_mask"].bool())


def embedding_model():
    if not hasattr(transformers, "EmbeddingGemma2TextModel"):
        pytest.skip("This release of transformers has no EmbeddingGemma 2")
    fields = tiny.CONFIGS["gemma4_unified_text"] | {"vocab_size": tiny.VOCABULARY, "sliding_window": 2}
    fields |= {"hidden_size_per_layer_input": 20, "embedding_dim": 56, "attention_bias": True, "rms_norm_eps": 0.1}
    config = transformers.EmbeddingGemma2TextConfig(**copy.deepcopy(fields), attn_implementation="eager")
    return tiny.randomized(transformers.EmbeddingGemma2TextModel(config))


@on_main_backends
def test_embedding_gemma_matches_stock(device):
    stock = embedding_model().to(device)
    engine, batch = init_inference(copy.deepcopy(stock)), tiny.padded([2, 5, 9], "right", device)
    real, restarting = batch["attention_mask"].bool(), torch.arange(9, device=device)[None] % 4
    assert tiny.relative_error(engine(**batch)[0][real], stock(**batch)[0][real]) < TOLERANCE["fp32"]
    tokens = batch["input_ids"][2:]
    for call in (
        {"input_ids": tokens, "output_hidden_states": True, "output_attentions": True},
        {"input_ids": tokens, "position_ids": restarting},
        {"inputs_embeds": torch.randn(1, 9, 48, device=device)},
    ):
        assert_same(engine(**call), stock(**call))


@pytest.mark.parametrize("dtype", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_embedding_gemma_is_quantized_from_a_checkpoint_and_packed(dtype, tmp_path):
    stock, batch = embedding_model().bfloat16(), {"input_ids": ids(2, 9)}
    stock.save_pretrained(tmp_path / "stock")
    engine = from_pretrained(tmp_path / "stock", dtype=dtype)
    engine.save_packed(tmp_path / "packed")
    assert tiny.relative_error(engine(**batch)[0], stock.float()(**batch)[0]) < TOLERANCE[dtype]
    assert torch.equal(from_pretrained(tmp_path / "packed")(**batch)[0], engine(**batch)[0])
