"""What a family says about a Hugging Face base model: its architecture, and which modules hold which weights.

Paths are relative to the base model. A family reads the model and never changes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..config import Activation, Architecture


class UnsupportedModel(ValueError):
    """The model cannot be run correctly, and was left as it was."""


@dataclass(frozen=True)
class Matrix:
    """Linear modules whose output rows, one after another, make one matrix."""

    paths: tuple[str, ...]
    transposed: bool = False
    """The weight is `[inputs, outputs]`, as in Conv1D."""
    order: torch.Tensor | None = None
    """Row i of our matrix is row `order[i]` of the joined modules."""


def linear(*paths: str) -> Matrix:
    return Matrix(paths)


@dataclass(frozen=True)
class BlockMap:
    attention_norm: str
    qkv: Matrix
    """All query heads, then all key heads, then all value heads."""
    attention_out: Matrix
    mlp_norm: str
    up: Matrix
    """If gated: the gate, then what it multiplies."""
    down: Matrix
    query_norm: str | None = None
    key_norm: str | None = None


@dataclass(frozen=True)
class ModelMap:
    architecture: Architecture
    output: str
    """The class in `transformers.modeling_outputs` that the forward returns."""
    words: str
    blocks: Sequence[BlockMap]
    positions: str | None = None
    types: str | None = None
    """May be `words` itself, which is then read only if token types are given."""
    embedding_norm: str | None = None
    final_norm: str | None = None
    project_in: Matrix | None = None
    project_out: Matrix | None = None
    frequencies: Callable[[int], tuple[NDArray[np.float32], float]] | None = None
    """RoPE's angles per position and its factor, for a sequence length."""
    body: str = ""
    """The module whose forward is replaced, if not the base model itself."""


_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
    "relu2": "relu2",
    "linear": "none",
}


def activation(config: Any, field: str) -> Activation:
    name = getattr(config, field)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise UnsupportedModel(f"{field}={name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require(config: Any, **expected: Any) -> None:
    """Refuses a config in which one of these fields is present with another value."""
    for field, value in expected.items():
        if (found := getattr(config, field, value)) != value:
            raise UnsupportedModel(f"{field}={found!r} is not supported for {config.model_type}, only {value!r}")
