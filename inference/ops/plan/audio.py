"""The convolutions of speech encoders, with the channels last. csrc/inference/params/audio.h has the formulas."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...batching.step import Step
from ...config import Activation
from ...runtime import abi
from ...runtime.plan import bind, submit_python
from ...runtime.target import Target
from ...weights.formats import BF16, FP16, FP32
from ...weights.packed import PackedWeight
from ...weights.quantized import INT8
from .activations import activate
from .base import PlanOp, check_rows
from .linear import LinearOp
from .projection import Projection

_PRODUCT_KERNELS = {format.kernel for format in (FP32, FP16, BF16, INT8)}
_MAX_UNFOLDED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class DepthwiseFilters:
    weights: Tensor
    """fp32 `[time taps, frequency taps, channels]`."""
    bias: Tensor | None = None
    activation: Activation = "none"
    stride: int = 1
    padding: int = 0
    """The zeros at each end of the frequency axis."""


def _frames(x: Tensor, start: int, count: int) -> Tensor:
    """Return `count` frames of `x` from `start` on, with zeros for those outside it."""
    if 0 <= start <= len(x) - count:
        return x[start : start + count]
    frames, inside = x.new_zeros(count, *x.shape[1:]), x[max(start, 0) : max(start + count, 0)]
    frames[max(-start, 0) :][: len(inside)] = inside
    return frames


class DepthwiseConvOp(PlanOp):
    name = "conv"

    def forward(self, x: Tensor, filters: DepthwiseFilters, start: int, out: Tensor) -> None:
        """Convolve `[frames, bins, channels or 1]` into `[frames, bins, channels]`. The first output reads the frames
        from `start` on, and frames outside `x` are zero."""
        time_taps, bin_taps, channels = filters.weights.shape
        bins = (x.shape[1] + 2 * filters.padding - bin_taps) // filters.stride + 1
        if x.shape[2] not in (1, channels) or out.shape[1:] != (bins, channels):
            raise ValueError(f"{channels} filters cannot turn {list(x.shape)} into {list(out.shape)}")
        _check_fp32(out.device, x=x, weights=filters.weights, out=out)
        check_rows(out.device, 1, bias=(None if filters.bias is None else filters.bias[None], channels))
        if not out.numel():
            return
        if self._backend(out.device) == "torch":
            submit_python(partial(_depthwise_reference, x, filters, start, out))
            return
        self._launch(
            "depthwise_conv", torch.float32, out.device, time_taps * bin_taps * out.numel(),
            frames=len(out), bins=bins, channels=channels, x_frames=len(x), x_bins=x.shape[1], x_channels=x.shape[2],
            time_taps=time_taps, bin_taps=bin_taps, stride=filters.stride, start=start, padding=filters.padding, x=x,
            weights=filters.weights, bias=filters.bias, activation=abi.ACTIVATIONS.index(filters.activation), out=out,
        )  # fmt: skip


def _check_fp32(device: torch.device, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype != torch.float32 or tensor.device != device or not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous float32 on {device}, not {tensor.dtype} on {tensor.device}")


def _depthwise_reference(x: Tensor, filters: DepthwiseFilters, start: int, out: Tensor) -> None:
    image = _frames(x, start, (len(out) - 1) * filters.stride + len(filters.weights)).permute(2, 0, 1)[None]
    weights = filters.weights.permute(2, 0, 1)[:, None]
    sums = F.conv2d(image, weights, filters.bias, filters.stride, (0, filters.padding), groups=x.shape[2])
    out.copy_(activate(sums[0].permute(1, 2, 0), filters.activation, False))


class GluConvOp(PlanOp):
    name = "conv"

    def forward(
        self, step: Step, x: Tensor, weights: Tensor, bias: Tensor, activation: Activation, out: Tensor
    ) -> None:
        """Gate the step's rows of `x`, which have values and then gates, and convolve each sequence with the centred
        `[taps, width]` weights."""
        (taps, width), rows, device = weights.shape, len(step.tokens), step.tokens.device
        check_rows(device, rows, x=(x, 2 * width), out=(out, width))
        check_rows(device, taps, weights=(weights, width))
        check_rows(device, 1, bias=(bias[None], width))
        if taps % 2 == 0:
            raise ValueError(f"A centred convolution needs an odd number of taps, not {taps}")
        if self._backend(device) == "torch":
            submit_python(partial(_glu_reference, step, x, weights, bias, activation, out))
            return
        self._launch(
            "glu_conv", torch.float32, device, taps * out.numel(),
            step=step.header, tokens=step.tokens, rows=rows, width=width, taps=taps, x=x, weights=weights, bias=bias,
            activation=abi.ACTIVATIONS.index(activation), out=out,
        )  # fmt: skip


def _glu_reference(step: Step, x: Tensor, weights: Tensor, bias: Tensor, activation: Activation, out: Tensor) -> None:
    table, count, reach = step.table, step.count, len(weights) // 2
    slots = table["slot"] + np.arange(-reach, reach + 1)[:, None]
    seen = torch.from_numpy((slots >= table["first"]) & (slots < table["last"])).to(x.device)
    gated, sums = F.pad(F.glu(x[:count]), (0, 0, reach, reach)), bias.repeat(count, 1)
    for tap, tap_weights in enumerate(weights):
        sums.addcmul_(gated[tap : tap + count].where(seen[tap, :, None], 0), tap_weights)
    out[:count] = activate(sums, activation, False)


class ConvProductOp(PlanOp):
    """A convolution over time on a packed `[outputs, taps * channels / groups]` matrix. On the CPU it is one kernel.
    Elsewhere torch unfolds the input for the linear op. It runs at once, never in a plan."""

    name = "linear"

    def __init__(
        self,
        target: Target,
        weight: PackedWeight,
        taps: int,
        stride: int = 1,
        groups: int = 1,
        activation: Activation = "none",
        tap_scales: Tensor | None = None,
    ) -> None:
        """`tap_scales`, if given, has an fp32 factor for each tap's weights."""
        super().__init__(target)
        if weight.inputs % taps or weight.outputs % groups or weight.layout.gated:
            raise ValueError(f"A {list(weight.shape)} matrix is no convolution of {taps} taps in {groups} groups")
        check_rows(weight.data.device, 1, tap_scales=(None if tap_scales is None else tap_scales[None], taps))
        self._weight, self._activation, self._tap_scales = weight, activation, tap_scales
        self._taps, self._stride, self._groups, self._channels = taps, stride, groups, weight.inputs // taps * groups
        self._linear, size = LinearOp(target), weight.outputs // groups
        rows = (partial(torch.arange, start, start + size, device="cpu") for start in range(0, weight.outputs, size))
        self._projections = [Projection(weight, self._linear, size, group_rows) for group_rows in rows]
        self._device, self._call = weight.data.device, None
        if self._backend(self._device) == "cpu" and weight.format.kernel in _PRODUCT_KERNELS:
            fields = dict(
                frames=0, x_frames=0, start=0, x=None, out=None, outputs=weight.outputs, channels=self._channels,
                taps=taps, stride=stride, groups=groups, tap_scales=tap_scales, weight=weight.data, bias=weight.bias,
                scales=weight.parts.get("scales"), columns=weight.parts.get("columns"), exact=weight.format.exact,
                activation=abi.ACTIVATIONS.index(activation),
            )  # fmt: skip
            self._kernels = target.kernels(self._device)
            call = bind(self._kernels, f"conv_product_{weight.format.kernel}", fields)
            self._call = call.leaving_open(("frames", "x_frames", "start", "x", "out"))

    def forward(self, x: Tensor, start: int, out: Tensor) -> None:
        """Convolve `[frames, channels]` into `[frames, outputs]`. The first output reads the frames from `start` on,
        and frames outside `x` are zero."""
        frames, x_frames = out.shape[0], x.shape[0]
        check_rows(self._device, x_frames, x=(x, self._channels))
        check_rows(self._device, frames, out=(out, self._weight.outputs))
        if not frames:
            return
        if self._call is None:
            self._unfold_and_multiply(x, start, out)
        else:
            work = frames * self._weight.data.numel()
            self._kernels.launch(self._call, self._device, work, frames, x_frames, start, x.data_ptr(), out.data_ptr())

    def _unfold_and_multiply(self, x: Tensor, start: int, out: Tensor) -> None:
        taps, stride, chunk = self._taps, self._stride, max(_MAX_UNFOLDED_ELEMENTS // self._weight.inputs, 1)
        for index, results in enumerate(out.split(chunk)):
            frames = _frames(x, start + index * chunk * stride, (len(results) - 1) * stride + taps)
            groups = frames.unfold(0, taps, stride).mT.chunk(self._groups, 2)
            for windows, projection, result in zip(
                groups, self._projections, results.chunk(self._groups, 1), strict=True
            ):
                scaled = windows if self._tap_scales is None else windows * self._tap_scales[:, None]
                sums = projection(scaled.flatten(1), torch.float32, packed_bias=True)
                result.copy_(activate(sums, self._activation, False))
