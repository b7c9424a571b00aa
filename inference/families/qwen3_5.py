"""The text model of Qwen3.5 and its successors: most layers have the gated delta rule, and the rest gated attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MlpSpec, MoeSpec, Ref, ScanShape, ScanSpec
from . import gemma, llama
from .family import Family, is_linear_attention, linear, require_silu, vector

MODEL_TYPES = ("qwen3_5_text",)
Projection = Callable[[str, ScanShape], Ref]
"""Describes a delta layer's input projection, from the layer's path and shape."""


def describe(model: Any) -> Family:
    return hybrid(model, llama.mlp)


def _separate_projections(path: str, shape: ScanShape) -> Ref:
    return linear(*(f"{path}.in_proj_{part}" for part in ("qkv", "z", "a", "b")))


def hybrid(
    model: Any,
    mlp: Callable[[Any, int], MlpSpec | MoeSpec],
    project: Projection = _separate_projections,
    **conventions: Any,
) -> Family:
    def mixer(model: Any, layer: int) -> AttentionSpec | ScanSpec:
        is_delta = is_linear_attention(model.config.layer_types[layer])
        return _gated_delta(model, layer, project) if is_delta else attention(model, layer)

    return llama.describe(model, norm=gemma.norm, attention=mixer, mlp=mlp, **conventions)


def attention(model: Any, layer: int) -> AttentionSpec:
    """Describe the gated attention, whose `q_proj` has each head's query and then that head's gate."""
    spec = llama.attention(model, layer)
    size, kv_start = spec.head_size, 2 * spec.heads * spec.head_size
    queries, gates = ([range(at, at + size) for at in range(first, kv_start, 2 * size)] for first in (0, size))
    order = (*queries, range(kv_start, kv_start + 2 * spec.kv_heads * size), *gates)
    norm = llama.qk_norm(model, layer, gemma.norm)
    return replace(spec, qkv=replace(spec.qkv, order=order), qk_norm=norm, output_gate="channel")


def _gated_delta(model: Any, layer: int, project: Projection) -> ScanSpec:
    config, path = model.config, f"layers.{layer}.linear_attn"
    require_silu(config, "hidden_act")
    heads = config.linear_num_value_heads, config.linear_num_key_heads
    shape = ScanShape(True, *heads, config.linear_key_head_dim, config.linear_value_head_dim)
    return ScanSpec(
        shape,
        project(path, shape),
        linear(f"{path}.conv1d"),
        config.linear_conv_kernel_dim,
        vector(path, "A_log"),
        vector(path, "dt_bias"),
        llama.norm(model, f"{path}.norm"),
        linear(f"{path}.out_proj"),
    )
