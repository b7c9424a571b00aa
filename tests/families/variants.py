"""For each family, the config fields that change its arithmetic, off their defaults."""


def rope(kind="default", **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


def longrope(switch, pairs=6, **fields):
    factors = {"short_factor": [1 + i / 8 for i in range(pairs)], "long_factor": [2.0 + i for i in range(pairs)]}
    length = {"original_max_position_embeddings": switch}
    return rope("longrope", **factors, **length, **fields) | length


_BERT = {"hidden_act": "relu", "layer_norm_eps": 0.1, "type_vocab_size": 3}
_LLAMA = {"hidden_act": "gelu_new", "rms_norm_eps": 0.1, "tie_word_embeddings": True}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_SIZES = {"n_inner": 40, "activation_function": "relu", "layer_norm_epsilon": 0.1}
_EARLY_WINDOW = {
    "use_sliding_window": True,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"],
}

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
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 32, "activation_function": "gelu"},
    "phi3": {**_LLAMA, "sliding_window": 5, **longrope(32, pairs=3, partial_rotary_factor=0.5)},
    "qwen2": {**_LLAMA, **rope("yarn", factor=4.0, original_max_position_embeddings=16)},
    "qwen3": {"rms_norm_eps": 0.1, "attention_bias": True, **_EARLY_WINDOW, **rope()},
    "roberta": _BERT,
    "xlm-roberta": {**_BERT, "pad_token_id": 5},
}

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
OTHERS = {
    "bert-decoder": ("bert", {"is_decoder": True}),
    "bloom-8-heads": ("bloom", {"n_head": 8, "slow_but_exact": True}),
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
