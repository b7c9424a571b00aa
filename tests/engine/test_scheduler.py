"""A sequence's results do not depend on what else shares its steps."""

import gc
import random
import weakref
from contextlib import contextmanager

import pytest
import torch

from inference import init_inference
from inference.engine.scheduler import Scheduler
from inference.engine.sequence import Guess, Request, Rules, Sequence
from inference.engine.step_costs import StepCosts
from inference.ops.plan.sample import Sampling
from inference.system import budget

from .. import tiny
from ..conftest import ISAS, select_backend
from ..ops.exact import threads

WIDE = {"hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 1024}


def runner_of(family="llama", device="cpu", chunk=64, options=(), **config):
    model = tiny.model(family, **WIDE | dict(options)).to(device)
    runner = init_inference(model, **{"prefix_cache_mb": 0, "self_check": False, "calibrate": False} | config)._runner
    runner.chunk, runner.step_costs = chunk, StepCosts(0.01)
    return runner


def request_of(runner, prompt, new_tokens, seed=0, drafter=None, **rules):
    return Request([Sequence(list(prompt), Rules(new_tokens, **rules), seed, 0, drafter)], runner.layout(seen=False))


class Flawed:
    """Drafts the right tokens, with random mistakes."""

    def __init__(self, tokens, rng):
        self._tokens, self._rng = tokens, rng

    def propose(self, sequence, most):
        draft = self._tokens[len(sequence.tokens) :][: self._rng.randint(0, most)]
        return [Guess(token if self._rng.random() < 0.8 else 3, 1.0) for token in draft]


def run(runner, arrivals, cancels=()):
    """`arrivals` and `cancels` are pairs of a step and a request. Gives each request's tokens and logits."""
    scheduler, logits, step = Scheduler(runner), {request: [] for _, request in arrivals}, 0
    while scheduler.requests or step <= max(at for at, _ in arrivals):
        for act, pairs in (scheduler.add, arrivals), (scheduler.cancel, cancels):
            for request in (request for at, request in pairs if at == step):
                act(request)
        scheduler.step()
        for request in logits:
            (sequence,) = request.sequences
            assert request.error is None
            while sequence.logits:
                logits[request].append(sequence.logits[0])
                sequence.append(int(sequence.logits[0].argmax()))
        step += 1
    return [(request.sequences[0].tokens, seen) for request, seen in logits.items()]


def check_schedule(runner, seed, longest=150, exact=True):
    rng = random.Random(seed)
    kinds = [{"from_logits": True}, {}, {"from_logits": True}, {"sampling": Sampling(0.9, top_k=20)}] * 2
    lengths = [longest, 1, *(rng.randint(2, 70) for _ in kinds[2:])]
    jobs = [([rng.randrange(3, tiny.VOCABULARY) for _ in range(length)], rng.randint(3, 16)) for length in lengths]
    alone = [
        run(runner, [(0, request_of(runner, *job, seed, **kind))])[0] for job, kind in zip(jobs, kinds, strict=True)
    ]
    arrivals = [
        (rng.randrange(20), request_of(runner, *job, seed, Flawed(tokens, rng), **kind))
        for job, kind, (tokens, _) in zip(jobs, kinds, alone, strict=True)
    ]
    quitter = request_of(runner, [5] * 40, 30)
    together = run(runner, [*arrivals, (2, quitter)], [(rng.randint(3, 12), quitter)])
    drafted = run(runner, [(0, request_of(runner, *jobs[0], seed, Flawed(alone[0][0], rng), **kinds[0]))])
    for (tokens, logits), (expected_tokens, expected) in zip(drafted + together, alone[:1] + alone, strict=False):
        assert tokens == expected_tokens
        torch.testing.assert_close(logits, expected, rtol=0, atol=0 if exact else 1e-4)


FORMATS = {name: {"dtype": name} for name in ("fp32", "fp16", "bf16", "int8", "int4")}
FORMATS["int8 cache"] = {"dtype": "int8", "kv_dtype": "int8"}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", FORMATS)
def test_random_schedules_give_the_same_bits(name, isa, monkeypatch):
    runner = runner_of(device=select_backend(isa, monkeypatch), **FORMATS[name])
    for seed in range(3):
        with threads(1 + seed % 2):
            check_schedule(runner, seed)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gpt2", "bf16"), ("mistral", "int8"), ("bloom", "fp32"), ("gemma2", "fp16"), ("qwen2_moe", "int8")],
)
def test_so_do_other_families(family, dtype):
    check_schedule(runner_of(family, dtype=dtype, options={"n_head": 4} if family == "bloom" else {}), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_so_do_many_schedules_with_long_prompts_and_whole_chunks(name):
    runner = runner_of(chunk=512, **FORMATS[name])
    for seed in range(30):
        with threads(1 + seed % 3):
            check_schedule(runner, seed, longest=900)


def test_every_back_end_gives_the_same_tokens(device):
    check_schedule(runner_of(device=device, options={"hidden_size": 48, "intermediate_size": 72}), 0, 70, exact=False)


def test_a_short_request_overtakes_a_long_prompt():
    runner = runner_of()
    scheduler, long, short = Scheduler(runner), request_of(runner, [4] * 1000, 1), request_of(runner, [5] * 6, 3)
    scheduler.add(long)
    scheduler.step()
    scheduler.add(short)
    for _ in range(3):
        scheduler.step()
    assert short.done and runner.chunk < long.sequences[0].cached < 2 * runner.chunk


def test_short_requests_do_not_starve_a_long_prompt():
    runner = runner_of()
    scheduler, long = Scheduler(runner), request_of(runner, [4] * 100, 1)
    scheduler.add(long)
    for _ in range(40):
        scheduler.add(request_of(runner, [5] * 9, 1))
        scheduler.step()
    assert long.done


def test_a_lone_chunk_gives_way_to_an_arrival_and_loses_nothing():
    runner = runner_of()
    prompt = list(range(3, 90))
    ((expected, _),) = run(runner, [(0, request_of(runner, prompt, 4))])
    scheduler, request = Scheduler(runner), request_of(runner, prompt, 4)
    scheduler.add(request)
    scheduler.step(lambda: True)
    assert request.sequences[0].cached == 0
    while scheduler.step(lambda: True):
        pass
    assert request.sequences[0].tokens == expected


def test_what_does_not_fit_waits_and_what_never_can_is_refused(monkeypatch):
    runner = runner_of()
    requests = [request_of(runner, [4 + index] * 100, 20) for index in range(4)]
    huge, scheduler, most = request_of(runner, [4] * 900, 1), Scheduler(runner), 0

    def pages():
        return sum(len(request.sequences[0].pages) for request in requests)

    monkeypatch.setattr(budget, "available", lambda wanted, device: (5 - pages()) * huge.layout.nbytes)
    for request in huge, *requests:
        scheduler.add(request)
    while scheduler.step():
        most = max(most, pages())
    assert isinstance(huge.error, MemoryError) and "The KV cache" in str(huge.error)
    assert most == 4 and all(request.done and request.sequences[0].made == 20 for request in requests)


def test_a_cancelled_request_frees_its_pages_at_once():
    runner = runner_of()
    scheduler, requests = Scheduler(runner), [request_of(runner, [4, 5, 6], 50) for _ in range(2)]
    for request in requests:
        scheduler.add(request)
    scheduler.step()
    page = weakref.ref(requests[0].sequences[0].pages[0])
    gc.disable()
    try:
        scheduler.cancel(requests[0])
        assert page() is None
    finally:
        gc.enable()
    assert scheduler.requests == requests[1:]


def test_a_request_that_is_cancelled_during_its_step_leaves_no_prefix_without_pages():
    runner = runner_of(prefix_cache_mb=10)
    scheduler, request = Scheduler(runner), request_of(runner, range(3, 100), 3)

    @contextmanager
    def meanwhile():
        scheduler.cancel(request)
        runner.prefixes.clear()
        yield

    scheduler.add(request)
    scheduler.step()
    scheduler.step(unlocked=meanwhile())
    assert runner.prefixes.find(request_of(runner, range(3, 100), 3).sequences[0]) == ((), 0)
