"""NeMo's SpecAugment."""

from numbers import Integral

import torch
from torch import Tensor, nn

from ..ops import MaskOp, checks
from ..ops.function import where_supported
from ..ops.mask import check_lengths, mask_spans, spans_reference


class SpecAugment(nn.Module):
    """Masks random bands of frequency and of time in `[B, F, T]`, in place, in training and in eval mode alike.

    An int `time_width` is the widest time mask in frames; a float gives it as a fraction of each sample's length.
    """

    def __init__(
        self,
        freq_masks: int = 0,
        time_masks: int = 0,
        freq_width: int = 10,
        time_width: int | float = 0.1,
        rng: torch.Generator | None = None,
        mask_value: float = 0.0,
    ) -> None:
        super().__init__()
        if rng is not None and not isinstance(rng, torch.Generator):
            raise TypeError(f"rng must be a torch.Generator or None, not {type(rng).__name__}")
        self.freq_masks = checks.integer("freq_masks", freq_masks)
        self.time_masks = checks.integer("time_masks", time_masks)
        self.freq_width = checks.integer("freq_width", freq_width)
        self.time_width: int | float
        if isinstance(time_width, Integral):
            self.time_width = checks.integer("time_width", time_width)
        else:
            self.time_width = checks.finite("a float time_width", time_width, 0, 1)
        self.rng, self.mask_value = rng, checks.number("mask_value", mask_value)
        self._op = MaskOp()

    def forward(self, input_spec: Tensor, length: Tensor | None = None) -> Tensor:
        """Mask `input_spec` in place and return it. `length` is `[B]`: each sample's frame count, by default T."""
        checks.tensor("input_spec", input_spec)
        if input_spec.ndim != 3:
            raise ValueError(f"input_spec must have the shape [B, F, T], not {list(input_spec.shape)}")
        checks.writable("input_spec", input_spec)
        (batch, bins, frames), device = input_spec.shape, input_spec.device
        if length is None:
            length = torch.full((batch,), frames, device=device)
        check_lengths("length", length, input_spec)
        length = length.long().clamp(0, frames)

        # Remainders of 62-bit draws are practically uniform, and unlike randint they allow a bound for each sample.
        shape = (2, batch, self.freq_masks + self.time_masks)
        draws = torch.randint(1 << 62, shape, generator=self.rng, device=self.rng.device if self.rng else device)
        freq, time = draws.to(device, non_blocking=draws.is_cpu).split([self.freq_masks, self.time_masks], dim=2)
        max_bins, max_frames = min(self.freq_width, bins), self._widest_time_mask(length[:, None])
        spans = (
            freq[0] % (bins - max_bins + 1),
            freq[1] % (max_bins + 1),
            time[0] % (length[:, None] - max_frames).clamp(min=1),
            time[1] % (max_frames + 1),
        )
        if input_spec.dtype in checks.FLOATS:
            mask_spans(where_supported(self._op, input_spec), input_spec, length, *spans, float(self.mask_value))
        else:
            spans_reference(input_spec, length, *spans, self.mask_value)
        return input_spec

    def _widest_time_mask(self, length: Tensor) -> Tensor | int:
        if isinstance(self.time_width, int):
            return self.time_width
        exact = length.to(torch.float32 if length.is_mps else torch.float64)  # Metal has no float64.
        return (exact * self.time_width).long().clamp(min=1)

    def extra_repr(self) -> str:
        names = ("freq_masks", "time_masks", "freq_width", "time_width", "mask_value")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
