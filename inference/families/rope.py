"""RoPE's frequencies, taken from the model's own module so that its scaling rules apply."""

import copy
from typing import Any

import torch

from ..spec import Frequencies, RopeSpec
from .family import UnsupportedModel

# "dynamic" is missing because its frequencies depend on the longest sequence that the model has met before.
_FIXED = ("default", "linear", "llama3", "proportional", "yarn")
_KINDS = (*_FIXED, "longrope")


def of_module(rotary: Any, config: Any) -> RopeSpec:
    _check(rotary.rope_type, _KINDS, rotary.inv_freq)
    theta = float(config.rope_parameters["rope_theta"])
    if rotary.rope_type != "longrope":
        return RopeSpec(theta, _current(rotary))
    switch = rotary.config.rope_parameters["original_max_position_embeddings"]
    return RopeSpec(theta, _at(rotary, 0), long_after=switch, long_frequencies=_at(rotary, switch))


def by_layer_type(rotary: Any, config: Any) -> tuple[RopeSpec, ...]:
    """From a module with frequencies for each kind of layer. `index` says which a layer has."""
    ropes = []
    for kind in sorted(set(config.layer_types)):
        _check(rotary.rope_type[kind], _FIXED, getattr(rotary, f"{kind}_inv_freq"))
        ropes.append(RopeSpec(float(config.rope_parameters[kind]["rope_theta"]), _current(rotary, f"{kind}_")))
    return tuple(ropes)


def index(config: Any, kind: str) -> int:
    return sorted(set(config.layer_types)).index(kind)


def rewritten(module: Any) -> tuple[str, ...]:
    """What the module's own forward writes to it."""
    return ("inv_freq", "long_inv_freq") if getattr(module, "rope_type", None) == "longrope" else ()


def _check(kind: str, known: tuple[str, ...], frequencies: torch.Tensor) -> None:
    if kind not in known:
        raise UnsupportedModel(f"rope_type={kind!r} is not supported; these are: {', '.join(known)}")
    if frequencies.is_meta:
        raise UnsupportedModel("rotary_emb has no values: it is on the meta device. Load the model without offloading.")


def _current(rotary: Any, prefix: str = "") -> Frequencies:
    angles, factor = getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")
    return Frequencies(tuple(angles.float().tolist()), float(factor))


def _at(rotary: Any, position: int) -> Frequencies:
    """A call leaves the frequencies that it used in the module, so a copy takes the call."""
    rotary = copy.deepcopy(rotary)
    rotary(rotary.inv_freq, torch.tensor([[position]], device=rotary.inv_freq.device))
    return _current(rotary)
