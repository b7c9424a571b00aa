"""Helpers for the tests of the ops inside a transformer block."""

from unittest import mock

import numpy as np
import torch

from inference import InferenceConfig
from inference.batching.step import Step
from inference.cache.dense import CacheShape
from inference.cache.paged import PagedLayout, PagedView
from inference.cache.view import DenseView
from inference.runtime.abi import TOKEN
from inference.runtime.plan import Plan
from inference.runtime.target import Target

from .exact import FLOATS

CACHE_FORMATS = [*FLOATS, torch.int8]
FORMATS = [*CACHE_FORMATS, torch.int4]


def target(device):
    """Return the `Target` for this device, under the flags that the `device` fixture has set."""
    return Target.resolve(InferenceConfig(), device)


def step_of(tokens, device, capacity=None, cache=None, cos_sin=None, two_sided=False):
    """Return a step. Each token is (id, type, position, row, slot, first, last), and `cache` is (keys, values)."""
    step = Step(capacity or len(tokens), 1, device, [] if cos_sin is None else [cos_sin.shape[1]])
    step.load(
        np.array(list(map(tuple, tokens)), TOKEN),
        cache and DenseView([cache]),
        [] if cos_sin is None else [cos_sin.numpy()],
        two_sided=two_sided,
    )
    return step


def paged_step(tokens, device, cache, decoded, capacity=None):
    """Return a step over a paged cache that starts as a copy of the dense `cache`, and the pages of each row."""
    rows, heads, slots, size = cache[0].shape
    layout = PagedLayout(
        [CacheShape(heads, size - 4 * (cache[0].dtype == torch.int8), cache[0].dtype, device)], [0], cache[0].dtype
    )
    pages = [layout.from_dense(DenseView([cache]), row, range(slots)) for row in range(rows)]
    step = Step(capacity or len(tokens), 1, device, [])
    step.load(np.array(list(map(tuple, tokens)), TOKEN), PagedView(layout, pages), [], decoded=decoded)
    return step, pages


def step_with(count, device, capacity=None):
    """Return a step of `count` blank tokens, for the ops that read only how many tokens there are."""
    return step_of([[0] * 7] * count, device, capacity)


def plan_of(bucket, name, *arguments):
    """Return the plan that `bucket.<name>(*arguments)` replays, recorded on a step with no tokens."""
    bucket.arena.step.load(np.zeros(0, TOKEN), bucket.arena.scratch_cache)
    with mock.patch.object(Plan, "__call__"):
        getattr(bucket, name)(*arguments)
    return [*bucket.plans.values()][-1]


def int8_slots(values):
    """Quantize to int8 cache slots (codes, then their scale's bytes). Return them and their values in float64."""
    scales = values.abs().amax(-1, keepdim=True) / 127
    codes = (values / scales).nan_to_num(0).round()
    return torch.cat([codes.to(torch.int8), scales.view(torch.int8)], -1), codes.double() * scales.double()


def error(actual, expected):
    return (actual.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-30)
