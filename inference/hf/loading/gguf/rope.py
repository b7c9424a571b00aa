"""RoPE's parameters. llama.cpp keeps some scalings as keys, and others as a tensor that divides the frequencies."""

import math
from typing import Any

import torch
from torch import Tensor

from ....families.family import UnsupportedModel
from .file import GgufFile

TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_NEVER_TURNS = 1e20


def parameters(file: GgufFile) -> dict[str, Any]:
    """Return the config's `rope_parameters`. In a model with two kinds of layer, they are those of full attention."""
    scaling = {
        key.rpartition(".")[2]: value
        for key, value in file.metadata.items()
        if key.startswith(f"{file.architecture}.rope.scaling.")
    }
    theta, positions = file.get("rope.freq_base", 10000.0), file["context_length"]
    kind, factor = scaling.get("type", "linear"), scaling.get("factor") or file.get("rope.scale_linear") or 1.0
    is_scaled = kind in ("linear", "yarn") and factor != 1
    original = scaling.get("original_context_length", positions)
    divisors, long, short = (file.tensors[name].read() if name in file.tensors else None for name in TENSORS)
    if long is not None and short is not None and divisors is None and not is_scaled:
        return _longrope(theta, short, long, original, positions, scaling.get("attn_factor", 1.0))
    is_plain = scaling.get("attn_factor", 1) == scaling.get("yarn_ext_factor", 1) == 1 and not scaling.get("alpha")
    is_known = is_plain and kind in ("none", "linear", "yarn") and long is None and short is None
    if not is_known or (is_scaled and divisors is not None):
        found = scaling | {name: "present" for name in TENSORS if name in file.tensors}
        raise UnsupportedModel(f"The RoPE scaling of {file.name} is not supported: {found}")
    if divisors is not None:
        return _from_divisors(theta, divisors, positions)
    if not is_scaled:
        return {"rope_type": "default", "rope_theta": theta}
    result = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    if kind == "yarn":
        result["original_max_position_embeddings"] = original
        result |= {ours: scaling[theirs] for theirs, ours in _YARN_KEYS.items() if theirs in scaling}
        if multiplier := scaling.get("yarn_log_multiplier"):
            result |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return result


def _from_divisors(theta: float, divisors: Tensor, positions: int) -> dict[str, Any]:
    """Find the rule that made `rope_freqs`. Any other divisors are a longrope that never switches."""
    turning = int((divisors < _NEVER_TURNS).sum())
    if turning < len(divisors) and (divisors[:turning] == 1).all():
        return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": turning / len(divisors)}
    factor, (low, high, original) = divisors.max().item(), _LLAMA3_BANDS.values()
    turns = original / (2 * math.pi) * theta ** -(torch.arange(len(divisors), device="cpu") / len(divisors))
    unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
    if factor > 1 and torch.allclose(1 / divisors, unscaled_share + (1 - unscaled_share) / factor, rtol=1e-5, atol=0):
        return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **_LLAMA3_BANDS}
    return _longrope(theta, divisors, divisors, positions, positions, 1.0)


def _longrope(theta: float, short: Tensor, long: Tensor, switch: int, positions: int, gain: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": switch,
        "factor": positions / switch,
        "attention_factor": gain,
    }
