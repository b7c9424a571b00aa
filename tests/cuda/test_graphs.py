"""Which steps run as graphs, and that graphs change nothing. Without a GPU, the graphs are those of graphs.py."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inference import init_inference
from inference.engine.core import EngineCore
from inference.runtime import graph
from inference.runtime.plan import GRAPH_ROWS, Plan

from .. import tiny
from ..engine.running import request_of, runner_of
from ..ops.steps import plan_of
from ..tasks import models
from .conftest import once


def graphs_of(runner):
    return [captured for captured in runner.graphs.captured.values() if captured is not None]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("tokens", "fallback", "capturable", "native"),
    [(1, "", True, True), (64, "", True, True), (65, "", True, False), (1, "rope", False, False)],
)
def test_a_plan_knows_whether_it_reads_the_step_and_calls_cublas(
    emulated, monkeypatch, tokens, fallback, capturable, native
):
    monkeypatch.setenv("DS_KI_FALLBACK", fallback)
    runner = tiny.pair("llama", dtype="bf16")[1]._runner
    with runner.bucket(tokens) as bucket:
        plan = plan_of(bucket, "decode", runner.sampler)
    assert (plan.capturable, plan.native) == (capturable, native)


@once
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"dtype": "fp32"}),
        ("llama", {"dtype": "bf16"}),
        ("gemma2", {"dtype": "fp16"}),
        ("llama", {"dtype": "int4", "kv_dtype": "int8"}),
        ("qwen2_moe", {"dtype": "int8"}),
    ],
    ids=str,
)
def test_mixed_steps_are_graphs_and_change_no_token(cuda, family, settings, monkeypatch):
    def serve(runner):
        """Add a prompt at every other step and return all the tokens. The 70- and 120-token prompts share graphs."""
        core, prompts = EngineCore(runner), [range(3, 3 + length) for length in (4, 70, 80, 120, 5)]
        requests = [request_of(runner, [token % tiny.VOCABULARY for token in prompt], 12) for prompt in prompts]
        for request in requests:
            core.add(request)
            core.step()
            core.step()
        while core.step():
            pass
        assert all(request.finished for request in requests)
        return [request.sequences[0].tokens for request in requests]

    options = {"hidden_size": 48, "intermediate_size": 72}
    plain, graphed = (runner_of(family, cuda, 4096, options, enable_cuda_graph=on, **settings) for on in (False, True))
    expected = serve(plain)
    assert serve(graphed) == serve(graphed) == expected
    monkeypatch.delattr(Plan, "__call__")
    assert serve(graphed) == expected


@once
def test_cross_attention_is_in_the_graphs(cuda, monkeypatch):
    stock = models.model("bart").to(cuda)
    engine = init_inference(copy.deepcopy(stock))
    request = tiny.padded([11, 5], "right", cuda) | {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2}
    for _ in range(2):
        engine.generate(**request)
    monkeypatch.delattr(Plan, "__call__")
    assert torch.equal(engine.generate(**request), stock.generate(**request))


@once
def test_prompts_of_new_lengths_need_few_graphs_and_long_ones_none(cuda):
    stock, engine = tiny.pair("llama", cuda, max_position_embeddings=1024, num_hidden_layers=1)
    before, engine._runner.chunk_size = len(graphs_of(engine._runner)), 4096
    for length in 130, 190, 200, 256, 160, GRAPH_ROWS + 1, GRAPH_ROWS + 1:
        ids = torch.randint(3, tiny.VOCABULARY, (1, length), device=cuda)
        assert tiny.relative_error(engine(ids).logits, stock(ids).logits) < 1e-5
    assert len(graphs_of(engine._runner)) == before + 2
    engine.destroy()
    assert not engine._runner.graphs.captured


@pytest.mark.emulated
def test_a_mixed_step_stays_within_a_graph(emulated):
    runner = runner_of(chunk_size=4096)
    core, long = EngineCore(runner), request_of(runner, [4] * 900, 1)
    for request in *(request_of(runner, [5], 9) for _ in range(3)), long:
        core.add(request)
    core.scheduler.admit()
    assert core.scheduler.schedule().prefills == [(long, long.sequences[0], GRAPH_ROWS - 3)]


@pytest.mark.emulated
def test_after_a_failed_capture_steps_run_eagerly_with_one_warning(emulated, monkeypatch):
    def fail(*args):
        raise RuntimeError("operation not permitted")

    stock, engine = tiny.pair("llama")
    monkeypatch.setattr(graph, "_capture", fail)
    request = tiny.padded([2, 9, 4], "left") | {"max_new_tokens": 6}
    with pytest.warns(UserWarning, match="could not be captured.*not permitted") as warned:
        assert all(torch.equal(engine.generate(**request), stock.generate(**request)) for _ in range(3))
    assert len(warned) == 1


@pytest.mark.emulated
def test_an_interrupted_first_capture_leaves_no_pool_without_a_graph(emulated, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    graphs, plan = graph.Graphs(emulated), Plan(lambda: None)
    monkeypatch.setattr(graph, "_capture", interrupt)
    graphs.run(plan, 1)
    with pytest.raises(KeyboardInterrupt):
        graphs.run(plan, 1)
    assert graphs._stream_and_pool is None and not graph.in_capture.get()


@once
def test_threads_sample_while_others_capture(cuda):
    engine = tiny.pair("llama", cuda)[1]

    def lengths(rows):
        request = tiny.padded([3] * rows, "left", cuda) | {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": True}
        return {engine.generate(**request).shape[1] for _ in range(4)}

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lengths, [1, 2, 3, 5, 9])) == [{6}] * 5


INVALIDATED = """
import torch
from inference.runtime import graph, plan
x = torch.zeros(1, device="cuda:0")
waiting = plan.Plan(lambda: plan.submit_python(lambda: x.add_(1).item(), capturable=True))
graphs = graph.Graphs(x.device)
for _ in range(3):
    graphs.run(waiting, 1)
torch.cuda.empty_cache()
print(x.item(), torch.rand(2, device="cuda").numel())
"""


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_still_works_after_an_invalidated_capture():
    done = subprocess.run([sys.executable, "-c", INVALIDATED], capture_output=True, text=True)
    assert done.stdout.split() == ["3.0", "2"] and "could not be captured" in done.stderr, done.stderr
