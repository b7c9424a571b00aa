"""A forked child, as under `gunicorn --preload`, runs the parent's engine. The parent is a fresh process, since other
tests leave libraries behind whose threads a child would miss."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from inference.runtime.plan import Plan

from .. import tiny
from ..hf.compare import assert_same, ids
from ..ops.exact import threads


def status_of_a_child(engine, tokens, expected):
    def check():
        assert_same(engine(tokens).logits, expected)
        assert engine.generate(tokens[:1, :4], max_new_tokens=2, min_new_tokens=2).shape == (1, 6)

    if not (child := os.fork()):
        signal.alarm(60)
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    check()
    return status


def after_a_call_on_two_threads(rank, device):
    stock, engine = tiny.pair("llama", device)
    tokens = ids(16, 60)
    with threads(2):
        engine(tokens)
        return status_of_a_child(engine, tokens, stock(tokens).logits)


def while_another_thread_is_in_a_call(rank, device):
    stock, engine = tiny.pair("llama", device)
    tokens, inside, replay = ids(1, 6), threading.Event(), Plan.__call__

    def linger(plan):
        if not inside.is_set():
            inside.set()
            time.sleep(0.3)
        replay(plan)

    expected = stock(tokens).logits
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(Plan, "__call__", linger)
        pool.submit(engine, tokens.flip(1))
        assert inside.wait(60)
        return status_of_a_child(engine, tokens, expected)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("case", [after_a_call_on_two_threads, while_another_thread_is_in_a_call])
def test_a_forked_child_runs_the_parents_engine(case, backend, ranks):
    assert ranks(1).run(case, backend=backend) == [0]
