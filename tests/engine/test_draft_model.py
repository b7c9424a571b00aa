"""A draft model inside the scheduler: what it guesses, what it reads, and what it leaves behind."""

import copy
import random
from unittest import mock

import pytest
import torch

from inference import init_inference
from inference.engine import draft_model
from inference.engine.core import EngineCore
from inference.engine.draft_costs import DraftCosts
from inference.engine.draft_passes import DraftPasses
from inference.engine.learned_drafter import PROBE_SHARE
from inference.engine.speculative import NgramDrafter

from .. import tiny
from .running import HYBRIDS, WIDE, Memory, request_of, run, run_alone, without_cycle_collection
from .test_mtp import NoDrafter, text
from .test_schedules import KINDS, with_accidents

FAMILIES = {"llama": {}, "opt": {"word_embed_proj_dim": 128}, "gemma3_text": {"sliding_window": 20}, **HYBRIDS}


def drafting(family="llama", device="cpu", noise=0.0, row_cost=0.01, pass_cost=0.01, options=(), **config):
    """Return a runner with fixed costs, and its stock draft model: the same model, with this much noise."""
    stock = tiny.model(family, **WIDE | FAMILIES.get(family, {}) | dict(options))
    draft = copy.deepcopy(stock).requires_grad_(False)
    for weight in draft.parameters():
        weight *= 1 + noise * torch.randn_like(weight)
    config = {"prefix_cache_mb": 0, "self_check": False, "device": device} | config
    runner = init_inference(stock, draft_model=init_inference(copy.deepcopy(draft), **config), **config)._runner
    runner.draft_costs = DraftCosts(row_cost)
    runner.draft_costs.pass_cost = lambda rows: pass_cost
    return runner, draft


@pytest.fixture
def guesses(monkeypatch):
    """Collect each guess: the tokens that the draft model saw, how many of them it had to read, and its own."""
    seen, guess, read, unread = [], DraftPasses.guess, DraftPasses.read, {}

    def reading(passes, context):
        unread[context] = context.num_unread
        read(passes, context)

    def guessing(passes, guessers, *costs):
        counts = {guesser.context: unread.pop(guesser.context, guesser.context.num_unread) for guesser in guessers}
        guess(passes, guessers, *costs)
        seen.extend((context.tokens.copy(), count, context.guess) for context, count in counts.items())

    monkeypatch.setattr(DraftPasses, "read", reading)
    monkeypatch.setattr(DraftPasses, "guess", guessing)
    return seen


