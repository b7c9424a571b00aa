"""A function of torch or transformers that a user has replaced is never skipped."""

import copy
import functools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.integrations import moe, sdpa_attention

from inference import from_pretrained, init_inference

from .. import tiny
from ..cases import cases
from .compare import assert_same, ids


def wrapped(original):
    return lambda *args, **kwargs: original(*args, **kwargs)


def doubled(original):
    return functools.wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs))


def seeing_everything(original):
    return lambda *mask_functions: lambda batch, head, query, key: key >= 0


def doubling_values(original):
    return lambda layer, keys, values, *args, **kwargs: original(layer, keys, 2 * values, *args, **kwargs)


# The family, its attention implementation, the function's owner and name, and what replaces it.
PATCHES = {
    "sdpa": ("llama", "sdpa", F, "scaled_dot_product_attention", doubled),
    "softmax": ("llama", "eager", F, "softmax", doubled),
    "Tensor.softmax": ("llama", "eager", torch.Tensor, "softmax", doubled),
    "rsqrt": ("llama", "sdpa", torch, "rsqrt", doubled),
    "silu": ("llama", "sdpa", F, "silu", doubled),
    "dropout": ("llama", "eager", F, "dropout", doubled),
    "experts": ("mixtral", "sdpa", moe, "_grouped_linear", doubled),
    "layer_norm": ("gpt2", "sdpa", F, "layer_norm", doubled),
    "embedding": ("llama", "sdpa", F, "embedding", doubled),
    "linear": ("nemotron", "sdpa", F, "linear", doubled),
    "repeat_kv": ("llama", "sdpa", sdpa_attention, "repeat_kv", doubled),
    "mask": ("llama", "eager", masking_utils, "and_masks", seeing_everything),
    "cache": ("llama", "sdpa", transformers.DynamicLayer, "update", doubling_values),
}
BATCH = tiny.padded([6, 9], "left")


def stock_model(family, implementation):
    model = tiny.model(family)
    model.set_attn_implementation(implementation)
    return model


def check_same_results(engine, stock):
    assert_same(engine(**BATCH), stock(**BATCH))
    assert_same(*(model.generate(**BATCH, max_new_tokens=3) for model in (engine, stock)))


@pytest.mark.parametrize(
    ("case", "device"),
    cases(PATCHES, ["native", "torch"], quick=lambda case, backend: backend == "native" or case in ("sdpa", "linear")),
    indirect=["device"],
)
def test_a_function_replaced_before_or_after_conversion_takes_effect(case, device):
    family, implementation, owner, name, replace = PATCHES[case]
    stock = stock_model(family, implementation)
    engine, unpatched = init_inference(copy.deepcopy(stock)), stock(**BATCH)
    assert_same(engine(**BATCH), unpatched)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replace(getattr(owner, name)))
        assert tiny.relative_error(stock(**BATCH).logits, unpatched.logits) > 0.02
        with pytest.warns(UserWarning, match=rf"\.{name}, which was changed.*stock forward"):
            check_same_results(engine, stock)
        with pytest.warns(UserWarning, match=rf"keeps its stock forward.*\.{name} has been replaced"):
            check_same_results(init_inference(copy.deepcopy(stock)), stock)
    check_same_results(engine, stock)


def test_a_registered_experts_function_passes_the_self_check(monkeypatch):
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "twice", doubled(moe.grouped_mm_experts_forward))
    stock = stock_model("mixtral", "sdpa")
    stock.set_experts_implementation("twice")
    with pytest.warns(UserWarning, match="the custom experts function 'twice'"):
        check_same_results(init_inference(copy.deepcopy(stock)), stock)


def test_a_packed_folder_and_a_pickle_follow_a_replaced_function(tmp_path, monkeypatch):
    stock = stock_model("llama", "sdpa")
    engine = init_inference(copy.deepcopy(stock))
    engine.save_packed(tmp_path)
    pickled = pickle.dumps(engine)
    monkeypatch.setattr(F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention))
    for load in lambda: from_pretrained(tmp_path), lambda: pickle.loads(pickled):
        with pytest.warns(UserWarning, match=re.escape("functional.scaled_dot_product_attention")):
            check_same_results(load(), stock)


def test_a_torch_function_mode_is_followed():
    class DoubledAttention(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is F.scaled_dot_product_attention else result

    stock = stock_model("llama", "sdpa")
    engine = init_inference(copy.deepcopy(stock))
    with DoubledAttention(), pytest.warns(UserWarning, match="DoubledAttention"):
        check_same_results(engine, stock)
    with torch.device("cpu"):
        check_same_results(engine, stock)


def test_functions_that_do_no_arithmetic_for_the_model_may_be_replaced(monkeypatch):
    for owner, name in (torch, "load"), (torch, "zeros"), (torch, "arange"), (torch.Tensor, "to"), (F, "conv2d"):
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))
    engine = init_inference(tiny.model("llama"), allow_linear=False)
    assert engine.generate(ids(1, 5), min_new_tokens=2, max_new_tokens=2).shape == (1, 7)
