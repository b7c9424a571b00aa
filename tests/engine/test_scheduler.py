"""The scheduling policy: who waits, for how long, and what happens when memory runs out."""

from contextlib import contextmanager

import pytest

from inference.engine.core import EngineCore
from inference.engine.request import Prompt, Request, SamplingParams, Sequence, TokenMask

from .running import HYBRID, Memory, request_of, run, run_alone, runner_of, without_cycle_collection


def core_with(runner, *requests):
    core = EngineCore(runner)
    for request in requests:
        core.add(request)
    return core


def steps_until(core, condition):
    for steps in range(2000):
        if condition():
            return steps
        core.step()
    pytest.fail("It never came true")


def computed(*requests):
    return sum(sequence.num_computed for request in requests for sequence in request.sequences)


def page_bytes(runner):
    return runner.model.internal_cache_layout.paged.page_bytes


def test_a_short_request_overtakes_a_long_prompt():
    runner = runner_of()
    long, short = request_of(runner, [4] * 1000, 1), request_of(runner, [5] * 4, 3)
    core = core_with(runner, long)
    core.step()
    core.add(short)
    assert steps_until(core, lambda: short.finished) == 3
    assert runner.chunk_size < computed(long) < 2 * runner.chunk_size


@pytest.mark.parametrize("keep_cache", [False, True], ids=["one cache dtype", "two cache dtypes"])
def test_a_short_request_overtakes_a_large_batch(keep_cache):
    runner = runner_of(chunk_size=512, dtype="int8")
    sequences = [Sequence(Prompt([3 + row % 90] * 250), SamplingParams(2)) for row in range(128)]
    core = core_with(runner, Request(sequences, runner.model.internal_cache_layout, lockstep=True))
    core.step()
    layout = runner.model.cache_layout if keep_cache else runner.model.internal_cache_layout
    core.add(short := Request([Sequence(Prompt([5] * 9), SamplingParams(1))], layout))
    assert steps_until(core, lambda: short.finished) <= 2


def test_short_requests_do_not_starve_a_long_prompt():
    runner = runner_of()
    core = core_with(runner, long := request_of(runner, [4] * 100, 1))
    for _ in range(25):
        core.add(request_of(runner, [5] * 4, 1))
        core.step()
    assert long.finished


def test_prompts_get_full_chunks_when_nobody_is_decoding():
    runner = runner_of()
    first, second, visitor = (request_of(runner, [4] * length, 2) for length in (900, 900, 3))
    core = core_with(runner, first)
    core.step(lambda: True)
    core.add(visitor)
    steps_until(core, lambda: visitor.finished)
    for newcomers in [], [second]:
        for request in newcomers:
            core.add(request)
        before = computed(first, second)
        core.step()
        assert computed(first, second) - before == runner.chunk_size


@pytest.mark.parametrize("other", ["another cache dtype", "stalled with its logits"])
def test_a_request_that_is_not_decoding_does_not_shorten_the_chunks(other):
    runner = runner_of(dtype="int8")
    if other == "another cache dtype":
        bystander = Request([Sequence(Prompt([5] * 900), SamplingParams(1))], runner.model.cache_layout)
    else:
        bystander = request_of(runner, [5], 9, return_logits=True)
    core = core_with(runner, bystander, long := request_of(runner, [4] * 900, 1))
    for _ in range(6):
        before = computed(bystander, long)
        core.step()
    assert computed(bystander, long) - before == runner.chunk_size


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("lfm2", HYBRID)])
def test_a_chunk_gives_way_to_an_arrival_and_loses_nothing(family, options):
    runner, prompt = runner_of(family, options=options), range(3, 90)
    core = core_with(runner, request := request_of(runner, prompt, 4))
    core.step(lambda: True)
    assert computed(request) == 0
    while core.step(lambda: True):
        pass
    assert request.sequences[0].tokens == run_alone(runner, prompt, 4)[0]


def test_what_does_not_fit_waits_and_what_never_can_is_refused(monkeypatch):
    runner = runner_of()
    memory = Memory(monkeypatch, limit=5 * page_bytes(runner))
    huge, *requests = request_of(runner, [4] * 900, 1), *(request_of(runner, [4 + at] * 100, 20) for at in range(4))
    core = core_with(runner, huge, *requests)
    while core.step():
        pass
    assert isinstance(huge.error, MemoryError) and "The KV cache" in str(huge.error)
    assert memory.peak == 4 * page_bytes(runner)
    assert all(request.finished and request.sequences[0].num_generated == 20 for request in requests)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("lfm2", HYBRID)])
