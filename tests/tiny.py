"""Tiny random models. Their weights, biases and gains are large, since the default ones hide most mistakes."""

import copy

import pytest
import torch
import transformers

from inference import init_inference

VOCABULARY = 101
_SPECIAL = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_DENSE = {**_SIZES, "intermediate_size": 72}
_GROUPED = {**_DENSE, "num_key_value_heads": 2}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3}
_GEMMA4 = {**_GROUPED, **_MIXED_LAYERS, "head_dim": 8, "global_head_dim": 16, "sliding_window": 4}
_LAYER_TABLE = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
_LATENT = {"kv_lora_rank": 20, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10}
_LATENT |= {**_DENSE, "num_key_value_heads": 4, "n_routed_experts": 6, "moe_intermediate_size": 32, "topk_group": 1}
_LEARNED_BUFFERS = ("e_score_correction_bias", "expert_bias", "layer_scalar")
_LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {**_GROUPED, **_LINEAR_ATTENTION, "head_dim": 16, "linear_key_head_dim": 10, "linear_value_head_dim": 12}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SHARED_EXPERT = {**_EXPERTS, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 40}
_GRANITE_MAMBA = {"mamba_n_heads": 4, "mamba_expand": 1, "mamba_d_state": 10, "mamba_chunk_size": 8}
_NEMOTRON_H = {"mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 10, "n_groups": 2, "chunk_size": 8}
_NEMOTRON_H |= {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "head_dim": 8}
_DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 8,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
CONFIGS = {
    "gpt2": _SIZES,
    "llama": _GROUPED,
    "bert": _DENSE,
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 6},
    "distilbert": {**_SIZES, "hidden_dim": 72},
    "gemma": {**_GROUPED, "head_dim": 16},
    "gpt_neo": {**_SIZES, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gpt_neox": {**_DENSE, "rotary_pct": 0.5},
    "gptj": {**_SIZES, "rotary_dim": 8},
    "mistral": {**_GROUPED, "sliding_window": 4},
    "nemotron": _GROUPED,
    "nemotron_h": {
        "hidden_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 72,
        "max_position_embeddings": 64,
        **_NEMOTRON_H,
    },
    "opt": {**_SIZES, "ffn_dim": 72},
    "phi3": _GROUPED,
    "qwen2": {**_GROUPED, **_LATE_WINDOW},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "roberta": _DENSE,
    "xlm-roberta": _DENSE,
    "albert": {**_DENSE, "embedding_size": 40},
    "camembert": _DENSE,
    "cohere": _GROUPED,
    "deepseek_v3": {**_LATENT, "first_k_dense_replace": 1, "n_group": 2, "num_experts_per_tok": 2},
    "deberta-v2": {**_DENSE, **_DEBERTA_V3},
    "electra": {**_DENSE, "embedding_size": 48},
    "exaone4": {**_GROUPED, "sliding_window": None, "layer_types": ["full_attention"] * 2},
    "falcon": {**_SIZES, "ffn_hidden_size": 72},
    "gemma2": {**_GROUPED, "head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_GROUPED, **_MIXED_LAYERS, "head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 16},
    "gemma4_text": {**_GEMMA4, **_LAYER_TABLE},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe_lite": {**_LATENT, "v_head_dim": 20},
    "gpt_bigcode": _SIZES,
    "gpt_oss": {**_GROUPED, **_EXPERTS, "intermediate_size": 40, "head_dim": 16, "sliding_window": 4},
    "granite": _GROUPED,
    "granitemoehybrid": {**_GROUPED, **_LINEAR_ATTENTION, **_GRANITE_MAMBA, "shared_intermediate_size": 40},
    "lfm2": {**_GROUPED, "block_auto_adjust_ff_dim": False, "layer_types": ["conv", "full_attention"]},
    "lfm3": {**_GROUPED, "head_dim": 16, "sliding_window": 4, "layer_types": ["conv", "sliding_attention"]},
    "ministral3": {**_GROUPED, "head_dim": 16},
    "lfm2_moe": {
        **_GROUPED,
        **_EXPERTS,
        "moe_intermediate_size": 32,
        "num_dense_layers": 1,
        "layer_types": ["conv", "full_attention"],
    },
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "modernbert": {**_DENSE, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "mpnet": _DENSE,
    "nomic_bert": _DENSE,
    "gte": _DENSE,
    "olmo2": _GROUPED,
    "olmoe": {**_GROUPED, **_EXPERTS, "intermediate_size": 20},
    "phi": _GROUPED,
    "qwen2_moe": {**_GROUPED, **_SHARED_EXPERT},
    "qwen3_5_moe_text": {**_DELTA, **_SHARED_EXPERT},
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_SHARED_EXPERT},
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "moe_intermediate_size": 32},
    "smollm3": {**_GROUPED, "no_rope_layers": [1, 0]},
    "stablelm": {**_GROUPED, "partial_rotary_factor": 0.5},
    "starcoder2": _GROUPED,
}
ENCODERS = ["albert", "bert", "camembert", "distilbert", "electra", "modernbert", "mpnet", "roberta", "xlm-roberta"]
ENCODERS += ["deberta-v2", "gte", "nomic_bert"]
MIXTURES = ["mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next", "granitemoehybrid"]
MIXTURES += ["deepseek_v3", "glm4_moe_lite", "gpt_oss", "lfm2_moe"]
DECODERS = [family for family in CONFIGS if family not in ENCODERS]


def model(family, task=None, **options):
    """Return a stock model with eager attention. `task` is an Auto class, by default the family's language model."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    task = task or (transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForCausalLM)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_SPECIAL | CONFIGS[family] | options))
    return randomized(task.from_config(config, attn_implementation="eager"))


def randomized(built):
    built.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in built.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):  # With their own values, a state is forgotten within a token or two.
            parameter.copy_(noise - 1.5)
        else:
            parameter.copy_(noise * 0.15 if parameter.dim() > 1 else parameter + noise * 0.2)
    for name, buffer in built.named_buffers():
        if name.endswith(_LEARNED_BUFFERS):
            buffer.add_(torch.randn(buffer.shape, generator=generator) * 0.2)
    return built


def pair(family, device="cpu", task=None, dtype=None, **options):
    """Return the stock model in fp32 on `device`, and an engine made from a copy of it."""
    stock = model(family, task, **options).to(device)
    return stock, init_inference(copy.deepcopy(stock), dtype=dtype)


def padded(lengths, side, device="cpu"):
    """Return random prompts of these lengths, padded as a tokenizer would batch them."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(sum(lengths))) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
