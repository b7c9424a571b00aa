"""NeMo's two LayerNorms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import LayerNormOp, checks
from ..ops.function import where_supported
from ..ops.layer_norm import layer_norm


class LayerNorm1P(nn.Module):
    """LayerNorm with the gain `1 + weight`, so that weight decay pulls the gain towards one.

    The class is not an `nn.LayerNorm`, because code that finds one reads or initialises its weight as the gain.
    """

    def __init__(self, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.hidden_size, self.eps = checks.integer("hidden_size", hidden_size, 1), checks.finite("eps", eps, 0)
        self.weight = nn.Parameter(torch.zeros(self.hidden_size))
        self.bias = nn.Parameter(torch.zeros(self.hidden_size))
        self._op = LayerNormOp()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        _check_input(x, (self.hidden_size,))
        return layer_norm(where_supported(self._op, x), x, None, None, self.weight, self.bias, self.eps, True)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}"


class LPLayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` whose result has the autocast dtype under autocast. The arithmetic stays in fp32."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, checks.finite("eps", eps, 0), elementwise_affine, bias, device, dtype)
        if not self.normalized_shape:
            raise ValueError("normalized_shape must have at least one dimension")
        self._op = LayerNormOp()

    def forward(self, input: Tensor) -> Tensor:
        _check_input(input, self.normalized_shape)
        if input.dtype == torch.float64:  # Autocast leaves float64 alone too.
            return super().forward(input)
        x = input.flatten(-len(self.normalized_shape))
        gain, shift = (None if vector is None else vector.flatten() for vector in (self.weight, self.bias))
        result = layer_norm(where_supported(self._op, x), x, None, None, gain, shift, self.eps, False)
        device_type = x.device.type
        # torch 2.11 cannot compile `is_autocast_available`.
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            result = result.to(torch.get_autocast_dtype(device_type))
        return result.view(input.shape)


def _check_input(x: Tensor, shape: Sequence[int]) -> None:
    checks.tensor("input", x)
    if x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"input must have a shape that ends in {list(shape)}, not {list(x.shape)}")
