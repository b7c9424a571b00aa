"""RoPE's angles and ALiBi's slopes."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ..config import InferenceConfig

Frequencies = Callable[[int], tuple[NDArray[np.float32], float]]
"""For a sequence of the given length: the `rotary_dim / 2` angles per position, and the factor on cos and sin."""


def plain_frequencies(config: InferenceConfig) -> Frequencies:
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32, device="cpu") / config.rotary_dim
    speeds = (1 / config.rope_theta**exponents).numpy()
    return lambda length: (speeds, 1.0)


def turns(frequencies: Frequencies, positions: NDArray[np.int64], length: int) -> NDArray[np.float32]:
    """`[tokens, rotary_dim]`: cosines, then sines. The angles are fp32, as they were when the models were trained."""
    speeds, factor = frequencies(length)
    angles = positions.astype(np.float32)[:, None] * speeds
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(factor)


def alibi_slopes(heads: int) -> torch.Tensor:
    """A geometric series for the largest power of two; further heads take the odd terms of the next finer one."""
    whole = 1 << (heads.bit_length() - 1)
    exponents = [*range(1, whole + 1), *(i + 0.5 for i in range(heads - whole))]
    return torch.tensor([2 ** (-8 * exponent / whole) for exponent in exponents], dtype=torch.float32)
