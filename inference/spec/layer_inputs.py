"""Per-layer embeddings: a small vector for each token and layer, and the op that reads it."""

from dataclasses import dataclass
from typing import ClassVar

from .mlp import MlpSpec
from .weights import NormSpec, Ref


@dataclass(frozen=True)
class LayerInputsSpec:
    """A layer's input is `scale * (norm(project(project_scale * embedding)) + table_scale * table[id])`.

    The outputs of `project` and the rows of `table` hold `width` values for each layer in turn."""

    width: int
    project: Ref
    project_scale: float
    norm: NormSpec
    table: str | None = None
    """The path of an embedding table, which is often the model's largest weight. It stays where it was loaded."""
    table_scale: float = 1.0
    scale: float = 1.0


@dataclass(frozen=True)
class LayerInputMlpSpec:
    """An MLP whose activations are multiplied by its layer's input: `down(activation(up(x)) * layer_input)`."""

    name: ClassVar[str] = "layer_input_mlp"
    state: ClassVar[None] = None

    mlp: MlpSpec
