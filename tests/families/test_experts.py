"""Mixtures of experts, with routers that are made to choose in a given way."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from inference import from_pretrained, init_inference
from inference.weights.joined import Joined

from .. import tiny
from ..hf.compare import assert_same
from ..loading.compare import assert_identical
from .backends import TOLERANCE, on_main_backends, on_torch
from .test_families import check_generation, check_scoring

_STEERING_CHANNELS = 6


def steered(family, favourites, **options):
    """Return a model that routes each token to the experts `favourites(token)`.

    The first channels of the token's embedding select them, by a margin that rounding cannot overturn.
    """
    model = tiny.model(family, **options)
    table = model.get_input_embeddings().weight
    for token, row in enumerate(table):
        row[:_STEERING_CHANNELS] = 0
        row[list(favourites(token))] = 4
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[:_STEERING_CHANNELS] = 1
        for name, weight in layer.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj", "down_proj.weight")):
                weight[..., :_STEERING_CHANNELS, :] = 0
        router = layer.mlp.gate.weight
        router.mul_(0.1)[:, : len(router)] += torch.eye(len(router))
    return model


def chosen_experts(model, tokens):
    logits = torch.stack(model(tokens, output_router_logits=True).router_logits)
    return logits.topk(model.config.num_experts_per_tok).indices


@on_main_backends
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("normalize", [False, True])
def test_each_token_takes_its_own_experts_in_every_dtype(normalize, dtype, device):
    options = {"num_experts_per_tok": 2, "norm_topk_prob": normalize}
    stock = steered("qwen2_moe", lambda token: (token % 5, (token + 1 + token // 5 % 4) % 5), **options).to(device)
    assert chosen_experts(stock, torch.arange(3, 40, device=device)[None]).unique().tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]  # One is idle.
    check_scoring(stock, init_inference(copy.deepcopy(stock), dtype=dtype), device, TOLERANCE[dtype])


@on_main_backends
def test_all_tokens_on_one_expert_match_stock(device):
    stock = steered("mixtral", lambda token: [2], num_experts_per_tok=1).to(device)
    assert chosen_experts(stock, torch.arange(3, 40, device=device)[None]).unique().tolist() == [2]
    engine = init_inference(copy.deepcopy(stock))
    check_scoring(stock, engine, device, TOLERANCE["fp32"])
    check_generation(stock, engine, device)


@on_main_backends
def test_a_prompt_of_several_chunks_matches_stock(device):
    stock, engine = tiny.pair("olmoe", device, num_hidden_layers=1, max_position_embeddings=600)
    tokens = tiny.padded([530], "left", device)["input_ids"]
    assert tiny.relative_error(engine(tokens).logits, stock(tokens).logits) < TOLERANCE["fp32"]


@on_torch
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_router_logits_come_from_the_stock_forward(implementation, device):
    stock = tiny.model("qwen2_moe")
    stock.set_experts_implementation(implementation)
    engine, batch = init_inference(copy.deepcopy(stock)), tiny.padded([5, 5], "left") | {"output_router_logits": True}
    with pytest.warns(UserWarning, match="output_router_logits"):
        assert_same(engine(**batch), stock(**batch))


@pytest.mark.parametrize("has_run", [False, True])
def test_a_config_that_asks_for_router_logits_runs_the_stock_forward(has_run):
    stock, model = (tiny.model("mixtral", output_router_logits=True) for _ in range(2))
    batch = tiny.padded([5, 5], "left") | {"output_hidden_states": True}
    if has_run:
        model(**batch)
    engine = init_inference(model)
    with pytest.warns(UserWarning, match="output_router_logits"):
        assert_same(engine(**batch), stock(**batch))


def test_deepspeeds_keys_change_nothing():
    stock, keys = (
        tiny.model("mixtral"),
        {"moe": {"enabled": True, "ep_size": 1, "moe_experts": [4]}, "moe_experts": [4]},
    )
    engine = init_inference(copy.deepcopy(stock), **keys)
    assert engine.coverage == "fused"
    check_scoring(stock, engine, "cpu", TOLERANCE["fp32"])


@pytest.mark.parametrize("settings", [{}, {"dtype": "int8"}, {"replace_with_kernel_inject": False}], ids=str)
def test_per_expert_tensors_are_packed_without_being_joined(settings, tmp_path, monkeypatch):
    joins, materialize = [], Joined.materialize
    tiny.model("mixtral").save_pretrained(tmp_path)
    assert b"experts.3.w1.weight" in (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr(Joined, "materialize", lambda self: joins.append(self.shape) or materialize(self))
    engine = from_pretrained(tmp_path, **settings)
    assert len(joins) == (4 if engine.coverage == "stock" else 0)
    assert not any(isinstance(parameter, Joined) for parameter in engine.parameters())
    assert_identical(engine, init_inference(AutoModelForCausalLM.from_pretrained(tmp_path), **settings))