def test_requests_that_outgrow_the_memory_together_are_preempted_and_resumed(family, options, monkeypatch):
    runner = runner_of(family, options=options, max_out_tokens=8)
    jobs = [([4 + at] * 50, 200, at) for at in range(3)]
    expected = [run_alone(runner, *job, temperature=1.0) for job in jobs]
    limit = 5 * page_bytes(runner) + 6 * runner.model.internal_cache_layout.recurrent_bytes
    memory = Memory(monkeypatch, limit)
    assert run(runner, [(0, request_of(runner, *job, temperature=1.0)) for job in jobs]) == expected
    assert memory.peak <= limit


def test_a_request_that_outgrows_all_the_memory_fails_alone(monkeypatch):
    runner = runner_of(max_out_tokens=8)
    Memory(monkeypatch, limit=3 * page_bytes(runner))
    core = core_with(runner, endless := request_of(runner, [4] * 50, 900), other := request_of(runner, [5] * 50, 100))
    steps_until(core, lambda: not core.scheduler.requests)
    assert isinstance(endless.error, MemoryError) and other.finished


def test_a_request_waits_for_a_finished_one_whose_caller_still_reads_its_cache(monkeypatch):
    runner = runner_of()
    Memory(monkeypatch, limit=page_bytes(runner))
    kept = Request([Sequence(Prompt([4]), SamplingParams(2))], runner.model.cache_layout, keep_cache=True)
    core = core_with(runner, kept, waiting := request_of(runner, [5], 2))
    for _ in range(5):
        core.step()
    assert kept.finished and waiting.waiting and waiting.error is None
    core.abort(kept)
    steps_until(core, lambda: waiting.finished)


def test_a_newcomer_gets_memory_before_the_rest_of_a_large_batch(monkeypatch):
    runner = runner_of()
    Memory(monkeypatch, limit=3 * page_bytes(runner))
    sequences = [Sequence(Prompt([3 + row] * 9), SamplingParams(5)) for row in range(60)]
    core = core_with(runner, Request(sequences, runner.model.internal_cache_layout))
    core.step()
    core.add(newcomer := request_of(runner, [5] * 4, 1))
    assert steps_until(core, lambda: newcomer.finished) <= 2 * 5  # The batch has its turn first.


def test_sequences_with_one_prompt_share_its_memory_again_after_preemption(monkeypatch):
    runner, prompt = runner_of(), Prompt([4] * 260)
    Memory(monkeypatch, limit=9 * page_bytes(runner))
    sequences = [Sequence(prompt, SamplingParams(9, temperature=1.0), seed) for seed in range(4)]
    core = core_with(runner, request := Request(sequences, runner.model.internal_cache_layout, lockstep=True))
    steps_until(core, lambda: sequences[-1].num_generated == 4)
    core.preempt(request)
    steps_until(core, lambda: request.finished)
    for seed, sequence in enumerate(sequences):
        assert sequence.tokens == run_alone(runner, prompt, 9, seed, temperature=1.0)[0]


class BrokenMask(TokenMask):
    def fill(self, generated_ids, out):
        raise ZeroDivisionError


def test_a_token_mask_that_raises_fails_only_its_own_request():
    runner = runner_of()
    broken = request_of(runner, [4], 5, new_token_mask=lambda prompt: BrokenMask())
    other = request_of(runner, [5], 5)
    core = core_with(runner, broken, other)
    steps_until(core, lambda: other.finished)
    assert isinstance(broken.error, ZeroDivisionError) and not broken.take_outputs()


def test_an_aborted_request_frees_its_memory_at_once(monkeypatch):
    runner, memory = runner_of(), Memory(monkeypatch)
    core = core_with(runner, *(requests := [request_of(runner, [4, 5, 6], 50) for _ in range(2)]))
    core.step()
    with without_cycle_collection():
        core.abort(requests[0])
        assert memory.used == page_bytes(runner)
    assert core.scheduler.requests == requests[1:]


def test_a_request_that_is_aborted_during_its_step_leaves_no_prefix_without_pages():
    runner = runner_of(prefix_cache_mb=10)
    core = core_with(runner, request := request_of(runner, range(3, 100), 3))

    @contextmanager
    def meanwhile():
        core.abort(request)
        runner.prefix_cache.clear()
        yield

    core.step()
    core.step(unlocked=meanwhile())
    assert runner.prefix_cache.find(request.sequences[0].cache.namespace, range(3, 99)) == (None, 0)
