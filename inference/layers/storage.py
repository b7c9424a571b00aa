"""Full weights on their way in, and how one rank stores its share of them."""

from dataclasses import dataclass

import torch

from ..config import InferenceConfig
from ..distributed.ranks import Ranks
from ..ops.plan.embedding import EmbeddingOp
from ..ops.plan.linear import LinearOp, Norm
from ..runtime.huge_pages import Slabs
from ..weights import packed


@dataclass(frozen=True)
class Affine:
    """A linear layer's `[outputs, inputs]` matrix or a norm's gain, with its bias."""

    weight: torch.Tensor | None
    bias: torch.Tensor | None = None


class Storage:
    def __init__(self, config: InferenceConfig, device: torch.device, dtype: torch.dtype, ranks: Ranks) -> None:
        """`dtype` is that of the cache and the outputs; it is also the weights' unless the config names one."""
        self.config = config
        self.device = torch.empty(0, device=device).device  # With its index, as tensors report it.
        self.dtype = dtype
        self.format = config.dtype or dtype
        self.ranks = ranks
        self.nbytes = 0
        self.narrowed = False
        """Whether an fp32 matrix was stored as bf16, because that changed none of its values."""
        # A tied head is read by both ops, and their torch paths read either layout.
        backends = {op(config)._backend(self.device) for op in (LinearOp, EmbeddingOp)}
        self._slabs = Slabs() if "cpu" in backends else None

    def matrix(
        self, layer: Affine, *, gated: bool = False, conditioned: bool = False, after: Norm | None = None
    ) -> packed.Weight:
        """`after` is a norm whose gain and shift tell how large each input is."""
        assert layer.weight is not None
        bias = None if layer.bias is None else layer.bias.detach().to(self.dtype)
        sizes = None
        if after is not None and after.gain is not None:
            sizes = after.gain.abs() if after.shift is None else after.gain.hypot(after.shift)
        result = packed.pack(
            layer.weight.detach(),
            bias,
            self.format,
            self.device,
            self._slabs,
            gated=gated,
            conditioned=conditioned,
            input_sizes=sizes,
        )
        self.nbytes += result.nbytes
        self.narrowed |= result.data.dtype != self.format
        return result

    def vector(self, values: torch.Tensor | None) -> torch.Tensor | None:
        """An fp32 copy, rounded to the model's dtype so that a saved and reloaded model gives the same answers."""
        if values is None:
            return None
        self.nbytes += 4 * values.numel()
        return values.detach().to(self.dtype).to(self.device, torch.float32, copy=True).contiguous()

    def gain(self, values: torch.Tensor | None) -> torch.Tensor | None:
        stored = self.vector(values)
        return stored + 1 if stored is not None and self.config.zero_centered_norm else stored

    def norm(self, layer: Affine | None) -> Norm | None:
        if layer is None:
            return None
        centred = self.config.norm_type == "layer_norm"
        return Norm(centred, self.gain(layer.weight), self.vector(layer.bias), self.config.layer_norm_eps)
