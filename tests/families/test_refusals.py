import pytest
import torch

from inference import init_inference

from .. import tiny
from .backends import on_torch
from .variants import rope

REFUSED = [
    ("bert", {"is_decoder": True, "add_cross_attention": True}, "add_cross_attention"),
    ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
    ("bloom", {"pretraining_tp": 2, "slow_but_exact": True}, "slow_but_exact"),
    ("distilbert", {"activation": "mish"}, "activation='mish'"),
    ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt_neo", {"activation_function": "quick_gelu"}, "activation_function"),
    ("gpt_neox", rope("dynamic", factor=2.0), "rope_type='dynamic'"),
    ("gptj", {"rotary_dim": 0}, "rotary_dim"),
    ("llama", rope("dynamic", factor=2.0), "rope_type='dynamic'"),
    ("mistral", {"is_causal": False}, "is_causal"),
    ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_window=None"),
    ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
    ("roberta", {"pad_token_id": None}, "pad_token_id"),
]


@on_torch
@pytest.mark.parametrize(("family", "options", "named"), REFUSED, ids=[f"{each[0]}-{each[2]}" for each in REFUSED])
def test_a_field_that_is_not_honoured_is_named(family, options, named, device):
    model = tiny.model(family, **options)
    with pytest.raises(ValueError, match=named):
        init_inference(model)
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


@on_torch
def test_a_two_sided_window_is_refused_when_a_call_asks_for_it(device):
    _, engine = tiny.pair("mistral", device)
    with pytest.raises(ValueError, match=r"is_causal=False .* sliding_window"):
        engine(**tiny.padded([9], "left", device), is_causal=False)