def check_guesses(runner, draft, guesses):
    prompts = [text(length, length) for length in (1, 9, 60)]
    run(runner, [(at, request_of(runner, prompt, 20, drafter=NoDrafter())) for at, prompt in enumerate(prompts)])
    assert len(guesses) > 6 and max(len(guess) for _, _, guess in guesses) > 2
    assert all(count <= 2 for tokens, count, _ in guesses if len(tokens) in range(22, 50))  # Right guesses stay cached.
    for tokens, _, guess in guesses:
        logits = draft(torch.tensor([tokens + guess[:-1]])).logits[0, len(tokens) - 1 :]
        torch.testing.assert_close(logits[range(len(guess)), guess], logits.amax(1), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_native_loop_guesses_what_the_stock_draft_model_would(family, guesses):
    runner, draft = drafting(family, noise=0.05)
    with mock.patch.object(DraftPasses, "_loop_in_python", pytest.fail):
        check_guesses(runner, draft, guesses)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_so_does_every_back_end(family, device, guesses):
    check_guesses(*drafting(family, device, noise=0.05), guesses)


@pytest.mark.parametrize("fallback", ["False", "sample"])
def test_a_draft_model_samples_with_the_models_random_numbers(fallback, guesses, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", fallback)
    runner, _ = drafting()
    tokens, _ = run_alone(runner, [5], 60, seed=3, drafter=NoDrafter(), temperature=2.0)
    assert runner.decode_steps < 30
    assert all(seen + guess == tokens[: len(seen) + len(guess)] for seen, _, guess in guesses)


def test_the_native_loop_stops_when_the_draft_model_is_unsure(guesses):
    lengths = []
    for scale in 0.01, 100:  # The most likely tokens are the same.
        runner, _ = drafting(row_cost=0.02, pass_cost=0.05)
        runner.draft_model = runner.draft_model._replace(runner=scaled(scale))
        run_alone(runner, [5], 12, drafter=NoDrafter())
        lengths.append(len(guesses[0][2]))
        guesses.clear()
    assert lengths[0] <= 2 and lengths[1] == 8


def test_a_guess_ends_at_a_stop_token_and_a_very_short_answer_has_none(guesses):
    runner, _ = drafting()
    tokens, _ = run_alone(runner, [5], 9, temperature=9.0)
    for length, expected in (3, []), (5, [tokens[4:6]]):
        stop = {"stop_token_ids": frozenset([tokens[length]]), "temperature": 9.0}
        assert run_alone(runner, [5], 30, drafter=NoDrafter(), **stop)[0] == tokens[: 1 + length]
        assert [guess for _, _, guess in guesses] == expected


def scaled(scale):
    model = tiny.model("llama", **WIDE).requires_grad_(False)
    model.model.norm.weight *= scale
    return init_inference(model, self_check=False)._runner


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_random_schedules_with_a_draft_model_give_the_bits_of_plain_decoding(family, guesses):
    runner, _ = drafting(family, noise=0.05)
    runner.chunk_size = runner.draft_model.runner.chunk_size = 64
    for seed in range(4):
        rng = random.Random(seed)
        kinds = enumerate(KINDS[seed % 2 :: 2])
        jobs = [(text(rng.randint(1, 100), seed + at), rng.randint(20, 50), kind) for at, kind in kinds]
        plain = [run_alone(runner, prompt, count, seed, **kind) for prompt, count, kind in jobs]
        arrivals = [
            (
                rng.randrange(20),
                request_of(runner, prompt, count, seed, rng.choice([NgramDrafter, NoDrafter])(), **kind),
            )
            for prompt, count, kind in jobs
        ]
        quitter = request_of(runner, [5] * 40, 300, drafter=NoDrafter())
        together = run(runner, [*arrivals, (0, quitter)], [(6, quitter)], with_accidents(rng))
        for (tokens, logits), (plain_tokens, plain_logits) in zip(together, plain, strict=False):
            assert tokens == plain_tokens
            torch.testing.assert_close(logits, plain_logits, rtol=0, atol=0)
    assert len(guesses) > 20


def test_a_short_answer_reads_little_of_a_long_prompt_and_a_long_one_reads_it_all(guesses):
    runner, _ = drafting("mistral", pass_cost=0.1)  # With its window of 4, the end of the prompt is enough.
    prompt = text(600)
    tokens, _ = run_alone(runner, prompt, 8, drafter=NoDrafter())
    assert 0 < sum(count for _, count, _ in guesses) < 200
    assert guesses[0][0][:4] == prompt[:4] and guesses[0][0][-60:] == tokens[543:603]  # After three new tokens.
    tokens, _ = run_alone(runner, prompt, 300, drafter=NoDrafter())
    assert guesses[-1][0] == tokens[: len(guesses[-1][0])] and len(guesses[-1][0]) > 850


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_next_turn_reuses_the_draft_models_cache_unless_its_salt_differs(family, guesses):
    runner, _ = drafting(family, prefix_cache_mb=64)
    tokens, _ = run_alone(runner, text(100), 30, drafter=NoDrafter())
    for salt in "", "other":
        guesses.clear()
        request = request_of(runner, tokens + text(5), 9, drafter=NoDrafter())
        object.__setattr__(request.sequences[0].prompt, "cache_salt", salt)
        run(runner, [(0, request)])
        assert guesses[0][1] == len(guesses[0][0]) if salt else guesses[0][1] < 20


@pytest.mark.parametrize("settings", [{"noise": 10.0, "pass_cost": 0.1}, {"row_cost": 1.0, "pass_cost": 0.1}], ids=str)
def test_a_draft_model_that_does_not_pay_is_only_probed(settings, guesses):
    runner, _ = drafting(**settings)
    run_alone(runner, text(50), 900, drafter=NoDrafter())
    late = [(count, guess) for tokens, count, guess in guesses if len(tokens) > 150 or count > 60]
    assert 0 < sum(count / 8 + len(guess) for count, guess in late) * 0.1 < 1.5 * PROBE_SHARE * 900


def test_a_draft_models_cache_is_bounded_and_is_freed_with_its_sequence(guesses, monkeypatch):
    monkeypatch.setattr(draft_model, "MAX_CONTEXT", 128)
    (runner, _), memory = drafting(), Memory(monkeypatch)
    core = EngineCore(runner)
    core.add(request := request_of(runner, [5], 400, drafter=NoDrafter()))
    with without_cycle_collection():
        while request.sequences[0].num_generated < 380:
            core.step()
        core.abort(request)
        assert memory.used == 0
    assert max(len(tokens) + len(guess) for tokens, _, guess in guesses) <= 128 < sum(count for _, count, _ in guesses)


def test_a_draft_model_takes_only_the_memory_that_is_left(guesses, monkeypatch):
    runner, _ = drafting()
    expected, _ = run_alone(runner, text(9), 40)
    memory = Memory(monkeypatch, limit := 2 * runner.model.internal_cache_layout.paged.page_bytes)
    assert run_alone(runner, text(9), 40, drafter=NoDrafter())[0] == expected
    assert memory.peak <= limit and not guesses


def test_a_draft_model_gives_its_memory_to_a_request_that_needs_it(guesses, monkeypatch):
    runner, _ = drafting()
    Memory(monkeypatch, 10 * runner.model.internal_cache_layout.paged.page_bytes)  # Two requests of 309 tokens.
    core, (first, second) = EngineCore(runner), (request_of(runner, text(9), 300, drafter=NoDrafter()) for _ in "ab")
    core.add(first)
    while first.sequences[0].num_generated < 30:
        core.step()
    assert guesses
    core.add(second)
    while not second.sequences[0].num_generated:
        core.step()
    assert first.sequences[0].num_generated < 50
