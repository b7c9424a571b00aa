"""The tiny checkpoints that the GGUF fixtures were converted from, and the text that their vocabularies were cut to."""

import copy
import zlib

import torch
import transformers

VOCABULARY = 264
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_TIED = {"tie_word_embeddings": True}
_HEADS = {"head_dim": 16}  # Not hidden_size / heads, which a config would assume.
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 200.0,
    "short_factor": [1.0, 1.25, 1.5],
    "long_factor": [2.0, 3.0, 5.0],
    "partial_rotary_factor": 0.75,
}
_GEMMA = {**_TIED, **_HEADS, "sliding_window": 5}
_GEMMA4 = {**_GEMMA, "global_head_dim": 32, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": VOCABULARY}
_TWO_KINDS = ["sliding_attention", "full_attention"]
_DELTA_RULE = {
    **_HEADS,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 32,
}
_CONVOLUTIONS = {**_TIED, "layer_types": ["conv", "full_attention"]}
_MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_MAMBA = {
    **_MULTIPLIERS,
    "layer_types": ["linear_attention", "full_attention"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}

CASES = {
    "llama": ("llama", {**_TIED, **_HEADS, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama-3": (
        "llama",
        {
            **_HEADS,
            "max_position_embeddings": 16384,
            "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 8192},
        },
    ),
    "llama-other-divisors": ("llama", {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama-k-quants": ("llama", {**_TIED, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", _LOCAL_EXPERTS),
    "ministral3": (
        "ministral3",
        {
            **_HEADS,
            "max_position_embeddings": 32,
            "rope_parameters": _YARN
            | {
                "original_max_position_embeddings": 8,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "smollm3": ("smollm3", {**_TIED, "num_hidden_layers": 4}),
    "granite": ("granite", _MULTIPLIERS),
    "granite-hybrid": ("granitemoehybrid", {**_MAMBA, "num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite-hybrid-moe": ("granitemoehybrid", _MAMBA | _LOCAL_EXPERTS),
    "deepseek-v3": (
        "deepseek_v3",
        {
            **_LATENT,
            "first_k_dense_replace": 1,
            "n_group": 2,
            "topk_group": 1,
            "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
        },
    ),
    "glm-4.7-flash": ("glm4_moe_lite", _LATENT),
    "gpt2": ("gpt2", {**_TIED, "n_ctx": 256}),
    "olmo2": ("olmo2", {}),
    "olmoe": ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}),
    "phi3": ("phi3", {"sliding_window": 9, "original_max_position_embeddings": 256}),
    "phi3-longrope": ("phi3", {**_TIED, "original_max_position_embeddings": 16, "rope_parameters": _LONGROPE}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN | {"beta_fast": 4.0}}),
    "qwen2-moe": ("qwen2_moe", {**_EXPERTS, "shared_expert_intermediate_size": 96}),
    "qwen3": ("qwen3", {**_TIED, **_HEADS}),
    "qwen3-moe": ("qwen3_moe", {**_HEADS, **_EXPERTS, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", _DELTA_RULE),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**_DELTA_RULE, **_EXPERTS, "shared_expert_intermediate_size": 64}),
    "gemma": ("gemma", {**_TIED, **_HEADS}),
    "gemma2": (
        "gemma2",
        {**_GEMMA, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            "query_pre_attn_scalar": 16,
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": _TWO_KINDS * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            "layer_types": _TWO_KINDS,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            **_HEADS,
            **_LOCAL_EXPERTS,
            "intermediate_size": 64,
            "sliding_window": 5,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "lfm2": ("lfm2", {**_CONVOLUTIONS, "block_auto_adjust_ff_dim": False}),
    "lfm2-moe": ("lfm2_moe", {**_CONVOLUTIONS, **_EXPERTS, "num_dense_layers": 1}),
}

TEXT = (
    " Hello  world, it's 12345.67 o'clock; I'LL pay $1,000,000!\n\n\n\tdef f(x):\r\n        return x**2  # ok   \n"
    "a 1 22  333   4444 ²½ naïve Ünïcode é 你好，世界。こんにちは 한국어 Привет 🦙👩‍👩‍👧 CamelCaseWord path/to/file\n "  # noqa: RUF001
)


def original(name):
    """Build a case's checkpoint. Its weights depend only on their names, and take few values, so that they compress."""
    model_type, options = CASES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for path, weight in sorted(model.state_dict().items()):
        generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
        levels = torch.randint(-2, 3, weight.shape, generator=generator)
        is_gain = weight.dim() == 1 and not path.endswith("bias")
        weight.copy_(1 + levels / 8 if is_gain else levels / (8 if config.hidden_size == 32 else 32))
    return model.eval().requires_grad_(False)
