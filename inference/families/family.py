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


def interleaved_qkv(path: str, heads: int, head_size: int) -> Matrix:
    """One module that holds the first head's query, key and value, then the second head's, and so on."""
    rows = torch.arange(3 * heads * head_size, device="cpu").view(heads, 3, head_size)
    return Matrix((path,), order=rows.transpose(0, 1).flatten())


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
class Tokens:
    """What a forward was given: `length` tokens a row after `past` cached ones, and a 2-D mask if any."""

    length: int
    past: int
    ids: torch.Tensor | None
    mask: torch.Tensor | None
    positions: torch.Tensor | None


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
    frequencies_switch: int | None = None
    """The longest sequence with the first set of frequencies, if a longer one has another."""
    body: str = ""
    """The module whose forward is replaced, if not the base model itself."""
    place: Callable[[Tokens], torch.Tensor | None] | None = None
    """Each token's row of the position table, where that is not `position_ids` or a count from 0."""
    packs: bool = True
    """Whether a restart of `position_ids` begins another sequence."""
    always_causal: bool = False
    """The triangle and the windows hold whatever the mask and `is_causal` say."""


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
