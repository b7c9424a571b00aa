"""Rounding one matrix with error feedback."""

import pytest
import torch

from inference import env
from inference.runtime.target import Target
from inference.weights import error_feedback
from inference.weights.error_feedback import Statistics, round_rows
from inference.weights.packed import Packer
from inference.weights.quantized import INT4, INT8, LEVELS

CPU = torch.device("cpu")


def correlated_inputs(tokens, inputs):
    mixing = torch.randn(inputs // 8, inputs)
    return (torch.randn(tokens, inputs // 8) @ mixing + 0.3 * torch.randn(tokens, inputs)) * (torch.rand(inputs) + 0.5)


def rounded(matrix, x, format, missing=None):
    """Return the matrix as it is rounded without feedback and with it."""
    sizes = x.square().mean(0).sqrt() if len(x) else torch.ones(x.shape[1])
    packed = Packer(CPU, panels=False).pack(matrix, format, input_sizes=sizes)
    plain = packed.unpack(torch.float32)
    sums = Statistics(torch.zeros(x.shape[1], x.shape[1]), correlation=None if missing is None else missing.T @ x)
    sums.add(x)
    packed.data.copy_(round_rows(packed, torch.arange(len(matrix)), matrix, sums, sizes, None))
    return plain, packed.unpack(torch.float32)


@pytest.mark.parametrize(("format", "inputs"), [(INT4, 600), (INT4, 72), (INT8, 128)], ids=["wide", "padded", "int8"])
def test_feedback_lowers_the_error_on_unseen_inputs(format, inputs):
    matrix = torch.randn(24, inputs)
    seen, unseen = correlated_inputs(16 * inputs, inputs).split(12 * inputs)
    plain, with_feedback = ((unseen @ (result - matrix).T).norm() for result in rounded(matrix, seen, format))
    assert with_feedback < 0.75 * plain


def test_a_matrix_without_tokens_is_rounded_as_well_as_without_feedback():
    matrix = torch.randn(64, 128)
    plain, with_feedback = ((result - matrix).norm() for result in rounded(matrix, torch.zeros(0, 128), INT4))
    assert with_feedback < 1.01 * plain


@pytest.mark.parametrize("active", [0, 20])
def test_inputs_that_are_huge_or_never_active_move_the_weights_little_more_than_balancing_does(active):
    matrix, x = torch.randn(64, 128), torch.zeros(512, 128)
    x[:, :active] = torch.randn(512, active)
    x[:, 0] *= 1e4
    plain, with_feedback = ((result - matrix).norm() for result in rounded(matrix, x, INT4))
    assert with_feedback < 1.25 * plain


def test_the_outputs_move_towards_what_they_lack_but_no_row_moves_far():
    matrix, x = torch.randn(64, 64), torch.randn(8192, 64)
    matrix[3] = 0
    change = torch.randn(64, 64) * 0.1
    change[2] *= 1000
    moved = rounded(matrix, x, INT8, x @ change.T)[1] - matrix
    torch.testing.assert_close(moved[:2], change[:2] / 2, atol=0.04, rtol=0.1)
    assert 0.2 < moved[2].norm() / matrix[2].norm() < 0.26 and not moved[3].any()


def test_the_search_finds_what_gptq_does_with_the_best_scale(device):
    """The oracle is GPTQ as it is published, in float64: it updates the columns by the rows of an inverse."""
    x, inputs = torch.randn(5, 64) * 2000, correlated_inputs(256, 64).double()
    hessian, grid = inputs.T @ inputs + 100 * torch.eye(64), torch.tensor(LEVELS).double()
    candidates = error_feedback._scale_candidates(x).double()
    weights, inverse = x.double()[:, None].repeat(1, candidates.shape[1], 1), hessian.inverse()
    for k in reversed(range(64)):
        nearest = grid[((weights[..., k] / candidates)[..., None] - grid).abs().argmin(-1)] * candidates
        weights -= (weights[..., k] - nearest)[..., None] * inverse[k] / inverse[k, k]
        inverse = inverse - inverse[:, k, None] * inverse[k] / inverse[k, k]
    errors = weights - x[:, None]
    expected = weights[range(5), ((errors @ hessian) * errors).sum(-1).argmin(1)]

    target = Target(device, env.read())
    kernels = target.kernels() if target.backend_of("linear") == "cpu" else None
    factor = torch.linalg.cholesky(hessian).float()
    levels, scales = error_feedback._round_block(x.to(device), factor.to(device), INT4, kernels)
    torch.testing.assert_close((levels * scales[:, None]).cpu().double(), expected, atol=0.01, rtol=0)
