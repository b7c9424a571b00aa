"""Converts between a spec and the public config's flat architecture fields, which describe one uniform layer."""

from typing import Any

from .config import Architecture, InferenceConfig
from .spec import AttentionSpec, Ref, RopeSpec, StackSpec


def summarize(stack: StackSpec) -> Architecture:
    """Return the fields that `engine.inference_config` reports. Nothing is computed from them.

    They describe the first op of each kind, and keep their defaults where the stack has no such op."""
    layer = stack.layers[0]
    fields: dict[str, Any] = {
        "hidden_size": stack.hidden_size,
        "num_hidden_layers": len(stack.layers),
        "triangular_masking": stack.causal,
        "parallel_residual": layer[-1].reads_block_input,
        "embedding_scale": stack.embedding.scale,
    }
    for attention in stack.attentions[:1]:
        fields |= {
            "heads": attention.heads,
            "num_kv": attention.kv_heads,
            "head_dim": attention.head_size,
            "scale_attention": attention.scale == attention.head_size**-0.5,
            "scale_attn_by_inverse_layer_idx": stack.attentions[-1].scale < attention.scale,
            "alibi": attention.alibi,
        }
    if norm := layer[0].pre_norm or layer[0].post_norm:
        fields |= {"norm_type": norm.kind, "layer_norm_eps": norm.epsilon, "zero_centered_norm": norm.zero_centered}
        fields["pre_layer_norm"] = norm is layer[0].pre_norm
    for mlp in stack.mlps[:1]:
        fields |= {"intermediate_size": mlp.intermediate_size, "activation": mlp.activation, "gated_mlp": mlp.gated}
    for rope in [rope for rope in stack.ropes if rope.dim <= stack.attentions[0].head_size][:1]:
        fields |= {"rotary_dim": rope.dim, "rope_theta": rope.theta, "rotate_every_two": rope.interleaved}
    windows = {
        index: sublayer.op.window
        for index, sublayers in enumerate(stack.layers)
        for sublayer in sublayers
        if isinstance(sublayer.op, AttentionSpec) and sublayer.op.window
    }
    if windows:
        fields |= {"local_attention": True, "window_size": windows[min(windows)], "local_layers": tuple(windows)}
    return Architecture(**fields)


def fill_in(config: InferenceConfig, stack: StackSpec) -> InferenceConfig:
    """Return `config` with the model's architecture. A field that was given and contradicts the model is refused."""
    architecture = summarize(stack)
    # DeepSpeed's configs carry triangular_masking whatever the model, and DeepSpeed too lets the model decide.
    ignored = {"triangular_masking", *(() if stack.has_window else ("window_size", "local_layers"))}
    if len(stack.layers) == 1:
        ignored.add("scale_attn_by_inverse_layer_idx")
    for name in sorted(config.model_fields_set & Architecture.model_fields.keys() - ignored):
        given, found = getattr(config, name), getattr(architecture, name)
        if given != found and given != Architecture.model_fields[name].default:
            raise ValueError(f"{name}={given!r} was given, but the model has {found!r}: leave it out")
    return config.model_copy(update=dict(architecture))


def standalone_attention(config: Architecture, layer: int) -> tuple[AttentionSpec, tuple[RopeSpec, ...]]:
    """Return the attention that the fields describe for this layer, and its rotary embedding if it has one."""
    scale = config.head_size**-0.5 if config.scale_attention else 1.0
    rotates = config.rotary_dim > 0
    spec = AttentionSpec(
        qkv=Ref(("qkv",)),
        out=Ref(("out",)),
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        scale=scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        window=config.window(layer),
        rope=0 if rotates else None,
        alibi=config.alibi,
    )
    return spec, (RopeSpec.plain(config.rotary_dim, config.rope_theta, config.rotate_every_two),) if rotates else ()
