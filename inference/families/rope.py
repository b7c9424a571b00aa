"""RoPE's frequencies, taken from the model's own module so that its scaling rules apply."""

import copy
from typing import Any

import torch

from ..spec import Frequencies, RopeSpec
from .family import UnsupportedModel

# "dynamic" is missing because its frequencies depend on the longest sequence that the model has met before.
_KINDS = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


def of_module(rotary: Any, config: Any) -> RopeSpec:
    if rotary.rope_type not in _KINDS:
        raise UnsupportedModel(f"rope_type={rotary.rope_type!r} is not supported; these are: {', '.join(_KINDS)}")
    if rotary.inv_freq.is_meta:
        raise UnsupportedModel("rotary_emb has no values: it is on the meta device. Load the model without offloading.")
    theta = float(config.rope_parameters["rope_theta"])
    if rotary.rope_type != "longrope":
        return RopeSpec(theta, _current(rotary))
    switch = rotary.config.rope_parameters["original_max_position_embeddings"]
    return RopeSpec(theta, _at(rotary, 0), long_after=switch, long_frequencies=_at(rotary, switch))


def rewritten(module: Any) -> tuple[str, ...]:
    """What the module's own forward writes to it."""
    return ("inv_freq", "long_inv_freq") if getattr(module, "rope_type", None) == "longrope" else ()


def _current(rotary: Any) -> Frequencies:
    return Frequencies(tuple(rotary.inv_freq.float().tolist()), float(rotary.attention_scaling))


def _at(rotary: Any, position: int) -> Frequencies:
    """A call leaves the frequencies that it used in the module, so a copy takes the call."""
    rotary = copy.deepcopy(rotary)
    rotary(rotary.inv_freq, torch.tensor([[position]], device=rotary.inv_freq.device))
    return _current(rotary)
