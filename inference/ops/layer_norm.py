"""LayerNorm and RMSNorm over the last dimension, alone or fused with a bias and a residual."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..config import InferenceConfig
from ..runtime.abi import ELEMENT_TYPES
from ..runtime.target import Target
from . import checks, strides
from .base import BaseOp
from .function import Caller, Function


class _NormOp(BaseOp):
    def __init__(self, config: InferenceConfig | None = None, *, _target: Target | None = None) -> None:
        super().__init__(config, _target=_target)
        # DeepSpeed's users call the residual forms on the class. On an instance they must follow that op's config and
        # flags, and torch.compile cannot trace a descriptor that would serve both.
        setattr(self, f"{self.name}_residual", self._residual)
        setattr(self, f"{self.name}_residual_store_pre_ln_res", self._residual_and_sum)


class LayerNormOp(_NormOp):
    name = "layer_norm"

    def forward(
        self,
        vals: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        epsilon: float,
        *,
        zero_centered: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """`(vals - mean) / sqrt(variance + epsilon) * gamma + beta` on `[..., W]`; `zero_centered` adds 1 to gamma."""
        return layer_norm(self, vals, None, None, gamma, beta, _epsilon(epsilon), bool(zero_centered), out=out)

    def _residual(
        self: Caller,
        vals: Tensor,
        bias: Tensor | None,
        res: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        epsilon: float,
        *,
        zero_centered: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Normalise `vals + bias + res`, which is summed in fp32. `bias` is `[W]`; `res` is shaped like `vals`."""
        return layer_norm(self, vals, bias, res, gamma, beta, _epsilon(epsilon), bool(zero_centered), out=out)

    def _residual_and_sum(
        self: Caller,
        vals: Tensor,
        bias: Tensor | None,
        res: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        epsilon: float,
        *,
        zero_centered: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `layer_norm_residual`, and the sum before the norm."""
        return layer_norm_and_sum(self, vals, bias, res, gamma, beta, _epsilon(epsilon), bool(zero_centered))

    layer_norm_residual: Any = classmethod(_residual)
    layer_norm_residual_store_pre_ln_res: Any = classmethod(_residual_and_sum)


class RMSNormOp(_NormOp):
    name = "rms_norm"

    def forward(
        self,
        vals: Tensor,
        gamma: Tensor | None,
        epsilon: float,
        *,
        zero_centered: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """`vals / sqrt(mean(vals^2) + epsilon) * gamma` on `[..., W]`; `zero_centered` adds 1 to gamma."""
        return rms_norm(self, vals, None, None, gamma, None, _epsilon(epsilon), bool(zero_centered), out=out)

    def _residual(
        self: Caller,
        vals: Tensor,
        bias: Tensor | None,
        res: Tensor,
        gamma: Tensor | None,
        epsilon: float,
        *,
        zero_centered: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Normalise `vals + bias + res`, which is summed in fp32. `bias` is `[W]`; `res` is shaped like `vals`."""
        return rms_norm(self, vals, bias, res, gamma, None, _epsilon(epsilon), bool(zero_centered), out=out)

    def _residual_and_sum(
        self: Caller,
        vals: Tensor,
        bias: Tensor | None,
        res: Tensor,
        gamma: Tensor | None,
        epsilon: float,
        *,
        zero_centered: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `rms_norm_residual`, and the sum before the norm."""
        return rms_norm_and_sum(self, vals, bias, res, gamma, None, _epsilon(epsilon), bool(zero_centered))

    rms_norm_residual: Any = classmethod(_residual)
    rms_norm_residual_store_pre_ln_res: Any = classmethod(_residual_and_sum)


def _epsilon(value: float) -> float:
    return checks.finite("epsilon", value, 0)


def _check(
    vals: Tensor, bias: Tensor | None, res: Tensor | None, gamma: Tensor | None, beta: Tensor | None, *_: Any
) -> None:
    checks.activations("vals", vals)
    if vals.ndim == 0:
        raise ValueError("vals must have the shape [..., W], not []")
    if res is not None:
        checks.matches("res", res, vals)
    for name, vector in (("bias", bias), ("gamma", gamma), ("beta", beta)):
        if vector is not None:
            checks.floating(name, vector, vals)
            if vector.shape != vals.shape[-1:]:
                raise ValueError(f"{name} must have the shape [W] = [{vals.shape[-1]}], not {list(vector.shape)}")


def reference(
    name: str,
    with_sum: bool,
    vals: Tensor,
    bias: Tensor | None,
    res: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    zero_centered: bool,
) -> Any:
    total = vals.float()
    for term in (bias, res):
        if term is not None:
            total = total + term.float()
    gain = None if gamma is None else gamma.float() + 1 if zero_centered else gamma.float()
    shift = None if beta is None else beta.float()
    if name == "layer_norm":
        # Centred twice, as in the kernels: one mean rounded to fp32 is too coarse for rows such as 100 + i / 1000.
        deviations = total - total.detach().mean(-1, keepdim=True)
        result = functional.layer_norm(deviations, total.shape[-1:], gain, shift, epsilon)
    else:
        result = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon)
        result = result if gain is None else result * gain
        result = result if shift is None else result + shift
    result = result.to(vals.dtype).contiguous()
    return (result, total.to(vals.dtype, copy=True).contiguous()) if with_sum else result


def _vector(vector: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if vector is None else (vector if vector.dtype == dtype else vector.to(dtype)).contiguous()


def _matrix(x: Tensor) -> tuple[Tensor, int]:
    """Return `x` as evenly spaced rows of contiguous elements, and the row stride."""
    width = x.shape[-1]
    if x.is_contiguous():
        return x, width
    x = x.reshape(-1, width)
    return (x, x.stride(0)) if x.stride(1) == 1 else (x.contiguous(), width)


def _native(
    with_sum: bool,
    op: BaseOp,
    out: Tensor | None,
    vals: Tensor,
    bias: Tensor | None,
    res: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    zero_centered: bool,
) -> Any:
    dtype, device, count, width = vals.dtype, vals.device, vals.numel(), vals.shape[-1]
    vector_dtype = dtype
    for vector in (bias, gamma, beta):
        if vector is not None and vector.dtype != dtype:
            vector_dtype = torch.float32
    bias, gamma, beta = _vector(bias, vector_dtype), _vector(gamma, vector_dtype), _vector(beta, vector_dtype)
    x, x_stride = _matrix(vals)
    res, res_stride = (None, 0) if res is None else _matrix(res)
    out = strides.destination(out, vals, x, res, bias, gamma, beta)
    total = strides.new_output(vals) if with_sum else None
    if count:
        op._launch(
            op.name, dtype, device, count,
            step=None, rows=count // width, width=width, x=x, x_stride=x_stride,
            residual=res, residual_stride=res_stride, out=out, sum=total,
            bias=bias, gain=gamma, shift=beta, vector_type=ELEMENT_TYPES[vector_dtype],
            zero_centered=int(zero_centered), epsilon=epsilon,
        )  # fmt: skip
    return (out, total) if with_sum else out


def _function(op_class: type[BaseOp], with_sum: bool) -> Function:
    def fake(vals: Tensor, *_: Any) -> Any:
        return (vals.new_empty(vals.shape), vals.new_empty(vals.shape)) if with_sum else vals.new_empty(vals.shape)

    arguments = "Tensor vals, Tensor? bias, Tensor? res, Tensor? gamma, Tensor? beta, float epsilon, bool zero_centered"
    schema = f"_and_sum({arguments}) -> (Tensor, Tensor)" if with_sum else f"({arguments}) -> Tensor"
    torch_reference = partial(reference, op_class.name, with_sum)
    return Function(op_class, op_class.name + schema, _check, torch_reference, partial(_native, with_sum), fake)


layer_norm, layer_norm_and_sum = _function(LayerNormOp, False), _function(LayerNormOp, True)
rms_norm, rms_norm_and_sum = _function(RMSNormOp, False), _function(RMSNormOp, True)
