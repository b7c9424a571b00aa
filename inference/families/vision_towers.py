"""The blocks of the vision towers inside multimodal models.

Towers differ most in what surrounds their blocks: how they cut and order patches, place them, and merge the results.
All of that stays transformers' code, which calls each fused block with its hidden states, its rotation and its mask.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, Layer, MlpSpec, NormSpec, QkNorm, RopeSpec, StackSpec
from . import clip, gemma2
from .family import UnsupportedModel, activation, linear, multi_head, pre_norm, projections

_QWEN_EPSILON, _PIXTRAL_EPSILON = 1e-6, 1e-5  # Their configs have no field for it.


@dataclass(frozen=True)
class VisionTower:
    blocks: str
    """The path of the list of blocks."""
    block: Callable[[Any, str], Layer]
    """Describes a block, from the config and the prefix of its modules' paths."""
    channel_order: Callable[[int], list[int]] | None = None
    """From a head's size, the order of channels in which RoPE pairs the head's first half with its second."""
    clips: Callable[[Any], bool] | None = None
    """From the config, whether each linear layer's parent clamps its inputs and outputs to bounds that it holds."""

    def stack(self, config: Any, prefixes: Iterable[str]) -> StackSpec:
        layers = tuple(self.block(config, at) for at in prefixes)
        attention = layers[0][0].op
        assert isinstance(attention, AttentionSpec)
        ropes = () if attention.rope is None else (RopeSpec.given(attention.head_size),)
        return StackSpec(config.hidden_size, EmbeddingSpec(), layers, causal=False, ropes=ropes)


def _qwen_attention(config: Any, at: str) -> AttentionSpec:
    return multi_head(linear(f"{at}attn.qkv"), linear(f"{at}attn.proj"), config.hidden_size, config.num_heads, rope=0)


def _gated_mlp(config: Any, at: str, act: str = "hidden_act", suffix: str = "") -> MlpSpec:
    up, down = linear(f"{at}.gate_proj{suffix}", f"{at}.up_proj{suffix}"), linear(f"{at}.down_proj{suffix}")
    return MlpSpec(up, down, config.intermediate_size, activation(config, act), gated=True)


def _qwen2_5_block(config: Any, at: str) -> Layer:
    norms = [NormSpec(f"{at}norm{i}", "rms_norm", _QWEN_EPSILON) for i in (1, 2)]
    return pre_norm(_qwen_attention(config, at), _gated_mlp(config, f"{at}mlp"), norms)


def _qwen3_block(config: Any, at: str) -> Layer:
    up, down = linear(f"{at}mlp.linear_fc1"), linear(f"{at}mlp.linear_fc2")
    mlp = MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act"))
    norms = [NormSpec(f"{at}norm{i}", "layer_norm", _QWEN_EPSILON) for i in (1, 2)]
    return pre_norm(_qwen_attention(config, at), mlp, norms)


def _pixtral_block(config: Any, at: str) -> Layer:
    attention = projections(f"{at}attention", config.hidden_size, config.num_attention_heads, out="o_proj", rope=0)
    norms = [NormSpec(f"{at}{name}_norm", "rms_norm", _PIXTRAL_EPSILON) for name in ("attention", "ffn")]
    return pre_norm(attention, _gated_mlp(config, f"{at}feed_forward"), norms)


def _gemma4_channels(size: int) -> list[int]:
    """Gemma 4 rotates each half of a head by itself, with one axis of the position."""
    quarter = size // 4
    return [start * quarter + channel for start in (0, 2, 1, 3) for channel in range(quarter)]


def _gemma4_block(config: Any, at: str) -> Layer:
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    if size % 4:
        raise UnsupportedModel(f"head_dim={size} is not a multiple of 4")
    norm = partial(NormSpec, kind="rms_norm", epsilon=config.rms_norm_eps)
    rotated, quarter = (heads + kv_heads) * size, size // 4
    starts = (head + first for head in range(0, rotated, size) for first in _gemma4_channels(size)[::quarter])
    order = (*(range(start, start + quarter) for start in starts), range(rotated, rotated + kv_heads * size))
    attention = AttentionSpec(
        replace(linear(*(f"{at}self_attn.{part}_proj.linear" for part in "qkv")), order=order),
        linear(f"{at}self_attn.o_proj.linear"),
        heads,
        kv_heads,
        size,
        scale=1.0,
        rope=0,
        qk_norm=QkNorm(norm(f"{at}self_attn.q_norm"), norm(f"{at}self_attn.k_norm")),
        value_norm_epsilon=config.rms_norm_eps,
    )
    mlp = _gated_mlp(config, f"{at}mlp", "hidden_activation", ".linear")
    return gemma2.block(attention, mlp, lambda name: norm(at + name))


_CLIP, _QWEN3 = VisionTower("encoder.layers", clip.block), VisionTower("blocks", _qwen3_block)
VISION_TOWERS = {
    "clip_vision_model": _CLIP,
    "gemma4_vision": VisionTower("encoder.layers", _gemma4_block, _gemma4_channels, attrgetter("use_clipped_linears")),
    "idefics3_vision": _CLIP,
    "pixtral": VisionTower("transformer.layers", _pixtral_block),
    "qwen2_5_vl_vision": VisionTower("blocks", _qwen2_5_block),
    "qwen3_5_moe_vision": _QWEN3,
    "qwen3_5_vision": _QWEN3,
    "qwen3_vl_vision": _QWEN3,
    "siglip2_vision_model": _CLIP,
    "siglip_vision_model": _CLIP,
    "smolvlm_vision": _CLIP,
}
"""By the `model_type` of a tower's config class."""
