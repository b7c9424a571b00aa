"""The short causal convolution, whose state is its last few inputs. csrc/inference/params/conv.h has the formula."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows


@dataclass(frozen=True)
class Filters:
    weights: torch.Tensor
    """`[taps, width]`"""
    bias: torch.Tensor | None = None
    gated: bool = False
    """The input's rows begin with an input gate, an output gate and x. Otherwise they begin with x."""
    silu: bool = False

    def split(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        names, width = ("input_gate", "output_gate", "x") if self.gated else ("x",), self.weights.shape[1]
        return dict(zip(names, inputs[:, : len(names) * width].split(width, 1), strict=True))


class ShortConvOp(PlanOp):
    name = "conv"

    def forward(self, step: Step, inputs: torch.Tensor, filters: Filters, state_offset: int, out: torch.Tensor) -> None:
        """Convolve the step's tokens, reading and writing the states that its links name."""
        (taps, width), rows, device = filters.weights.shape, len(step.tokens), step.tokens.device
        stride = max(inputs.shape[1], (3 if filters.gated else 1) * width)
        check_rows(device, rows, inputs=(inputs, stride), out=(out, width))
        check_rows(device, taps, weights=(filters.weights, width))
        check_rows(device, 1, bias=(None if filters.bias is None else filters.bias[None], width))
        if self._backend(device) == "torch":
            submit_python(lambda: _reference(step, inputs[: step.count], filters, state_offset, out))
            return
        self._launch(
            "short_conv", torch.float32, device, taps * out.numel(),
            step=step.header, links=step.state_links, rows=rows, width=width, taps=taps, state_offset=state_offset,
            **{"input_gate": None, "output_gate": None} | filters.split(inputs), stride=stride,
            weights=filters.weights, bias=filters.bias, silu=filters.silu, out=out,
        )  # fmt: skip


def _reference(step: Step, inputs: torch.Tensor, filters: Filters, offset: int, out: torch.Tensor) -> None:
    links, (taps, width) = step.links, filters.weights.shape
    assert links is not None
    own_part = slice(offset, offset + taps * width)
    is_padding = torch.from_numpy(links.table["is_padding"] != 0).to(inputs.device)[:, None]
    parts = filters.split(inputs.masked_fill(is_padding, 0))
    x = parts["x"] * parts.get("input_gate", 1)

    # The rows of `values` are the tokens' gated inputs, a row of zeros, and then the rows of each incoming state.
    states = [state.memory[own_part].view(taps, width) for state in links.inputs.values()]
    values, zeros = torch.cat([x, x.new_zeros(1, width), *states]), step.count
    previous = np.arange(len(values)) - 1
    previous[: step.count] = np.where(links.table["previous"] < 0, zeros, links.table["previous"])
    previous[zeros] = zeros
    previous[list(links.inputs)] = zeros + taps * np.arange(1, len(states) + 1)
    rows = [np.arange(step.count)]
    for _ in range(taps - 1):
        rows.insert(0, previous[rows[0]])

    windows = values[torch.from_numpy(np.stack(rows, 1)).to(values.device)]
    sums = (windows * filters.weights).sum(1) + (0 if filters.bias is None else filters.bias)
    out[: step.count] = (F.silu(sums) if filters.silu else sums) * parts.get("output_gate", 1)
    for token, state in links.outputs.items():
        state.memory[own_part] = windows[token].flatten()
