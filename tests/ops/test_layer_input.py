import pytest
import torch

from inference.ops.plan.layer_input import LayerInputOp, LayerTable
from inference.ops.plan.norm import Norm

from .exact import FLOATS, norm64, threads
from .steps import step_of, step_with, target


@pytest.mark.parametrize(("width", "kind"), [(7, "layer_norm"), (150, "rms_norm"), (256, "rms_norm")])
@pytest.mark.parametrize("dtype", [*FLOATS, None], ids=str)
def test_matches_float64_on_the_steps_rows(device, dtype, width, kind):
    """The layer has the second of three runs of columns. A dtype of None stands for no table."""
    ids, columns = [10, 0, -1, 3], slice(width, 2 * width)
    values, given = torch.randn(11, 3 * width).to(dtype), torch.randn(5, 3 * width)
    gate, projected, (gain, shift) = torch.randn(5, width), torch.randn(5, 2 * width + 3), torch.randn(2, width)
    layer_input = norm64(projected[:4, columns], gain, shift, 0.1, centred=kind == "layer_norm")
    if dtype is not None:
        layer_input += torch.stack([given[t] if i < 0 else 1.5 * values[i].double() for t, i in enumerate(ids)])[
            :, columns
        ]
    expected = gate.double()
    expected[:4] *= 0.7 * layer_input

    step, gate = step_of([(i, 0, 0, 0, 0, 0, 0) for i in ids], device, capacity=5), gate.to(device)
    table = dtype and LayerTable(values.to(device)[:, columns], 1.5, given.to(device)[:, columns])
    norm = Norm(kind, gain.to(device), shift.to(device), 0.1)
    with threads(2):
        LayerInputOp(target(device))(step, gate, projected.to(device)[:, columns], norm, table, 0.7)
    torch.testing.assert_close(gate.cpu().double(), expected, rtol=1e-5, atol=4e-6)


def test_tensors_that_the_kernel_would_misread_are_refused(device):
    op, step, norm = LayerInputOp(target(device)), step_with(2, device), Norm("rms_norm", None, None, 0.1)
    gate, wide = torch.ones(2, 8, device=device), torch.ones(2, 16, device=device)
    with pytest.raises(ValueError, match="projected must be"):
        op(step, gate, wide[:, ::2], norm, None, 1.0)
    with pytest.raises(ValueError, match=r"given must be .* 16 apart"):
        op(step, gate, gate, norm, LayerTable(wide[:, :8], 1.0, gate), 1.0)
    with pytest.raises(ValueError, match="8 adjacent columns"):
        op(step, gate, gate, norm, LayerTable(wide, 1.0, wide[:, :8]), 1.0)
