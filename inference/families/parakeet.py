"""Parakeet's encoder, a FastConformer: strided convolutions over a spectrogram, and blocks that have attention with
relative positions and a convolution between two halves of an MLP. Its CTC head and its transducers stay in torch."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..spec import (
    AudioFrontendSpec,
    BatchNormSpec,
    ConformerConvSpec,
    ConvolutionSpec,
    EmbeddingSpec,
    Layer,
    MlpSpec,
    NormSpec,
    Ref,
    SinusoidalPositions,
    StackSpec,
    Sublayer,
)
from .audio import AudioFamily
from .family import Arguments, Family, activation, linear, multi_head, require, vector

MODEL_TYPES = ("parakeet_encoder", "parakeet_ctc", "parakeet_rnnt", "parakeet_tdt")
_TORCH_EPSILON, _THETA = 1e-5, 10000.0


def describe(model: Any) -> Family:
    body = "encoder" if hasattr(model, "encoder") else ""
    encoder, at = model.encoder if body else model, f"{body}." if body else ""
    config, width, heads = encoder.config, encoder.config.hidden_size, encoder.config.num_attention_heads
    require(config, num_key_value_heads=heads)
    norm = partial(NormSpec, kind="layer_norm", epsilon=_TORCH_EPSILON)
    act, inner = activation(config, "hidden_act"), heads * getattr(config, "head_dim", width // heads)

    def half_mlp(path: str, index: int, post_norm: NormSpec | None = None) -> Sublayer:
        up, down = (linear(f"{path}.feed_forward{index}.linear{part}") for part in (1, 2))
        mlp = MlpSpec(up, down, config.intermediate_size, act)
        return Sublayer(mlp, norm(f"{path}.norm_feed_forward{index}"), post_norm, scale=0.5)

    def layer(path: str) -> Layer:
        own, conv = f"{path}.self_attn", f"{path}.conv"
        positions = SinusoidalPositions(
            linear(f"{own}.relative_k_proj"), vector(own, "bias_u"), vector(own, "bias_v"), _THETA
        )
        qkv, out = linear(*(f"{own}.{part}_proj" for part in "qkv")), linear(f"{own}.o_proj")
        attention = multi_head(qkv, out, inner, heads, disentangled=positions, masks_padded_queries=True)
        convolution = ConformerConvSpec(
            Ref((f"{conv}.pointwise_conv1",), convolution=True),
            linear(f"{conv}.depthwise_conv"),
            BatchNormSpec(f"{conv}.norm", _TORCH_EPSILON),
            Ref((f"{conv}.pointwise_conv2",), convolution=True),
            width,
            config.conv_kernel_size,
            act,
        )
        return (
            half_mlp(path, 1),
            Sublayer(attention, norm(f"{path}.norm_self_att")),
            Sublayer(convolution, norm(f"{path}.norm_conv")),
            half_mlp(path, 2, norm(f"{path}.norm_out")),
        )

    frontend = AudioFrontendSpec(
        tuple(_subsampling(config, f"{at}subsampling.layers")),
        linear(f"{at}subsampling.linear"),
        bins=config.num_mel_bins,
        masks_padding=True,
        scale=math.sqrt(width) if config.scale_input else 1.0,
    )
    layers = tuple(layer(f"{at}layers.{i}") for i in range(len(encoder.layers)))
    return AudioFamily(
        StackSpec(width, EmbeddingSpec(frontend=frontend), layers, causal=False),
        "models.parakeet.modeling_parakeet:ParakeetEncoderModelOutput",
        body=body,
        argument="input_features",
        frame_mask=_frame_mask,
        extra_outputs=_output_mask,
    )


def _subsampling(config: Any, path: str) -> Iterator[ConvolutionSpec]:
    channels, taps = config.subsampling_conv_channels, config.subsampling_conv_kernel_size
    act = activation(config, "subsampler_hidden_act") if hasattr(config, "subsampler_hidden_act") else "relu"
    strided = partial(ConvolutionSpec, taps=taps, stride=config.subsampling_conv_stride, padding=(taps - 1) // 2)
    yield strided(f"{path}.0", 1, channels, activation=act)
    for index in range(2, 3 * int(math.log2(config.subsampling_factor)) - 1, 3):
        yield strided(f"{path}.{index}", channels, channels, groups=channels)
        yield ConvolutionSpec(f"{path}.{index + 1}", channels, channels, 1, activation=act)


def _frame_mask(body: Any, mask: torch.Tensor, frames: int) -> torch.Tensor:
    return body._get_output_attention_mask(mask, target_length=frames)


def _output_mask(arguments: Arguments, features: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
    return {"attention_mask": mask.int() if mask is not None and arguments.get("output_attention_mask", True) else None}
