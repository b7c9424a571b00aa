"""A tiny random model of any type, made by shrinking its default config."""

import re

import torch
import transformers

VOCABULARY = 160
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input text_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size d_latents true_hidden_size intra_bottleneck_size "
    "pooler_hidden_size projection_dim mm_embed_dim output_proj_dims entity_emb_size entity_vocab_size chunk_size "
    "mamba_chunk_size block_dim adapter_in_dim encoder_hash_byte_group_vocab hidden_size_global",
    96: "intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "dim_ff feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_dim prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input",
    16: "head_dim d_head dim_head d_kv kv_channels v_head_dim attention_head_size qk_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim index_head_dim state_size mamba_d_state ssm_state_size swa_head_dim "
    "linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_encoder_attention_heads num_decoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads index_n_heads linear_num_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts n_group num_experts_per_token num_expert_group",
    1: "topk_group",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
# Fields that the rules above cannot derive, by model type.
OVERRIDES = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_intermediate_size": 96},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 512, "embedding_dim": 512, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def _fields(config, depth):
    defaults = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    layers = {defaults[name] for name in _DEPTHS if isinstance(defaults.get(name), int)}
    fields = {}
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = (
                {"model_type": value.model_type} | _fields(value, depth) | OVERRIDES.get(value.model_type, {})
            )
        elif name in SIZES and (type(value) is int or (value is None and re.search("expert|head|^vocab", name))):
            fields[name] = SIZES[name]
        elif name in _DEPTHS and depth and type(value) is int:
            fields[name] = min(depth, value)
        elif name in SIZES and isinstance(value, list):
            fields[name] = SIZES[name]
        elif depth and isinstance(value, list) and len(value) in layers and len(value) > depth:
            fields[name] = value[: depth - 1] + value[-1:]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            fields[name] = VOCABULARY - 1 - len(fields) % 20
    if "qk_rope_head_dim" in fields and "head_dim" in fields and config.head_dim == config.qk_rope_head_dim:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    return fields


def configs(kind, **options):
    """Yield config factories to try in turn: with four layers, then the default number, which some layouts need."""
    default = transformers.CONFIG_MAPPING[kind]
    for depth in 4, None:
        yield lambda depth=depth: default(**_fields(default(), depth) | OVERRIDES.get(kind, {}) | options)


def model(kind, task, check=lambda model: None, **options):
    """Return the first tiny model for which `check` does not raise. If there is none, raise the last error."""
    for make in configs(kind, **options):
        try:
            with torch.device("meta"):
                if (size := task.from_config(make()).num_parameters()) > 60e6:
                    raise MemoryError(f"{size:,} parameters")
            built = with_large_weights(task.from_config(make()).eval().requires_grad_(False))
            check(built)
            return built
        except Exception as error:
            failure = error
    raise failure


def with_large_weights(built):
    """Randomize the matrices at a scale that preserves their inputs' magnitude, so that each affects the result."""
    generator = torch.Generator().manual_seed(0)
    for module in built.modules():
        for name, parameter in module.named_parameters(recurse=False):
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1 and min(parameter.shape[-2:]) >= 32:
                parameter.copy_(noise * 0.1)
            elif name == "bias":
                parameter.add_(noise * 0.1)
    return built
