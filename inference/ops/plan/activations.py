"""The activations that follow a product, in torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from ...config import Activation
from ...spec.mlp import ClampedSwiglu

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def activate(products: torch.Tensor, activation: Activation | ClampedSwiglu, gated: bool) -> torch.Tensor:
    if isinstance(activation, ClampedSwiglu):
        gate, up = products.clamp(max=activation.limit).chunk(2, -1)
        return (up.clamp(min=-activation.limit) + 1) * gate * torch.sigmoid(activation.alpha * gate)
    if not gated:
        return _ACTIVATIONS[activation](products)
    gate, up = products.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up
