"""wav2vec2 and HuBERT: strided convolutions over a waveform, a convolution for positions, and BERT's blocks with their
norms after or, in the "stable" form, before them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize

from ..spec import (
    AudioFrontendSpec,
    BatchNormSpec,
    ConvolutionSpec,
    EmbeddingSpec,
    Layer,
    MlpSpec,
    NormSpec,
    PositionalConvolution,
    StackSpec,
)
from .audio import AudioFamily
from .family import Family, UnsupportedModel, activation, linear, post_norm, pre_norm, projections

MODEL_TYPES = ("wav2vec2", "hubert")
_TORCH_EPSILON = 1e-5


def describe(model: Any) -> Family:
    config, width, is_stable = model.config, model.config.hidden_size, model.config.do_stable_layer_norm
    if is_stable and getattr(config, "adapter_attn_dim", None) is not None:
        raise UnsupportedModel("adapter_attn_dim is not supported, since load_adapter replaces those layers' weights")
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)

    def layer(path: str) -> Layer:
        up, down = (linear(f"{path}.feed_forward.{part}_dense") for part in ("intermediate", "output"))
        return (pre_norm if is_stable else post_norm)(
            projections(f"{path}.attention", width, config.num_attention_heads),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{path}.layer_norm"), norm(f"{path}.final_layer_norm")],
        )

    frontend = AudioFrontendSpec(
        tuple(_convolution(config, index) for index in range(len(model.feature_extractor.conv_layers))),
        linear("feature_projection.projection"),
        feature_norm=norm("feature_projection.layer_norm") if hasattr(model.feature_projection, "layer_norm") else None,
        positions=_positions(config, model.encoder.pos_conv_embed),
        out_norm=None if is_stable else norm("encoder.layer_norm"),
    )
    layers = tuple(layer(f"encoder.layers.{i}") for i in range(len(model.encoder.layers)))
    final_norm = norm("encoder.layer_norm") if is_stable else None
    family = AudioFamily(
        StackSpec(width, EmbeddingSpec(frontend=frontend), layers, causal=False, final_norm=final_norm),
        "BaseModelOutput",
        kept=("adapter", "masked_spec_embed"),
        ties_last_state=False,
        argument="input_values",
        frame_mask=_frame_mask,
        unfused=("mask_time_indices",),
    )
    if config.model_type == "hubert":
        return family
    return replace(
        family,
        output="Wav2Vec2BaseModelOutput",
        frame_mask=partial(_frame_mask, add_adapter=False),
        extra_outputs=_extract_features,
        adapter="adapter",
    )


def _convolution(config: Any, index: int) -> ConvolutionSpec:
    path, over_time = f"feature_extractor.conv_layers.{index}", config.feat_extract_norm == "group"
    has_norm = index == 0 or not over_time
    return ConvolutionSpec(
        f"{path}.conv",
        config.conv_dim[index - 1] if index else 1,
        config.conv_dim[index],
        config.conv_kernel[index],
        config.conv_stride[index],
        activation=activation(config, "feat_extract_activation"),
        norm=NormSpec(f"{path}.layer_norm", "layer_norm", _TORCH_EPSILON) if has_norm else None,
        norms_over_time=has_norm and over_time,
    )


def _positions(config: Any, module: Any) -> PositionalConvolution:
    path, width, taps = "encoder.pos_conv_embed", config.hidden_size, config.num_conv_pos_embeddings
    convolution = ConvolutionSpec(
        f"{path}.conv",
        width,
        width,
        taps,
        padding=taps // 2,
        groups=config.num_conv_pos_embedding_groups,
        activation=activation(config, "feat_extract_activation"),
    )
    has_batch_norm = getattr(module, "batch_norm", None) is not None
    steps = module.conv.parametrizations.weight if parametrize.is_parametrized(module.conv, "weight") else []
    if [(type(step).__name__, getattr(step, "dim", None)) for step in steps] not in ([], [("_WeightNorm", 2)]):
        raise UnsupportedModel(f"{path}.conv has another parametrization than its weight norm")
    batch_norm = BatchNormSpec(f"{path}.batch_norm", _TORCH_EPSILON) if has_batch_norm else None
    return PositionalConvolution(convolution, bool(steps), batch_norm)


def _frame_mask(body: Any, mask: torch.Tensor, frames: int, **options: Any) -> torch.Tensor:
    return body._get_feature_vector_attention_mask(frames, mask, **options)


def _extract_features(arguments: Any, features: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
    return {"extract_features": features}
