"""Rounds a matrix to int4 or int8 with error feedback, as GPTQ does: the inputs are correlated, so the weights that are
rounded later can make up for the errors of those that were rounded before.

With the Hessian `H = X'X = LL'` of the inputs `X`, a row's error `e` adds `|eL|^2` to the outputs. `L` is lower
triangular, so term `k` depends only on the columns from `k` on. Rounding from the last column to the first makes each
term as small as the grid allows, and needs no inverse of `H`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import Backend
from ..runtime.plan import submit_native
from .formats import BLOCK, WeightFormat
from .packed import PackedWeight
from .quantized import INT4, LEVELS, int4_codes, rotate

# Damping counts this many made-up tokens for each real one, and for each input. The usual 1% overfits so short a text.
_DAMPING_PER_TOKEN, _DAMPING_PER_INPUT = 0.05, 2.0
# Only about half of a correction that is fitted to the calibration text holds on other text.
_CORRECTION_SHARE = 0.5
_MAX_CORRECTION = 0.25  # Relative to the norm of its row.
_MIN_SQUARE = 1e-3  # Of a made-up token's input, relative to the mean.
_HESSIAN_COLUMNS = 512
_TORCH_ROWS = 2048


@dataclass
class Statistics:
    """Sums over the calibration tokens, for one matrix or one expert."""

    hessian: Tensor
    """`X'X`, as `[inputs, inputs]`. Only its lower triangle is valid."""
    tokens: int = 0
    correlation: Tensor | None = None
    """`D'X`, as `[rows, inputs]`, where `D` is what should be added to the unrounded matrix's outputs."""

    def add(self, x: Tensor) -> None:
        """Add `[tokens, inputs]` inputs to the Hessian."""
        for start in range(0, x.shape[1], _HESSIAN_COLUMNS):
            columns = slice(start, start + _HESSIAN_COLUMNS)
            self.hessian[start:, columns].addmm_(x[:, start:].T, x[:, columns])
        self.tokens += len(x)


