"""Phi-3: Mistral with one module for QKV, and one for the gate and what it multiplies."""

from typing import Any

from . import llama, mistral
from .family import ModelMap


def describe(model: Any) -> ModelMap:
    return llama.with_paths(mistral.describe(model), qkv="self_attn.qkv_proj", up="mlp.gate_up_proj")
