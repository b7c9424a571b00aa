"""The gated delta rule, Mamba-2, and the gated norm that follows both. params/scan.h has the formulas."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...batching.step import Step
from ...runtime.plan import submit_python
from ...spec import ScanShape
from .base import PlanOp, check_rows

_MAX_CUDA_KEY_SIZE = 256
_CHUNK_TOKENS = 64
_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class ScanWeights:
    """The learned scalars of a scan, each fp32 `[heads]`."""

    decay_rates: Tensor
    time_step_biases: Tensor
    skips: Tensor | None = None


class ScanOp(PlanOp):
    name = "scan"

    def forward(
        self,
        step: Step,
        shape: ScanShape,
        qkv: Tensor,
        projected: Tensor,
        weights: ScanWeights,
        state_offset: int,
        out: Tensor,
    ) -> None:
        """Run the recurrence over the step's tokens, reading and writing the states that its links name.

        `qkv` is the convolution's result. `projected` is its input, whose rows end with the time steps and betas."""
        rows, device = len(step.tokens), step.tokens.device
        check_rows(device, rows, qkv=(qkv, shape.channels), projected=(projected, shape.projected_width))
        check_rows(device, rows, out=(out, shape.inner_width))
        vectors = {name: (vector[None], shape.heads) for name, vector in vars(weights).items() if vector is not None}
        check_rows(device, 1, **vectors)
        inputs = _columns(qkv, shape.convolved_parts) | _columns(projected[:, shape.channels :], shape.gate_parts)
        del inputs["gates"]
        backend_name = self._backend(device)
        if backend_name == "torch" or (backend_name == "cuda" and shape.key_size > _MAX_CUDA_KEY_SIZE):
            submit_python(lambda: _reference(step, shape, inputs, weights, state_offset, out))
            return
        self._launch(
            "scan", torch.float32, device, out.numel() * shape.key_size,
            step=step.header, links=step.state_links, rows=rows, heads=shape.heads, key_heads=shape.key_heads,
            key_size=shape.key_size, value_size=shape.value_size, state_offset=state_offset,
            **{"betas": None} | inputs, qkv_stride=shape.channels, gate_stride=shape.projected_width,
            **vars(weights), out=out,
        )  # fmt: skip


class GatedNormOp(PlanOp):
    name = "scan"

    def forward(self, step: Step, shape: ScanShape, x: Tensor, projected: Tensor, gain: Tensor, epsilon: float) -> None:
        """Normalize and gate a scan's result `x` in place. `gain` is `[groups, group size]`."""
        (groups, size), rows, device = gain.shape, len(step.tokens), step.tokens.device
        check_rows(device, rows, x=(x, shape.inner_width), projected=(projected, shape.projected_width))
        check_rows(device, 1, gain=(gain.view(1, -1), shape.inner_width))
        gates, gate_first = _columns(projected[:, shape.channels :], shape.gate_parts)["gates"], not shape.delta_rule
        if self._backend(device) == "torch":

            def run() -> None:
                values, factors = x[: step.count], F.silu(gates[: step.count])
                grouped = (values * factors if gate_first else values).unflatten(1, gain.shape)
                normed = (F.rms_norm(grouped, (size,), None, epsilon) * gain).flatten(1)
                values[:] = (normed if gate_first else normed * factors).masked_fill_(_is_padding(step, device), 0)

            submit_python(run)
            return
        self._launch(
            "gated_norm", torch.float32, device, x.numel(),
            step=step.header, links=step.state_links, rows=rows, groups=groups, group_size=size, x=x, gates=gates,
            gate_stride=shape.projected_width, gain=gain, epsilon=epsilon, gate_first=gate_first,
        )  # fmt: skip


def _columns(rows: Tensor, widths: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(widths, rows.split(list(widths.values()), 1), strict=True))


def _is_padding(step: Step, device: torch.device) -> Tensor:
    assert step.links is not None
    return torch.from_numpy(step.links.table["is_padding"][: step.count] != 0).to(device)[:, None]


def _reference(
    step: Step, shape: ScanShape, inputs: dict[str, Tensor], weights: ScanWeights, offset: int, out: Tensor
) -> None:
    links, is_padding = step.links, _is_padding(step, out.device)
    assert links is not None
    inputs = {name: rows[: step.count] for name, rows in inputs.items()}
    queries, keys = (
        inputs[name].unflatten(1, (-1, shape.key_size)).repeat_interleave(shape.heads // shape.key_heads, 1)
        for name in ("queries", "keys")
    )
    values = inputs["values"].unflatten(1, (-1, shape.value_size))
    time_steps = F.softplus(inputs["time_steps"].masked_fill(is_padding, 0) + weights.time_step_biases)
    rates = time_steps.masked_fill(is_padding, 0)
    if shape.delta_rule:
        queries, keys = (x * (x.square().sum(2, keepdim=True) + _LENGTH_EPSILON).rsqrt() for x in (queries, keys))
        queries, rates = queries * shape.key_size**-0.5, inputs["betas"].masked_fill(is_padding, 0).sigmoid()
    by_token = queries, keys, values, (-weights.decay_rates * time_steps)[..., None], rates[..., None]

    own_part = slice(offset, offset + shape.inner_width * shape.key_size)
    for tokens in links.sequences:
        state, chunk = out.new_zeros(shape.heads, shape.value_size, shape.key_size), []
        if (initial := links.inputs.get(tokens[0])) is not None:
            state = initial.memory[own_part].view_as(state)
        for token in tokens:
            chunk.append(token)
            if token in links.outputs or token == tokens[-1] or len(chunk) == _CHUNK_TOKENS:
                result, state = _scan_chunk(state, shape.delta_rule, *(x[chunk].transpose(0, 1) for x in by_token))
                out[chunk], chunk = result.transpose(0, 1).flatten(1), []
            if token in links.outputs:
                links.outputs[token].memory[own_part] = state.flatten()
    if weights.skips is not None:
        out[: step.count] += (values * weights.skips[:, None]).flatten(1)


def _scan_chunk(
    state: Tensor, delta_rule: bool, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, rates: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state, by matrix products. The inputs are `[heads, tokens, size or 1]`."""
    count = keys.shape[1]
    # between[i, j] is the decay from token j to token i. Differences of running sums would cancel after a large decay.
    between = log_decays.expand(-1, -1, count).tril(-1).cumsum(1).exp().tril()
    from_start = log_decays.cumsum(1).exp()
    if delta_rule:  # Each token's update depends on those before it, which makes a triangular system.
        residuals = rates * (values - from_start * (keys @ state.mT))
        overlaps = rates * between * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, residuals, upper=False, unitriangular=True)
    else:
        updates = rates * values
    outputs = from_start * (queries @ state.mT) + (between * (queries @ keys.mT)) @ updates
    return outputs, from_start[:, -1:] * state + (updates.mT * between[:, -1:]) @ keys
