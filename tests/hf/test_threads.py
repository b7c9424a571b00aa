"""Threads that share a model share its steps, and nothing else."""

import linecache
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

from inference.cache.paged import Page
from inference.engine import callers, prefixes, scheduler, work
from inference.engine.callers import Callers
from inference.engine.runner import Runner
from inference.engine.work import Work

from .. import tiny
from .compare import assert_same, ids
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
        steps, run = [], Work.run

        def held(work, *args):
            if not steps:
                hold_until(lambda: len(engine.module.generate.callers._callers) == callers)
            steps.append(len({sequence.request for sequence in work.sequences}))
            run(work, *args)

        monkeypatch.setattr(Work, "run", held)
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
    engine._runner.prefixes.clear()
    assert not pages


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.2}], ids=str)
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
    options = [{}, {"repetition_penalty": 1.3}, {"num_beams": 2}, {"stopping_criteria": [StopAtMultiple()]}]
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
    engine, delays, delay = tiny.pair("llama", eos_token_id=None)[1], [], Callers._delay
    monkeypatch.setattr(Callers, "_delay", lambda *args: delays.append(delay(*args)) or delays[-1])

    def stalls(tokens, scores):
        engine.generate(ids(1, 1), max_new_tokens=40)
        return scores

    engine.generate(ids(1, 3), max_new_tokens=1, logits_processor=[stalls])
    assert sum(map(bool, delays)) <= 2


def test_ctrl_c_at_any_line_of_a_step_leaves_the_engine_usable():
    stock, engine = tiny.pair("llama", eos_token_id=None)
    prompt, files = ids(1, 12), {module.__file__ for module in (callers, prefixes, scheduler, work)}
    expected, seen = stock.generate(prompt, max_new_tokens=2), set()

    def interrupt_at_a_new_line(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        # Python hears no signal between the end of a `with` block and its exit, which a trace shows as the same line.
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in seen and "with " not in linecache.getline(*place):
            seen.add(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    def sweep():
        for _ in range(1000):
            engine._runner.prefixes.clear()
            sys.settrace(interrupt_at_a_new_line)
            try:
                return engine.generate(prompt, max_new_tokens=2)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert_same(engine.generate(prompt, max_new_tokens=2), expected)

    results = []
    thread = threading.Thread(target=lambda: results.append(sweep()), daemon=True)
    thread.start()
    thread.join(120)
    assert_same(results, [expected])
    assert len(seen) > 100
