"""Drafts from a checkpoint's multi-token prediction head."""

import random
import weakref
from unittest import mock

import pytest
import torch

from inference import from_pretrained
from inference.cache import mtp as mtp_cache
from inference.engine import learned_drafter, mtp_drafter, mtp_passes
from inference.engine.core import EngineCore
from inference.engine.draft_costs import DraftCosts
from inference.engine.request import DraftToken
from inference.engine.speculative import NgramDrafter
from inference.system import budget

from .. import tiny
from .mtp_checkpoints import checkpoint
from .running import Memory, request_of, run, run_alone, without_cycle_collection
from .test_schedules import KINDS, with_accidents


class NoDrafter:
    def propose(self, sequence, max_tokens):
        return []


def opened(folder, row_cost=0.1, pass_cost=0.1, **config):
    """Return an engine with fixed costs, since a tiny model's times say nothing."""
    engine = from_pretrained(folder, **{"self_check": False, "calibrate": False} | config)
    costs = engine._runner.draft_costs = DraftCosts(row_cost)
    costs.pass_cost = lambda rows: pass_cost
    return engine


def text(length, seed=0):
    return random.Random(seed).choices(range(3, tiny.VOCABULARY), k=length)


def check_logits(folder, stock, head, monkeypatch, device, prompt_length=20, tolerance=1e-5, **config):
    """Compare every pass of the head with float64, on the tokens and the hidden states of the stock model."""
    runner = opened(folder, 0.01, 0.01, device=device, prefix_cache_mb=0, **config)._runner
    runner.chunk_size, passes, run_pass = 16, [], mtp_passes._run_pass

    def recording(head_runner, sequences, *arguments):
        outputs = run_pass(head_runner, sequences, *arguments)
        for sequence, logits in zip(sequences, head_runner.sampler.logits, strict=False):
            passes.append((sequence.tokens.copy(), sequence.cache.mtp.guess.copy(), logits.cpu().clone()))
        return outputs

    monkeypatch.setattr(mtp_passes, "_run_pass", recording)
    prompts = text(prompt_length), text(3, seed=1)
    run(runner, [(0, request_of(runner, prompt, 7, drafter=NoDrafter(), temperature=1.0)) for prompt in prompts])
    assert max(len(guess) for _, guess, _ in passes) >= 2
    stock, head = stock.double(), head.double()
    stock.set_experts_implementation("eager")
    head.layers[0].mlp.apply(lambda module: vars(module).update(config=stock.get_decoder().config))
    for tokens, guess, logits in passes:
        is_long = tokens[:3] == prompts[0][:3]
        start = max(prompt_length - mtp_cache.MAX_UNREAD_STATES, 0) if is_long else 0
        hidden = stock.get_decoder()(torch.tensor([tokens[:-1]])).last_hidden_state[0, start:]
        for count in range(len(guess) + 1):
            next_ids = tokens[start + 1 :] + guess[:count]
            states = head(stock, hidden, next_ids, list(range(start, start + len(next_ids))))
            hidden = torch.cat([hidden, states[-1:]])
        assert tiny.relative_error(logits, stock.lm_head(states[-1])) < tolerance


def test_the_heads_logits_are_those_of_its_formula(tmp_path, device, monkeypatch):
    check_logits(tmp_path, *checkpoint(tmp_path, predictable=False), monkeypatch, device)


@pytest.mark.parametrize(
    ("family", "saving"),
    [
        ("qwen3_5_moe_text", {}),
        ("qwen3_next", {"split_experts": True}),
        ("deepseek_v3", {"naming": "deepseek", "split_experts": True}),
        pytest.param("glm4_moe_lite", {"naming": "deepseek", "split_experts": True}, marks=pytest.mark.slow),
    ],
)
def test_the_logits_are_right_in_other_families_and_namings(family, saving, tmp_path, monkeypatch):
    check_logits(tmp_path, *checkpoint(tmp_path, family, predictable=False, **saving), monkeypatch, "cpu")


def test_the_head_sees_only_the_end_of_a_long_prompt(tmp_path, monkeypatch):
    check_logits(tmp_path, *checkpoint(tmp_path, predictable=False), monkeypatch, "cpu", prompt_length=300)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.1}])
