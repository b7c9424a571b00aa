import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.ops.plan.linear import LinearOp
from inference.ops.plan.projection import GateUpCache, Projection

from .exact import floats, layouts
from .steps import FORMATS, error, target
from .test_linear import TOLERANCE, held, packed

ROWS, INPUTS = 200, 72
runs = st.lists(st.tuples(st.integers(0, ROWS - 9), st.integers(8, 70)), min_size=1, max_size=3)


def layer(dtype, device, gated):
    matrix, bias = torch.randn(ROWS, INPUTS), torch.randn(ROWS)
    matrix = matrix.to(dtype).float() if dtype.is_floating_point else matrix
    weight = packed(matrix, bias, dtype, device, gated=gated)
    return held(matrix, weight).double(), bias, weight


@given(st.booleans(), runs, st.lists(st.integers(1, 3), max_size=3), layouts, floats, st.sampled_from("-+="))
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_any_rows_of_a_matrix_match_float64(device, dtype, gated, spans, batch, layout, floating, biased):
    """`biased` is "-" for no bias, "+" for the caller's bias, and "=" for the matrix's own."""
    matrix, packed_bias, weight = layer(dtype, device, gated)
    rows = torch.tensor(list(dict.fromkeys(row for at, size in spans for row in range(ROWS)[at : at + size])))
    projection = Projection(weight, LinearOp(target(device)), len(rows), lambda: rows)
    # Four calls, since the eight outputs of one may all be small by chance.
    x, other = torch.randn(4, *batch, INPUTS).to(floating), torch.randn(len(rows))
    bias = other.to(device) if biased == "+" else None
    results = [projection(layout(inputs.to(device)), floating, bias, biased == "=") for inputs in x]
    expected = x.double() @ matrix[rows].T + {"-": 0, "+": other, "=": packed_bias[rows]}[biased]
    assert all(result.dtype == floating and result.is_contiguous() for result in results)
    assert error(torch.stack(results), expected) < TOLERANCE[dtype] + torch.finfo(floating).eps
    assert error(projection.unpack(torch.float32), matrix[rows]) <= {torch.int8: 0.01, torch.int4: 1e-6}.get(dtype, 0)


def test_gate_and_up_share_a_product_only_for_the_same_input(device):
    matrix, bias, weight = layer(torch.float32, device, gated=True)
    op, shared, halves = LinearOp(target(device)), GateUpCache(), torch.arange(ROWS).chunk(2)
    parts = [Projection(weight, op, len(rows), rows.clone, shared) for rows in halves]
    x = torch.randn(2, INPUTS, device=device)
    for which, changed in (0, False), (1, False), (0, False), (1, True), (1, False), (0, True):
        x += changed
        result = parts[which](x, torch.float32, packed_bias=True)
        assert error(result, (x.cpu().double() @ matrix.T + bias)[:, halves[which]]) < TOLERANCE[torch.float32]
        result.zero_()


def test_an_empty_input_works_and_a_wrong_width_is_refused(device):
    projection = Projection(layer(torch.int8, device, False)[2], LinearOp(target(device)))
    assert projection(torch.ones(2, 0, INPUTS, device=device), torch.float32).shape == (2, 0, ROWS)
    with pytest.raises(ValueError, match=rf"takes {INPUTS} features"):
        projection(torch.ones(2, INPUTS + 1, device=device), torch.float32)
