"""Graphs that hold collectives: NCCL's on two GPUs, or gloo's in the emulator's stand-in for graphs."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from inference import init_inference
from inference.distributed.link import GroupLink
from inference.runtime import graph
from inference.runtime.plan import Plan

from .. import tiny
from ..cuda import emulator
from .launcher import Launcher
from .test_sharding import answers

pytestmark = pytest.mark.skipif(bool(emulator.missing()), reason="needs nvcc")
_TWO_GPUS = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.device_count() > 1 else []
with_graphs = pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.emulated), *_TWO_GPUS])


def matches_stock(engine, device):
    (logits, tokens), (expected, expected_tokens) = answers(engine, device), answers(tiny.model("llama"), "cpu")
    return tiny.relative_error(logits.cpu(), expected) < 1e-5 and torch.equal(tokens.cpu(), expected_tokens)


def replay_and_end(rank, device):
    engine = init_inference(tiny.model("llama"), device=device, mp_size=2, prefix_cache_mb=0)
    device = engine._runner.device
    results = [matches_stock(engine, device) for _ in range(2)]
    with mock.patch.object(Plan, "__call__", side_effect=AssertionError("a step ran outside a graph")):
        results.append(matches_stock(engine, device))
    dist.destroy_process_group()
    return results, engine._runner.graphs.captured


@with_graphs
def test_collectives_replay_and_their_graphs_go_before_their_group(backend):
    with Launcher(2) as group:
        assert group.run(replay_and_end, backend=backend) == [([True] * 3, {})] * 2


def fail_on_one_rank(rank, device):
    engine = init_inference(tiny.model("llama"), device=device, mp_size=2)
    send = GroupLink._run

    def refuse_capture(*args):
        if rank and graph.in_capture.get():
            raise RuntimeError("operation not permitted when stream is capturing")
        send(*args)

    with (
        mock.patch.object(GroupLink, "_run", refuse_capture),
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        same = matches_stock(engine, engine._runner.device)
    return same, any(engine._runner.graphs.captured.values()), sum("captured" in str(warning) for warning in warned)


@with_graphs
def test_a_capture_that_fails_on_one_rank_is_dropped_on_all(backend, ranks):
    assert ranks(2).run(fail_on_one_rank, backend=backend) == [(True, False, 1)] * 2
