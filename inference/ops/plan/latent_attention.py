"""Moves latent attention's activations between the layout of attention and that of the grouped product.

Attention has a row for each token. The grouped product has a row for each head and token, sorted by head.
"""

import torch
from torch import Tensor

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows
from .norm import Norm


def _by_token(by_head: Tensor, heads: int, count: int) -> Tensor:
    """View the rows that are sorted by head as `[count, heads, size]`."""
    return by_head[: heads * count].view(heads, count, by_head.shape[1]).transpose(0, 1)


class RegroupHeadsOp(PlanOp):
    name = "latent_attention"

    def split(self, step: Step, by_token: Tensor, first_channel: int, by_head: Tensor, offsets: Tensor) -> None:
        """Copy each head's channels from `first_channel` on to `by_head`, as many as it is wide. The int32 `offsets`
        receive each head's first row there, and then the count of rows."""
        if offsets.shape != (len(by_head) // len(by_token) + 1,) or offsets.dtype != torch.int32:
            raise ValueError("offsets must be int32, with an entry for each head and one more")
        self(step, by_token, first_channel, by_head, offsets)

    def merge(self, step: Step, by_head: Tensor, by_token: Tensor) -> None:
        """Copy `by_head` to the first channels of each head in `by_token`."""
        self(step, by_token, 0, by_head, None)

    def forward(
        self, step: Step, by_token: Tensor, first_channel: int, by_head: Tensor, offsets: Tensor | None
    ) -> None:
        rows, size = len(step.tokens), by_head.shape[1]
        heads = len(by_head) // rows
        stride = max(by_token.shape[1] // heads, first_channel + size)
        check_rows(step.tokens.device, rows, by_token=(by_token, heads * stride))
        check_rows(step.tokens.device, rows * heads, by_head=(by_head, size))
        channels = by_token.view(rows, heads, stride)[..., first_channel : first_channel + size]
        if self._backend(by_head.device) != "torch":
            sizes = {"rows": rows, "heads": heads, "size": size, "stride": stride}
            buffers = {"by_token": channels, "by_head": by_head, "offsets": offsets}
            self._launch("regroup_heads", torch.float32, by_head.device, step=step.header, **sizes, **buffers)
            return

        def run() -> None:
            if offsets is None:
                channels[: step.count] = _by_token(by_head, heads, step.count)
            else:
                _by_token(by_head, heads, step.count).copy_(channels[: step.count])
                offsets.copy_(torch.arange(heads + 1, device=offsets.device) * step.count)

        submit_python(run)


class LatentHeadsOp(PlanOp):
    name = "latent_attention"

    def forward(
        self,
        step: Step,
        queries: Tensor,
        absorbed: Tensor,
        compressed: Tensor,
        norm: Norm,
        interleaved: bool,
        qkv: Tensor,
    ) -> None:
        """Assemble the query heads and the key head in `qkv`, as `LatentHeadsParams` describes. `norm` is the latent's
        RMSNorm, with a gain and no shift."""
        rows, latent_size, size = len(step.tokens), absorbed.shape[1], compressed.shape[1]
        heads, rotary_size, device = len(absorbed) // rows, size - latent_size, step.tokens.device
        query_size = max(queries.shape[1] // heads, rotary_size)
        if norm.kind != "rms_norm" or norm.gain is None or norm.shift is not None:
            raise ValueError("The latent's norm must be an RMSNorm with a gain and no shift")
        if rotary_size < 0 or rotary_size % 2:
            raise ValueError(f"The key must have an even number of rotated channels, not {rotary_size}")
        check_rows(device, rows, queries=(queries, heads * query_size), compressed=(compressed, size))
        check_rows(device, rows, qkv=(qkv, (heads + 1) * size))
        check_rows(device, rows * heads, absorbed=(absorbed, latent_size))
        check_rows(device, 1, gain=(norm.gain[None], latent_size))
        if self._backend(device) != "torch":
            self._launch(
                "latent_heads", torch.float32, device,
                step=step.header, rows=rows, heads=heads, query_size=query_size, rotary_size=rotary_size,
                latent_size=latent_size, interleaved=interleaved, queries=queries, absorbed=absorbed,
                compressed=compressed, gain=norm.gain, epsilon=norm.epsilon, qkv=qkv,
            )  # fmt: skip
            return

        def run() -> None:
            count = step.count
            latent, key = compressed[:count, None].split([latent_size, rotary_size], -1)
            rotary = torch.cat([queries.view(rows, heads, query_size)[:count, :, query_size - rotary_size :], key], 1)
            halves = [rotary[..., 0::2], rotary[..., 1::2]] if interleaved else [rotary]
            latents = torch.cat([_by_token(absorbed, heads, count), norm(latent)], 1)
            qkv[:count] = torch.cat([*halves, latents], -1).flatten(1)

        submit_python(run)
