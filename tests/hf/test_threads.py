"""Threads that share a model share its steps, and nothing else."""

import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import pytest
import torch
import transformers

from inference.cache.paged import Page
from inference.engine import shared
from inference.engine.batch import ScheduledBatch
from inference.engine.request import Request, SamplingParams
from inference.engine.runner import Runner
from inference.engine.shared import SharedEngine

from .. import tiny
from ..engine.running import Memory, interrupting
from .compare import assert_same, cache_of, ids
from .test_generate import ENDS, SCORES, Collector, StopAtMultiple


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(call) for call in calls]


def hold_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture
def gathered(monkeypatch):
    """`gathered(engine, n)` holds the first step until n callers have come. It gives the requests in each step."""

    def install(engine, callers):
        steps, run = [], ScheduledBatch.run

        def held(work, *args):
            if not steps:
                hold_until(lambda: len(engine.module.generate.engine._handles) == callers)
            steps.append(len(set(work.requests.values())))
            run(work, *args)

        monkeypatch.setattr(ScheduledBatch, "run", held)
        return steps

    return install


def test_each_caller_keeps_its_own_settings(device, gathered):
    stock, engine = tiny.pair("llama", device)
    requests = [
        {"input_ids": ids(1, 30), "max_new_tokens": 25, "min_new_tokens": 25},
        {"input_ids": ids(1, 1), "max_new_tokens": 2},
        tiny.padded([2, 5, 9], "left") | ENDS | {"max_new_tokens": 20},
        {"input_ids": ids(1, 7), "max_new_tokens": 12, "repetition_penalty": 1.5, **SCORES},
        {"input_ids": ids(2, 4), "max_new_tokens": 9, "num_beams": 3, **SCORES},
        {"input_ids": ids(1, 5), "max_new_tokens": 15, "stopping_criteria": [StopAtMultiple()]},
        {"input_ids": ids(1, 3), "max_new_tokens": 15, "do_sample": True, "top_k": 1, "temperature": 5.0},
    ]
    hot = {
        "input_ids": requests[-1]["input_ids"],
        "max_new_tokens": 20,
        "min_new_tokens": 20,
        "do_sample": True,
        "top_k": 2,
    }
    steps = gathered(engine, 8)
    *futures, sampled = at_once(*(partial(engine.generate, **each) for each in [*requests, hot | {"temperature": 9.0}]))
    for future, request in zip(futures, requests, strict=True):
        assert_same(future.result(), stock.generate(**request))
    logits = stock(tokens := sampled.result()).logits[0, 2:-1].index_fill(1, torch.tensor([2]), -torch.inf)
    assert set((logits > logits.gather(1, tokens[0, 3:, None])).sum(1).tolist()) == {0, 1}
    assert max(steps) >= 6


def test_a_streamer_that_raises_ends_only_its_own_request(gathered, monkeypatch):
    class Fails(Collector):
        def put(self, value):
            super().put(value)
            if len(self.seen) == 3:
                raise ConnectionError("gone")

    stock, engine = tiny.pair("llama", eos_token_id=None)
    pages, make, prompts = weakref.WeakSet(), Page.__init__, ids(3, 1, 6)
    monkeypatch.setattr(Page, "__init__", lambda page, *args: pages.add(page) or make(page, *args))
    gathered(engine, 3)
    streamers = Fails(), Collector(), None
    calls = (
        partial(engine.generate, each, max_new_tokens=40, streamer=s)
        for each, s in zip(prompts, streamers, strict=True)
    )
    failed, *others = at_once(*calls)
    assert isinstance(failed.exception(), ConnectionError)
    for future, prompt in zip(others, prompts[1:], strict=True):
        assert_same(future.result(), stock.generate(prompt, max_new_tokens=40))
    engine._runner.prefix_cache.clear()
    assert not pages


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 2}], ids=str)
def test_a_stalled_streamer_holds_up_nobody(options):
    stock, engine = tiny.pair("llama")
    stalled, released, prompt = threading.Event(), threading.Event(), ids(1, 4)

    class Stalls(Collector):
        def put(self, value):
            if value.dim() == 1:
                stalled.set()
                assert released.wait(60)

    def other():
        assert stalled.wait(60)
        try:
            return engine.generate(prompt, max_new_tokens=9, **options)
        finally:
            released.set()

    for future in at_once(partial(engine.generate, prompt, max_new_tokens=9, streamer=Stalls(), **options), other):
        assert_same(future.result(), stock.generate(prompt, max_new_tokens=9, **options))


