import random

import pytest
import torch

from inference.nn import SpecAugment


def spans(hidden):
    """Return the sets of span starts and widths in a `[B, n]` mask, where each row has at most one span."""
    widths = hidden.sum(1)
    return set(hidden.int().argmax(1)[widths > 0].tolist()), set(widths.tolist())


@pytest.mark.large
def test_time_masks_spread_over_each_length(device):
    x = torch.ones(256, 80, 1000, dtype=torch.float16, device=device)
    assert SpecAugment(time_masks=1)(x, torch.full((256,), 400, device=device)) is x
    assert torch.equal(x, x[:, :1].expand_as(x))
    assert x[:, 0, 400:].all()
    starts, widths = spans(x[:, 0] == 0)
    assert {start // 40 for start in starts} == set(range(9))
    assert max(widths) <= 40


@pytest.mark.parametrize(("freq_width", "starts", "widths"), [(3, 6, 4), (8, 1, 9), (50, 1, 9), (0, 0, 1)])
def test_frequency_masks_take_every_allowed_value(device, freq_width, starts, widths):
    x = SpecAugment(1, 0, freq_width)(torch.ones(400, 8, 3, device=device), torch.ones(400, device=device).long())
    assert torch.equal(x, x[:, :, :1].expand_as(x))
    assert spans(x[:, :, 0] == 0) == (set(range(starts)), set(range(widths)))


@pytest.mark.parametrize(
    ("time_width", "length", "starts", "widths"),
    [(3, 10, 7, 4), (0.35, 10, 7, 4), (0.01, 10, 9, 2), (1.0, 5, 1, 6), (9, 4, 1, 5), (0.5, 0, 0, 1), (0.5, 99, 6, 7)],
)
def test_time_masks_take_every_allowed_value(device, time_width, length, starts, widths):
    lengths = torch.tensor([length, 12], dtype=torch.int32, device=device).repeat(400)
    x = SpecAugment(0, 1, time_width=time_width)(torch.ones(800, 2, 12, device=device), lengths)
    assert spans(x[::2, 0] == 0) == (set(range(starts)), set(range(widths)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("batch", [0, 1, 9])
def test_a_generator_gives_the_same_masks_in_every_dtype(device, dtype, batch):
    state, results = torch.get_rng_state(), []
    for x in (torch.ones(batch, 20, 50, device=device), torch.ones(batch, 20, 50, dtype=dtype, device=device)):
        SpecAugment(2, 2, 5, 0.2, torch.Generator().manual_seed(1), mask_value=0.1).eval()(input_spec=x, length=None)
        results.append(x)
    assert torch.equal(results[1], torch.ones_like(results[1]).masked_fill(results[0] != 1, 0.1))
    assert batch == 0 or (results[0] != 1).any()
    assert torch.equal(torch.get_rng_state(), state)


def test_no_masks_change_nothing(device):
    assert SpecAugment()(torch.ones(2, 3, 4, device=device)).all()


def test_no_value_is_read_on_the_host():
    """Meta tensors have no values to read, and no kernels either."""
    x = torch.empty(2, 30, 40, device="meta")
    assert SpecAugment(2, 2)(x, torch.empty(2, dtype=torch.int64, device="meta")) is x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpecAugment(time_width=1.5), r"time_width must lie in \[0, 1\]"),
        (lambda: SpecAugment(time_width=-1), "time_width must be at least 0"),
        (lambda: SpecAugment(freq_masks=-1), "freq_masks must be at least 0"),
        (lambda: SpecAugment(freq_width=0.5), "freq_width must be an integer"),
        (lambda: SpecAugment(rng=random.Random()), "rng must be a torch.Generator"),
        (lambda: SpecAugment()(torch.ones(3, 4)), "input_spec must have the shape"),
        (lambda: SpecAugment()(torch.ones(2, 3, 4), torch.ones(3).long()), "length must have the shape"),
        (lambda: SpecAugment()(torch.ones(2, 3, 4), torch.ones(2)), "length must have an integer dtype"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
