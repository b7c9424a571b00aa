"""The formats that a config selects for a model's weights, outputs and cache."""

from dataclasses import dataclass

import torch

from ..config import INT4_DTYPE, floating_dtype
from .formats import BF16, FP16, FP32, FP32_AS_BF16, WeightFormat
from .groupwise import GROUPWISE, VARIANTS
from .quantized import INT4, INT8, SPLIT_INT8

FORMATS = {
    format.name: format for format in (FP32, FP16, BF16, FP32_AS_BF16, INT8, SPLIT_INT8, INT4, GROUPWISE, *VARIANTS)
}
BY_DTYPE = {format.dtype: format for format in (FP32, FP16, BF16, INT8)} | {INT4_DTYPE: INT4}
"""The weight format that each value of the config's `dtype` selects."""


@dataclass(frozen=True)
class Precision:
    """Every format that a model runs in. Activations are fp32 in all of them."""

    weights: WeightFormat
    dtype: torch.dtype
    """The dtype of the outputs. Small tensors, such as norms and biases, are rounded to it."""
    kv_dtype: torch.dtype | None = None
    """The config's `kv_dtype`."""
    widened: bool = False
    """Whether the model's torch modules compute in fp32, although its outputs have a narrower `dtype`."""

    @classmethod
    def resolve(
        cls,
        requested: torch.dtype | None,
        model_dtype: torch.dtype,
        device: torch.device,
        kv_dtype: torch.dtype | None = None,
    ) -> "Precision":
        """Choose the formats for a model in `model_dtype`. `requested` is the config's `dtype`."""
        dtype = floating_dtype(requested, model_dtype, device)
        return cls(BY_DTYPE[requested or dtype], dtype, kv_dtype)

    @property
    def module_dtype(self) -> torch.dtype:
        """The dtype of the tensors that pass between our kernels and the model's torch modules."""
        return torch.float32 if self.widened else self.dtype

    @property
    def cache(self) -> torch.dtype:
        return self.kv_dtype or self.dtype

    @property
    def internal_cache_dtype(self) -> torch.dtype:
        """The dtype of a KV cache that is never returned to the caller. With quantized weights bf16 adds little error,
        whereas fp16 could overflow."""
        narrows = self.weights.quantized and self.dtype == torch.float32
        return self.kv_dtype or (torch.bfloat16 if narrows else self.dtype)

    @property
    def exact_attention(self) -> bool:
        """Whether attention must be exact. With coarse weights or a coarse cache, it may multiply in 16 bits."""
        return self.cache in (torch.float32, torch.float16) and not self.weights.quantized
