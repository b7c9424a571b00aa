"""Gemma 4's text models: Gemma 3's block with plain norms, unscaled scores, a norm on the values and a scalar for each
layer. Heads differ by the kind of layer, late layers may share an earlier one's KV, and some sizes have per-layer
embeddings or experts."""

import inspect
from dataclasses import replace
from typing import Any

from ..spec import (
    AttentionSpec,
    EmbeddingSpec,
    Layer,
    LayerInputMlpSpec,
    LayerInputsSpec,
    LogitsSpec,
    MlpSpec,
    StackSpec,
    Sublayer,
)
from . import gemma, gemma2, gemma4_mixture, llama, rope
from .family import Family, UnsupportedModel, activation, is_sliding, linear, positive, vector, window

_OUTPUTS = {
    "gemma4_text": "models.gemma4.modeling_gemma4:Gemma4TextModelOutputWithPast",
    "gemma4_unified_text": "models.gemma4_unified.modeling_gemma4_unified:Gemma4UnifiedTextModelOutputWithPast",
}
MODEL_TYPES = tuple(_OUTPUTS)


def describe(model: Any) -> Family:
    config = model.config
    inputs = _layer_inputs_with_table(model) if getattr(config, "hidden_size_per_layer_input", 0) else None
    keeps_last_tokens = "logits_to_keep" in inspect.signature(type(model).forward).parameters  # Not in older releases.
    return Family(
        stack(model, inputs, causal=model.layers[0].self_attn.is_causal),
        output=_OUTPUTS[config.model_type],
        logits=LogitsSpec(soft_cap=positive(config, "final_logit_softcapping")),
        always_caches=True,
        may_see_ahead=False,
        ignores=() if keeps_last_tokens else ("logits_to_keep",),
    )


def stack(model: Any, inputs: LayerInputsSpec | None, causal: bool, inputs_block: str = "") -> StackSpec:
    """`inputs_block` is the prefix, within a layer, of the modules that read the per-layer embeddings."""
    config = model.config
    depth = min(config.num_hidden_layers, len(model.layers))
    return StackSpec(
        config.hidden_size,
        EmbeddingSpec("embed_tokens", scale=gemma.embedding_scale(model)),
        tuple(_layer(model, index, inputs, inputs_block) for index in range(depth)),
        causal,
        ropes=rope.by_layer_type(model.rotary_emb, config),
        final_norm=llama.norm(model, "norm"),
        layer_inputs=inputs,
    )


def layer_inputs(model: Any, prefix: str = "") -> LayerInputsSpec:
    """Describe the per-layer embeddings that are projected from the token's. `prefix` leads to their modules."""
    config, project = model.config, linear(f"{prefix}per_layer_model_projection")
    norm = llama.norm(model, f"{prefix}per_layer_projection_norm")
    return LayerInputsSpec(config.hidden_size_per_layer_input, project, config.hidden_size**-0.5, norm)


def _layer_inputs_with_table(model: Any) -> LayerInputsSpec:
    table = "embed_tokens_per_layer"
    rows, vocabulary = (model.get_submodule(path).weight.shape[0] for path in (table, "embed_tokens"))
    if rows < vocabulary:
        raise UnsupportedModel(f"vocab_size_per_layer_input={rows} leaves some of the {vocabulary} tokens no row")
    return replace(layer_inputs(model), table=table, table_scale=gemma.embedding_scale(model, table), scale=0.5**0.5)


def _layer(model: Any, index: int, inputs: LayerInputsSpec | None, inputs_block: str) -> Layer:
    path = f"layers.{index}"
    mlp = llama.mlp(model, index, act="hidden_activation")
    mlp = replace(mlp, intermediate_size=model.layers[index].mlp.intermediate_size)  # It may be twice as wide.
    op = gemma4_mixture.mixture(model.config, path, mlp) if getattr(model.config, "enable_moe_block", False) else mlp
    sublayers = gemma2.block(_attention(model, index), op, lambda name: llama.norm(model, f"{path}.{name}"))
    if inputs is not None:
        sublayers += (_layer_input_sublayer(model, f"{path}.{inputs_block}", inputs.width),)
    scalar = vector(path, "layer_scalar")
    return *sublayers[:-1], replace(sublayers[-1], output_scale=scalar)


def _layer_input_sublayer(model: Any, prefix: str, width: int) -> Sublayer:
    up, down = linear(f"{prefix}per_layer_input_gate"), linear(f"{prefix}per_layer_projection")
    mlp = MlpSpec(up, down, width, activation(model.config, "hidden_activation"))
    return Sublayer(LayerInputMlpSpec(mlp), out_norm=llama.norm(model, f"{prefix}post_per_layer_input_norm"))


def _attention(model: Any, layer: int) -> AttentionSpec:
    config, module, path = model.config, model.layers[layer].self_attn, f"layers.{layer}.self_attn"
    kind, heads, source = config.layer_types[layer], config.num_attention_heads, _kv_source(model, layer)
    parts = "q" if source is not None else "qk" if module.v_proj is None else "qkv"
    norms = llama.qk_norm(model, layer)
    return AttentionSpec(
        linear(*(f"{path}.{part}_proj" for part in parts)),
        linear(f"{path}.o_proj"),
        heads,
        heads // module.num_key_value_groups,
        module.head_dim,
        scale=1.0,
        window=window(config, "sliding_window") if is_sliding(kind) else 0,
        rope=rope.index(config, kind),
        qk_norm=norms if source is None else replace(norms, keys=None),
        kv_source=source,
        value_norm_epsilon=config.rms_norm_eps if source is None else None,
        values_from_keys=parts == "qk",
    )


def _kv_source(model: Any, layer: int) -> int | None:
    """Return the last layer of the same kind that has keys of its own, if this one has none."""
    kinds = model.config.layer_types
    for index in range(layer, -1, -1):
        if kinds[index] == kinds[layer] and not getattr(model.layers[index].self_attn, "is_kv_shared_layer", False):
            return None if index == layer else index
    raise UnsupportedModel(
        f"num_kv_shared_layers={model.config.num_kv_shared_layers} leaves layer {layer} no keys in this model"
    )
