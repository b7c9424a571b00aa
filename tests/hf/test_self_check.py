import copy
import functools
from dataclasses import replace

import pytest
import torch
import transformers

from inference import init_inference
from inference.cache.dense import KVCache
from inference.cache.manager import CacheManager
from inference.cache.paged import PagedView, PageTable
from inference.engine import cross_attention
from inference.engine.runner import Runner
from inference.hf.conversion import tolerance
from inference.hf.conversion.tolerance import SelfCheckError
from inference.ops.plan import moe
from inference.weights.packed import Packer

from .. import tiny
from ..tasks import models as task_models
from .compare import FAMILIES, ids
from .test_model import assert_refused


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_supported_models_pass(family):
    for model_dtype, wanted in (torch.float32, "bf16"), (torch.bfloat16, "int8"), (torch.float16, "fp32"):
        model = tiny.model(family).to(model_dtype).train()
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


def test_a_model_that_was_loaded_for_flash_attention_passes():
    model = tiny.model("llama").bfloat16()
    model.config._attn_implementation_internal = "flash_attention_2"  # Its kernels need a GPU.
    assert init_inference(model, dtype="int8").coverage == "fused"
    assert model.config._attn_implementation == "flash_attention_2"


def test_fault_in_the_cache_is_caught(monkeypatch):
    commit = KVCache.commit

    def forgetful(cache, *rest):
        commit(cache, *rest)
        cache.layers[0].parts[1].buffer.zero_()

    monkeypatch.setattr(KVCache, "commit", forgetful)
    assert_refused(tiny.model("llama"), "cached decode step", SelfCheckError)


@pytest.mark.parametrize("dtype", ["fp32", "int4"])
def test_fault_at_a_page_boundary_is_caught(dtype, monkeypatch):
    """The fault maps every page of a sequence to its first page, so the 65th token overwrites the first one."""
    make_view = PagedView.__init__

    def aliased(view, layout, rows):
        make_view(view, layout, [tuple(PageTable(0, pages[:1] * len(pages)) for _, pages in row) for row in rows])

    monkeypatch.setattr(PagedView, "__init__", aliased)
    assert_refused(tiny.model("llama", max_position_embeddings=256), "the paged cache", SelfCheckError, dtype=dtype)


def test_fault_in_the_recurrent_state_of_generate_is_caught(monkeypatch):
    allocate = CacheManager.allocate
    monkeypatch.setattr(CacheManager, "allocate", lambda *args: (None, allocate(*args)[1]))
    assert_refused(tiny.model("lfm2"), "the paged cache", SelfCheckError)


def test_fault_in_the_paged_cross_attention_is_caught(monkeypatch):
    write_paged = cross_attention.write_paged
    monkeypatch.setattr(
        cross_attention, "write_paged", lambda runner, states, *rest: write_paged(runner, -states, *rest)
    )
    with pytest.raises(SelfCheckError, match="the paged cache"):
        init_inference(task_models.model("t5"))


@pytest.mark.parametrize(("dtype", "factor"), [("fp32", 1.003), ("fp16", 1.03), ("bf16", 1.1), ("int4", 1.4)])
def test_a_small_fault_is_caught(dtype, factor, monkeypatch):
    """The stock model scales its attention scores a little differently."""
    modeling = transformers.models.llama.modeling_llama
    attend = modeling.eager_attention_forward

    @functools.wraps(attend)
    def rescaled(*args, scaling, **kwargs):
        return attend(*args, scaling=scaling * factor, **kwargs)

    monkeypatch.setattr("inference.hf.conversion.audit.check_code", lambda *args: None)
    monkeypatch.setattr(modeling, "eager_attention_forward", rescaled)
    assert_refused(tiny.model("llama"), "differs from transformers", SelfCheckError, dtype=dtype)


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_a_fault_in_packing_is_caught(dtype, monkeypatch):
    """The stock forward on the dequantized weights would agree with ours."""
    encode = Packer._encode
    monkeypatch.setattr(
        Packer, "_encode", lambda self, weight, rows, values: encode(self, weight, rows, values.flip(1))
    )
    assert_refused(tiny.model("llama"), "differs from its own weights", SelfCheckError, dtype=dtype)


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_a_model_that_magnifies_rounding_is_not_refused(dtype, monkeypatch):
    stock = tiny.model("llama", num_hidden_layers=12)
    for layer in stock.model.layers:
        layer.self_attn.q_proj.weight *= 8
    unchanged = copy.deepcopy(stock)
    assert init_inference(stock, dtype=dtype).coverage == "fused"
    monkeypatch.setattr(tolerance, "_NOISY_RUNS", 0)
    assert_refused(unchanged, "relative error", SelfCheckError, dtype=dtype)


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


def test_a_fault_in_the_experts_is_caught(monkeypatch):
    route = moe.RouteOp.forward
    monkeypatch.setattr(moe.RouteOp, "forward", lambda *args: route(*args[:-1], replace(args[-1], normalize=True)))
    assert_refused(tiny.model("olmoe"), "the prefill", SelfCheckError)
