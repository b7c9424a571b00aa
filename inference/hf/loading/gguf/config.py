"""Makes a transformers config from a GGUF file's metadata.

transformers' mappings give the sizes. They leave much else at the config's defaults, so each architecture adds what
llama.cpp's converter writes, and what its loader assumes where the converter writes nothing.
"""

from collections.abc import Callable
from typing import Any

import transformers
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf.gguf_config_mapping import GGUF_CONFIG_ARCHS

from ....families.family import UnsupportedModel
from . import rope
from .file import GgufFile

Fields = dict[str, Any]
_TOKEN_IDS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}


def read_config(file: GgufFile) -> Any:
    if file.architecture not in ARCHITECTURES:
        raise UnsupportedModel(
            f"{file.name} has the GGUF architecture {file.architecture!r}, which is not supported. These are: "
            + ", ".join(sorted(ARCHITECTURES))
        )
    if file.get("attention.causal") is False or file.get("pooling_type"):
        raise UnsupportedModel(f"{file.name} is an embedder or a reranker: only GGUF files of decoders are supported")
    if rotation := next((key for key in file.metadata if "hadamard" in key), None):
        raise UnsupportedModel(f"{file.name} has rotated weights ({rotation}), which are not supported")
    if "token_embd.weight" not in file.tensors:
        raise ValueError(f"{file.name} has no token embeddings: it may be an adapter, or only a vocabulary")
    if not 0 < file["block_count"] <= len(file.tensors):
        raise ValueError(f"{file.name} claims {file['block_count']} layers, and has {len(file.tensors)} tensors")
    fields = {
        **{ours: file.metadata.get(f"tokenizer.ggml.{theirs}") for ours, theirs in _TOKEN_IDS.items()},
        **ARCHITECTURES[file.architecture](file),
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    config = transformers.AutoConfig.for_model(**fields)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


def _decoder(file: GgufFile, model_type: str, **fields: Any) -> Fields:
    """Return the fields that Llama has, overridden by `fields`."""
    renamed = {ours: file.get(theirs) for theirs, ours in GGUF_CONFIG_MAPPING["llama"].items() if "rope" not in theirs}
    ropes = rope.parameters(file)
    if (rotated := file.get("rope.dimension_count")) not in (None, fields.get("head_dim"), _head_dim(file)):
        if model_type != "phi3":
            raise UnsupportedModel(f"{file.name} applies RoPE to only {rotated} values of each head")
        ropes["partial_rotary_factor"] = rotated / _head_dim(file)
    common = {name: value for name, value in renamed.items() if value is not None} | {
        "model_type": model_type,
        "num_hidden_layers": file["block_count"],
        "num_key_value_heads": file.get("attention.head_count_kv", file["attention.head_count"]),
        "head_dim": _head_dim(file),
        "rms_norm_eps": file["attention.layer_norm_rms_epsilon"],
        "rope_parameters": ropes,
    }
    return common | fields


def _head_dim(file: GgufFile) -> int:
    return file.get("attention.key_length") or file["embedding_length"] // file["attention.head_count"]


def _biases(file: GgufFile) -> Fields:
    return {"attention_bias": file.has("attn_output.bias"), "mlp_bias": file.has("ffn_up.bias")}


def _experts(file: GgufFile, count: str = "num_experts", width: str = "moe_intermediate_size") -> Fields:
    """`count` and `width` are the config's names for the number of experts and for their intermediate size."""
    expert_width = file.get("expert_feed_forward_length") or file["feed_forward_length"]
    return {count: file["expert_count"], "num_experts_per_tok": file["expert_used_count"], width: expert_width}


def _layer_types(file: GgufFile, period: int) -> list[str]:
    """Say which layers have a window. Unless the file lists them, all do but the last of each `period`."""
    pattern = file.get("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [pattern == 0 or (layer + 1) % pattern for layer in range(file["block_count"])]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def _llama(file: GgufFile) -> Fields:
    """Mistral's files are Llama's. They do not record a window, so there is none, as in llama.cpp."""
    if file.get("expert_count"):
        return _decoder(file, "mixtral", **_experts(file, "num_local_experts", "intermediate_size"))
    return _decoder(file, "llama", **_biases(file))


def _mistral3(file: GgufFile) -> Fields:
    if not (beta := file.get("attention.temperature_scale")):
        return _llama(file)
    return _decoder(file, "ministral3", rope_parameters=rope.parameters(file) | {"llama_4_scaling_beta": beta})


def _granite_multipliers(file: GgufFile) -> Fields:
    return {
        "attention_multiplier": file.get("attention.scale") or _head_dim(file) ** -0.5,
        "embedding_multiplier": file.get("embedding_scale") or 1.0,
        "residual_multiplier": file.get("residual_scale") or 1.0,
        "logits_scaling": file.get("logit_scale") or 1.0,
    }


def _granite(file: GgufFile) -> Fields:
    if file.get("rope.scaling.finetuned") is False:  # Granite's files use this key to turn RoPE off.
        raise UnsupportedModel(f"{file.name} is a Granite model without RoPE, which is not supported")
    return _decoder(file, "granite", **_biases(file), **_granite_multipliers(file))


def _granite_hybrid(file: GgufFile) -> Fields:
    kv_heads = file["attention.head_count_kv"]
    return _decoder(
        file,
        "granitemoehybrid",
        **_granite_multipliers(file),
        num_key_value_heads=max(kv_heads),
        layer_types=["full_attention" if heads else "linear_attention" for heads in kv_heads],
        position_embedding_type="rope" if file.get("rope.scaling.finetuned", True) else "nope",
        num_local_experts=file.get("expert_count", 0),
        num_experts_per_tok=file.get("expert_used_count", 0),
        shared_intermediate_size=file.get("expert_shared_feed_forward_length") or file["feed_forward_length"],
        mamba_n_heads=file["ssm.time_step_rank"],
        mamba_n_groups=file["ssm.group_count"],
        mamba_d_state=file["ssm.state_size"],
        mamba_d_conv=file["ssm.conv_kernel"],
        mamba_expand=file["ssm.inner_size"] // file["embedding_length"],
        mamba_conv_bias=file.has("ssm_conv1d.bias"),
    )


def _deepseek(file: GgufFile) -> Fields:
    """DeepSeek-V3 and GLM-4.7-Flash compute the same. DeepSeek-V2 routes by a softmax, without a bias."""
    if not file.has("exp_probs_b.bias") or file.get("attention.temperature_scale"):
        raise UnsupportedModel(f"{file.name} is a deepseek2 model unlike DeepSeek-V3, which is not supported")
    ropes, rotated = rope.parameters(file), file["rope.dimension_count"]
    if "mscale_all_dim" in ropes:  # This converter stores a tenth of it.
        ropes["mscale"] = ropes["mscale_all_dim"] = 10 * ropes["mscale_all_dim"]
    return _decoder(
        file,
        "deepseek_v3",
        **_experts(file, "n_routed_experts"),
        head_dim=rotated,
        rope_parameters=ropes,
        num_hidden_layers=file["block_count"] - file.get("nextn_predict_layers", 0),
        num_key_value_heads=file["attention.head_count"],
        q_lora_rank=file.get("attention.q_lora_rank"),
        kv_lora_rank=file["attention.kv_lora_rank"],
        qk_rope_head_dim=rotated,
        qk_nope_head_dim=file.get("attention.key_length_mla", file["attention.key_length"]) - rotated,
        v_head_dim=file.get("attention.value_length_mla", file["attention.value_length"]),
        first_k_dense_replace=sum(name.endswith(".ffn_gate.weight") for name in file.tensors),
        n_shared_experts=file["expert_shared_count"],
        n_group=file.get("expert_group_count", 1),
        topk_group=file.get("expert_group_used_count", 1),
        routed_scaling_factor=file.get("expert_weights_scale", 1.0),
        norm_topk_prob=file.get("expert_weights_norm", False),
    )


def _gpt2(file: GgufFile) -> Fields:
    sizes = {ours: file[theirs] for theirs, ours in GGUF_CONFIG_MAPPING["gpt2"].items()}
    return {
        "model_type": "gpt2",
        "n_positions": sizes.pop("n_ctx"),
        "n_inner": sizes.pop("feed_forward_length"),
        **sizes,
    }


def _qwen2_moe(file: GgufFile) -> Fields:
    shared = file.get("expert_shared_feed_forward_length") or file["feed_forward_length"]
    return _decoder(file, "qwen2_moe", **_experts(file), shared_expert_intermediate_size=shared, norm_topk_prob=False)


def _phi3(file: GgufFile) -> Fields:
    return _decoder(
        file,
        "phi3",
        sliding_window=file.get("attention.sliding_window") or None,
        original_max_position_embeddings=file.get("rope.scaling.original_context_length", file["context_length"]),
    )


def _olmo2(file: GgufFile) -> Fields:
    if file.get("attention.sliding_window"):
        raise UnsupportedModel(f"{file.name} is an OLMo 3 model, whose GGUF files are not supported")
    return _decoder(file, "olmo2")


def _query_scalar(file: GgufFile, layers_of_27b: int) -> int:
    """Files do not record Gemma's query scale. Only the 27B models do not take it from the size of a head."""
    is_27b = file["block_count"] == layers_of_27b
    return file["embedding_length"] // file["attention.head_count"] if is_27b else _head_dim(file)


def _gemma2(file: GgufFile) -> Fields:
    return _decoder(
        file,
        "gemma2",
        query_pre_attn_scalar=_query_scalar(file, layers_of_27b=46),
        sliding_window=file.get("attention.sliding_window", 4096),
        layer_types=_layer_types(file, 2),
        attn_logit_softcapping=file.get("attn_logit_softcapping", 50.0),
        final_logit_softcapping=file.get("final_logit_softcapping", 30.0),
    )


def _gemma_with_two_ropes(file: GgufFile, model_type: str, **fields: Any) -> Fields:
    window = file.get("attention.sliding_window")
    sliding_rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    return _decoder(
        file,
        model_type,
        sliding_window=window or file["context_length"],
        layer_types=_layer_types(file, 6 if window else 1),
        rope_parameters={"full_attention": rope.parameters(file), "sliding_attention": sliding_rope},
        final_logit_softcapping=file.get("final_logit_softcapping") or None,
        **fields,
    )


def _gemma3(file: GgufFile) -> Fields:
    return _gemma_with_two_ropes(file, "gemma3_text", query_pre_attn_scalar=_query_scalar(file, layers_of_27b=62))


def _gemma4(file: GgufFile) -> Fields:
    def of_layer(key: str, layer: int) -> int:
        return file[key][layer] if isinstance(file[key], list) else file[key]

    sliding, full = map(_layer_types(file, 6).index, ("sliding_attention", "full_attention"))
    experts = {
        "enable_moe_block": True,
        "num_experts": file.get("expert_count"),
        "top_k_experts": file.get("expert_used_count"),
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
    }
    return _gemma_with_two_ropes(
        file,
        "gemma4_text",
        head_dim=file["attention.key_length_swa"],
        global_head_dim=file["attention.key_length"],
        num_key_value_heads=of_layer("attention.head_count_kv", sliding),
        num_global_key_value_heads=of_layer("attention.head_count_kv", full),
        attention_k_eq_v=file.has(f"blk.{full}.attn_k.weight") and not file.has(f"blk.{full}.attn_v.weight"),
        intermediate_size=of_layer("feed_forward_length", 0),
        use_double_wide_mlp=of_layer("feed_forward_length", -1) > of_layer("feed_forward_length", 0),
        num_kv_shared_layers=file.get("attention.shared_kv_layers", 0),
        hidden_size_per_layer_input=file.get("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=file.tensors["token_embd.weight"].shape[0],
        **experts if file.get("expert_count") else {},
    )


def _gpt_oss(file: GgufFile) -> Fields:
    ropes = rope.parameters(file)
    return _decoder(
        file,
        "gpt_oss",
        **_experts(file, "num_local_experts", "intermediate_size"),
        sliding_window=file["attention.sliding_window"],
        layer_types=_layer_types(file, 2),
        # Older converters did not record `truncate`, which the published models turn off.
        rope_parameters={"truncate": False} | ropes if ropes["rope_type"] == "yarn" else ropes,
    )


def _mapped_by_transformers(file: GgufFile) -> Fields:
    if file.architecture not in GGUF_CONFIG_ARCHS:
        raise UnsupportedModel(
            f"GGUF files of {file.architecture} need a newer transformers than {transformers.__version__}, such as 5.27"
        )
    metadata = type(file.metadata)(file.metadata | {"tokenizer.ggml.tokens": None})
    fields = GGUF_CONFIG_ARCHS[file.architecture](metadata, tuple(file.tensors))
    return fields | {"rope_parameters": fields["rope_parameters"] | rope.parameters(file)}


def _qwen35(file: GgufFile) -> Fields:
    fields = _mapped_by_transformers(file)
    if recurrent := file.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]
        fields["layer_types"] = kinds[: fields["num_hidden_layers"]]
    return fields


def _lfm2(file: GgufFile) -> Fields:
    if file.get("attention.sliding_window"):
        raise UnsupportedModel(f"{file.name} is an LFM2 model with a sliding window, which is not supported")
    return _mapped_by_transformers(file)


def _lfm2_moe(file: GgufFile) -> Fields:
    kv_heads = file["attention.head_count_kv"]
    return _decoder(
        file,
        "lfm2_moe",
        **_experts(file),
        num_key_value_heads=max(kv_heads),
        layer_types=["full_attention" if heads else "conv" for heads in kv_heads],
        norm_eps=file["attention.layer_norm_rms_epsilon"],
        conv_L_cache=file["shortconv.l_cache"],
        num_dense_layers=file.get("leading_dense_block_count", 0),
    )


ARCHITECTURES: dict[str, Callable[[GgufFile], Fields]] = {
    "deepseek2": _deepseek,
    "gemma": lambda file: _decoder(file, "gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "olmoe": lambda file: _decoder(file, "olmoe", **_experts(file, width="intermediate_size"), norm_topk_prob=False),
    "phi3": _phi3,
    "qwen2": lambda file: _decoder(file, "qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda file: _decoder(file, "qwen3", attention_bias=file.has("attn_output.bias")),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3moe": lambda file: _decoder(file, "qwen3_moe", **_experts(file), norm_topk_prob=True),
    "smollm3": lambda file: _decoder(file, "smollm3", no_rope_layer_interval=4),
}
"""By the name in `general.architecture`."""
