"""Times `generate` from outside, token by token, and counts the weight bytes that a token costs."""

import time
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Generation:
    tokens: torch.Tensor
    """The new ones, `[rows, steps]`."""
    first: float
    """Seconds until the first token, which is the prompt's cost."""
    step: float | None
    """Mean seconds from one token to the next; None if there was only one."""
    total: float


class _Clock:
    """A streamer. It is given the prompt, then each step's tokens once they have reached the host."""

    def __init__(self, inner: Any) -> None:
        self.times: list[float] = []
        self._inner = inner

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._inner is not None:
            self._inner.put(tokens)

    def end(self) -> None:
        if self._inner is not None:
            self._inner.end()


def timed_generate(model: Any, ids: torch.Tensor, new_tokens: int, streamer: Any = None, **options: Any) -> Generation:
    """Continues `ids`, `[rows, length]` with no padding; greedily unless `options` say otherwise."""
    ids, clock = ids.to(model.device), _Clock(streamer)
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    options = greedy | {"attention_mask": torch.ones_like(ids)} | options
    start = time.perf_counter()
    sequences = model.generate(ids, max_new_tokens=new_tokens, streamer=clock, return_dict_in_generate=False, **options)
    total = time.perf_counter() - start
    _, first, *later = clock.times
    step = (later[-1] - first) / len(later) if later else None
    return Generation(sequences[:, ids.shape[1] :], first - start, step, total)


def streamed_bytes(model: Any) -> int:
    """The weights that this rank reads in full for one step: all but the tables that are only looked up."""
    runner = getattr(model, "_runner", None)
    if runner is None:
        return sum(parameter.nbytes for parameter in streamed_parameters(model))
    ours = runner.model
    tables = [ours.positions, ours.types, None if ours.embed_tokens is ours.head else ours.embed_tokens]
    return ours.store.nbytes - sum(table.nbytes for table in tables if table is not None)


def streamed_parameters(model: torch.nn.Module) -> list[torch.Tensor]:
    others = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
    return [parameter for module in others for parameter in module.parameters(recurse=False)]
