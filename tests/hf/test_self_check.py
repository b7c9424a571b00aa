import pytest
import torch
import transformers

from inference import init_inference
from inference.engine.runner import Runner
from inference.hf.conversion.self_check import SelfCheckError
from inference.ops.plan import moe
from inference.runtime.kv_cache import KVCache

from .. import tiny
from .compare import FAMILIES, ids
from .test_model import assert_refused


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_supported_models_pass(family):
    for own, wanted in (torch.float32, "bf16"), (torch.bfloat16, "int8"), (torch.float16, "fp32"):
        model = tiny.model(family).to(own).train()
        state = torch.get_rng_state()
        assert init_inference(model, dtype=wanted).backend == "cpu"
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_faulty_attention_is_caught(family, dtype, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "attention")
    monkeypatch.setattr("inference.ops.plan.attention._attend", lambda *args: args[-1].copy_(args[3][:, :48]))
    model = tiny.model(family).train()
    message = rf"{type(model).__name__} .* in {dtype}: the (prefill|forward) .* relative error of \d"
    assert_refused(model, message, SelfCheckError, dtype=dtype)


def test_fault_in_the_cache_is_caught(monkeypatch):
    commit = KVCache.commit

    def forgetful(cache, *rest):
        commit(cache, *rest)
        cache.layers[0][1].buffer.zero_()

    monkeypatch.setattr(KVCache, "commit", forgetful)
    assert_refused(tiny.model("llama"), "cached decode step", SelfCheckError)


def test_fault_in_the_sampler_is_caught(monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "sample")
    monkeypatch.setattr("inference.ops.plan.sample._pick", lambda logits, *rest: logits.argmin(1))
    assert_refused(tiny.model("llama"), "the sampler", SelfCheckError)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_fault_in_the_head_is_caught(family, monkeypatch):
    logits = Runner.logits
    monkeypatch.setattr(Runner, "logits", lambda *args: logits(*args).roll(1, -1))
    assert_refused(tiny.model(family), "the LM head", SelfCheckError)


def test_change_in_transformers_is_caught_unless_switched_off(monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.neg)
    model = tiny.model("llama")
    assert_refused(model, f"transformers {transformers.__version__}", SelfCheckError)
    assert init_inference(model, self_check=False)(ids(1, 3)).logits.isfinite().all()


def test_a_fault_in_the_experts_is_found(monkeypatch):
    route = moe.RouteOp.forward
    monkeypatch.setattr(moe.RouteOp, "forward", lambda *args: route(*args[:-1], not args[-1]))
    assert_refused(tiny.model("olmoe"), "the prefill", SelfCheckError)
