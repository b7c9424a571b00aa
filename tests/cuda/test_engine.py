"""Whole models on the CUDA path, with their graphs and streams."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from inference import init_inference
from inference.ops import SoftmaxOp
from inference.runtime import graph
from inference.runtime.plan import GRAPH_ROWS

from .. import tiny
from ..ops.steps import plan_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_prefill_and_decode_match_stock(cuda, family):
    stock, engine = tiny.pair(family, cuda)
    assert engine.backend == "cuda"
    for lengths in [2, 5], [60, 41, 33]:  # Our own kernels throughout; then cuBLAS and SDPA.
        batch = tiny.padded(lengths, "right", cuda)
        real = batch["attention_mask"].bool()
        assert tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real]) < 1e-5
    if family != "bert":
        request = tiny.padded([2, 9], "left", cuda) | {"max_new_tokens": 5}
        assert torch.equal(engine.generate(**request), stock.generate(**request))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("tokens", "fallback", "capturable"),
    [(1, "", True), (GRAPH_ROWS, "", True), (GRAPH_ROWS + 1, "", False), (1, "rope", False), (1, "sample", False)],
)
def test_plans_that_read_the_step_on_the_host_are_not_captured(emulated, monkeypatch, tokens, fallback, capturable):
    monkeypatch.setenv("DS_KI_FALLBACK", fallback)
    runner = tiny.pair("llama")[1]._runner
    with runner.bucket(tokens) as bucket:
        assert plan_of(bucket, "decode", runner.head, False).capturable == capturable


@pytest.mark.emulated
def test_a_graph_is_captured_once_after_one_plain_run(monkeypatch):
    log = []
    captured = SimpleNamespace(replay=lambda: log.append("replay"))
    monkeypatch.setattr(graph, "_capture", lambda plan, device: log.append("capture") or captured)
    run = graph.Graphed(lambda: log.append("plain"), torch.device("cpu"))
    for _ in range(3):
        run()
    assert log == ["plain", "capture", "replay", "replay"]


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_graphs_change_no_token(rows, dtype):
    stock = tiny.model("llama", max_position_embeddings=512).cuda()
    engines = [init_inference(copy.deepcopy(stock), dtype=dtype, enable_cuda_graph=on) for on in (False, True)]
    for length in 4, 300, 7:  # New caches under the same graph, and keys in several splits.
        request = tiny.padded([length] * rows, "left", "cuda") | {"max_new_tokens": 12, "eos_token_id": None}
        assert torch.equal(*(engine.generate(**request) for engine in engines))
    for engine, on in zip(engines, (False, True), strict=True):
        with engine._runner.bucket(rows) as bucket:
            assert any(getattr(plan, "_graph", None) is not None for plan in bucket.plans.values()) == on


@pytest.mark.emulated
@pytest.mark.parametrize(("tokens", "native"), [(8, True), (9, False)])
def test_a_plan_knows_whether_it_calls_cublas(emulated, tokens, native):
    runner = tiny.pair("llama")[1]._runner
    with runner.bucket(tokens) as bucket:
        assert plan_of(bucket, "decode", runner.head, False).native == native


@needs_gpu
@pytest.mark.gpu
def test_a_graph_outlives_torchs_cublas_workspaces():
    # cuBLAS uses its workspace to split long sums.
    _, engine = tiny.pair("llama", "cuda", dtype="bf16", intermediate_size=16384)
    batch = tiny.padded([16], "left", "cuda")
    results = [engine(**batch).logits for _ in range(2)]
    torch._C._cuda_clearCublasWorkspaces()  # As torch.compile does around a graph of its own.
    torch.cuda.empty_cache()
    assert torch.equal(engine(**batch).logits, results[1])


@needs_gpu
@pytest.mark.gpu
def test_an_op_is_queued_on_the_current_stream_and_does_not_wait():
    op, x = SoftmaxOp(), torch.randn(1, 1, 4, 100, device="cuda")
    expected, late, out = op(x), torch.zeros_like(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)  # A kernel that strayed to another stream would read the zeros.
        op(late.copy_(x), out=out)
        assert not stream.query()
        assert torch.equal(out, expected)


@needs_gpu
@pytest.mark.gpu
def test_threads_on_side_streams_share_an_engine():
    stock, engine = tiny.pair("llama", "cuda")
    batches = [tiny.padded([length], "left", "cuda")["input_ids"] for length in (5, 6, 7, 8)]
    expected = [stock(ids).logits for ids in batches]
    torch.cuda.synchronize()

    def worst_error(ids, logits):
        with torch.cuda.stream(torch.cuda.Stream()):
            return max(tiny.relative_error(engine(ids).logits, logits) for _ in range(5))

    with ThreadPoolExecutor(len(batches)) as pool:
        assert max(pool.map(worst_error, batches, expected)) < 1e-5


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("fallback", ["False", "True"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2), ("int8", 6e-2)])
def test_every_format_on_both_paths(dtype, tolerance, fallback, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", fallback)
    stock, engine = tiny.pair("llama", "cuda", dtype=dtype)
    for lengths in [3], [60, 60, 60]:
        batch = tiny.padded(lengths, "right", "cuda")
        assert tiny.relative_error(engine(**batch).logits, stock(**batch).logits) < tolerance
