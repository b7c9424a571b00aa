"""Non-default values for the config fields that change each family's arithmetic."""

from .. import tiny


def rope(kind="default", **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


def longrope(switch, pairs=6, **fields):
    factors = {"short_factor": [1 + i / 8 for i in range(pairs)], "long_factor": [2.0 + i for i in range(pairs)]}
    length = {"original_max_position_embeddings": switch}
    return rope("longrope", **factors, **length, **fields) | length


def every_expert(family):
    """Return config options that route every token to every expert.

    Rounding can change a router's choice between close scores, and in a tiny model another expert gives a different
    output. test_experts.py tests the choice itself in every dtype.
    """
    if family not in tiny.MIXTURES:
        return {}
    if "n_routed_experts" in tiny.CONFIGS[family]:
        return {"n_routed_experts": 3, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
    return {
        "num_local_experts" if family in ("mixtral", "granitemoehybrid") else "num_experts": 3,
        "num_experts_per_tok": 3,
    }


_BERT = {"hidden_act": "relu", "layer_norm_eps": 0.1, "type_vocab_size": 3}
_LLAMA = {"hidden_act": "gelu_new", "rms_norm_eps": 0.1, "tie_word_embeddings": True}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_SIZES = {"n_inner": 40, "activation_function": "relu", "layer_norm_epsilon": 0.1}
_EARLY_WINDOW = {
    "use_sliding_window": True,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"],
}

_GEMMA = {"query_pre_attn_scalar": 9, "final_logit_softcapping": 2.0, "hidden_activation": "silu", "rms_norm_eps": 0.1}
_TWO_ROPES = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    }
}
_GEMMA4 = {"final_logit_softcapping": 2.0, "hidden_activation": "silu", "rms_norm_eps": 0.1, "attention_bias": True}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 20}
SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
_GRANITE_HYBRID = {"position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_d_conv": 3, "rms_norm_eps": 0.1}
_DELTA = {"linear_conv_kernel_dim": 3, "linear_num_key_heads": 3, "linear_num_value_heads": 6, "rms_norm_eps": 0.1}
_MSCALE = rope("yarn", factor=4.0, original_max_position_embeddings=16, mscale=0.7, mscale_all_dim=1.3)
_ROUTING = {"norm_topk_prob": False, "routed_scaling_factor": 1.3, "n_shared_experts": 2}

