"""Specs that no registered family needs yet, and the docs page of the families."""

import copy
import inspect
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers.models.llama import modeling_llama

from inference import UnsupportedModel, families, init_inference
from inference.families import llama, rope, smollm3
from inference.hf.conversion import audit

from .. import tiny
from .backends import TOLERANCE, on_main_backends
from .test_families import check_generation, check_scoring
from .variants import CHANGED

PAGE = (Path(__file__).parents[2] / "docs" / "families.md").read_text(encoding="utf-8")


def test_the_family_in_the_docs_is_the_real_one():
    source, tiny_config, changed = re.findall(r"^```python\n(.*?)^```", PAGE.partition("## Adding")[2], re.M | re.S)
    assert source == inspect.getsource(smollm3)
    assert eval(f"{{{tiny_config}}}", vars(tiny)) == {"smollm3": tiny.CONFIGS["smollm3"]}
    assert eval(f"{{{changed}}}") == {"smollm3": CHANGED["smollm3"]}


def test_the_docs_list_every_family():
    assert set(families.FAMILIES) <= set(re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\|.*?\|", PAGE, re.M))))


SIZES = [
    {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 40},
    {
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 20,
        "intermediate_size": 100,
        "hidden_act": "gelu",
    },
    {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 12, "intermediate_size": 7},
]


def uneven_llama():
    """Return a Llama whose layers each come from a differently sized model, with that model's rotary embedding."""
    model = tiny.model("llama", num_hidden_layers=len(SIZES))
    donors = [tiny.model("llama", **sizes, rope_theta=10.0 ** (i + 1)).model for i, sizes in enumerate(SIZES)]
    for index, donor in enumerate(donors):
        model.model.layers[index] = layer = donor.layers[0]
        layer.self_attn.layer_idx, layer.self_attn.rotary = index, donor.rotary_emb
    return model


def describe_uneven(model):
    def attention(model, i):
        module = model.layers[i].self_attn
        heads = {"heads": module.config.num_attention_heads, "kv_heads": module.config.num_key_value_heads}
        return replace(llama.attention(model, i), **heads, head_size=module.head_dim, scale=module.scaling, rope=i)

    def mlp(model, i):
        config = model.layers[i].mlp.config
        return replace(llama.mlp(model, i), intermediate_size=config.intermediate_size, activation=config.hidden_act)

    ropes = tuple(rope.from_module(layer.self_attn.rotary, layer.self_attn.config) for layer in model.layers)
    return llama.describe(model, attention=attention, mlp=mlp, ropes=ropes)


@on_main_backends
def test_layers_that_differ_in_every_size_match_stock(device, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward

    def with_own_rotary(self, hidden_states, position_embeddings, **kwargs):
        return forward(self, hidden_states, self.rotary(hidden_states, kwargs["position_ids"]), **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", with_own_rotary)
    monkeypatch.setitem(families.FAMILIES, "llama", describe_uneven)
    for check in "check_code", "check_against_config":
        monkeypatch.setattr(audit, check, lambda *args: None)
    stock = uneven_llama().to(device)
    engine = init_inference(copy.deepcopy(stock))
    check_scoring(stock, engine, device, TOLERANCE["fp32"])
    check_generation(stock, engine, device)
    batch = tiny.padded([7, 7], "left", device) | {"use_cache": False}
    for options in {}, {"output_attentions": True}:
        torch.testing.assert_close(engine(**batch, **options), stock(**batch, **options), rtol=1e-4, atol=1e-4)


def test_a_parameter_that_the_spec_leaves_out_is_refused(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "qwen3", families.FAMILIES["qwen2"])
    with pytest.raises(UnsupportedModel, match=r"skip the parameter layers\.0\.self_attn\.q_norm\.weight"):
        init_inference(tiny.model("qwen3"), self_check=False, allow_linear=False)


def test_a_norm_of_another_width_is_refused_before_a_kernel_reads_it():
    model = tiny.model("llama")
    model.model.norm.weight = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"shape \[1\], but the config needs \[48\] \(final_norm\)"):
        init_inference(model, self_check=False, allow_linear=False)