def test_a_good_head_saves_steps_and_changes_no_token(sampling, tmp_path, device):
    checkpoint(tmp_path)
    results = []
    for speculate in True, False:
        engine = opened(tmp_path, device=device, speculate=speculate)
        torch.manual_seed(0)
        tokens = engine.generate(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=40, **sampling)
        results.append((tokens.tolist(), engine._runner.decode_steps))
    (tokens, steps), (plain_tokens, plain_steps) = results
    assert tokens == plain_tokens
    assert steps < 0.6 * plain_steps


def test_one_pass_of_the_head_serves_all_of_a_steps_sequences(tmp_path, monkeypatch):
    stock, _ = checkpoint(tmp_path)
    engine, prompts, sizes = opened(tmp_path, 0.02), [[3, 4], [30], [60, 61, 62]], []
    run_pass = mtp_passes._run_pass
    monkeypatch.setattr(mtp_passes, "_run_pass", lambda *args: sizes.append(len(args[1])) or run_pass(*args))
    results = engine.generate_batch(prompts, max_new_tokens=24)
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert prompt + result.generated_tokens == stock.generate(torch.tensor([prompt]), max_new_tokens=24)[0].tolist()
    assert sizes[0] == 3
    assert engine._runner.decode_steps < 14
    assert all(plan.native for bucket in engine._runner.mtp._buckets.values() for plan in bucket.plans.values())


def count_passes(monkeypatch):
    passes, guess_tokens = [], mtp_drafter.guess_tokens
    monkeypatch.setattr(mtp_drafter, "guess_tokens", lambda *args: passes.append(args[2]) or guess_tokens(*args))
    return passes


def test_a_random_head_backs_off_and_recovers_if_it_turns_good(tmp_path, monkeypatch):
    checkpoint(tmp_path / "good")
    checkpoint(tmp_path / "random", edit=lambda tensors: tensors["mtp.fc.weight"].normal_())
    monkeypatch.setattr(NgramDrafter, "propose", NoDrafter.propose)
    engine, passes = opened(tmp_path / "random", 0.2, 0.2), count_passes(monkeypatch)
    runner, prompt, rows = engine._runner, torch.tensor([text(30)]), []
    engine.generate(prompt, max_new_tokens=200)
    assert sum(passes) < 30

    passes.clear()
    runner.draft_costs.record = lambda count, seconds: rows.append(count)
    with monkeypatch.context() as patch:
        kept, add = [], mtp_cache.MtpCache.add
        patch.setattr(mtp_cache.MtpCache, "add", lambda *args: kept.append(args[1]) or add(*args))
        engine.generate(prompt.flip(1), max_new_tokens=400)
    assert 0 < 0.2 * (sum(passes) + sum(rows) - len(rows)) < 0.01 * 400
    assert min(kept) == 29  # No prompt token has run further than it does without a head.

    runner.mtp.model._projections = opened(tmp_path / "good")._runner.mtp.model._projections
    runner.mtp.release()
    before = runner.decode_steps
    engine.generate(prompt, max_new_tokens=400)
    assert runner.decode_steps - before < 250


@pytest.mark.parametrize(("row_cost", "pass_cost"), [(1.0, 0.1), (0.1, 1.0)])
def test_a_good_head_is_only_probed_where_its_rows_or_its_passes_cost_too_much(
    row_cost, pass_cost, tmp_path, monkeypatch
):
    checkpoint(tmp_path)
    runner, passes = opened(tmp_path, row_cost, pass_cost)._runner, count_passes(monkeypatch)
    run_alone(runner, [5], 210, drafter=NoDrafter())
    assert 0 < sum(passes) * pass_cost <= learned_drafter.PROBE_SHARE * 210


@pytest.mark.parametrize(("pass_seconds", "pays"), [(0.1, True), (3.0, False)])
def test_the_time_of_the_heads_passes_decides_whether_it_drafts(pass_seconds, pays, tmp_path, monkeypatch):
    checkpoint(tmp_path)
    runner, passes = opened(tmp_path)._runner, count_passes(monkeypatch)
    costs = runner.draft_costs = DraftCosts(None)
    costs.record = lambda rows, seconds: DraftCosts.record(costs, rows, 0.9 + 0.1 * rows)
    costs.record_pass = lambda rows, seconds: DraftCosts.record_pass(costs, rows, pass_seconds)
    run_alone(runner, [5], 100, drafter=NoDrafter())
    assert runner.decode_steps < 50 if pays else len(passes) == 2


