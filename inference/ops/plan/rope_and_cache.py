"""Applies the rotary position embedding to a step's queries and keys, and writes its keys and values to the cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ...runtime.plan import submit_python
from ...runtime.step import Step
from .base import PlanOp, check_rows
from .heads import Heads


@dataclass(frozen=True)
class Rotary:
    """What happens to each query and key head: an RMSNorm if there are `gains`, then a rotation if there is a table."""

    table: int | None = None
    """An index into the step's `cos_sin`."""
    interleaved: bool = False
    gains: tuple[torch.Tensor, ...] = ()
    """The queries', then the keys'."""
    epsilon: float = 0.0


class RopeAndCacheOp(PlanOp):
    name = "rope"

    def forward(
        self, step: Step, layer: int, heads: Heads, qkv: torch.Tensor, cache_dtype: torch.dtype, rotary: Rotary
    ) -> None:
        """Changes `qkv` in place."""
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, heads.qkv_width))
        if self._backend(qkv.device) == "torch":
            submit_python(lambda: _reference(step, layer, heads, qkv[: step.count], rotary))
            return
        cos_sin = None if rotary.table is None else step.cos_sin[rotary.table]
        query_gain, key_gain = rotary.gains or (None, None)
        self._launch(
            "rope_and_cache",
            cache_dtype,
            qkv.device,
            **heads.kernel_fields(step, layer, qkv),
            rotary_dim=0 if cos_sin is None else cos_sin.shape[1],
            cos_sin=cos_sin,
            interleaved=rotary.interleaved,
            query_gain=query_gain,
            key_gain=key_gain,
            epsilon=rotary.epsilon,
        )


def _reference(step: Step, layer: int, heads: Heads, qkv: torch.Tensor, rotary: Rotary) -> None:
    if "rope" not in step.derived:
        tables = [table[: step.count, None].chunk(2, -1) for table in step.cos_sin]
        step.derived["rope"] = step.column("row"), step.column("slot"), tables
    cache_rows, slots, tables = step.derived["rope"]
    queries, keys, values = heads.split(qkv)
    for x, gain in zip((queries, keys), rotary.gains, strict=False):
        x[:] = F.rms_norm(x, x.shape[-1:], gain, rotary.epsilon)
    if rotary.table is not None:
        cos, sin = tables[rotary.table]
        x = qkv.unflatten(1, (-1, heads.size))[:, : heads.queries + heads.kv, : 2 * cos.shape[-1]]
        a, b = (x[..., 0::2], x[..., 1::2]) if rotary.interleaved else x.chunk(2, -1)
        a_sin = a * sin
        a.mul_(cos).addcmul_(b, sin, value=-1)
        b.mul_(cos).add_(a_sin)
    step.cache.write(layer, cache_rows, slots, keys, values)
