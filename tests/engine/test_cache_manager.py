"""Windows, snapshots of recurrent state, and the prefix cache's use of both."""

import random

import pytest
import torch

from inference.cache.recurrent import RecurrentState, StatePool
from inference.engine.core import EngineCore
from inference.engine.request import Prompt
from inference.layers.transformer import Transformer

from .. import tiny
from .running import HYBRID, HYBRIDS, Memory, request_of, run, run_alone, runner_of
from .test_schedules import FlawedDrafter

SMALL = {"hidden_size": 48, "intermediate_size": 72}


def text(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(3, tiny.VOCABULARY) for _ in range(length)]


@pytest.fixture
def reused(monkeypatch):
    """`reused(runner, plain, prompt)` runs a prompt on both, compares the results, and returns the tokens skipped."""
    counts, load = [], Transformer.load
    monkeypatch.setattr(Transformer, "load", lambda *a, **k: counts.append(len(a[2])) or load(*a, **k))

    def check(runner, plain, prompt):
        expected_tokens, expected_logits = run_alone(plain, prompt, 4, return_logits=True)
        counts.clear()
        tokens, logits = run_alone(runner, prompt, 4, return_logits=True)
        assert tokens == expected_tokens
        torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4)
        return len(tokens) - 1 - sum(counts)

    return check


def with_and_without_reuse(family, device, options):
    return [runner_of(family, device, options=SMALL | options, prefix_cache_mb=size) for size in (50, 0)]


@pytest.mark.parametrize("prefix_cache_mb", [0, 512])
def test_a_windowed_model_holds_its_window_and_a_chunk(prefix_cache_mb, monkeypatch):
    options = SMALL | {"sliding_window": 64, "max_position_embeddings": 41_000}
    runner, memory = runner_of("mistral", "cpu", 512, options, prefix_cache_mb=prefix_cache_mb), Memory(monkeypatch)
    page = runner.model.internal_cache_layout.paged.page_bytes
    core = EngineCore(runner)
    core.add(request := request_of(runner, text(40_000), 300))
    while request.sequences[0].num_generated < 299:
        core.step()
    assert len(request.sequences[0].cache.state.tables[0].pages) <= 2
    assert memory.peak <= (64 + 512) // 64 * page + (4 if prefix_cache_mb else 1) * page


def test_only_the_windowed_layers_of_a_mixed_model_lose_pages():
    runner = runner_of("gemma2", options=SMALL | {"sliding_window": 70})
    core = EngineCore(runner)
    core.add(request := request_of(runner, text(500), 9))
    while not request.sequences[0].num_generated:
        core.step()
    assert [(evicted, len(pages)) for evicted, pages in request.sequences[0].cache.state.tables] == [(0, 8), (6, 2)]


@pytest.mark.parametrize(("family", "window"), [("mistral", 1), ("mistral", 64), ("gemma2", 65), ("gemma2", 20)])
def test_windows_give_stocks_logits_and_drafts_after_eviction(family, window, device):
    options = SMALL | {"sliding_window": window}
    runner, prompt = runner_of(family, device, options=options), text(185)
    tokens, _ = run_alone(runner, prompt, 14)
    drafted, logits = run_alone(runner, prompt, 14, drafter=FlawedDrafter(tokens, random.Random(0)), return_logits=True)
    expected = tiny.model(family, **options | {"max_position_embeddings": 1024})(torch.tensor([tokens])).logits[0]
    assert drafted == tokens and tiny.relative_error(torch.stack(logits).cpu(), expected[184:-1]) < 1e-5


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_prefix_is_reused_only_where_its_window_is_still_cached(family, device, reused):
    runner, plain = with_and_without_reuse(family, device, {"sliding_window": 20})
    first = text(330)
    assert reused(runner, plain, first) == 0
    assert reused(runner, plain, first) == 329
    assert reused(runner, plain, first[:280] + text(9, 1)) == 280  # Within the prompt's last chunk.
    assert reused(runner, plain, first[:100] + text(200, 2)) == 0
    assert reused(runner, plain, first[:100] + text(9, 3)) == 100  # The last prompt kept its branch point.


def test_a_recurrent_model_resumes_at_its_snapshots(device, reused):
    runner, plain = with_and_without_reuse("qwen3_5_text", device, HYBRIDS["qwen3_5_text"])
    first = text(250)
    answered = run_alone(plain, first, 4)[0]
    assert reused(runner, plain, first) == 0
    assert reused(runner, plain, first) == 249
    assert reused(runner, plain, answered + text(9, 1)) == 253  # The end of the answer.
    assert reused(runner, plain, first[:245] + text(9, 2)) == 233  # Before the generation prompt.
    assert reused(runner, plain, first[:150] + text(9, 3)) == 128  # Between two regular snapshots.
    assert reused(runner, plain, first[:40] + text(9, 4)) == 0


def test_a_large_state_has_few_snapshots_but_gets_one_where_prompts_branch(reused):
    runner, plain = with_and_without_reuse("lfm2", "cpu", HYBRID | {"conv_L_cache": 200})
    system = text(200)
    assert [reused(runner, plain, system + text(50, seed)) for seed in (1, 2, 3)] == [0, 0, 200]


def test_snapshots_count_against_the_prefix_caches_limit(monkeypatch):
    runner = runner_of("lfm2", options=SMALL | HYBRID | {"conv_L_cache": 200}, prefix_cache_mb=0.5)
    memory = Memory(monkeypatch)
    for seed in range(12):
        run_alone(runner, text(100, seed), 3)
        assert 0 < memory.used == runner.prefix_cache.nbytes <= 500_000


def test_prompts_with_different_salts_share_nothing(reused):
    runner, plain = with_and_without_reuse("llama", "cpu", {})
    assert [reused(runner, plain, Prompt(text(30), cache_salt=salt)) for salt in "aba"] == [0, 0, 29]


def test_decode_steps_reuse_the_memory_of_large_states(monkeypatch):
    options = HYBRIDS["qwen3_5_text"] | {"linear_key_head_dim": 256, "linear_value_head_dim": 128}
    runner, allocate, allocated = runner_of("qwen3_5_text", options=options), RecurrentState.empty, []
    monkeypatch.setattr(RecurrentState, "empty", lambda *args: allocated.append(args) or allocate(*args))
    tokens, logits = run_alone(runner, [5, 6, 7], 20, return_logits=True)
    assert len(allocated) <= 3
    allocated.clear()
    arrivals = [(0, request_of(runner, [5], 40)), *((step, request_of(runner, [6], 2)) for step in range(0, 36, 4))]
    run(runner, arrivals)
    assert len(allocated) <= 2 + 2 * 9  # The end of a short request costs the long one nothing.
    monkeypatch.setattr(StatePool, "take", lambda pool, *args: allocate(*args))
    expected_tokens, expected = run_alone(runner, [5, 6, 7], 20, return_logits=True)
    assert tokens == expected_tokens and all(map(torch.equal, logits, expected))
