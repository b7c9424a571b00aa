"""RoPE's frequencies, taken from the model's own module so that its scaling rules apply."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .family import UnsupportedModel

Table = tuple[NDArray[np.float32], float]
# "dynamic" is missing because its frequencies depend on the longest sequence that the model has met before.
_KINDS = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True)
class Frequencies:
    short: Table
    long: Table
    switch: int | None

    def __call__(self, length: int) -> Table:
        return self.short if self.switch is None or length <= self.switch else self.long


def frequencies(rotary: Any) -> Frequencies:
    if rotary.rope_type not in _KINDS:
        raise UnsupportedModel(f"rope_type={rotary.rope_type!r} is not supported; these are: {', '.join(_KINDS)}")
    if rotary.inv_freq.is_meta:
        raise UnsupportedModel("rotary_emb has no values: it is on the meta device. Load the model without offloading.")
    if rotary.rope_type != "longrope":
        return Frequencies(_current(rotary), _current(rotary), None)
    switch = rotary.config.rope_parameters["original_max_position_embeddings"]
    return Frequencies(_at(rotary, 0), _at(rotary, switch), switch)


def rewritten(module: Any) -> tuple[str, ...]:
    """What the module's own forward writes to it."""
    return ("inv_freq", "long_inv_freq") if getattr(module, "rope_type", None) == "longrope" else ()


def _current(rotary: Any) -> Table:
    return rotary.inv_freq.float().numpy(force=True).copy(), float(rotary.attention_scaling)


def _at(rotary: Any, position: int) -> Table:
    """A call leaves the frequencies that it used in the module, so a copy takes the call."""
    rotary = copy.deepcopy(rotary)
    rotary(rotary.inv_freq, torch.tensor([[position]], device=rotary.inv_freq.device))
    return _current(rotary)
