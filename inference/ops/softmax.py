"""Scale, ALiBi, mask, causal and window rules, softmax and dropout, in one pass over the scores."""

import math

import torch
from torch import Tensor

from ..runtime.abi import ELEMENT_TYPES
from . import checks, dropout, strides
from .base import BaseOp
from .function import Function
from .mask import causal_window_mask


class SoftmaxOp(BaseOp):
    name = "softmax"

    @property
    def num_attention_heads_per_partition(self) -> int:
        return max(self.config.heads, 0) // self.config.mp_size

    def forward(
        self,
        attn_scores: Tensor,
        attn_mask: Tensor | None = None,
        alibi: Tensor | None = None,
        triangular: bool = False,
        recompute: bool = False,
        local_attention: bool = False,
        window_size: int = 256,
        async_op: bool = False,
        layer_scale: float = 1.0,
        head_offset: int = 0,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Compute `softmax(layer_scale * attn_scores + alibi + attn_mask)` over the keys of `[B, H, Q, K]`.

        `attn_mask` is additive: `[B, K]`, or 4-D and broadcastable. `alibi` is `[heads, 1, K]` or `[B * heads, 1, K]`
        for the heads of all ranks, read from `head_offset`. Query i stands at `p = i + K - Q`: `triangular` keeps the
        keys `j <= p`, and `local_attention` those with `j > p - window_size`. A row with no key left is zero.
        `recompute` and `async_op` change nothing.
        """
        checks.activations("attn_scores", attn_scores, "BHQK")
        mask = None if _is_absent(attn_mask) else _additive_mask(attn_mask, attn_scores)
        bias = None if _is_absent(alibi) else self._local_alibi(alibi, attn_scores, head_offset)
        window = checks.integer("window_size", window_size, 1) if local_attention else 0
        scale = checks.finite("layer_scale", layer_scale)
        return softmax(self, attn_scores, mask, bias, scale, bool(triangular), window, None, 0.0, out=out)

    def _local_alibi(self, alibi: Tensor | None, scores: Tensor, head_offset: int) -> Tensor:
        """Return this rank's part of `alibi`: `[B or 1, H, 1, K]`."""
        checks.floating("alibi", alibi, scores)
        assert alibi is not None
        batch, local_heads, _, keys = scores.shape
        heads = self.config.heads if self.config.heads > 0 else local_heads * self.config.mp_size
        if alibi.shape != (heads, 1, keys) and alibi.shape != (batch * heads, 1, keys):
            raise ValueError(
                f"alibi must have the shape [heads, 1, K] or [B * heads, 1, K], not {list(alibi.shape)}. Here B={batch}"
                f", K={keys} and heads={heads}, which counts all ranks and is set by the config's heads"
            )
        first = checks.integer("head_offset", head_offset)
        if first + local_heads > heads:
            raise ValueError(
                f"head_offset={first} and the {local_heads} heads of attn_scores pass the config's heads={heads}"
            )
        return alibi.view(1 if alibi.shape[0] == heads else batch, heads, 1, keys).narrow(1, first, local_heads)


def _is_absent(tensor: Tensor | None) -> bool:
    """Return whether an optional tensor is missing. DeepSpeed's callers pass `torch.empty(1)` for None."""
    return tensor is None or (isinstance(tensor, Tensor) and tensor.ndim == 1 and tensor.shape[0] <= 1)


def check_additive(mask: Tensor | None, scores: Tensor) -> None:
    checks.tensor("attn_mask", mask, scores)
    if mask is not None and not mask.is_floating_point():
        raise TypeError(
            f"attn_mask must be floating and additive, not {mask.dtype}: libraries disagree on whether 1 keeps or hides"
            " a key. MaskOp.attention makes an additive mask from a Hugging Face one"
        )


def _additive_mask(mask: Tensor | None, scores: Tensor) -> Tensor:
    check_additive(mask, scores)
    assert mask is not None
    if mask.ndim == 4:
        return mask
    batch, keys = scores.shape[0], scores.shape[3]
    if mask.shape != (batch, keys) and mask.shape != (1, keys):
        raise ValueError(f"attn_mask must be 4-D or have the shape [B, K] = [{batch}, {keys}], not {list(mask.shape)}")
    return mask.view(mask.shape[0], 1, 1, keys)


def _check(
    scores: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    seed: Tensor | None,
    rate: float,
) -> None:
    checks.activations("attn_scores", scores)
    if scores.ndim < 2:
        raise ValueError(f"attn_scores must have the shape [..., Q, K], not {list(scores.shape)}")
    checks.integer("window_size", window)
    if mask is not None:
        (checks.tensor if mask.dtype == torch.bool else checks.floating)("attn_mask", mask, scores)
        checks.broadcasts("attn_mask", mask, scores)
    if alibi is not None:
        checks.floating("alibi", alibi, scores)
        checks.broadcasts("alibi", alibi, scores[..., :1, :] if alibi.ndim < 2 or alibi.shape[-2] != 1 else scores)
    if seed is not None:
        checks.tensor("seed", seed, scores)
        checks.finite("the dropout rate", rate, 0, 1)
        if seed.shape != (2,) or seed.dtype != torch.int64:
            raise ValueError("seed must hold two int64 values")


def _reference(
    scores: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    if scores.numel() == 0:
        return scores.clone(memory_format=torch.contiguous_format)
    logits = scores.float() * scale
    bias = None if alibi is None else alibi.float()
    if mask is not None:
        mask = _to_kernel_dtype(mask)
        hidden = mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
        bias = torch.where(hidden, -math.inf, mask.float() if bias is None else bias + mask.float())
    if bias is not None:
        logits = (logits + bias).masked_fill_(bias == -math.inf, -math.inf)
    if causal or window:
        logits.masked_fill_(
            causal_window_mask(scores.shape[-2], scores.shape[-1], causal, window, scores.device), -math.inf
        )
    # Rows with no key are made finite first: a NaN that is overwritten afterwards would still reach the gradient.
    empty = logits.detach().amax(-1, keepdim=True) == -math.inf
    weights = logits.masked_fill_(empty, 0).softmax(-1).masked_fill(empty, 0)
    return (weights if seed is None else dropout.apply(weights, seed, rate)).to(scores.dtype).contiguous()


def _to_kernel_dtype(tensor: Tensor) -> Tensor:
    """Cast to fp32 if the kernel lacks the dtype. The minimum of float64 becomes -inf, so it still hides its key."""
    return tensor if tensor.dtype in ELEMENT_TYPES else tensor.float()


_MASK_FLOORS = {torch.bool: 0.0, **{dtype: torch.finfo(dtype).min for dtype in checks.FLOATS}}
_NO_ROWS = (None, 0, 0, 0)


def _native(
    op: BaseOp,
    out: Tensor | None,
    scores: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    shape, count = scores.shape, scores.numel()
    if count == 0:
        return scores.new_empty(shape)
    batch, heads, queries, keys = strides.shape_4d(shape)
    source, scores_batch, scores_head, scores_query = strides.rows(scores, shape)
    mask, mask_batch, mask_head, mask_query = _NO_ROWS if mask is None else strides.rows(_to_kernel_dtype(mask), shape)
    alibi, alibi_batch, alibi_head, _ = _NO_ROWS if alibi is None else strides.rows(_to_kernel_dtype(alibi), shape)
    out = strides.destination(out, scores, source, mask, alibi)
    op._launch(
        "softmax", scores.dtype, scores.device, 4 * count,
        batch=batch, heads=heads, queries=queries, keys=keys, out=out,
        scores=source, scores_batch=scores_batch, scores_head=scores_head, scores_query=scores_query,
        mask=mask, mask_batch=mask_batch, mask_head=mask_head, mask_query=mask_query,
        mask_type=0 if mask is None else ELEMENT_TYPES[mask.dtype],
        mask_floor=0.0 if mask is None else _MASK_FLOORS[mask.dtype],
        alibi=alibi, alibi_batch=alibi_batch, alibi_head=alibi_head,
        alibi_type=0 if alibi is None else ELEMENT_TYPES[alibi.dtype],
        scale=scale, causal=int(causal), window=min(window, keys),
        seed=None if seed is None else seed.contiguous(),
        drop_below=dropout.drop_below(rate), keep_scale=dropout.keep_scale(rate),
    )  # fmt: skip
    return out


softmax = Function(
    SoftmaxOp,
    "softmax(Tensor scores, Tensor? mask, Tensor? alibi, float scale, bool causal, SymInt window, Tensor? seed, "
    "float rate) -> Tensor",
    _check,
    _reference,
    _native,
)
"""Softmax on `[..., Q, K]`. The mask is additive, or bool with True hiding a key. A window of 0 means no window, and a
seed of None means no dropout."""
