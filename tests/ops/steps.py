"""What the tests of a block's ops share."""

import numpy as np
import torch

from inference.runtime.step import CacheView, Step

from .exact import FLOATS

FORMATS = [*FLOATS, torch.int8]


def step_of(tokens, device, capacity=None, cache=None, turns=None):
    """`tokens` has a row of (id, type, position, row, slot, first, last) for each; `cache` is (keys, values)."""
    step = Step(capacity or len(tokens), 1, device, 0 if turns is None else turns.shape[1])
    step.load(np.array(tokens, np.int64), cache and CacheView([cache]), None if turns is None else turns.numpy())
    return step


def error(actual, expected):
    return (actual.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-30)
