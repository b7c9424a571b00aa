"""On CUDA the scheduler launches a step before it has read the last one's tokens. No caller can tell."""

from functools import partial

import pytest
import torch

from inference.engine.batch import ScheduledBatch
from inference.engine.core import EngineCore
from inference.engine.request import DraftToken

from .. import tiny
from ..engine import running
from ..engine.running import HYBRID, Memory, request_of, run, without_cycle_collection
from .conftest import once

pytestmark = once
runner_of = partial(running.runner_of, options={"hidden_size": 48, "intermediate_size": 72})


@pytest.fixture
def log(monkeypatch):
    """Return a list that records an "r" for each step that is launched, and a "w" for each wait."""
    events = []
    for name in "run", "wait":
        real = getattr(ScheduledBatch, name)
        monkeypatch.setattr(
            ScheduledBatch, name, lambda *args, real=real, name=name: events.append(name[0]) or real(*args)
        )
    return events


def test_each_step_is_launched_before_the_last_is_read_and_none_past_the_end(cuda, log):
    runner = runner_of(device=cuda)
    run(runner, [(0, request_of(runner, [4, 5, 6], 5))])
    assert "".join(log) == "rw" + "rrw" + "rw" * 2 + "w"


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("lfm2", HYBRID), ("mistral", {})])
def test_queued_steps_give_the_same_tokens_as_synchronous_steps(cuda, family, options):
    runner = runner_of(family, cuda, options={"hidden_size": 48, "intermediate_size": 72} | options)

    def serve(ends=frozenset()):
        """Run requests that cross a page, outlast their bans, end at different steps, and see others join and leave."""
        banning = {"temperature": 1.0, "top_k": 2, "min_new_tokens": 4}
        penalized = {"repetition_penalty": 3.0, "frequency_penalty": 2.0, "logprobs": 2}
        jobs = [(range(3, 61), 14, penalized), ([7], 20, {"temperature": 1.5}), ([9, 8], 9, banning), ([5], 30, {})]
        requests = [request_of(runner, prompt, count, 1, stop_token_ids=ends, **rules) for prompt, count, rules in jobs]
        results = run(runner, list(zip((0, 0, 6, 3), requests, strict=True)), [(9, requests[3])])
        return [tokens for tokens, _ in results[:3]], [step.logprobs.top_ids for step in requests[0].take_outputs()]

    queued = serve()
    ends = frozenset({queued[0][1][8]})
    ended, runner.launches_ahead = serve(ends), False
    assert (queued, ended) == (serve(), serve(ends)) and len(ended[0][1]) < len(queued[0][1])


def test_an_end_token_frees_the_pages_of_the_step_after_it(cuda, log, monkeypatch):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 9, temperature=2.0))])
    core = EngineCore(runner)
    core.add(request := request_of(runner, [4], 9, temperature=2.0, stop_token_ids=frozenset({tokens[4]})))
    log.clear()
    memory = Memory(monkeypatch)
    with without_cycle_collection():
        while core.step():
            pass
        assert memory.peak and not memory.used
    assert request.sequences[0].tokens == tokens[:5] and log.count("r") == log.count("w") == 5


def test_drafts_resume_after_queued_steps(cuda):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 20))])

    class LateDrafter:
        def propose(self, sequence, max_tokens):
            return [
                DraftToken(token, 1.0)
                for token in tokens[len(sequence.tokens) :][:max_tokens]
                if sequence.num_generated > 3
            ]

    before = runner.decode_steps
    assert run(runner, [(0, request_of(runner, [4], 20, drafter=LateDrafter()))])[0][0] == tokens
    assert runner.decode_steps - before == 6


def test_another_scheduler_between_two_steps_changes_nothing(cuda):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 8, temperature=2.0))])
    core = EngineCore(runner)
    core.add(request := request_of(runner, [4], 8, temperature=2.0))
    while core.step():
        run(runner, [(0, request_of(runner, [9], 2))])
    assert request.sequences[0].tokens == tokens


def test_no_step_is_queued_past_the_last_position(cuda):
    stock, engine = tiny.pair("gpt2", cuda)
    ids = torch.randint(3, tiny.VOCABULARY, (1, stock.config.n_positions - 4), device=cuda)
    runner = engine._runner
    core = EngineCore(runner)
    core.add(request := request_of(runner, ids[0].tolist(), 9))
    before = runner.decode_steps
    while core.step():
        pass
    assert "position is out of range" in str(request.error) and runner.decode_steps - before == 5
    assert request.sequences[0].tokens == stock.generate(ids, max_new_tokens=5, eos_token_id=None)[0].tolist()


def test_a_token_that_the_embedding_lacks_is_an_error_though_its_step_has_run(cuda):
    runner = runner_of(device=cuda)
    ((tokens, _),) = run(runner, [(0, request_of(runner, [4], 20, temperature=2.0))])
    index = tokens.index(max(tokens[:-1]))
    runner.model.vocabulary = tokens[index]
    core = EngineCore(runner)
    core.add(request := request_of(runner, [4], 20, temperature=2.0))
    while core.step():
        pass
    assert "input_ids is out of range" in str(request.error) and request.sequences[0].tokens == tokens[: index + 1]