def test_the_likelier_of_the_head_and_prompt_lookup_is_taken():
    def draft(*pairs):
        return [DraftToken(*pair) for pair in pairs]

    guessed = draft((1, 0.7), (2, 0.4))
    assert learned_drafter._likelier(draft((9, 0.3), (8, 0.3), (7, 0.3), (6, 0.3)), guessed) == guessed
    assert learned_drafter._likelier(sure := draft((9, 0.9), (8, 0.8), (7, 0.7)), guessed) == sure
    assert learned_drafter._likelier(draft((1, 0.6), (2, 0.5), (3, 0.4)), guessed) == draft(
        (1, 0.7), (2, 0.5), (3, 0.4)
    )


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_5_text", "int8"), pytest.param("qwen3_next", "int4", marks=pytest.mark.slow)]
)
def test_random_schedules_with_a_head_give_the_bits_of_plain_decoding(family, dtype, tmp_path, monkeypatch):
    checkpoint(tmp_path, family)
    runner, passes = opened(tmp_path, 0.01, 0.01, dtype=dtype, prefix_cache_mb=0)._runner, count_passes(monkeypatch)
    runner.chunk_size = 64
    for seed in range(6):  # Where Ctrl-C strikes depends on the code's lines, so the head may sit out a whole seed.
        rng = random.Random(seed)
        jobs = [(text(rng.randint(1, 100), seed + at), rng.randint(8, 24), kind) for at, kind in enumerate(KINDS)]
        plain = [run_alone(runner, prompt, count, seed, **kind) for prompt, count, kind in jobs]
        arrivals = [
            (rng.randrange(20), request_of(runner, prompt, count, seed, NgramDrafter(), **kind))
            for prompt, count, kind in jobs
        ]
        together = run(runner, arrivals, step=with_accidents(rng))
        for (tokens, logits), (plain_tokens, plain_logits) in zip(together, plain, strict=True):
            assert tokens == plain_tokens
            torch.testing.assert_close(logits, plain_logits, rtol=0, atol=0)
    assert len(passes) > 8


def test_the_head_drafts_after_a_reused_prompt(tmp_path):
    checkpoint(tmp_path)
    runner = opened(tmp_path)._runner
    first, _ = run_alone(runner, text(40), 30)
    assert run_alone(runner, text(40), 30, drafter=NoDrafter())[0] == first
    assert runner.decode_steps < 30 + 18


def test_a_head_that_runs_out_of_memory_fails_no_request(tmp_path, monkeypatch):
    checkpoint(tmp_path)
    runner = opened(tmp_path, prefix_cache_mb=0)._runner
    expected, _ = run_alone(runner, text(9), 12)
    monkeypatch.setattr(runner.mtp, "bucket", bucket := mock.Mock(side_effect=MemoryError))
    assert run_alone(runner, text(9), 12, drafter=NoDrafter())[0] == expected and bucket.called


def test_drafts_are_cut_to_the_memory_that_is_free_for_their_states(tmp_path, monkeypatch):
    checkpoint(tmp_path)
    runner, rows = opened(tmp_path, 0.01, 0.01, prefix_cache_mb=0)._runner, []
    runner.draft_costs.record = lambda count, seconds: rows.append(count)
    core = EngineCore(runner)
    core.add(request := request_of(runner, [5], 30, drafter=NoDrafter()))
    core.step()
    monkeypatch.setattr(budget, "available", lambda *_: 2.5 * runner.model.cache_layout.recurrent_bytes)
    while not request.finished:
        core.step()
    assert max(rows) == 1 + 2


def test_the_heads_cache_is_bounded_and_is_freed_with_its_sequence(tmp_path, monkeypatch):
    checkpoint(tmp_path)
    monkeypatch.setattr(mtp_cache, "MAX_CONTEXT_PAGES", 2)
    runner, memory = opened(tmp_path, prefix_cache_mb=0)._runner, Memory(monkeypatch)
    core, pages = EngineCore(runner), weakref.WeakSet()
    core.add(request := request_of(runner, [5], 300, drafter=NoDrafter()))
    with without_cycle_collection():
        while not request.finished:
            core.step()
            pages.update(request.sequences[0].cache.mtp._pages)
            assert len(pages) <= 2
        assert not memory.used
    assert runner.decode_steps < 150