# One for each family: it runs in every dtype, on every back end and over two ranks.
CHANGED = {
    "bert": _BERT,
    "bloom": {"layer_norm_epsilon": 0.1, "tie_word_embeddings": False, "pretraining_tp": 2},
    "distilbert": {"activation": "relu", "sinusoidal_pos_embds": True},
    "gemma": {"rms_norm_eps": 0.1, "attention_bias": True, "num_key_value_heads": 1, **rope()},
    "gpt2": {**_SIZES, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    "gpt_neo": {"intermediate_size": 40, "activation_function": "silu", "layer_norm_epsilon": 0.1, "window_size": 3},
    "gpt_neox": {"hidden_act": "gelu_fast", "layer_norm_eps": 0.1, **rope("linear", factor=2.0)},
    "gptj": {**_SIZES, "rotary_dim": 4},
    "llama": {**_LLAMA, **_BIASES, "head_dim": 20, **rope()},
    "mistral": {**_LLAMA, "head_dim": 8, "sliding_window": 3, **rope()},
    "nemotron": {**_BIASES, "norm_eps": 0.1, "head_dim": 16, **rope(partial_rotary_factor=0.25)},
    "nemotron_h": {"layer_norm_epsilon": 0.1, "mlp_bias": True, "mlp_hidden_act": "gelu", "use_conv_bias": False},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 32, "activation_function": "gelu"},
    "phi3": {**_LLAMA, "sliding_window": 5, **longrope(32, pairs=3, partial_rotary_factor=0.5)},
    "qwen2": {**_LLAMA, **rope("yarn", factor=4.0, original_max_position_embeddings=16)},
    "qwen3": {"rms_norm_eps": 0.1, "attention_bias": True, **_EARLY_WINDOW, **rope()},
    "roberta": _BERT,
    "xlm-roberta": {**_BERT, "pad_token_id": 5},
    "albert": {**_BERT, "num_hidden_layers": 3, "num_hidden_groups": 2, "embedding_size": 56},
    "camembert": _BERT,
    "cohere": {"use_qk_norm": True, "logit_scale": 0.3, "layer_norm_eps": 0.1, "attention_bias": True, **rope()},
    "deepseek_v3": {**_LLAMA, **_MSCALE, **_ROUTING, "attention_bias": True},
    "deberta-v2": {**_BERT, "share_att_key": False, "position_biased_input": True, "max_relative_positions": 7},
    "electra": {**_BERT, "embedding_size": 32},
    "exaone4": {**_LLAMA, **_EARLY_WINDOW, "head_dim": 8, **rope()},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True, "activation": "relu", **rope()},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5, **rope()},
    "gemma3_text": {**_GEMMA, **_TWO_ROPES},
    "gemma4_text": {**_GEMMA4, **SHARED_KV, "hidden_size_per_layer_input": 36},
    "gemma4_unified_text": {**_GEMMA4, **_KEYS_AS_VALUES, **_TWO_ROPES, "tie_word_embeddings": False},
    "glm4_moe_lite": {**_ROUTING, "q_lora_rank": None, "rope_interleave": False, "kv_lora_rank": 34, **rope()},
    "gpt_bigcode": {**_SIZES, "scale_attn_weights": False, "tie_word_embeddings": False},
    "gpt_oss": {**_EARLY_WINDOW, "swiglu_alpha": 1.2, "swiglu_limit": 1.5, "rms_norm_eps": 0.1, **rope()},
    "granite": {**_LLAMA, **_BIASES, **_MULTIPLIERS, "logits_scaling": 0.7},
    "granitemoehybrid": {**_MULTIPLIERS, **_GRANITE_HYBRID, "logits_scaling": 0.7, "attention_bias": True, **rope()},
    "lfm2": {"conv_L_cache": 4, "norm_eps": 0.1, "layer_types": ["full_attention", "conv"], **rope()},
    "lfm3": {
        **_TWO_ROPES,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "conv", "full_attention"],
        "conv_L_cache": 4,
        "norm_eps": 0.1,
        "attention_bias": True,
    },
    "ministral3": {
        **_LLAMA,
        "sliding_window": 5,
        **rope("yarn", factor=16.0, original_max_position_embeddings=4, llama_4_scaling_beta=0.4),
    },
    "lfm2_moe": {"num_dense_layers": 0, "norm_topk_prob": False, "routed_scaling_factor": 0.7, "norm_eps": 0.1},
    "mixtral": {**_LLAMA, "sliding_window": 3, "num_local_experts": 3, "head_dim": 8, **rope()},
    "modernbert": {**_BIASES, **_TWO_ROPES, "norm_bias": True, "norm_eps": 0.1, "hidden_activation": "silu"},
    "mpnet": {"hidden_act": "relu", "layer_norm_eps": 0.1, "relative_attention_num_buckets": 40},
    "nomic_bert": {**_BERT, "head_dim": 8, **rope()},
    "gte": {**_BERT, "type_vocab_size": 0, **rope("linear", factor=2.0)},
    "olmo2": {**_LLAMA, "attention_bias": True, "num_key_value_heads": 1, **rope()},
    "olmoe": {**_LLAMA, "clip_qkv": 1.2, "attention_bias": True, "norm_topk_prob": True},
    "phi": {"qk_layernorm": True, "hidden_act": "relu", "layer_norm_eps": 0.1, **rope(partial_rotary_factor=1.0)},
    "qwen2_moe": {**_LLAMA, **_EARLY_WINDOW, "mlp_only_layers": [0], "qkv_bias": False},
    "qwen3_5_moe_text": {**_DELTA, "layer_types": ["full_attention", "linear_attention"], "linear_num_key_heads": 6},
    "qwen3_5_text": {**_DELTA, "tie_word_embeddings": True, "attention_bias": True, **rope(partial_rotary_factor=0.5)},
    "qwen3_next": {**_DELTA, "norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_moe": {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 3},
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 3, "mlp_bias": True},
    "stablelm": {"qk_layernorm": True, "use_parallel_residual": True, "use_qkv_bias": True, "layer_norm_eps": 0.1},
    "starcoder2": {"sliding_window": 3, "use_bias": False, "norm_epsilon": 0.1, "hidden_act": "relu", **rope()},
}

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_NEMOTRON_EXPERTS = {"layers_block_type": ["full_attention", "moe", "linear_attention", "moe"]}
_NEMOTRON_EXPERTS |= {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 40}
OTHERS = {
    "bert-decoder": ("bert", {"is_decoder": True}),
    "bloom-8-heads": ("bloom", {"n_head": 8, "slow_but_exact": True}),
    "bloom-normed-residual": ("bloom", {"apply_residual_connection_post_layernorm": True}),
    "electra-decoder": ("electra", {"is_decoder": True, "embedding_size": 32}),
    "falcon-serial": ("falcon", {"parallel_attn": False, "multi_query": False}),
    "falcon-one-norm": ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}),
    "gemma2-no-caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4-no-layer-inputs": ("gemma4_text", {**SHARED_KV, **_KEYS_AS_VALUES, "hidden_size_per_layer_input": 0}),
    "gpt_bigcode-all-heads": ("gpt_bigcode", {"multi_query": False}),
    "granitemoehybrid-dense": ("granitemoehybrid", {"num_local_experts": 0, "mamba_conv_bias": False}),
    "granitemoehybrid-no-mamba": ("granitemoehybrid", {"layer_types": ["full_attention"] * 2}),
    "nemotron_h-experts": ("nemotron_h", _NEMOTRON_EXPERTS),
    "nemotron_h-latent-experts": ("nemotron_h", {**_NEMOTRON_EXPERTS, "moe_latent_size": 24}),
    "lfm2-adjusted-mlp": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 32}),
    "lfm2-no-conv": ("lfm2", {"layer_types": ["full_attention"] * 2, "tie_word_embeddings": False}),
    "lfm3-bare": (
        "lfm3",
        {"use_sandwich_norm": False, "use_attention_gate": False, "layer_types": ["conv", "full_attention"]},
    ),
    "gpt_oss-whole-panels": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 64, "attention_bias": False}),
    "lfm2_moe-no-bias": ("lfm2_moe", {"use_expert_bias": False, "routed_scaling_factor": 2.0}),
    "mixtral-top-1": ("mixtral", {"num_experts_per_tok": 1}),
    "olmoe-every-expert": ("olmoe", {"num_experts_per_tok": 6}),
    "qwen2_moe-normalized": ("qwen2_moe", {"norm_topk_prob": True, "num_experts": 40, "num_experts_per_tok": 2}),
    "qwen3_moe-top-1": ("qwen3_moe", {"num_experts_per_tok": 1, "moe_intermediate_size": 12}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "reorder_and_upcast_attn": True}),
    "gpt_neo-all-local": ("gpt_neo", {"attention_types": [[["local"], 2]], "window_size": 1}),
    "gpt_neo-all-global": ("gpt_neo", {"attention_types": [[["global"], 2]]}),
    "gpt_neox-serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    "gpt_neox-odd-rotary": ("gpt_neox", {"rotary_pct": 0.25}),
    "llama-llama3": ("llama", rope("llama3", **_LLAMA3)),
    "llama-proportional": ("llama", rope("proportional", partial_rotary_factor=0.5)),
    "llama-longrope": ("llama", longrope(12, factor=4.0)),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "opt-bare": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "opt-no-final-norm": ("opt", {"_remove_final_layer_norm": True, "word_embed_proj_dim": 64}),
    "phi3-switch-in-prompt": ("phi3", longrope(8)),
    "phi3-switch-after-prompt": ("phi3", longrope(9)),
    "phi3-switch-on-the-way": ("phi3", longrope(12)),
    "phi3-switch-in-every-prompt": ("phi3", longrope(1, attention_factor=1.1)),
    "qwen2-no-window": ("qwen2", {"use_sliding_window": False}),
    "roberta-decoder": ("roberta", {"is_decoder": True}),
}
