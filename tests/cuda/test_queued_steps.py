"""On CUDA the scheduler launches a step before it has read the last one's tokens. No caller can tell."""

import gc
import weakref
from functools import partial

import pytest
import torch

from inference.engine.scheduler import Scheduler
from inference.engine.sequence import Guess
from inference.engine.work import Work
from inference.ops.plan.sample import Sampling

from .. import tiny
from ..engine import test_scheduler
from ..engine.test_scheduler import request_of, run
from .conftest import once

pytestmark = once
runner_of = partial(test_scheduler.runner_of, options={"hidden_size": 48, "intermediate_size": 72})


@pytest.fixture
def log(monkeypatch):
    """An "r" for each step that is launched, and a "w" for each wait."""
    events = []
    for name in "run", "wait":
        real = getattr(Work, name)
        monkeypatch.setattr(Work, name, lambda *args, real=real, name=name: events.append(name[0]) or real(*args))
    return events


def test_each_step_is_launched_before_the_last_is_read_and_none_past_the_end(cuda, log):
    runner = runner_of(device=cuda)
    run(runner, [(0, request_of(runner, [4, 5, 6], 5))])
    assert "".join(log) == "rw" + "rrw" + "rw" * 2 + "w"


def test_tokens_are_those_of_waiting_for_each_step(cuda):
    runner = runner_of(device=cuda)

    def serve(ends=frozenset()):
        """They cross a page, lose their bans, end at different steps, and are joined and left by others."""
        banning = {"sampling": Sampling(1.0, top_k=2, banned=tuple(range(3, 14))), "banned_for": 4}
        jobs = [(range(3, 61), 14, {}), ([7], 20, {"sampling": Sampling(1.5)}), ([9, 8], 9, banning), ([5], 30, {})]
        requests = [request_of(runner, prompt, count, 1, ends=ends, **rules) for prompt, count, rules in jobs]
        results = run(runner, list(zip((0, 0, 6, 3), requests, strict=True)), [(9, requests[3])])
        return [tokens for tokens, _ in results[:3]]

    queued = serve()
    ends = frozenset({queued[1][8]})
    ended, runner.queues_steps = serve(ends), False
    assert (queued, ended) == (serve(), serve(ends)) and len(ended[1]) < len(queued[1])


def test_an_end_token_frees_the_pages_of_the_step_after_it(cuda, log):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 9, sampling=Sampling(2.0)))])
    scheduler = Scheduler(runner)
    scheduler.add(request := request_of(runner, [4], 9, sampling=Sampling(2.0), ends=frozenset({tokens[4]})))
    log.clear()
    scheduler.step()
    page = weakref.ref(request.sequences[0].pages[0])
    gc.disable()
    try:
        while scheduler.step():
            pass
        assert page() is None
    finally:
        gc.enable()
    assert request.sequences[0].tokens == tokens[:5] and log.count("r") == log.count("w") == 5


def test_drafts_resume_after_queued_steps(cuda):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 20))])

    class Late:
        def propose(self, sequence, most):
            return [Guess(token, 1.0) for token in tokens[len(sequence.tokens) :][:most] if sequence.made > 3]

    before = runner.decode_steps
    assert run(runner, [(0, request_of(runner, [4], 20, drafter=Late()))])[0][0] == tokens
    assert runner.decode_steps - before == 6


def test_another_scheduler_between_two_steps_changes_nothing(cuda):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 8, sampling=Sampling(2.0)))])
    scheduler = Scheduler(runner)
    scheduler.add(request := request_of(runner, [4], 8, sampling=Sampling(2.0)))
    while scheduler.step():
        run(runner, [(0, request_of(runner, [9], 2))])
    assert request.sequences[0].tokens == tokens


def test_no_step_is_queued_past_the_last_position(cuda):
    stock, engine = tiny.pair("gpt2", cuda)
    ids = torch.randint(3, tiny.VOCABULARY, (1, stock.config.n_positions - 4), device=cuda)
    runner = engine._runner
    scheduler = Scheduler(runner)
    scheduler.add(request := request_of(runner, ids[0].tolist(), 9))
    before = runner.decode_steps
    while scheduler.step():
        pass
    assert "position is out of range" in str(request.error) and runner.decode_steps - before == 5
    assert request.sequences[0].tokens == stock.generate(ids, max_new_tokens=5, eos_token_id=None)[0].tolist()


def test_a_token_that_the_embedding_lacks_is_an_error_though_its_step_has_run(cuda):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 20, sampling=Sampling(2.0)))])
    place = tokens.index(max(tokens[:-1]))
    runner.model.vocabulary = tokens[place]
    scheduler = Scheduler(runner)
    scheduler.add(request := request_of(runner, [4], 20, sampling=Sampling(2.0)))
    while scheduler.step():
        pass
    assert "input_ids is out of range" in str(request.error) and request.sequences[0].tokens == tokens[: place + 1]
