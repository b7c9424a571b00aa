"""A sequence's results do not depend on what else shares its steps, or on what happens to it on the way."""

import random
from contextlib import suppress
from itertools import count

import pytest
import torch

from inference.engine.request import DraftToken, TokenMask
from inference.ops.plan.sample_batch import LogitBias

from .. import tiny
from ..conftest import ISAS, select_backend
from ..ops.exact import threads
from .running import HYBRIDS, interrupting, request_of, run, run_alone, runner_of


class FlawedDrafter:
    """Drafts the right tokens, with random mistakes."""

    def __init__(self, tokens, rng):
        self._tokens, self._rng = tokens, rng

    def propose(self, sequence, max_tokens):
        draft = self._tokens[len(sequence.tokens) :][: self._rng.randint(0, max_tokens)]
        return [DraftToken(token if self._rng.random() < 0.8 else 3, 1.0) for token in draft]


class AlternateParity(TokenMask):
    def fill(self, generated_ids, out):
        out[:] = 0x55555555 if not generated_ids or generated_ids[-1] % 2 else ~0x55555555


def with_accidents(rng):
    """Return a step that sometimes preempts a request first, and sometimes meets Ctrl-C at a random line."""

    def step(core):
        if core.scheduler.requests and rng.random() < 0.1:
            core.preempt(rng.choice(core.scheduler.requests))
        if rng.random() > 0.08:
            return core.step()
        lines, fatal = count(), rng.randrange(900)
        with suppress(KeyboardInterrupt), interrupting(lambda place: next(lines) == fatal):
            core.step()

    return step


KINDS = [
    {"return_logits": True},
    {},
    {"return_logits": True},
    {"temperature": 0.9, "top_k": 20},
    {"return_logits": True},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 3},
    {"temperature": 1.0, "new_token_mask": lambda prompt: AlternateParity(), "logit_bias": LogitBias({4: 2.0})},
    {"stop_token_ids": frozenset(range(0, 101, 3)), "min_new_tokens": 3, "logprobs": 0},
]


def check_schedule(runner, seed, longest=150, exact=True):
    rng = random.Random(seed)
    lengths = [longest, 1, *(rng.randint(2, 70) for _ in KINDS[2:])]
    jobs = [([rng.randrange(3, tiny.VOCABULARY) for _ in range(length)], rng.randint(3, 16)) for length in lengths]
    lone_requests = [request_of(runner, *job, seed, **kind) for job, kind in zip(jobs, KINDS, strict=True)]
    alone = [run(runner, [(0, request)])[0] for request in lone_requests]
    arrivals = [
        (rng.randrange(20), request_of(runner, *job, seed, FlawedDrafter(tokens, rng), **kind))
        for job, kind, (tokens, _) in zip(jobs, KINDS, alone, strict=True)
    ]
    quitter = request_of(runner, [5] * 40, 30)
    together = run(runner, [*arrivals, (2, quitter)], [(rng.randint(3, 12), quitter)], with_accidents(rng))
    drafted = run_alone(runner, *jobs[0], seed, FlawedDrafter(alone[0][0], rng), **KINDS[0])
    for (tokens, logits), (expected_tokens, expected) in zip([drafted, *together], alone[:1] + alone, strict=False):
        assert tokens == expected_tokens
        torch.testing.assert_close(logits, expected, rtol=0, atol=0 if exact else 1e-4)
    if exact:
        assert [request.take_outputs() for _, request in arrivals] == [
            request.take_outputs() for request in lone_requests
        ]


FORMATS = {name: {"dtype": name} for name in ("fp32", "fp16", "bf16", "int8", "int4")}
FORMATS["int8 cache"] = {"dtype": "int8", "kv_dtype": "int8"}
FAMILIES = {"llama": {}, "gemma2": {"sliding_window": 20}, **HYBRIDS}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", FORMATS)
def test_random_schedules_give_the_same_bits(name, isa, monkeypatch):
    device = select_backend(isa, monkeypatch)
    # Recurrent ops compute in fp32 whatever the format.
    for seed, (family, options) in enumerate(list(FAMILIES.items())[: None if name == "fp32" else 3]):
        with threads(1 + seed % 2):
            check_schedule(runner_of(family, device, options=options, **FORMATS[name]), seed)


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", "bf16"), ("mistral", "int8"), ("bloom", "fp32"), ("qwen2_moe", "int8")]
)
def test_random_schedules_give_the_same_bits_in_other_families(family, dtype):
    check_schedule(runner_of(family, dtype=dtype, options={"n_head": 4} if family == "bloom" else {}), 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_schedules_give_the_same_tokens_with_the_prefix_cache_on(family):
    runner = runner_of(family, options=FAMILIES[family], prefix_cache_mb=2)
    for seed in range(4):
        check_schedule(runner, seed, exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_many_schedules_with_long_prompts_and_whole_chunks_give_the_same_bits(name):
    runners = [
        runner_of(family, chunk_size=512, options=options, **FORMATS[name]) for family, options in FAMILIES.items()
    ]
    for seed in range(30):
        with threads(1 + seed // 10):
            check_schedule(runners[seed % len(runners)], seed, longest=900)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2"])
def test_every_back_end_gives_the_same_tokens(family, device):
    options = FAMILIES[family] | {"hidden_size": 48, "intermediate_size": 72}
    check_schedule(runner_of(family, device, options=options), 0, 90, exact=False)
