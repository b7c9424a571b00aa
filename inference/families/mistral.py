"""Mistral: Llama with a sliding window in every layer."""

from typing import Any

from . import llama
from .family import ModelMap, UnsupportedModel, require


def describe(model: Any) -> ModelMap:
    config = model.config
    return llama.describe(model, **({} if config.sliding_window is None else window(config)))


def window(config: Any) -> dict[str, Any]:
    require(config, is_causal=True)  # Without the triangle, transformers makes the window two-sided.
    if config.sliding_window is None or config.sliding_window < 1:
        raise UnsupportedModel(f"sliding_window={config.sliding_window!r} leaves the sliding layers with no keys")
    return {"local_attention": True, "window_size": config.sliding_window}
