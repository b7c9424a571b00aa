"""Dropout on the torch path, with the kernels' random numbers (csrc/inference/random.h).

Activation checkpointing runs a layer without gradients and then again with them, so both paths must drop the same
elements from the same seed.
"""

import math

import torch
from torch import Tensor

_UINT32_MASK = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """Draw a `[2]` seed from torch's generator. It stays on the device, so nothing syncs and CUDA graphs redraw it."""
    return torch.randint(_UINT32_MASK + 1, (2,), dtype=torch.int64, device=device)


def drop_below(rate: float) -> int:
    return round(rate * (1 << 24))


def keep_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def apply(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    row = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(*x.shape[:-1], 1)
    first_key = _scramble(row, seed[0], (seed[1] ^ (row >> 32)) & _UINT32_MASK)
    second_key = _scramble(first_key, seed[1], seed[0] & _UINT32_MASK)
    draws = _scramble(torch.arange(x.shape[-1], device=x.device), first_key, second_key) >> 8
    return x * (draws >= drop_below(rate)) * keep_scale(rate)


def _scramble(x: Tensor, first_key: Tensor, second_key: Tensor) -> Tensor:
    """Hash 32-bit words. They are held in int64, since torch cannot shift uint32. Both multipliers are below 2^31."""
    x = (x + first_key).bitwise_and_(_UINT32_MASK)
    x = (x ^ (x >> 16)).mul_(0x21F0AAAD).bitwise_and_(_UINT32_MASK).bitwise_xor_(second_key)
    x = x.bitwise_xor_(x >> 15).mul_(0x735A2D97).bitwise_and_(_UINT32_MASK)
    return x.bitwise_xor_(x >> 15)
