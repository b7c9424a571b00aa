"""What the tests of a block's ops share."""

import numpy as np
import torch

from inference import InferenceConfig
from inference.runtime.abi import TOKEN
from inference.runtime.step import CacheView, Step
from inference.runtime.target import Target

from .exact import FLOATS

FORMATS = [*FLOATS, torch.int8]


def target(device):
    """Under the flags that the `device` fixture has set."""
    return Target.resolve(InferenceConfig(), device)


def step_of(tokens, device, capacity=None, cache=None, cos_sin=None, two_sided=False):
    """`tokens` has a row of (id, type, position, row, slot, first, last) for each; `cache` is (keys, values)."""
    step = Step(capacity or len(tokens), 1, device, [] if cos_sin is None else [cos_sin.shape[1]])
    step.load(
        np.array(list(map(tuple, tokens)), TOKEN),
        cache and CacheView([cache]),
        [] if cos_sin is None else [cos_sin.numpy()],
        two_sided=two_sided,
    )
    return step


def step_with(count, device, capacity=None):
    """For the ops that read only how many tokens there are."""
    return step_of([[0] * 7] * count, device, capacity)


def error(actual, expected):
    return (actual.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-30)
