"""Turns a waveform or a spectrogram into the embeddings that a speech encoder's layers read. It runs at once, before
the stack's plan, on a few frames at a time: the first convolutions have many times as many frames as the last."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.plan.activations import activate
from ..ops.plan.audio import ConvProductOp, DepthwiseConvOp, DepthwiseFilters
from ..ops.plan.linear import LinearOp
from ..runtime.target import Target
from ..spec import AudioFrontendSpec, ConvolutionSpec, PositionalConvolution
from ..system import budget, huge_pages
from ..weights.entries.audio import FRONTEND
from ..weights.store import WeightStore
from .conformer import batch_norm_terms
from .sublayer import stored_norm

_CHUNK_BYTES = 16 << 20  # The first convolution's result should still be in the CPU's cache when the second reads it.
_GPU_CHUNK_BYTES = 256 << 20
_STATISTICS_FRAMES = 1 << 16


class Embedded(NamedTuple):
    embeddings: Tensor
    features: Tensor
    """The input of the projection."""


class _Convolution:
    """One convolution with its norm and its activation, on `[frames, bins, channels]`."""

    def __init__(self, spec: ConvolutionSpec, name: str, store: WeightStore, target: Target) -> None:
        self.spec, self._norm = spec, stored_norm(f"{name}.norm", spec.norm, store)
        self._frame_norm = None if spec.norms_over_time else self._norm
        activation = spec.activation if self._frame_norm is None else "none"
        self.filters: DepthwiseFilters | None = None
        if spec.is_depthwise:
            stored = store.tensors[f"{name}.weight"]
            weights = stored.view(spec.outputs, spec.taps, -1).permute(1, 2, 0).contiguous()
            bias, padding = store.tensors.get(f"{name}.bias"), spec.padding if stored.dim() == 4 else 0
            self.filters = DepthwiseFilters(weights, bias, activation, spec.stride, padding)
            self._depthwise = DepthwiseConvOp(target)
        else:
            self._product = ConvProductOp(target, store.matrices[name], spec.taps, spec.stride, spec.groups, activation)

    def filters_for(self, row: Tensor) -> DepthwiseFilters | None:
        """Return the filters for one row of the input, with any norm over time folded into them.

        An output is linear in its window of samples, so its mean and variance follow from the windows' mean and
        covariance. That saves a pass over the largest tensor of the model, and holding all of it."""
        if self._norm is None or self.filters is None or not self.spec.norms_over_time:
            return self.filters
        norm, weights = self._norm, self.filters.weights[:, 0].double()
        assert norm.gain is not None and norm.shift is not None
        windows = row.flatten().unfold(0, self.spec.taps, self.spec.stride)
        sums, products = weights.new_zeros(len(weights)), weights.new_zeros(len(weights), len(weights))
        for part in windows.split(_STATISTICS_FRAMES):
            samples = part.T.to(torch.float64, memory_format=torch.contiguous_format)
            sums += samples.sum(1)
            products.addmm_(samples, samples.T)
        mean = sums / len(windows)
        variances = ((products / len(windows) - torch.outer(mean, mean)) @ weights * weights).sum(0)
        weights *= (variances.clamp_(min=0) + norm.epsilon).rsqrt() * norm.gain
        bias = norm.shift - mean @ weights
        return replace(self.filters, weights=weights.float()[:, None], bias=bias.float())

    def __call__(self, x: Tensor, filters: DepthwiseFilters | None, start: int, out: Tensor) -> None:
        if filters is not None:
            self._depthwise(x, filters, start, out)
        else:  # With several bins it is pointwise, so each bin may count as a frame.
            self._product(x.flatten(0, 1), start * x.shape[1], out.flatten(0, 1))
        if self._frame_norm is not None:
            out.copy_(activate(self._frame_norm(out), self.spec.activation, False))


class _Positions:
    def __init__(self, spec: PositionalConvolution, name: str, store: WeightStore, target: Target) -> None:
        convolution, tap_scales = spec.convolution, None
        weight = store.matrices[name].with_bias(store.tensors[f"{name}.offset.weight"])
        if spec.weight_norm:
            chunks = (weight[rows.start : min(rows.stop, weight.outputs)] for rows in weight.chunks())
            squares = torch.stack([rows.square().view(len(rows), convolution.taps, -1).sum((0, 2)) for rows in chunks])
            tap_scales = store.tensors[f"{name}.magnitudes.weight"].flatten() / squares.sum(0).sqrt()
        self._start, self._terms = -convolution.padding, None
        if spec.batch_norm is not None:
            self._terms = batch_norm_terms(f"{name}.norm", spec.batch_norm, store)
        geometry = convolution.taps, convolution.stride, convolution.groups
        self._convolve = ConvProductOp(target, weight, *geometry, convolution.activation, tap_scales)

    def add_to(self, hidden: Tensor) -> None:
        result = torch.empty_like(hidden[0])
        for row in hidden:
            self._convolve(row if self._terms is None else row * self._terms[0] + self._terms[1], self._start, result)
            row += result


class AudioFrontend:
    def __init__(self, spec: AudioFrontendSpec, store: WeightStore, target: Target) -> None:
        self.spec, self._device = spec, target.device
        self._convolutions = [
            _Convolution(convolution, f"{FRONTEND}.convolutions.{index}", store, target)
            for index, convolution in enumerate(spec.convolutions)
        ]
        self._feature_norm = stored_norm(f"{FRONTEND}.feature_norm", spec.feature_norm, store)
        self._project, self._linear = store.matrices[f"{FRONTEND}.project"], LinearOp(target)
        positions = spec.positions
        self._positions = None if positions is None else _Positions(positions, f"{FRONTEND}.positions", store, target)
        self._out_norm = stored_norm(f"{FRONTEND}.out_norm", spec.out_norm, store)

        bins = spec.lengths(spec.bins)[1:] if spec.bins else [1] * len(spec.convolutions)
        self._frame_shapes = [(size, conv.outputs) for size, conv in zip(bins, spec.convolutions, strict=True)]
        first_frames = math.prod(convolution.stride for convolution in spec.convolutions[1:])
        chunk_bytes = _CHUNK_BYTES if self._device.type == "cpu" else _GPU_CHUNK_BYTES
        self.chunk_frames = max(chunk_bytes // (4 * first_frames * math.prod(self._frame_shapes[0])), 1)

    def __call__(self, audio: Tensor, lengths: Sequence[int] | None = None, mask: Tensor | None = None) -> Embedded:
        """Embed `[rows, samples]` or `[rows, frames, bins]`, in fp32. `lengths` has each row's length without its
        padding, and the boolean `mask` is false at the result's padding. Each matters only if the spec says so."""
        spec, rows, frames = self.spec, len(audio), self.spec.lengths(audio.shape[1])[-1]
        size = 4 * rows * frames * 2 * (spec.feature_size + self._project.outputs)
        budget.require(size, self._device, f"{rows * frames:,} frames of audio")
        kind = self._device.type
        with torch.no_grad(), torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            features = torch.empty(rows, frames, *self._frame_shapes[-1], dtype=torch.float32, device=self._device)
            for index, row in enumerate(audio):
                row = row.to(self._device, torch.float32).contiguous().view(len(row), -1, 1)
                length = lengths[index] if lengths is not None and spec.masks_padding else len(row)
                self._convolve(row, length, features[index])
            features = features.mT.flatten(2).contiguous()
            if self._feature_norm is not None:
                features = self._feature_norm(features)
            hidden = features.new_empty(rows, frames, self._project.outputs)
            self._linear(features.flatten(0, 1), self._project, hidden.flatten(0, 1))
            if spec.scale != 1:
                hidden *= spec.scale
            if self._positions is not None:
                if mask is not None:
                    hidden.masked_fill_(~mask.to(self._device)[..., None], 0)
                self._positions.add_to(hidden)
            return Embedded(hidden if self._out_norm is None else self._out_norm(hidden), features)

    def _convolve(self, row: Tensor, length: int, out: Tensor) -> None:
        """Run the convolutions on one row. Their results are zero beyond what `length` inputs give."""
        lengths = self.spec.lengths(length)[1:]
        out[lengths[-1] :] = 0
        if not lengths[-1]:
            return
        filters = [convolution.filters_for(row) for convolution in self._convolutions]
        size = math.ceil(lengths[-1] / math.ceil(lengths[-1] / self.chunk_frames))
        starts = range(0, lengths[-1], size)
        chunks = [self._needed_frames(range(start, min(start + size, lengths[-1])), lengths) for start in starts]
        # Each convolution reads one buffer and writes the other.
        sizes = [
            max(len(chunk[i]) for chunk in chunks) * math.prod(shape) for i, shape in enumerate(self._frame_shapes)
        ]
        buffers = huge_pages.empty((max(sizes[::2]) + max(sizes[1::2], default=0),), out.dtype, out.device)
        for chunk in chunks:
            x, first = row, 0
            for index, (convolution, frames) in enumerate(zip(self._convolutions, chunk, strict=True)):
                if index + 1 < len(chunk):
                    shape, at = (len(frames), *self._frame_shapes[index]), index % 2 * max(sizes[::2])
                    result = buffers[at : at + math.prod(shape)].view(shape)
                else:
                    result = out[frames.start : frames.stop]
                start = frames.start * convolution.spec.stride - convolution.spec.padding - first
                convolution(x, filters[index], start, result)
                x, first = result, frames.start

    def _needed_frames(self, last: range, lengths: Sequence[int]) -> list[range]:
        """Return the frames that each convolution must give, so that the last can give these."""
        needed = [last]
        for spec, length in zip(self.spec.convolutions[:0:-1], lengths[-2::-1], strict=True):
            start, stop = (frame * spec.stride - spec.padding for frame in (needed[0].start, needed[0].stop - 1))
            needed.insert(0, range(max(start, 0), min(stop + spec.taps, length)))
        return needed
