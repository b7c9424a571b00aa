"""The ranks that share a model. No other module touches torch.distributed."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..config import InferenceConfig


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None

    def all_reduce(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives every rank the first rank's values."""
        if self.size > 1:
            dist.broadcast(tensor, group_src=0, group=self.group)


def join(config: InferenceConfig) -> Ranks:
    if config.mp_size == 1:
        return Ranks()
    if not dist.is_initialized() or dist.get_world_size(config.tp_group) != config.mp_size:
        raise ValueError(f"mp_size={config.mp_size} needs a process group of that size")
    return Ranks(dist.get_rank(config.tp_group), config.mp_size, config.tp_group)
