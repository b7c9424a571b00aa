"""`Features`: the inputs of tokens that an id and a position cannot describe, such as those of an image."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Features:
    """Each tensor has a row for each token. Where one is None, the tokens get what text would."""

    embeddings: torch.Tensor | None = None
    """They take the place of the token embeddings. The tokens' ids must then be negative."""
    layer_inputs: torch.Tensor | None = None
    """They take the place of the scaled rows of the per-layer embedding table."""
    deepstack: torch.Tensor | None = None
    """`[tokens, layers, width]`: added to the outputs of the first layers, as in Qwen3-VL."""
    cos_sin: torch.Tensor | None = None
    """The cosines and then the sines of the stack's one rotary embedding."""

    def __getitem__(self, rows: slice | torch.Tensor) -> "Features":
        return Features(*(None if values is None else values[rows] for values in vars(self).values()))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (values for values in vars(self).values() if values is not None)

    def clone(self) -> "Features":
        return Features(*(None if values is None else values.clone() for values in vars(self).values()))
