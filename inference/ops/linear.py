"""A matrix product with its norm before it, and its bias, activation, gate and residual after it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from ..config import Activation
from ..runtime.plan import submit_python
from ..runtime.step import Step
from .base import BaseOp
from .buffers import check_rows
from .weight import Weight, rotate

# In the order of the enum in params/linear.h.
_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, or if not `centred` an RMSNorm, with fp32 `[width]` parameters."""

    centred: bool
    gain: torch.Tensor | None
    shift: torch.Tensor | None
    epsilon: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.centred:
            return F.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.epsilon)
        normed = F.rms_norm(x, x.shape[-1:], self.gain, self.epsilon)
        return normed if self.shift is None else normed + self.shift


class LinearOp(BaseOp):
    name = "linear"

    def forward(
        self,
        x: torch.Tensor,
        weight: Weight,
        out: torch.Tensor,
        *,
        step: Step | None = None,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: torch.Tensor | None = None,
    ) -> None:
        """`out = activation(norm(x) W' + bias) + residual`, on fp32 rows: all of them, or the step's."""
        check_rows(weight.data.device, len(x), x=(x, weight.inputs), out=(out, weight.outputs))
        check_rows(x.device, len(x), residual=(residual, weight.outputs))
        if self._backend(x.device) == "torch":

            def run() -> None:
                rows = slice(None if step is None else step.count)
                result = reference(x[rows] if norm is None else norm(x[rows]), weight, activation)
                out[rows] = result if residual is None else result + residual[rows]

            submit_python(run)
            return
        self._launch(
            "linear",
            weight.data.dtype,
            x.device,
            step=step and step.header,
            rows=len(x),
            inputs=weight.inputs,
            outputs=weight.outputs,
            x=x,
            out=out,
            residual=residual,
            norm=0 if norm is None else 1 if norm.centred else 2,
            gain=norm and norm.gain,
            shift=norm and norm.shift,
            epsilon=0.0 if norm is None else norm.epsilon,
            weight=weight.data,
            bias=weight.bias,
            scales=weight.scales,
            columns=weight.columns,
            mean=weight.mean,
            activation=list(_ACTIVATIONS).index(activation),
            gated=weight.gated,
            exact=weight.exact,
        )


def reference(x: torch.Tensor, weight: Weight, activation: Activation) -> torch.Tensor:
    if weight.scales is None:
        result = _product(x, weight)
    else:
        result = _product(rotate(x if weight.columns is None else x * weight.columns), weight).mul_(weight.scales)
    if weight.mean is not None:
        result += (x @ weight.mean)[:, None]
    if weight.bias is not None:
        result += weight.bias
    result = weight.in_layer_order(result)
    if not weight.gated:
        return _ACTIVATIONS[activation](result)
    gate, up = result.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up


def _product(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """fp32 `x` times the stored values, which are widened a chunk at a time."""
    if weight.data.dtype == torch.float32 and not weight.in_panels:
        return F.linear(x, weight.data[:, : x.shape[1]])
    return torch.cat([F.linear(x, weight.stored(rows)[:, : x.shape[1]].float()) for rows in weight.chunks()], 1)
