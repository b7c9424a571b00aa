"""SigLIP: CLIP's blocks. The text tower is bidirectional, and is pooled at its last position, which is padding."""

from typing import Any

import torch

from . import clip
from .family import Arguments, Family

MODEL_TYPES = ("siglip", "siglip_text_model", "siglip_vision_model")


def describe(model: Any) -> Family:
    return clip.towers(model, _text, _vision)


def _text(tower: clip.Tower) -> Family:
    return tower.text(causal=False, pool=_last_token, pools_padding=True, kept=("head",))


def _vision(tower: clip.Tower) -> Family:
    return tower.vision(clip.embed_patches, final_norm="post_layernorm", pool=_all_patches, kept=("embeddings", "head"))


def _last_token(body: Any, hidden: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    return body.head(hidden[:, -1])


def _all_patches(body: Any, hidden: torch.Tensor, arguments: Arguments) -> torch.Tensor | None:
    return body.head(hidden) if body.use_head else None
