import copy

import pytest
import torch

from inference import init_inference

from .. import tiny
from .backends import TOLERANCE, on_torch
from .variants import rope

REFUSED = [
    ("bert", {"is_decoder": True, "add_cross_attention": True}, "add_cross_attention"),
    ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ("bloom", {"pretraining_tp": 2, "slow_but_exact": True}, "slow_but_exact"),
    ("deepseek_v3", {"num_experts_per_tok": 4}, "num_experts_per_tok"),
    ("gpt_oss", {"swiglu_limit": 0.0}, "swiglu_limit"),
    ("deberta-v2", {"conv_kernel_size": 3}, "conv_kernel_size"),
    ("deberta-v2", {"pos_att_type": ["c2p"]}, "pos_att_type"),
    ("distilbert", {"activation": "mish"}, "activation='mish'"),
    ("bert", {"is_causal": True}, "is_causal=True"),
    ("stablelm", {"is_causal": False}, "is_causal=False"),
    ("falcon", {"alibi": True}, "alibi"),
    ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma4_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
    ("gemma4_text", {"vocab_size_per_layer_input": 50}, "vocab_size_per_layer_input"),
    ("granitemoehybrid", {"mamba_proj_bias": True}, "mamba_proj_bias"),
    ("nemotron_h", {"time_step_limit": (0.0, 0.1)}, "time_step_limit"),
    ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt_neo", {"activation_function": "mish"}, "activation_function"),
    ("gpt_neox", rope("dynamic", factor=2.0), "rope_type='dynamic'"),
    ("gptj", {"rotary_dim": 0}, "rotary_dim"),
    ("llama", rope("dynamic", factor=2.0), "rope_type='dynamic'"),
    ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_window=None"),
    ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
    ("roberta", {"pad_token_id": None}, "pad_token_id"),
]


@on_torch
@pytest.mark.parametrize(("family", "options", "named"), REFUSED, ids=[f"{case[0]}-{case[2]}" for case in REFUSED])
def test_a_field_that_is_not_honoured_is_named(family, options, named, device):
    model = tiny.model(family, **options)
    with pytest.raises(ValueError, match=named):
        init_inference(model, allow_linear=False)
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


NOT_RUNNABLE = "rotary_dim", "sliding_window=None", "layer_types", "pad_token_id"
NOT_RUNNABLE += "num_kv_shared_layers", "vocab_size_per_layer_input"
RUNNABLE = [case for case in REFUSED if case[2] not in NOT_RUNNABLE]


@on_torch
@pytest.mark.parametrize(("family", "options", "named"), RUNNABLE, ids=[f"{case[0]}-{case[2]}" for case in RUNNABLE])
def test_by_default_an_unsupported_field_selects_the_linear_tier(family, options, named, device):
    stock, batch = tiny.model(family, **options), tiny.padded([2, 5, 9], "right")
    with pytest.warns(UserWarning, match=rf"with \d+ packed linear layers.*{named}"):
        engine = init_inference(copy.deepcopy(stock), dtype="int8")
    assert engine.coverage == "linear" and named in repr(engine)
    assert tiny.relative_error(engine(**batch).logits, stock(**batch).logits) < TOLERANCE["int8"]
