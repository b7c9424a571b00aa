"""Which heads, rows and columns belong to a rank, and the projection that sums the ranks' parts."""

from collections.abc import Sequence

import torch
from torch import nn

from ..config import InferenceConfig
from ..distributed.ranks import Ranks
from ..ops.plan.attention import Heads
from ..ops.plan.linear import LinearOp
from ..runtime.plan import submit_python
from ..runtime.step import Step
from .storage import Affine, Storage


def share(count: int, ranks: Ranks) -> range:
    """This rank's part of `range(count)`. Parts differ in size by one at most."""
    return range(count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size)


def share_heads(config: InferenceConfig, ranks: Ranks) -> tuple[range, range, Heads]:
    """This rank's query heads, and the KV heads that they read. Ranks that share a KV head each keep a copy."""
    group = config.heads // config.kv_heads
    queries = share(config.heads, ranks)
    kv = range(queries[0] // group, queries[-1] // group + 1)
    return queries, kv, Heads(len(queries), len(kv), config.head_size, group, queries[0] % group)


def take_rows(layer: Affine, parts: Sequence[tuple[int, int]]) -> Affine:
    """The rows in each `(start, stop)`, joined."""

    def take(values: torch.Tensor | None) -> torch.Tensor | None:
        if values is None or sum(stop - start for start, stop in parts) == len(values):
            return values
        return torch.cat([values[start:stop] for start, stop in parts])

    return Affine(take(layer.weight), take(layer.bias))


def check_shape(name: str, layer: Affine, outputs: int, inputs: int) -> None:
    if layer.weight is None or layer.weight.shape != (outputs, inputs):
        found = None if layer.weight is None else list(layer.weight.shape)
        raise ValueError(f"The {name} weight has shape {found}, but the config needs {[outputs, inputs]}")
    if layer.bias is not None and layer.bias.shape != (outputs,):
        raise ValueError(f"The {name} bias has shape {list(layer.bias.shape)}, but the config needs {[outputs]}")


class SummedProjection(nn.Module):
    """A linear layer split by its inputs. The first rank alone adds the bias and the residual; one all-reduce sums."""

    def __init__(self, storage: Storage, layer: Affine, start: int, stop: int) -> None:
        super().__init__()
        assert layer.weight is not None
        self.ranks = storage.ranks
        self.linear = LinearOp(storage.config)
        self.weight = storage.matrix(Affine(layer.weight[:, start:stop], None if self.ranks.rank else layer.bias))

    def forward(self, step: Step, x: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        self.linear(x, self.weight, out, step=step, residual=None if self.ranks.rank else residual)
        if self.ranks.size > 1:
            submit_python(lambda: self.ranks.all_reduce(out[: step.count]))
