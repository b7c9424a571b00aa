"""Whisper: mBART's blocks, with two convolutions over the spectrogram before the encoder's."""

from typing import Any

import torch
import torch.nn.functional as F

from ..spec import EmbeddingSpec, StackSpec
from . import bart
from .family import Arguments, Family, Stem, combine_stacks

MODEL_TYPES = ("whisper",)


def describe(model: Any) -> Family:
    def stack(name: str, embedding: EmbeddingSpec) -> StackSpec:
        layers, final_norm = bart.layers(model, name, norms_first=True), bart.norm(f"{name}.layer_norm")
        return StackSpec(model.config.d_model, embedding, layers, name == "decoder", final_norm=final_norm)

    encoder = decoder = None
    if hasattr(model, "encoder"):
        encoder = Family(
            stack("encoder", EmbeddingSpec()),
            "BaseModelOutput",
            body="encoder",
            stem=Stem("input_features", _embed, "layers"),
            kept=("conv1", "conv2", "embed_positions"),
            ignores=("attention_mask",),
        )
    if hasattr(model, "decoder"):
        decoder = Family(
            stack("decoder", EmbeddingSpec("decoder.embed_tokens", positions="decoder.embed_positions")),
            "BaseModelOutputWithPastAndCrossAttentions",
            body="decoder",
            may_see_ahead=False,
            generates_past_padding=True,
            ignores=("encoder_attention_mask",),
        )
    return combine_stacks(decoder, encoder=encoder)


def _embed(body: Any, given: Arguments) -> torch.Tensor:
    features, table = given["input_features"], body.embed_positions
    frames = table.num_embeddings * body.conv1.stride[0] * body.conv2.stride[0]
    if features.dim() != 3 or features.shape[-1] != frames:
        raise ValueError(f"input_features has shape {list(features.shape)}, not [batch, mel bins, {frames}]: pad it")
    sounds = F.gelu(body.conv2(F.gelu(body.conv1(features.to(body.conv1.weight.dtype)))))
    return sounds.mT + table(torch.arange(table.num_embeddings, device=sounds.device))
