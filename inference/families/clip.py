"""CLIP: a causal text tower that is read at its end token, and a vision tower with the same blocks."""

from collections.abc import Callable
from typing import Any

import torch

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Arguments, Family, Stem, activation, combine_stacks, linear, pre_norm, projections

MODEL_TYPES = ("clip", "clip_text_model", "clip_vision_model")


class Tower:
    def __init__(self, model: Any, path: str) -> None:
        self.module, self.path = getattr(model, path, model), path
        self._at = f"{path}." if path else ""

    def text(self, causal: bool, **fields: Any) -> Family:
        at = f"{self._at}embeddings"
        embedding = EmbeddingSpec(f"{at}.token_embedding", positions=f"{at}.position_embedding")
        return self._family(embedding, causal, "final_layer_norm", ignores=("use_cache",), flattens=True, **fields)

    def vision(self, embed: Callable[[Any, Arguments], torch.Tensor], final_norm: str | None, **fields: Any) -> Family:
        stem = Stem("pixel_values", embed, "encoder.layers")
        return self._family(EmbeddingSpec(), False, final_norm, stem=stem, **fields)

    def _family(self, embedding: EmbeddingSpec, causal: bool, final_norm: str | None, **fields: Any) -> Family:
        config, depth = self.module.config, len(self.module.encoder.layers)
        layers = tuple(block(config, f"{self._at}encoder.layers.{i}.") for i in range(depth))
        last = None if final_norm is None else _norm(config, self._at + final_norm)
        stack = StackSpec(config.hidden_size, embedding, layers, causal, final_norm=last)
        usual: dict[str, Any] = {"packed_sequences": False, "may_see_ahead": False, "ties_last_state": False}
        return Family(stack, "BaseModelOutputWithPooling", self.path, **usual, **fields)


def block(config: Any, at: str) -> Layer:
    """Describe the block whose modules' paths begin with `at`."""
    up, down = linear(f"{at}mlp.fc1"), linear(f"{at}mlp.fc2")
    return pre_norm(
        projections(f"{at}self_attn", config.hidden_size, config.num_attention_heads),
        MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
        [_norm(config, f"{at}layer_norm1"), _norm(config, f"{at}layer_norm2")],
    )


def _norm(config: Any, path: str) -> NormSpec:
    return NormSpec(path, "layer_norm", config.layer_norm_eps)


def towers(model: Any, text: Callable[[Tower], Family], vision: Callable[[Tower], Family]) -> Family:
    """A model holds one or both, or is one."""

    def described(name: str, describe: Callable[[Tower], Family]) -> Family | None:
        if hasattr(model, name):
            return describe(Tower(model, name))
        return describe(Tower(model, "")) if model.config.model_type.endswith(name) else None

    return combine_stacks(described("text_model", text), vision=described("vision_model", vision))


def embed_patches(body: Any, given: Arguments) -> torch.Tensor:
    return body.embeddings(given["pixel_values"], interpolate_pos_encoding=given.get("interpolate_pos_encoding", False))


def describe(model: Any) -> Family:
    return towers(model, lambda tower: tower.text(causal=True, pool=_end_token), _vision)


def _vision(tower: Tower) -> Family:
    kept = "embeddings", "pre_layrnorm", "post_layernorm"
    return tower.vision(_normed_patches, final_norm=None, pool=_class_token, kept=kept)


def _normed_patches(body: Any, given: Arguments) -> torch.Tensor:
    return body.pre_layrnorm(embed_patches(body, given))


def _class_token(body: Any, hidden: torch.Tensor, given: Arguments) -> torch.Tensor:
    return body.post_layernorm(hidden[:, 0])


def _end_token(body: Any, hidden: torch.Tensor, given: Arguments) -> torch.Tensor:
    """The first configs gave 2 for it. In those models it is the last of the vocabulary."""
    ids = given["input_ids"].to(hidden.device).reshape(hidden.shape[:2])
    places = (ids if body.eos_token_id == 2 else ids == body.eos_token_id).int().argmax(1)
    return hidden[torch.arange(len(ids), device=hidden.device), places]
