"""The linear op on a step whose tokens have LoRA adapters."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.batching.adapters import Adapter, LoraMatrix
from inference.ops.plan.linear import LinearOp
from inference.ops.plan.norm import Norm
from inference.runtime.plan import Plan
from inference.weights.adapter import in_strips, matrix_key

from .exact import norm64, threads
from .steps import error, step_with, target
from .test_linear import ACTIVATIONS, packed

TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 8e-3}


class Case:
    """An fp32 matrix of several parts, and adapters that each have a rank for every part."""

    def __init__(self, device, inputs, parts, ranks, dtype=torch.float32, gated=False, norm=None, activation="none"):
        self.device, self.gated, self.activation, self.norm_kind = device, gated, activation, norm
        self.matrix, self.bias = torch.randn(sum(parts), inputs) / math.sqrt(inputs), torch.randn(sum(parts))
        self.weight = packed(self.matrix, self.bias, torch.float32, device, gated=gated)
        self.gain, self.shift = torch.randn(inputs), torch.randn(inputs)
        self.norm = norm and Norm(f"{norm}_norm", self.gain.to(device), self.shift.to(device), 1e-5)
        self.adapters, self.updates = [None], [torch.zeros_like(self.matrix).double()]
        for adapter_ranks in ranks:
            a = torch.randn(sum(adapter_ranks), inputs) / math.sqrt(inputs)
            blocks = (torch.randn(size, rank) for size, rank in zip(parts, adapter_ranks, strict=True))
            b = torch.block_diag(*blocks) / math.sqrt(len(a))
            layout, op_target = self.weight.layout, target(device)
            stored = layout.stored_order(b, slice(0, layout.stored_rows))
            on_torch = op_target.backend_of("linear") == "torch"
            matrix = LoraMatrix(2, a, stored) if on_torch else in_strips(2, a, stored, dtype)
            self.adapters.append(Adapter("", {matrix_key(self.weight): matrix}, 3, dtype, op_target.device))
            self.updates.append(b.double() @ a.double())

    def load(self, step, choices):
        step.adapters.load((self.adapters, np.array(choices)))

    def submit(self, step, x, out, has_residual):
        op, residual = LinearOp(target(self.device)), out if has_residual else None
        op(x, self.weight, out, step=step, norm=self.norm, activation=self.activation, residual=residual)

    def run(self, x, choices, residual=None):
        """Return the result for tokens with these adapters, where 0 is none. A spare row must stay as it is."""
        step, x = step_with(len(x), self.device, len(x) + 1), torch.cat([x, x[:1]]).to(self.device)
        out = torch.full((len(x), self.weight.outputs), 7.0, device=self.device)
        out[:-1] = torch.nan if residual is None else residual
        self.load(step, choices)
        self.submit(step, x, out, residual is not None)
        assert (out[-1] == 7).all()
        return out[:-1].cpu()

    def expected(self, x, choices, residual=None):
        y = norm64(x, self.gain, self.shift, centred=self.norm_kind == "layer") if self.norm else x.double()
        y = (
            torch.stack([(self.matrix + self.updates[at]) @ row for row, at in zip(y, choices, strict=True)])
            + self.bias
        )
        outputs = self.weight.outputs
        y = ACTIVATIONS[self.activation](y[:, :outputs]) * (y[:, outputs:] if self.gated else 1)
        return y if residual is None else y + residual

    def check(self, choices, has_residual=False, dtype=torch.float32):
        x = torch.randn(len(choices), self.weight.inputs)
        residual = torch.randn(len(x), self.weight.outputs) if has_residual else None
        assert error(self.run(x, choices, residual), self.expected(x, choices, residual)) < TOLERANCE[dtype]


EPILOGUES = {
    "stacked": dict(parts=[40, 17, 17], norm="rms"),
    "activated": dict(parts=[20, 20, 5], norm="layer", activation="gelu"),
    "gated": dict(parts=[37, 30, 7], norm="rms", activation="silu", gated=True),
}


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_several_adapters_and_none_match_float64(epilogue, dtype, device):
    case = Case(device, 100, ranks=[(8, 0, 8), (3, 20, 1)], dtype=dtype, **EPILOGUES[epilogue])
    for has_residual in False, True:
        case.check([1, 0, 2, 1, 2, 2], has_residual, dtype)


@pytest.mark.large
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("rows", [1, 5, 150])
def test_long_rows_and_high_ranks_match_float64(rows, dtype, device):
    case = Case(device, 1100, [200, 200], [(64, 48), (16, 16)], dtype, gated=True, activation="silu")
    with threads(3):
        case.check([1 + row // 4 % 2 for row in range(rows)], dtype=dtype)


@pytest.mark.large
@given(
    st.integers(8, 600),
    st.lists(st.tuples(st.integers(8, 50), st.integers(1, 20)), min_size=1, max_size=3),
    st.lists(st.integers(0, 2), min_size=1, max_size=40),
    st.sampled_from([None, "layer", "rms"]),
    st.integers(1, 3),
)
def test_any_shape_matches_float64(device, inputs, parts, choices, norm, count):
    sizes, ranks = zip(*parts, strict=True)
    with threads(count):
        Case(device, inputs, sizes, [ranks, ranks[::-1]], norm=norm).check(choices, True)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_row_has_the_same_bits_alone_and_among_others(epilogue, dtype, device):
    if target(device).backend_of("linear") != "cpu":
        pytest.skip("only the CPU kernels promise this")
    case, x = Case(device, 600, ranks=[(8, 0, 8), (3, 20, 1)], dtype=dtype, **EPILOGUES[epilogue]), torch.randn(70, 600)
    choices, residual = [row % 7 % 3 for row in range(70)], torch.randn(70, case.weight.outputs)
    with threads(2):
        together = case.run(x, choices, residual)
        for rows in slice(1, 2), slice(2, 3), slice(0, 9):
            assert torch.equal(case.run(x[rows], choices[rows], residual[rows]), together[rows])
        case.adapters = [None]  # The step then takes the plain product.
        assert torch.equal(case.run(x[:1], [0], residual[:1]), together[:1])


def test_a_plan_follows_the_adapters_of_each_step(device):
    case = Case(device, 64, ranks=[(4, 4, 4), (8, 0, 2)], **EPILOGUES["gated"])
    step, x, out = step_with(4, device), torch.randn(4, 64), torch.zeros(4, 37, device=device)
    on_device = x.to(device)
    case.load(step, [1, 1, 1, 1])
    plan = Plan(lambda: case.submit(step, on_device, out, False))
    case.load(step, [2, 0, 1, 2])
    step.narrow(3)
    plan()
    assert error(out[:3], case.expected(x[:3], [2, 0, 1])) < TOLERANCE[torch.float32] and not out[3].any()
