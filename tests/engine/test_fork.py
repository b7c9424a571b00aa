"""A forked child, as under `gunicorn --preload`, runs the parent's engine."""

import multiprocessing
import threading
import time

import pytest
import torch

from inference.runtime.plan import Plan

from .. import tiny
from ..hf.compare import assert_same, ids
from ..hf.conftest import device  # noqa: F401
from ..ops.exact import threads

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def assert_runs_in_a_child(engine, tokens, expected):
    def check():
        assert_same(engine(tokens).logits, expected)
        assert engine.generate(tokens[:1, :4], max_new_tokens=2, min_new_tokens=2).shape == (1, 6)

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0
    check()


def test_after_a_call_on_two_threads(device):  # noqa: F811
    stock, engine = tiny.pair("llama", device)
    tokens = ids(16, 60)
    with threads(2):
        engine(tokens)
        assert_runs_in_a_child(engine, tokens, stock(tokens).logits)


def test_while_another_thread_is_in_a_call(device, monkeypatch):  # noqa: F811
    stock, engine = tiny.pair("llama", device)
    tokens, inside, replay = ids(1, 6), threading.Event(), Plan.__call__

    def linger(plan):
        if not inside.is_set():
            inside.set()
            time.sleep(0.3)
        replay(plan)

    monkeypatch.setattr(Plan, "__call__", linger)
    expected = stock(tokens).logits
    caller = threading.Thread(target=engine, args=(torch.flip(tokens, [1]),))
    caller.start()
    assert inside.wait(60)
    assert_runs_in_a_child(engine, tokens, expected)
    caller.join()
