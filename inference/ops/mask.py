"""Masked fill, additive attention masks, and the frequency and time spans of SpecAugment."""

from typing import Any

import torch
from torch import Tensor

from ..config import floating_dtype
from ..runtime.tracing import is_plain_eager
from ..system.huge_pages import on_huge_pages
from . import checks, strides
from .base import BaseOp
from .function import Function


class MaskOp(BaseOp):
    name = "mask"

    def forward(self, x: Tensor, mask: Tensor, value: float, *, out: Tensor | None = None) -> Tensor:
        """Return `x` with `value` wherever the broadcast bool `mask` is true."""
        return mask_fill(self, x, mask, checks.number("value", value), out=out)

    def attention(self, attention_mask: Tensor, q_len: int) -> Tensor:
        """Build an additive `[B, 1, q_len, K]` mask for the last `q_len` positions from a `[B, K]` one (1 keeps a key).

        The config gives the causal and window rules and the dtype. A hidden key holds the dtype's minimum.
        """
        config = self.config
        window = config.window_size if config.local_attention else 0
        queries = checks.integer("q_len", q_len)
        dtype = floating_dtype(config.dtype, torch.float32, config.device or getattr(attention_mask, "device", None))
        return mask_attention(self, attention_mask, queries, config.triangular_masking, window, dtype)

    def spans(
        self,
        x: Tensor,
        lengths: Tensor | None,
        freq_starts: Tensor,
        freq_widths: Tensor,
        time_starts: Tensor,
        time_widths: Tensor,
        value: float,
    ) -> Tensor:
        """Write `value` over spans of `x`, `[B, F, T]`, in place, and return `x`. Starts and widths are `[B, n]`.

        A frequency span covers every frame. A time span stops at its sample's entry in `lengths`, `[B]` or None.
        Whatever part of a span lies outside the sample is left out.
        """
        mask_spans(self, x, lengths, freq_starts, freq_widths, time_starts, time_widths, checks.number("value", value))
        return x


def causal_window_mask(queries: int, keys: int, causal: bool, window: int, device: torch.device) -> Tensor:
    """Return `[queries, keys]`: True where causality or the window (0 for none) hides a key from the last queries."""
    position = torch.arange(keys - queries, keys, device=device)[:, None]
    key = torch.arange(keys, device=device)
    hidden = key > position if causal else torch.zeros(queries, keys, dtype=torch.bool, device=device)
    return hidden | (key <= position - window) if 0 < window < keys else hidden


def _rounded(value: float, like: Tensor) -> Tensor:
    """Round `value` to `like`'s dtype as the kernels do. torch would reject a Python number that overflows."""
    return (like.new_ones((), dtype=torch.promote_types(like.dtype, torch.float32)) * value).to(like.dtype)


def _check_fill(x: Tensor, mask: Tensor, value: float) -> None:
    checks.activations("x", x)
    checks.tensor("mask", mask, x)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must have the dtype torch.bool, True where the value goes, not {mask.dtype}")
    checks.broadcasts("mask", mask, x)


def _fill_reference(x: Tensor, mask: Tensor, value: float) -> Tensor:
    return torch.where(mask, _rounded(value, x), x).contiguous()


def _fill_native(op: BaseOp, out: Tensor | None, x: Tensor, mask: Tensor, value: float) -> Tensor:
    shape, count = x.shape, x.numel()
    if count == 0:
        return x.new_empty(shape)
    source = x
    if mask.shape == shape and mask.is_contiguous() and x.is_contiguous():  # One long row has no short tails.
        source, mask, shape = x.view(-1), mask.view(-1), torch.Size([count])
    size0, size1, size2, width = strides.shape_4d(shape)
    masks_rows = mask.ndim == 0 or mask.shape[-1] == 1
    source, x_stride0, x_stride1, x_stride2 = strides.rows(source, shape)
    mask, mask_stride0, mask_stride1, mask_stride2 = strides.rows(mask, (*shape[:-1], 1) if masks_rows else shape)
    out = strides.destination(out, x, source, mask)
    op._launch(
        "mask", x.dtype, x.device, count,
        size0=size0, size1=size1, size2=size2, width=width, out=out, value=value,
        x=source, x_stride0=x_stride0, x_stride1=x_stride1, x_stride2=x_stride2,
        mask=mask, mask_stride0=mask_stride0, mask_stride1=mask_stride1, mask_stride2=mask_stride2,
        mask_stride3=int(not masks_rows),
    )  # fmt: skip
    return out


mask_fill = Function(
    MaskOp, "mask_fill(Tensor x, Tensor mask, float value) -> Tensor", _check_fill, _fill_reference, _fill_native
)


def _looks_additive(keep: Tensor) -> bool:
    if keep.is_floating_point():
        return bool(((keep != 0) & (keep != 1)).any())
    return keep.is_cpu and keep.dtype.is_signed and bool((keep < 0).any())  # On a GPU this would wait for the device.


def _check_attention(keep: Tensor, queries: int, causal: bool, window: int, dtype: torch.dtype) -> None:
    checks.tensor("attention_mask", keep)
    checks.integer("window_size", window)
    if keep.ndim != 2:
        raise ValueError(f"attention_mask must have the shape [B, K], not {list(keep.shape)}")
    if dtype not in checks.FLOATS:
        raise TypeError(f"An attention mask cannot have the dtype {dtype}: use float32, float16 or bfloat16")
    # Read as ones and zeros, an additive mask would be inverted. It can be recognised only by its values.
    readable = not torch.compiler.is_compiling() and is_plain_eager() and type(keep) is Tensor and not keep.is_meta
    if readable and _looks_additive(keep):
        raise ValueError("attention_mask must hold 1 to keep a key and 0 to hide it. Is it an additive mask already?")


