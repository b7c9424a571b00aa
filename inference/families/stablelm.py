"""StableLM: Llama with LayerNorm and partial RoPE; optionally with a parallel residual and a QK norm per head."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, NormSpec
from . import llama, phi
from .family import Family

MODEL_TYPES = ("stablelm",)


def describe(model: Any) -> Family:
    block = llama.parallel if model.config.use_parallel_residual else llama.serial
    return llama.describe(
        model, norm=phi.norm, attention=_attention, block=block, depth=len(model.layers), may_see_ahead=False
    )


def _attention(model: Any, layer: int) -> AttentionSpec:
    norm = llama.qk_norm(model, layer, _norms, "layernorm", scope="own_gain") if model.config.qk_layernorm else None
    return replace(llama.attention(model, layer), qk_norm=norm)


def _norms(model: Any, path: str) -> NormSpec:
    paths = tuple(f"{path}.norms.{head}" for head in range(len(model.get_submodule(path).norms)))
    return replace(phi.norm(model, path), path=paths)
