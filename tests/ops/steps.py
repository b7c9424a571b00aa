"""What the tests of a block's ops share."""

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
    """Under the flags that the `device` fixture has set."""
    return Target.resolve(InferenceConfig(), device)


def step_of(tokens, device, capacity=None, cache=None, cos_sin=None, two_sided=False):
    """`tokens` has a row of (id, type, position, row, slot, first, last) for each; `cache` is (keys, values)."""
    step = Step(capacity or len(tokens), 1, device, [] if cos_sin is None else [cos_sin.shape[1]])
    step.load(
        np.array(list(map(tuple, tokens)), TOKEN),
        cache and DenseView([cache]),
        [] if cos_sin is None else [cos_sin.numpy()],
        two_sided=two_sided,
    )
    return step


def paged_step(tokens, device, cache, decoded, capacity=None):
    """A scheduler's step, over pages that begin as a copy of the dense `cache`; and those pages."""
    rows, heads, slots, size = cache[0].shape
    layout = PagedLayout(
        [CacheShape(heads, size - 4 * (cache[0].dtype == torch.int8), cache[0].dtype, device)], [0], cache[0].dtype
    )
    held = [layout.from_dense(DenseView([cache]), row, range(slots)) for row in range(rows)]
    step = Step(capacity or len(tokens), 1, device, [])
    step.load(np.array(list(map(tuple, tokens)), TOKEN), PagedView(layout, held), [], decoded=decoded)
    return step, held


def step_with(count, device, capacity=None):
    """For the ops that read only how many tokens there are."""
    return step_of([[0] * 7] * count, device, capacity)


def plan_of(bucket, name, *arguments):
    """What `bucket.<name>(*arguments)` replays, recorded on a step with no tokens."""
    bucket.arena.step.load(np.zeros(0, TOKEN), bucket.arena.scratch_cache)
    with mock.patch.object(Plan, "__call__"):
        getattr(bucket, name)(*arguments)
    return [*bucket.plans.values()][-1]


def int8_slots(values):
    """As the cache holds them: codes, then the bytes of their scale. And the float64 values that they stand for."""
    scales = values.abs().amax(-1, keepdim=True) / 127
    codes = (values / scales).nan_to_num(0).round()
    return torch.cat([codes.to(torch.int8), scales.view(torch.int8)], -1), codes.double() * scales.double()


def error(actual, expected):
    return (actual.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-30)