def _attention_reference(keep: Tensor, queries: int, causal: bool, window: int, dtype: torch.dtype) -> Tensor:
    hidden = (keep == 0)[:, None, None, :] | causal_window_mask(queries, keep.shape[1], causal, window, keep.device)
    return torch.zeros(hidden.shape, dtype=dtype, device=keep.device).masked_fill_(hidden, torch.finfo(dtype).min)


def _attention_native(
    op: BaseOp, _: None, keep: Tensor, queries: int, causal: bool, window: int, dtype: torch.dtype
) -> Tensor:
    batch, keys = keep.shape
    out = on_huge_pages(keep.new_empty((batch, 1, queries, keys), dtype=dtype))
    if out.numel():
        op._launch(
            "mask_attention", dtype, keep.device, out.numel(),
            batch=batch, queries=queries, keys=keys, keep=keep.bool().contiguous(), out=out,
            causal=int(causal), window=min(window, keys), hidden=torch.finfo(dtype).min,
        )  # fmt: skip
    return out


def _attention_fake(keep: Tensor, queries: int, causal: bool, window: int, dtype: torch.dtype) -> Tensor:
    return keep.new_empty((keep.shape[0], 1, queries, keep.shape[1]), dtype=dtype)


mask_attention = Function(
    MaskOp,
    "mask_attention(Tensor keep, SymInt queries, bool causal, SymInt window, ScalarType dtype) -> Tensor",
    _check_attention,
    _attention_reference,
    _attention_native,
    _attention_fake,
)


def check_lengths(name: str, lengths: Tensor, x: Tensor) -> None:
    checks.integral(name, lengths, x)
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"{name} must have the shape [B] = [{x.shape[0]}], not {list(lengths.shape)}")


def _check_spans(x: Tensor, lengths: Tensor | None, *spans: Any) -> None:
    checks.activations("x", x, "BFT")
    checks.writable("x", x)
    if lengths is not None:
        check_lengths("lengths", lengths, x)
    for axis, starts, widths in (("freq", spans[0], spans[1]), ("time", spans[2], spans[3])):
        checks.integral(f"{axis}_starts", starts, x)
        checks.integral(f"{axis}_widths", widths, x)
        if starts.ndim != 2 or starts.shape[0] != x.shape[0] or widths.shape != starts.shape:
            raise ValueError(
                f"{axis}_starts and {axis}_widths must have one shape, [B, n] with B={x.shape[0]}, "
                f"not {list(starts.shape)} and {list(widths.shape)}"
            )


def _covered(starts: Tensor, widths: Tensor, size: int) -> Tensor:
    """Return `[B, size]`: whether any span covers each index. Counting edges avoids a `[B, n, size]` temporary."""
    starts, widths = starts.long(), widths.long()
    begin = starts.clamp(0, size)
    end = (begin + (widths.clamp(min=0) + starts.clamp(max=0)).clamp(0, size)).clamp(max=size)  # Never overflows.
    edges = torch.zeros(starts.shape[0], size + 1, dtype=torch.int64, device=starts.device)
    edges.scatter_add_(1, begin, torch.ones_like(begin)).scatter_add_(1, end, -torch.ones_like(end))
    return edges[:, :size].cumsum(1) > 0


def spans_reference(
    x: Tensor,
    lengths: Tensor | None,
    freq_starts: Tensor,
    freq_widths: Tensor,
    time_starts: Tensor,
    time_widths: Tensor,
    value: float,
) -> None:
    bins, frames = _covered(freq_starts, freq_widths, x.shape[1]), _covered(time_starts, time_widths, x.shape[2])
    if lengths is not None:
        frames = frames & (torch.arange(x.shape[2], device=x.device) < lengths.long()[:, None])
    x.masked_fill_(bins[:, :, None] | frames[:, None, :], _rounded(value, x))


def _spans_native(op: BaseOp, _: None, x: Tensor, *args: Any) -> None:
    if x.numel() == 0:
        return
    *indices, value = args
    lengths, freq_starts, freq_widths, time_starts, time_widths = (
        None if index is None else index.long().contiguous() for index in indices
    )
    (batch, bins, frames), (batch_stride, bin_stride, frame_stride) = x.shape, x.stride()
    op._launch(
        "mask_spans", x.dtype, x.device, x.numel() // 4,
        batch=batch, bins=bins, frames=frames, x=x, value=value,
        batch_stride=batch_stride, bin_stride=bin_stride, frame_stride=frame_stride, lengths=lengths,
        freq_spans=indices[1].shape[1], freq_starts=freq_starts, freq_widths=freq_widths,
        time_spans=indices[3].shape[1], time_starts=time_starts, time_widths=time_widths,
    )  # fmt: skip


mask_spans = Function(
    MaskOp,
    "mask_spans(Tensor(a!) x, Tensor? lengths, Tensor freq_starts, Tensor freq_widths, Tensor time_starts, "
    "Tensor time_widths, float value) -> ()",
    _check_spans,
    spans_reference,
    _spans_native,
    lambda *_: None,
)
