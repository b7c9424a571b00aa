"""SigLIP: CLIP's blocks. The text tower sees both ways and is read at its last position, which is padding."""

from typing import Any

from . import clip
from .family import Family

MODEL_TYPES = ("siglip", "siglip_text_model", "siglip_vision_model")


def describe(model: Any) -> Family:
    return clip.towers(model, _text, _vision)


def _text(tower: clip.Tower) -> Family:
    return tower.text(
        causal=False, pool=lambda body, hidden, given: body.head(hidden[:, -1]), pools_padding=True, kept=("head",)
    )


def _vision(tower: clip.Tower) -> Family:
    return tower.vision(
        clip.embed_patches,
        final_norm="post_layernorm",
        pool=lambda body, hidden, given: body.head(hidden) if body.use_head else None,
        kept=("embeddings", "head"),
    )
