"""Applies the rotary position embedding to a step's queries and keys, and writes its keys and values to the cache."""

from dataclasses import dataclass, replace

import torch

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows
from .heads import Heads
from .norm import Norm, norm_fields


@dataclass(frozen=True)
class Rotary:
    """The optional transforms of each head, in this order: a norm, a clip and, except for values, a rotation."""

    table: int | None = None
    """An index into the step's `cos_sin`."""
    interleaved: bool = False
    norm: Norm | None = None
    """The QK norm. Its gain (required) and its shift are `[query heads + KV heads, head size]`."""
    clip: float = 0.0
    """The bound on the magnitude of the queries, the keys and also the values; 0 for none."""
    value_norm_epsilon: float | None = None
    """If not None, the values have an RMSNorm without a gain."""
    query_growth: tuple[float, int] | None = None
    """With `(beta, period)`, a query at position p is finally multiplied by `1 + beta * log(1 + p // period)`."""


class MeanSquaresOp(PlanOp):
    name = "rope"

    def forward(self, step: Step, heads: Heads, totals: tuple[int, int], qkv: torch.Tensor, out: torch.Tensor) -> None:
        """Compute this rank's part of the mean square of each token's queries, and of its keys. `totals` are the
        numbers of query and KV heads over all ranks. A KV head that ranks share is counted only by the first."""
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, heads.qkv_width), out=(out, 2))
        end = heads.queries * heads.size
        keys = slice(end + (heads.group_offset > 0) * heads.size, end + heads.kv * heads.size)
        shares = [1 / (total * heads.size) for total in totals]
        if self._backend(qkv.device) == "torch":

            def run() -> None:
                for column, channels in enumerate((slice(end), keys)):
                    out[: step.count, column] = qkv[: step.count, channels].square().sum(1) * shares[column]

            submit_python(run)
            return
        fields = {"step": step.header, "rows": len(qkv), "width": heads.qkv_width, "qkv": qkv, "out": out}
        fields |= {"query_end": end, "key_begin": keys.start, "key_end": keys.stop}
        self._launch("mean_squares", torch.float32, qkv.device, **fields, query_share=shares[0], key_share=shares[1])


class RopeAndCacheOp(PlanOp):
    name = "rope"

    def forward(
        self,
        step: Step,
        layer: int | None,
        heads: Heads,
        qkv: torch.Tensor,
        rotary: Rotary,
        mean_squares: torch.Tensor | None = None,
    ) -> None:
        """Change the queries and keys in `qkv` in place. Given `MeanSquaresOp`'s results, summed over the ranks, the
        norm spans all heads. The CPU kernel also runs with no `layer` of the cache, and then ignores the values."""
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, heads.qkv_width), mean_squares=(mean_squares, 2))
        norm = norm_fields(rotary.norm)
        gains, shifts = norm.pop("gain"), norm.pop("shift")
        check_rows(qkv.device, heads.queries + heads.kv, gains=(gains, heads.size), shifts=(shifts, heads.size))
        if self._backend(qkv.device) == "torch":
            assert layer is not None
            submit_python(lambda: _reference(step, layer, heads, qkv[: step.count], rotary, mean_squares))
            return
        if layer is None and rotary.table is None and rotary.norm is None and rotary.query_growth is None:
            return
        cos_sin = None if rotary.table is None else step.cos_sin[rotary.table]
        growth, growth_period = rotary.query_growth or (0.0, 0)
        self._launch(
            "rope_and_cache",
            torch.float32 if layer is None else step.cache.dtype,
            qkv.device,
            **heads.kernel_fields(step, layer, qkv),
            rotary_dim=0 if cos_sin is None else cos_sin.shape[1],
            cos_sin=cos_sin,
            interleaved=rotary.interleaved,
            **norm,
            gains=gains,
            shifts=shifts,
            mean_squares=mean_squares,
            clip=rotary.clip,
            values_from_keys=heads.values_from_keys,
            norms_values=rotary.value_norm_epsilon is not None,
            value_epsilon=rotary.value_norm_epsilon or 0.0,
            growth=growth,
            growth_period=growth_period,
        )


def _normalise(x: torch.Tensor, heads: Heads, norm: Norm, mean_squares: torch.Tensor | None) -> None:
    if mean_squares is None:
        x[:] = replace(norm, gain=None, shift=None)(x)
    else:
        scales = (mean_squares[: len(x), :, None, None] + norm.epsilon).rsqrt()
        x[:, : heads.queries] *= scales[:, 0]
        x[:, heads.queries :] *= scales[:, 1]
    x *= 1 if norm.gain is None else norm.gain
    if norm.shift is not None:
        x += norm.shift


def _reference(
    step: Step, layer: int, heads: Heads, qkv: torch.Tensor, rotary: Rotary, mean_squares: torch.Tensor | None
) -> None:
    if "rope" not in step.derived:
        tables = [table[: step.count, None].chunk(2, -1) for table in step.cos_sin]
        step.derived["rope"] = step.cache.locate(step.table), tables
    locations, tables = step.derived["rope"]
    projected = qkv[:, : heads.qkv_width - heads.gates_width].unflatten(1, (-1, heads.size))
    queries_and_keys, values = projected[:, : heads.queries + heads.kv], projected[:, projected.shape[1] - heads.kv :]
    if rotary.value_norm_epsilon is not None:
        values = Norm("rms_norm", None, None, rotary.value_norm_epsilon)(values)
    elif heads.values_from_keys:
        values = values.clone()
    if rotary.norm is not None:
        _normalise(queries_and_keys, heads, rotary.norm, mean_squares)
    if rotary.clip:
        values = values.clamp(-rotary.clip, rotary.clip)
        queries_and_keys.clamp_(-rotary.clip, rotary.clip)
    if rotary.table is not None:
        cos, sin = tables[rotary.table]
        x = queries_and_keys[..., : 2 * cos.shape[-1]]
        a, b = (x[..., 0::2], x[..., 1::2]) if rotary.interleaved else x.chunk(2, -1)
        a_sin = a * sin
        a.mul_(cos).addcmul_(b, sin, value=-1)
        b.mul_(cos).add_(a_sin)
    if rotary.query_growth is not None:
        growth, period = rotary.query_growth
        periods = torch.from_numpy(step.table["position"] // period).to(qkv.device, torch.float32)
        projected[:, : heads.queries] *= 1 + growth * periods.log1p()[:, None, None]
    if heads.kv:
        step.cache.write(layer, locations, torch.stack([queries_and_keys[:, heads.queries :], values], 1))