def test_a_criterion_may_call_the_same_model():
    stock, engine = tiny.pair("llama")
    prompt, inner = ids(1, 4), []

    def criterion(tokens, scores):
        inner.append((tokens, engine.generate(tokens, max_new_tokens=2)))
        return torch.tensor([False])

    assert_same(
        engine.generate(prompt, max_new_tokens=4, stopping_criteria=[criterion]),
        stock.generate(prompt, max_new_tokens=4),
    )
    assert_same([result for _, result in inner], [stock.generate(tokens, max_new_tokens=2) for tokens, _ in inner])


def test_callers_come_and_go():
    stock, engine = tiny.pair("gpt2")
    options = [
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2},
        {"num_beams": 2},
        {"stopping_criteria": [StopAtMultiple()]},
    ]
    shared = ids(1, 12)
    requests = [
        {"input_ids": torch.cat([shared, ids(1, 1 + at % 9)], 1), "max_new_tokens": 1 + at % 13, **options[at % 4]}
        for at in range(64)
    ]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda request: engine.generate(**request), requests))
    assert_same(results, [stock.generate(**request) for request in requests])


def test_encoder_calls_share_passes(device, monkeypatch):
    stock, engine = tiny.pair("bert", device, transformers.AutoModel)
    sizes, run = [], Runner._run_together

    def held(runner, passes):
        if not sizes:
            hold_until(lambda: len(runner._passes._waiting) == 6)
        sizes.append(len(passes))
        run(runner, passes)

    def call(batch, mode):
        with mode():
            return engine(**batch)

    monkeypatch.setattr(Runner, "_run_together", held)
    batches = [tiny.padded([length, 3], "right") for length in range(4, 10)]
    modes = [torch.inference_mode, torch.no_grad, torch.enable_grad] * 2
    for future, batch in zip(at_once(*map(partial, [call] * 6, batches, modes)), batches, strict=True):
        assert_same(future.result(), stock(**batch))
    assert sizes == [1, 5]


def test_a_row_that_others_ran_to_the_last_position_may_still_be_stopped_before_it():
    stock, engine = tiny.pair("gpt2")
    request = tiny.padded([58, 5], "left") | {"max_new_tokens": 30, "min_new_tokens": 30}

    def criterion(tokens, scores):
        if tokens.shape[1] == 59:  # These steps carry both rows on.
            engine.generate(ids(1, 1), max_new_tokens=20, min_new_tokens=20)
        return torch.tensor([tokens.shape[1] >= 60, tokens.shape[1] >= 75])

    result = engine.generate(**request, stopping_criteria=[criterion])
    assert result.shape == (2, 75) and not result[0, 60:].any()
    assert_same(result[:1, :60], stock.generate(request["input_ids"][:1], max_new_tokens=2, min_new_tokens=2))


