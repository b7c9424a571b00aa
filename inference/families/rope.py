"""RoPE's frequencies, taken from the model's own module so that its scaling rules apply."""

import copy
from typing import Any

import torch

from ..spec import Frequencies, RopeSpec
from .family import UnsupportedModel

# "dynamic" is left out because its frequencies depend on the longest sequence that the model has seen so far.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
_ROPE_TYPES = (*_STATIC_ROPE_TYPES, "longrope")


def from_module(rotary: Any, config: Any) -> RopeSpec:
    _check(rotary.rope_type, _ROPE_TYPES, rotary.inv_freq)
    theta = float(config.rope_parameters["rope_theta"])
    if rotary.rope_type != "longrope":
        return RopeSpec(theta, _frequencies(rotary), axes=_axes(rotary))
    if hasattr(rotary, "mrope_section"):
        raise UnsupportedModel("rope_type='longrope' is not supported with multi-axis RoPE")
    switch = rotary.config.rope_parameters["original_max_position_embeddings"]
    return RopeSpec(
        theta, _frequencies_at(rotary, 0), long_after=switch, long_frequencies=_frequencies_at(rotary, switch)
    )


def by_layer_type(rotary: Any, config: Any) -> tuple[RopeSpec, ...]:
    """Return one spec per layer type, from a module with frequencies for each. `index` says which a layer has."""
    ropes = []
    for kind in _attention_kinds(config):
        _check(rotary.rope_type[kind], _STATIC_ROPE_TYPES, getattr(rotary, f"{kind}_inv_freq"))
        ropes.append(RopeSpec(float(config.rope_parameters[kind]["rope_theta"]), _frequencies(rotary, f"{kind}_")))
    return tuple(ropes)


def index(config: Any, kind: str) -> int:
    return _attention_kinds(config).index(kind)


def _attention_kinds(config: Any) -> list[str]:
    return sorted(set(config.layer_types) - {"conv"})


def given_cos_sin(position_embeddings: Any, channel_order: list[int] | None = None) -> torch.Tensor:
    """Convert a rotary module's result, which has each pair's cosine and sine twice, to `[tokens, dim]`."""
    first_of_pairs = (channel_order or range(position_embeddings[0].shape[-1]))[: position_embeddings[0].shape[-1] // 2]
    return torch.cat([part.flatten(0, -2)[:, list(first_of_pairs)] for part in position_embeddings], 1)


def overwritten_attributes(module: Any) -> tuple[str, ...]:
    """Return the names of the attributes that the module's own forward overwrites."""
    return ("inv_freq", "long_inv_freq") if getattr(module, "rope_type", None) == "longrope" else ()


def _check(kind: str, known: tuple[str, ...], frequencies: torch.Tensor) -> None:
    if kind not in known:
        raise UnsupportedModel(f"rope_type={kind!r} is not supported; these are: {', '.join(known)}")
    if frequencies.is_meta:
        raise UnsupportedModel("rotary_emb has no values: it is on the meta device. Load the model without offloading.")


def _frequencies(rotary: Any, prefix: str = "") -> Frequencies:
    angles, factor = getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")
    return Frequencies(tuple(angles.float().tolist()), float(factor))


def _axes(rotary: Any) -> tuple[int, ...] | None:
    """Find which axis each frequency of multi-axis RoPE takes, by moving a token along one axis at a time."""
    if not hasattr(rotary, "mrope_section"):
        return None
    probe = copy.copy(rotary)
    probe._buffers = {"inv_freq": torch.ones(len(rotary.inv_freq), dtype=torch.float32, device="cpu")}
    with torch.autocast("cpu", enabled=False):
        _, sines = type(rotary).forward(probe, probe.inv_freq, torch.eye(3, dtype=torch.int64, device="cpu")[:, None])
    return tuple(sines[0, :, : len(probe.inv_freq)].abs().argmax(0).tolist())


def _frequencies_at(rotary: Any, position: int) -> Frequencies:
    """Return the frequencies used at `position`. A call stores them in the module, so it is made on a copy."""
    rotary = copy.deepcopy(rotary)
    rotary(rotary.inv_freq, torch.tensor([[position]], device=rotary.inv_freq.device))
    return _frequencies(rotary)
