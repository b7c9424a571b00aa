"""NeMo's masked softmax and torch_npu's softmax with dropout."""

import math
from collections.abc import Callable
from enum import Enum

import torch
from torch import Tensor, nn

from ..ops import SoftmaxOp, checks
from ..ops.dropout import draw_seed
from ..ops.function import where_supported
from ..ops.mask import causal_window_mask
from ..ops.softmax import check_additive, softmax


class MatchedScaleMaskSoftmax(nn.Module):
    """`softmax(scale * input)` on `[B, H, Q, K]`, where a true `mask` hides a key and a fully hidden row is zero.

    The arithmetic is in fp32 and the result has the input's dtype, whatever the three precision flags say.
    `mask_func(scores, mask)` applies the mask when fusion is off.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: str | Enum,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor] | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise ValueError("input_in_fp16 and input_in_bf16 cannot both be set")
        kind = str(getattr(attn_mask_type, "name", attn_mask_type)).lower()
        if kind not in ("padding", "causal"):
            raise ValueError(f"attn_mask_type must be 'padding' or 'causal', not {attn_mask_type!r}")
        if mask_func is not None and not callable(mask_func):
            raise TypeError(f"mask_func must be callable or None, not {type(mask_func).__name__}")
        self.input_in_fp16, self.input_in_bf16, self.softmax_in_fp32 = input_in_fp16, input_in_bf16, softmax_in_fp32
        self.attn_mask_type, self._causal = attn_mask_type, kind == "causal"
        self.scaled_masked_softmax_fusion, self.mask_func = scaled_masked_softmax_fusion, mask_func
        self.scale = None if scale is None else checks.finite("scale", scale)
        self._op = SoftmaxOp()

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        checks.activations("input", input, "BHQK")
        if mask is not None:
            checks.tensor("mask", mask, input)
            if mask.dtype != torch.bool:
                raise TypeError(f"mask must have the dtype torch.bool, True where a key is hidden, not {mask.dtype}")
            checks.broadcasts("mask", mask, input)
        scale = 1.0 if self.scale is None else float(self.scale)
        if self.scaled_masked_softmax_fusion or self.mask_func is None:
            caller = where_supported(self._op, input) if self.scaled_masked_softmax_fusion else None
            return softmax(caller, input, mask, None, scale, self._causal, 0, None, 0.0)
        if self._causal:
            future = causal_window_mask(input.shape[2], input.shape[3], True, 0, input.device)[None, None]
            mask = future if mask is None else mask | future
        scores = input.float() * scale  # A new tensor: Megatron's mask_func writes in place.
        if mask is not None:
            scores = self.mask_func(scores, mask)
            # Megatron hides a key by writing -10000, which would win over visible scores that are lower still.
            mask = mask.all(-1, keepdim=True) | (mask & (scores <= -10000))
        return softmax(None, scores, mask, None, 1.0, False, 0, None, 0.0).to(input.dtype)


def fuse_add_softmax_dropout(
    training: bool,
    dropout: nn.Module | None,
    attn_mask: Tensor | None,
    attn_scores: Tensor,
    attn_head_size: float,
    p: float | None = None,
    dim: int = -1,
) -> Tensor:
    """Compute `dropout(softmax(attn_scores / sqrt(attn_head_size) + attn_mask, dim))` in one kernel.

    The rate is `p`, else `dropout.p`. Nothing is dropped, and nothing drawn from torch's generator, unless `training`.
    """
    checks.activations("attn_scores", attn_scores)
    rate = checks.finite("the dropout rate (p, else dropout.p)", getattr(dropout, "p", None) if p is None else p, 0, 1)
    scale = 1 / math.sqrt(checks.finite("attn_head_size", attn_head_size, 1e-38))
    rank = attn_scores.ndim
    if not -rank <= checks.integer("dim", dim, -rank) < rank:
        raise ValueError(f"dim={dim} is not a dimension of attn_scores, which has the shape {list(attn_scores.shape)}")
    if attn_mask is not None:
        check_additive(attn_mask, attn_scores)
        checks.broadcasts("attn_mask", attn_mask, attn_scores)
    seed = draw_seed(attn_scores.device) if training and rate > 0 else None
    caller = where_supported(SoftmaxOp, attn_scores)
    if rank > 1 and dim % rank == rank - 1:
        return softmax(caller, attn_scores, attn_mask, None, scale, False, 0, seed, rate)
    mask = None if attn_mask is None else attn_mask[(None,) * (rank - attn_mask.ndim)].movedim(dim, -1)
    weights = softmax(caller, attn_scores.movedim(dim, -1)[None], mask, None, scale, False, 0, seed, rate)
    return weights[0].movedim(-1, dim).contiguous()