def test_a_stalled_processor_is_waited_for_only_once(monkeypatch):
    engine, delays, delay = tiny.pair("llama", eos_token_id=None)[1], [], SharedEngine._delay_before_step
    monkeypatch.setattr(SharedEngine, "_delay_before_step", lambda *args: delays.append(delay(*args)) or delays[-1])

    def stalls(tokens, scores):
        engine.generate(ids(1, 1), max_new_tokens=40)
        return scores

    engine.generate(ids(1, 3), max_new_tokens=1, logits_processor=[stalls])
    assert sum(map(bool, delays)) <= 2


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_ctrl_c_at_any_line_leaves_the_engine_usable_and_bystanders_finish(family):
    stock, engine = tiny.pair(family, eos_token_id=None)
    prompt, bystanders_prompt, seen = ids(1, 12), ids(1, 9), set()
    expected, bystanders_tokens = (stock.generate(tokens, max_new_tokens=4) for tokens in (prompt, bystanders_prompt))
    owner = engine.module.generate

    def is_new(place):
        return place not in seen and not seen.add(place)

    def sweep():
        for _ in range(1000):
            engine._runner.prefix_cache.clear()
            (sequence,) = owner.sequences(bystanders_prompt[0].tolist(), SamplingParams(4), [0])
            result = None
            with owner.engine.submit(Request([sequence], engine._runner.model.internal_cache_layout)) as bystander:
                with suppress(KeyboardInterrupt), interrupting(is_new):
                    result = engine.generate(prompt, max_new_tokens=4)
                bystander.wait_until_finished()
            assert sequence.tokens == bystanders_tokens[0].tolist()
            if result is not None:
                return result
            assert_same(engine.generate(prompt, max_new_tokens=4), expected)

    results = []
    thread = threading.Thread(target=lambda: results.append(sweep()), daemon=True)
    thread.start()
    thread.join(120)
    assert_same(results, [expected])
    assert len(seen) > 200


def test_ctrl_c_in_one_thread_among_several_lets_the_others_finish():
    stock, engine = tiny.pair("lfm2", eos_token_id=None)
    options = [{}, {"num_beams": 2}, {"no_repeat_ngram_size": 2}]
    requests = [{"input_ids": ids(1, 9), "max_new_tokens": 20, **options[at % 3]} for at in range(30)]
    done, rng, interrupts = threading.Event(), random.Random(0), []

    def keep_being_interrupted():
        while not done.is_set():
            lines, fatal = count(), rng.randrange(40, 2500)
            try:
                with interrupting(lambda place: next(lines) == fatal):  # noqa: B023
                    engine.generate(requests[0]["input_ids"], max_new_tokens=40)
            except KeyboardInterrupt:
                interrupts.append(fatal)

    with ThreadPoolExecutor(4) as pool:
        victim = pool.submit(keep_being_interrupted)
        try:
            results = list(pool.map(lambda request: engine.generate(**request), requests))
        finally:
            done.set()
    victim.result()
    assert_same(results, [stock.generate(**request) for request in requests])
    assert interrupts


@pytest.mark.parametrize("other_thread", [False, True])
@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 2}, SCORES], ids=str)
def test_a_streamer_may_call_generate_with_room_for_one_cache(options, other_thread, monkeypatch):
    stock, engine = tiny.pair("llama", eos_token_id=None)
    monkeypatch.setattr(shared, "STALL_SECONDS", 0.05)
    Memory(monkeypatch, limit=1.5 * engine._runner.model.cache_layout.paged.page_bytes)
    prompt, inner = ids(1, 6), []

    class Asks(Collector):
        def put(self, value):
            call = partial(engine.generate, prompt[:, :3], max_new_tokens=2)
            inner.append(at_once(call)[0].result() if other_thread else call())

    result, expected = (
        model.generate(prompt, max_new_tokens=4, streamer=streamer, **options)
        for model, streamer in ((engine, Asks()), (stock, None))
    )
    assert_same(result, expected)
    assert_same(inner, [stock.generate(prompt[:, :3], max_new_tokens=2)] * 5)
    if "output_scores" in options:
        assert_same(cache_of(result).layers[1].keys, cache_of(expected).layers[1].keys)


def test_a_streamer_that_calls_generate_beside_a_finished_cache_gets_an_error_and_no_deadlock(monkeypatch):
    engine = tiny.pair("llama", eos_token_id=None)[1]
    Memory(monkeypatch, limit=1.5 * engine._runner.model.cache_layout.paged.page_bytes)

    class Asks(Collector):
        def put(self, value):
            if value.dim() == 1:
                engine.generate(ids(1, 3), max_new_tokens=2)

    with pytest.raises(MemoryError, match="the cache that another call returns"):
        engine.generate(ids(1, 6), max_new_tokens=4, streamer=Asks(), return_dict_in_generate=True)
    assert engine.generate(ids(1, 3), max_new_tokens=2).shape == (1, 5)
