"""Whole models on the CUDA path, and their streams."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inference import init_inference
from inference.ops import SoftmaxOp

from .. import tiny
from ..families.backends import TOLERANCE
from .conftest import once

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_prefill_and_decode_match_stock(cuda, family):
    stock, engine = tiny.pair(family, cuda)
    assert engine.backend == "cuda"
    for lengths in [2, 5], [60, 41, 33]:  # Our own kernels throughout; then cuBLAS.
        batch = tiny.padded(lengths, "right", cuda)
        real = batch["attention_mask"].bool()
        assert tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real]) < 1e-5
    if family != "bert":
        request = tiny.padded([2, 9], "left", cuda) | {"max_new_tokens": 5}
        assert torch.equal(engine.generate(**request), stock.generate(**request))


@once
@pytest.mark.parametrize(
    ("family", "dtype", "cache"), [("llama", "bf16", None), ("gemma2", "int4", "int8"), ("qwen2_moe", "int8", None)]
)
def test_models_without_graphs(cuda, family, dtype, cache):
    """This test is for compute-sanitizer, which needs torch's caching allocator off. CUDA graphs need it on."""
    # With every expert active, rounding cannot change which experts a token is routed to.
    stock = tiny.model(family, **{"num_experts": 3} if family == "qwen2_moe" else {}).to(cuda)
    engine = init_inference(copy.deepcopy(stock), dtype=dtype, kv_dtype=cache, enable_cuda_graph=False)
    for lengths in [1], [9, 9], [50, 50]:
        batch = tiny.padded(lengths, "left", cuda)
        assert tiny.relative_error(engine(**batch).logits, stock(**batch).logits) < TOLERANCE[dtype]
        tokens = engine.generate(**batch, max_new_tokens=4, min_new_tokens=4, do_sample=True, top_k=9, top_p=0.9)
        assert tokens.shape == (len(lengths), lengths[0] + 4)


@needs_gpu
@pytest.mark.gpu
def test_a_graph_outlives_torchs_cublas_workspaces():
    # cuBLAS uses its workspace to split long sums.
    _, engine = tiny.pair("llama", "cuda", dtype="bf16", intermediate_size=16384)
    batch = tiny.padded([40, 40], "left", "cuda")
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
def test_every_format_matches_stock_on_the_kernels_and_the_fallback(dtype, tolerance, fallback, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", fallback)
    stock, engine = tiny.pair("llama", "cuda", dtype=dtype)
    for lengths in [3], [60, 60, 60]:
        batch = tiny.padded(lengths, "right", "cuda")
        assert tiny.relative_error(engine(**batch).logits, stock(**batch).logits) < tolerance
