"""Drives an `EngineCore` by hand."""

import gc
import linecache
import sys
import weakref
from contextlib import contextmanager

from inference import init_inference
from inference.cache.paged import Page
from inference.cache.recurrent import RecurrentState
from inference.engine.core import EngineCore
from inference.engine.draft_costs import DraftCosts
from inference.engine.request import Prompt, Request, SamplingParams, Sequence
from inference.ops.plan.sample_batch import Sample
from inference.system import budget

from .. import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 1024}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_SCANS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRIDS = {"lfm2": HYBRID, "qwen3_5_text": _SCANS, "granitemoehybrid": _SCANS | {"num_local_experts": 0}}
"""A family for each recurrent op: the convolution, the gated delta rule and Mamba-2."""


def runner_of(family="llama", device="cpu", chunk_size=64, options=(), **config):
    model = tiny.model(family, **WIDE | dict(options)).to(device)
    runner = init_inference(model, **{"prefix_cache_mb": 0, "self_check": False, "calibrate": False} | config)._runner
    runner.chunk_size, runner.draft_costs = chunk_size, DraftCosts(0.01)
    return runner


def request_of(runner, prompt, max_new_tokens, seed=0, drafter=None, **params):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
    sequence = Sequence(prompt, SamplingParams(max_new_tokens, **params), seed, drafter)
    return Request([sequence], runner.model.internal_cache_layout)


def run(runner, arrivals, aborts=(), step=EngineCore.step):
    """`arrivals` and `aborts` are pairs of a step's number and a request. Return each request's tokens and logits."""
    core, logits, number = EngineCore(runner), {request: [] for _, request in arrivals}, 0
    while core.scheduler.requests or number <= max(at for at, _ in arrivals):
        for act, pairs in (core.add, arrivals), (core.abort, aborts):
            for request in (request for at, request in pairs if at == number):
                act(request)
        step(core)
        for request in logits:
            (sequence,) = request.sequences
            assert request.error is None
            while sequence.logits:
                logits[request].append(sequence.logits[0])
                core.append(request, {sequence: Sample(int(sequence.logits[0].argmax()))})
        number += 1
        assert number < 50_000
    return [(request.sequences[0].tokens, seen) for request, seen in logits.items()]


def run_alone(runner, *args, **kwargs):
    """Return one request's tokens and logits."""
    return run(runner, [(0, request_of(runner, *args, **kwargs))])[0]


class Memory:
    """Counts the pages and states that are alive, and with a `limit` pretends that there is only so much memory."""

    def __init__(self, monkeypatch, limit=None):
        self.buffers, self.peak = weakref.WeakSet(), 0
        for kind in Page, RecurrentState:
            monkeypatch.setattr(kind, "__init__", self._tracking(kind.__init__))
        if limit is not None:
            monkeypatch.setattr(budget, "available", lambda wanted, device: limit - self.used)

    def _tracking(self, init):
        def tracked(buffer, *args):
            init(buffer, *args)
            self.buffers.add(buffer)
            self.peak = max(self.peak, self.used)

        return tracked

    @property
    def used(self):
        return sum(buffer.nbytes for buffer in list(self.buffers))


@contextmanager
def without_cycle_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def interrupting(should_interrupt):
    """Raise `KeyboardInterrupt` in this thread at the first line of the engine or the cache that the function picks."""

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if not place[0].endswith(INTERRUPTED_FILES):
            return None
        # Python hears no signal between the end of a `with` block and its exit, which a trace shows as the same line.
        if event == "line" and "with " not in linecache.getline(*place) and should_interrupt(place):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


INTERRUPTED_FILES = (
    *(f"inference/engine/{name}.py" for name in ("batch", "core", "request", "scheduler", "shared")),
    *(f"inference/{name}.py" for name in ("cache/mtp", "engine/mtp_drafter", "engine/mtp_passes")),
    *(f"inference/engine/{name}.py" for name in ("draft_model", "draft_passes", "learned_drafter")),
    *(f"inference/cache/{name}.py" for name in ("manager", "prefix")),
    "inference/ops/plan/sample_batch.py",
)
