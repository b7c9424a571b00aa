"""The short causal convolution, whose state is its last few inputs. csrc/inference/params/conv.h has the formula."""

import numpy as np
import torch

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows


class ShortConvOp(PlanOp):
    name = "conv"

    def forward(
        self, step: Step, inputs: torch.Tensor, weights: torch.Tensor, state_offset: int, out: torch.Tensor
    ) -> None:
        """Convolve the step's tokens, reading and writing the states that its links name.

        `inputs` is `[rows, 3 * width]`: the input gate, the output gate and x. `weights` is `[taps, width]`."""
        (taps, width), rows = weights.shape, len(step.tokens)
        check_rows(step.tokens.device, rows, inputs=(inputs, 3 * width), out=(out, width))
        check_rows(step.tokens.device, taps, weights=(weights, width))
        if self._backend(inputs.device) == "torch":
            submit_python(lambda: _reference(step, inputs[: step.count], weights, state_offset, out))
            return
        fields = {"step": step.header, "links": step.state_links, "rows": rows, "width": width, "taps": taps}
        fields |= {"state_offset": state_offset, "inputs": inputs, "weights": weights, "out": out}
        self._launch("short_conv", torch.float32, inputs.device, taps * out.numel(), **fields)


def _reference(step: Step, inputs: torch.Tensor, weights: torch.Tensor, offset: int, out: torch.Tensor) -> None:
    links, (taps, width) = step.links, weights.shape
    assert links is not None
    own_part = slice(offset, offset + taps * width)
    is_padding = torch.from_numpy(links.table["is_padding"] != 0).to(inputs.device)[:, None]
    input_gate, output_gate, x = inputs.masked_fill(is_padding, 0).chunk(3, 1)

    # The rows of `values` are the tokens' gated inputs, a row of zeros, and then the rows of each incoming state.
    states = [state.memory[own_part].view(taps, width) for state in links.inputs.values()]
    values, zeros = torch.cat([input_gate * x, x.new_zeros(1, width), *states]), step.count
    previous = np.arange(len(values)) - 1
    previous[: step.count] = np.where(links.table["previous"] < 0, zeros, links.table["previous"])
    previous[zeros] = zeros
    previous[list(links.inputs)] = zeros + taps * np.arange(1, len(states) + 1)
    rows = [np.arange(step.count)]
    for _ in range(taps - 1):
        rows.insert(0, previous[rows[0]])

    windows = values[torch.from_numpy(np.stack(rows, 1)).to(values.device)]
    out[: step.count] = (windows * weights).sum(1) * output_gate
    for token, state in links.outputs.items():
        state.memory[own_part] = windows[token].flatten()
