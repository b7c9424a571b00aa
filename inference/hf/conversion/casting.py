"""Moves and casts the tensors of a model that are not packed."""

import re
from typing import Any

import torch

from ...weights.joined import Joined
from ...weights.lazy import LazyMatrix
from ...weights.precision import Precision
from .. import traits
from ..patching.parameter import PackedParameter, replace_parameters


def native_dtype(model: Any) -> torch.dtype:
    """Return `model.dtype`, but look past the weights that transformers keeps in fp32, which may come first."""
    if traits.is_plain_module(model):
        return traits.dtype(model)
    in_fp32 = kept_in_fp32(model, torch.float16)
    floating = ((name, weight) for name, weight in model.named_parameters() if weight.is_floating_point())
    return next((weight.dtype for name, weight in floating if not in_fp32.search(name)), model.dtype)


def kept_in_fp32(model: Any, dtype: torch.dtype) -> re.Pattern[str]:
    """Match the names of the weights that stay in fp32 when transformers loads the model in `dtype`."""
    plan = () if traits.is_plain_module(model) else model._get_dtype_plan(dtype)
    patterns = (pattern.replace("*", ".*") for pattern in plan)
    return re.compile("|".join(patterns) or "(?!)")


class Casting:
    """Casts like `model.to`, but as if transformers had loaded the model in that dtype: RoPE's frequencies keep their
    precision, and so do the modules that transformers keeps in fp32."""

    def __init__(self, model: Any, model_dtype: torch.dtype, precision: Precision, device: torch.device) -> None:
        """`model_dtype` is the dtype that the model counts as having before the cast."""
        self._dtype = dtype = precision.dtype
        self._device, self._widened = device, precision.widened
        self._unchanged = traits.dtype(model) == model_dtype == dtype
        self._in_fp32 = kept_in_fp32(model, dtype)
        self._shares_memory = traits.is_plain_module(model)

    def fp32_modules(self, model: Any) -> set[torch.nn.Module]:
        """Return the modules whose weight transformers keeps in fp32."""
        return {module for path, module in model.named_modules() if self._in_fp32.search(f"{path}.weight")}

    def computing_dtypes(self, model: Any) -> set[torch.dtype]:
        """Return the dtypes that the model's torch modules will compute in. A user may have loaded parts in several."""
        if self._widened:
            return {torch.float32}
        return {self.dtype_of(name, weight) for name, weight in model.named_parameters() if weight.is_floating_point()}

    def dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        if self._unchanged or not tensor.is_floating_point() or "inv_freq" in name:
            return tensor.dtype
        return torch.float32 if self._in_fp32.search(name) else self._dtype

    def copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a moved and cast copy. It is always a copy, because one tensor left in a mapped checkpoint would keep
        the whole file in memory."""
        rounded = tensor.detach().to(self._device, self.dtype_of(name, tensor), copy=True)
        return rounded.float() if self._widened and rounded.dtype in (torch.float16, torch.bfloat16) else rounded

    def _stays(self, name: str, tensor: torch.Tensor) -> bool:
        """Tell whether a plain module's tensor needs no change. It is then not copied, since it may be a view of
        another, or be state that several modules share."""
        widens = self._widened and tensor.dtype in (torch.float16, torch.bfloat16)
        is_right = tensor.device == self._device and tensor.dtype == self.dtype_of(name, tensor) and not widens
        return self._shares_memory and is_right

    def apply(self, model: Any, buffers_keep_dtype: bool) -> None:
        joined = {}
        for name, parameter in model.named_parameters():
            if isinstance(parameter, Joined | LazyMatrix):
                joined[parameter] = torch.nn.Parameter(self.copy(name, parameter), parameter.requires_grad)
            elif not isinstance(parameter, PackedParameter) and not self._stays(name, parameter):
                parameter.data = self.copy(name, parameter)
        replace_parameters(model, joined)
        for path, module in model.named_modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and not self._stays(f"{path}.{name}", buffer):
                    moved = buffer.to(self._device) if buffers_keep_dtype else self.copy(f"{path}.{name}", buffer)
                    module._buffers[name] = moved
        for module in model.modules():
            if not traits.is_plain_module(module):
                module.config.dtype = self._dtype
