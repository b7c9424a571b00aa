import pytest
import torch

from inference.ops.plan.heads import Heads
from inference.ops.plan.norm import Norm
from inference.ops.plan.rope_and_cache import MeanSquaresOp, RopeAndCacheOp, Rotary

from .exact import norm64
from .steps import CACHE_FORMATS, error, step_of, step_with, target

CASES = {
    "whole heads": (64, 64, False, None, 0),
    "no rotation": (22, 0, False, None, 0),
    "partial, after an RMSNorm": (40, 10, False, "rms_norm", 0),
    "interleaved, after a LayerNorm": (48, 36, True, "layer_norm", 0),
    "only a norm": (16, 0, False, "rms_norm", 0),
    "a norm over all heads, then a clip": (20, 20, False, "all heads", 0.9),
    "only a clip": (9, 0, False, None, 0.5),
    "normed values, and queries that grow": (24, 24, False, None, 0, "normed values", "growth"),
    "values from keys, beside gates": (72, 36, False, "rms_norm", 0, "normed values", "from keys", "gates"),
}


@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_rope_rotates_and_fills_the_cache(case, dtype, device):
    size, rotary_dim, interleaved, kind, clip, *extras = CASES[case]
    heads, slots = Heads(4, 2, size, 2, 0, int("gates" in extras), "from keys" in extras), [(0, 3), (0, 4), (1, 0)]
    qkv, gains, angles = torch.randn(3, 8, size), torch.randn(6, size), torch.randn(3, rotary_dim // 2)
    shifts = torch.randn(6, size) if kind == "layer_norm" else None
    expected = qkv.double()
    if heads.values_from_keys:
        expected[:, 6:], qkv = qkv[:, 4:6], qkv[:, :6]
    if "normed values" in extras:
        expected[:, 6:] = norm64(expected[:, 6:], epsilon=0.1, centred=False)
    if kind == "all heads":
        for part in slice(4), slice(4, 6):
            expected[:, part] = norm64(qkv[:, part].flatten(1), centred=False).view(3, -1, size) * gains[part]
    elif kind:
        expected[:, :6] = norm64(qkv[:, :6], gains, shifts, centred=kind == "layer_norm")
    expected = expected.clamp(-clip, clip) if clip else expected
    channels = torch.arange(rotary_dim)
    real, imaginary = (channels[0::2], channels[1::2]) if interleaved else channels.view(2, rotary_dim // 2)
    pairs = torch.complex(expected[:, :6, real], expected[:, :6, imaginary]) * torch.exp(1j * angles[:, None].double())
    expected[:, :6, real], expected[:, :6, imaginary] = pairs.real, pairs.imag
    if "growth" in extras:
        expected[:, :4] *= 1 + 0.5 * torch.tensor([2, 3, 1]).double().log()[:, None, None]
    wanted = torch.zeros(2, 2, 2, 5, size, dtype=torch.float64)
    for t, (row, slot) in enumerate(slots):
        wanted[:, row, :, slot] = expected[t, 4:].view(2, 2, size)

    cache = torch.zeros(*wanted.shape[:-1], size + 4 * (dtype == torch.int8), dtype=dtype, device=device)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1) if rotary_dim else None
    step = step_of([(0, 0, slot, row, slot, 0, 0) for row, slot in slots], device, cache=tuple(cache), cos_sin=cos_sin)
    gates = torch.randn(3, heads.gates_width)
    qkv, squares, norm = torch.cat([qkv.flatten(1), gates], 1).to(device), None, None
    if kind == "all heads":
        MeanSquaresOp(target(device))(step, heads, (4, 2), qkv, squares := torch.empty(3, 2, device=device))
    if kind:
        shifts = None if shifts is None else shifts.to(device)
        norm = Norm("rms_norm" if shifts is None else "layer_norm", gains.to(device), shifts, 1e-5)
    epsilon, growth = 0.1 if "normed values" in extras else None, (0.5, 2) if "growth" in extras else None
    rotary = Rotary(0 if rotary_dim else None, interleaved, norm, clip, epsilon, growth)
    RopeAndCacheOp(target(device))(step, 0, heads, qkv, rotary, squares)
    assert error(qkv[:, : 4 * size], expected[:, :4].flatten(1)) < 3e-7
    assert torch.equal(qkv[:, heads.qkv_width - heads.gates_width :].cpu(), gates)
    if dtype.is_floating_point:
        assert error(cache, wanted) < max(torch.finfo(dtype).eps / 2, 3e-7)
        return
    scales = cache[..., size:].contiguous().view(torch.float32).cpu().double()
    torch.testing.assert_close(scales, wanted.abs().amax(-1, keepdim=True) / 127, rtol=1e-5, atol=0)
    assert ((cache[..., :size].cpu() * scales - wanted).abs() <= 0.5001 * scales).all()


def test_the_ranks_mean_squares_count_a_shared_kv_head_once(device):
    queries, keys, total = torch.randn(2, 6, 10), torch.randn(2, 2, 10), torch.zeros(2, 2, device=device)
    for first in 0, 2, 4:
        own_keys = keys[:, first // 3 : (first + 1) // 3 + 1]
        qkv = torch.cat([queries[:, first : first + 2], own_keys, torch.full_like(own_keys, torch.nan)], 1).flatten(1)
        heads, part = Heads(2, own_keys.shape[1], 10, 3, first % 3), torch.empty_like(total)
        MeanSquaresOp(target(device))(step_with(2, device), heads, (6, 2), qkv.to(device), part)
        total += part
    assert error(total, torch.stack([values.double().square().mean((1, 2)) for values in (queries, keys)], 1)) < 3e-7
