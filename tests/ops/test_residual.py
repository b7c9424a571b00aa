import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.ops.plan.norm import Norm
from inference.ops.plan.residual import ResidualOp

from .exact import norm64, threads
from .steps import step_with, target


@given(st.integers(0, 9), st.sampled_from([2, 7, 16, 33, 100, 700]), st.sampled_from([1.0, -0.6]), st.booleans())
@pytest.mark.parametrize("kind", [None, "rms_norm", "layer_norm"])
def test_matches_float64_on_the_steps_rows(device, kind, count, width, scale, in_place):
    x, residual = torch.randn(2, count + 1, width)
    gain, shift = torch.randn(2, width)
    branch = norm64(x, gain, shift, 0.1, centred=kind == "layer_norm") if kind else x.double()
    output_scale = 1.0 if in_place else 0.7
    expected = output_scale * (residual + scale * branch)
    expected[count] = residual[count]

    residual = residual.to(device)
    out, norm = residual if in_place else residual.clone(), kind and Norm(kind, gain.to(device), shift.to(device), 0.1)
    with threads(2):
        ResidualOp(target(device))(
            step_with(count, device, count + 1), x.to(device), residual, out, norm, scale, output_scale
        )
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-5, atol=2e-6)


def test_without_a_residual_it_makes_a_scaled_copy(device):
    x, out = torch.randn(3, 37, device=device), torch.full((3, 37), torch.nan, device=device)
    ResidualOp(target(device))(step_with(2, device, 3), x, None, out, None, 0.5)
    assert torch.equal(out[:2], x[:2] / 2) and out[2].isnan().all()