def round_rows(
    weight: PackedWeight, rows: Tensor, values: Tensor, sums: Statistics, input_sizes: Tensor, kernels: Backend | None
) -> Tensor:
    """Return the codes for these `rows` of `weight`, whose unrounded `values` are given. They take its column and row
    scales. `input_sizes` has the root mean square of each input. `sums` is used up."""
    columns, scales = weight.parts["columns"], weight.parts["scales"][weight.layout.stored_index(rows), None]
    inverse_scales = torch.where(scales != 0, 1 / scales, 0)
    values = rotate(values / columns).mul_(inverse_scales)
    hessian = _rotated_hessian(sums, input_sizes, columns)
    order = _rounding_order(hessian.diagonal(), values)
    hessian = _take_columns(hessian, order)[order]
    factor = torch.linalg.cholesky(hessian)
    del hessian
    values = _take_columns(values, order)
    if sums.correlation is not None:
        correlation = _take_columns(rotate(sums.correlation.mul_(columns)).mul_(inverse_scales), order)
        correction = torch.cholesky_solve(correlation.T, factor).T
        limit = _MAX_CORRECTION * values.norm(dim=1, keepdim=True) / correction.norm(dim=1, keepdim=True)
        values.addcmul_(correction, limit.nan_to_num_(0).clamp_(max=_CORRECTION_SHARE))
    levels, block_scales = _round_blocks(values, factor, weight.format, kernels)
    levels = _take_columns(levels, order.argsort())
    if weight.format is not INT4:
        return levels
    return int4_codes(block_scales[:, order[::BLOCK].argsort()], levels)


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return `matrix[:, columns]`, several times as fast as indexing does."""
    return matrix.gather(1, columns.expand(len(matrix), -1))


def _rotated_hessian(sums: Statistics, input_sizes: Tensor, columns: Tensor) -> Tensor:
    """Return the damped Hessian of the balanced and rotated inputs.

    Damping counts further tokens whose inputs are uncorrelated. The fewer real tokens there are for each input, the
    closer the result is to rounding without feedback."""
    hessian, sums.hessian = sums.hessian.tril_(), sums.hessian.new_empty(0)
    hessian += hessian.tril(-1).T
    squares = input_sizes.square()
    squares.clamp_(min=squares.mean() * _MIN_SQUARE + 1e-20)  # After a ReLU, most inputs may never have been active.
    hessian.diagonal().add_(squares, alpha=_DAMPING_PER_TOKEN * sums.tokens + _DAMPING_PER_INPUT * len(hessian))
    hessian.mul_(columns).mul_(columns[:, None])
    inputs, padding = len(hessian), -len(hessian) % BLOCK
    if padding:  # The padded inputs are zero, which would make the Hessian singular.
        smallest, hessian = hessian.diagonal().min(), F.pad(hessian, (0, padding, 0, padding))
        hessian.diagonal()[inputs:] = smallest
    hessian = rotate(hessian).T.contiguous()
    hessian = rotate(hessian)
    hessian.diagonal().mul_(1 + 1e-5)  # Beside a huge input, fp32's rounding could outweigh the damping.
    return hessian


def _rounding_order(diagonal: Tensor, values: Tensor) -> Tensor:
    """Sort the blocks, and the columns in each, by their importance. The last are rounded first, when most others are
    left to make up for them."""
    importance = diagonal.view(-1, BLOCK) * values.square().sum(0).view(-1, BLOCK).mean(1, keepdim=True)
    blocks = importance.sum(1).argsort(stable=True)
    return (blocks[:, None] * BLOCK + importance[blocks].argsort(dim=1, stable=True)).flatten()


def _round_blocks(
    values: Tensor, factor: Tensor, format: WeightFormat, kernels: Backend | None
) -> tuple[Tensor, Tensor]:
    """Return each value's level and each block's scale, in int8. `values` is overwritten with the errors."""
    levels = torch.empty_like(values, dtype=torch.int8)
    scales = levels.new_empty(len(values), values.shape[1] // BLOCK)
    for start in reversed(range(0, values.shape[1], BLOCK)):
        block, done = slice(start, start + BLOCK), slice(start + BLOCK, None)
        corner = factor[block, block]
        feedback = values[:, done] @ factor[done, block]
        x = (values[:, block] + torch.linalg.solve_triangular(corner, feedback, upper=False, left=False)).contiguous()
        chosen, scale = _round_block(x, corner, format, kernels)
        levels[:, block], scales[:, start // BLOCK] = chosen, scale
        values[:, block] -= chosen * scale[:, None]
    return levels, scales


def _round_block(x: Tensor, factor: Tensor, format: WeightFormat, kernels: Backend | None) -> Sequence[Tensor]:
    """Round `[rows, 64]` values with each candidate for their scale. Return the best levels and scales.

    Each candidate is tried with its feedback, which changes the values too much for a choice before it to be good."""
    costs = factor.diagonal().square()
    feedback, costs = (factor / factor.diagonal()).T.contiguous(), costs / costs.max()
    if format is not INT4:
        return _search_in_torch(x, x.new_ones(len(x), 1), feedback, costs, x.new_tensor(range(-127, 128)))
    candidates = _scale_candidates(x)
    if kernels is None:
        chunks = zip(x.split(_TORCH_ROWS), candidates.split(_TORCH_ROWS), strict=True)
        results = [_search_in_torch(*chunk, feedback, costs, x.new_tensor(LEVELS)) for chunk in chunks]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]
    levels, scales = torch.empty_like(x), x.new_empty(len(x))
    fields = {"x": x, "candidates": candidates, "feedback": feedback, "costs": costs, "levels": levels}
    submit_native(kernels, x.device, "search_int4", fields | {"scales": scales, "rows": len(x)}, x.numel() * BLOCK)
    return levels, scales


def _scale_candidates(x: Tensor) -> Tensor:
    """Return `[rows, 32]` scales near those that put a block's largest value on the last level or on the first."""
    low, high = x.aminmax(dim=1, keepdim=True)
    same = torch.linspace(0.84, 1.11, 24, device=x.device, dtype=x.dtype) / LEVELS[-1]
    opposite = torch.linspace(0.85, 1.1, 8, device=x.device, dtype=x.dtype) / LEVELS[0]
    scales = (torch.where(high >= -low, high, low) * torch.cat([same, opposite])).round_().clamp_(-127, 127)
    return torch.where(scales == 0, 1, scales)


def _search_in_torch(x: Tensor, candidates: Tensor, feedback: Tensor, costs: Tensor, grid: Tensor) -> Sequence[Tensor]:
    """The reference for `search_int4` in csrc/inference/cpu/quantize.cpp, for any sorted `grid` of levels."""
    scales, midpoints = candidates.flatten(), (grid[1:] + grid[:-1]) / 2
    errors = x.T.repeat_interleave(candidates.shape[1], 1).contiguous()
    levels, totals = torch.empty_like(errors), torch.zeros_like(scales)
    for k in reversed(range(BLOCK)):
        wanted = errors[k] + feedback[k, k + 1 :] @ errors[k + 1 :]
        levels[k] = grid[torch.bucketize(wanted / scales, midpoints)]
        errors[k] -= (rounded := levels[k] * scales)
        totals += costs[k] * (wanted - rounded).square()
    best = totals.view_as(candidates).argmin(1) + torch.arange(len(x), device=x.device) * candidates.shape[1]
    return levels[:, best].T, scales[best]
