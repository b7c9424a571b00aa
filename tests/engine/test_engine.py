import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from inference import InferenceEngine, env, init_inference
from inference.ops.plan import projection
from inference.runtime.plan import Plan

from .. import tiny
from ..hf.compare import CACHE, assert_same, cache_of, ids
from ..hf.conftest import device  # noqa: F401
from ..ops.steps import plan_of


def test_the_engine_proxies_the_models_attributes():
    engine = tiny.pair("gpt2", dtype="bf16")[1]
    assert isinstance(engine, InferenceEngine)
    assert (engine.config, engine.dtype, engine.mp_group) == (engine.module.config, torch.bfloat16, None)
    assert "backend=cpu" in repr(engine) and "bf16 weights" in repr(engine)
    engine.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    assert engine.generate(ids(1, 2)).shape == (1, 5)
    assert not hasattr(tiny.pair("bert")[1], "generate")


def test_model_times_are_recorded_and_the_engine_works_after_destroy():
    stock, engine = tiny.pair("gpt2")
    tokens = ids(1, 3)
    with pytest.raises(RuntimeError, match="profile_model_time"):
        engine.model_times()
    engine.profile_model_time()
    engine(tokens)
    engine.generate(tokens, max_new_tokens=2)
    times = engine.model_times()
    assert len(times) == 2 and min(times) > 0 and engine.model_times() == []
    engine.destroy()
    assert_same(engine(tokens), stock(tokens))


def test_without_kernels_the_model_is_only_cast():
    engine = init_inference(tiny.model("llama"), dtype="bf16", replace_with_kernel_inject=False)
    assert engine.backend == "torch" and "forward" not in vars(engine.module.model)
    assert engine(ids(1, 3)).logits.dtype == torch.bfloat16
    loaded = pickle.loads(pickle.dumps(engine))
    assert type(loaded) is type(engine) and loaded(ids(1, 3)).logits.dtype == torch.bfloat16


def test_threads_and_engines_give_their_solo_results(device):  # noqa: F811
    engines = [tiny.pair(family, device)[1] for family in ("gpt2", "llama")]
    jobs = [(engine, ids(1 + i % 2, 2 + i), 1 + i // 3) for i in range(4) for engine in engines]

    def run(job):
        engine, tokens, beams = job
        return engine(tokens).logits, engine.generate(tokens, max_new_tokens=8, num_beams=beams)

    solo = list(map(run, jobs))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, jobs)), solo, rtol=0, atol=0)


@pytest.mark.parametrize("replays", [0, 1, 3])
def test_interrupt_leaves_the_engine_and_the_cache_usable(replays, device, monkeypatch):  # noqa: F811
    stock, engine = tiny.pair("llama", device)
    tokens, left, replay = ids(2, 6), iter(range(replays, -1, -1)), Plan.__call__
    request = {"max_new_tokens": 8, "min_new_tokens": 8}
    cache = cache_of(engine(tokens[:, :3]))

    def interrupted(plan):
        replay(plan)
        if not next(left):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plan, "__call__", interrupted)
        engine.generate(tokens, **request, **{CACHE: cache})
    with ThreadPoolExecutor(1) as pool:  # Another thread, which a lock that was left held would block.
        result = pool.submit(engine.generate, tokens, **request, **{CACHE: cache}).result(timeout=60)
    assert_same(result, stock.generate(tokens, **request))


def test_a_long_pass_returns_to_python_often_enough_to_be_interrupted():
    runner = tiny.pair("bert", hidden_size=768, intermediate_size=3072)[1]._runner
    for tokens, segments in (64, 1), (8192, 7):
        with runner.bucket(tokens) as bucket:
            assert len(plan_of(bucket, "forward").segments) == segments


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}], ids=["sampler", "logits"])
def test_a_large_batch_decodes_in_parts(options, device):  # noqa: F811
    stock, engine = tiny.pair("llama", device)
    engine._runner.chunk_size = 4
    request = tiny.padded([1 + row % 5 for row in range(11)], "left") | {"max_new_tokens": 6} | options
    request["eos_token_id"] = list(range(12))
    assert_same(engine.generate(**request), stock.generate(**request))
    assert max(engine._runner._buckets) == 4


def test_logits_pass_through_a_bounded_buffer(device, monkeypatch):  # noqa: F811
    stock, engine = tiny.pair("llama", device, dtype="bf16")
    monkeypatch.setattr(projection, "_MAX_CHUNK_ELEMENTS", 70 * tiny.VOCABULARY)
    monkeypatch.setattr(projection, "_SMALL_OUTPUT", 0)
    hidden, rows, run = torch.randn(150, 48), [], projection._run
    monkeypatch.setattr(projection, "_run", lambda *args: rows.append(len(args[2])) or run(*args))
    assert tiny.relative_error(engine.lm_head(hidden), stock.lm_head(hidden)) < 0.01
    assert rows == [64, 64, 22]


def _resident():
    gc.collect()
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("RssAnon"))


def test_memory_is_flat_over_a_thousand_generate_calls():
    engine = tiny.pair("llama")[1]
    modes = [{}, {"do_sample": True}, {"repetition_penalty": 1.2, "return_dict_in_generate": True}] * 3
    modes.append({"num_beams": 2})

    def run(calls):
        for call in range(calls):
            lengths = torch.randint(1, 40, (1 + call % 7,)).tolist()
            engine.generate(**tiny.padded(lengths, "left"), max_new_tokens=1 + call % 6, **modes[call % len(modes)])

        return _resident()

    # Keeping each call's cache would add 25 MB to each half. What earlier tests left in the heap may swell once.
    start, middle, end = run(210), run(500), run(500)
    assert min(middle - start, end - middle) < 2 << 20


@pytest.mark.parametrize("op", env.OPS)
def test_one_op_on_torch_and_the_rest_native_match_stock(op, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", op)
    batch = tiny.padded([2, 5], "left")
    for family in "gpt2", "qwen2_moe", "gemma3_text":
        stock, engine = tiny.pair(family)
        assert engine.backend == "cpu" and f"on torch: {op})" in repr(engine)
        assert_same(engine(**batch), stock(**batch), batch["attention_mask"].bool())
        assert_same(engine.generate(**batch, max_new_tokens=4), stock.generate(**batch, max_new_tokens=4))
