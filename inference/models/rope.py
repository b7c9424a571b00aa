"""RoPE's frequencies, taken from the model's own module so that its scaling rules apply."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .family import UnsupportedModel

_FIXED = ("default", "linear", "llama3", "yarn")


def frequencies(rotary: Any) -> Callable[[int], tuple[NDArray[np.float32], float]]:
    if rotary.rope_type not in _FIXED:
        raise UnsupportedModel(f"rope_type={rotary.rope_type!r} is not supported; these are: {', '.join(_FIXED)}")
    fixed = rotary.inv_freq.float().numpy(force=True).copy(), float(rotary.attention_scaling)
    return lambda length: fixed
