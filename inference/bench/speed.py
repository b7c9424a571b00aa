"""Times `generate` from outside, token by token, and counts the weight bytes that a token costs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..families import multimodal
from ..layers.moe import Moe
from ..weights.packed import MixedWeight
from ..weights.quantized import SPLIT_INT8
from . import timer

TIMING_CONFIG: dict[str, Any] = {"speculate": False, "prefix_cache_mb": 0}
"""Config overrides for timing. Speculative decoding would inflate the speed of a model that repeats itself, and prefix
caching that of a repeated prompt."""


@dataclass(frozen=True)
class Generation:
    tokens: torch.Tensor
    """The generated tokens, `[rows, steps]`."""
    first: float
    """Seconds to the first token, which is the prefill time."""
    step: float | None
    """Mean seconds from one token to the next; None if there was only one."""
    total: float
    passes: int
    """Forward passes after the first token. With speculative decoding there are fewer passes than tokens."""


class _TimingStreamer:
    """A streamer that records when it gets the prompt, and then each step's tokens once they reach the host."""

    def __init__(self, inner: Any) -> None:
        self.times: list[float] = []
        self._inner = inner

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(timer.now())
        if self._inner is not None:
            self._inner.put(tokens)

    def end(self) -> None:
        if self._inner is not None:
            self._inner.end()


def timed_generate(model: Any, ids: torch.Tensor, new_tokens: int, streamer: Any = None, **options: Any) -> Generation:
    """Time `generate` on `ids`, `[rows, length]` with no padding. It is greedy unless `options` say otherwise."""
    ids, clock = ids.to(model.device), _TimingStreamer(streamer)
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    options = greedy | {"attention_mask": torch.ones_like(ids)} | options
    steps, start = _decode_steps(model), timer.now()
    sequences = model.generate(ids, max_new_tokens=new_tokens, streamer=clock, return_dict_in_generate=False, **options)
    total = timer.now() - start
    _, first, *later = clock.times
    step = (later[-1] - first) / len(later) if later else None
    passes = _decode_steps(model) - steps or 1 + len(later)
    return Generation(sequences[:, ids.shape[1] :], first - start, step, total, passes - 1)


def _decode_steps(model: Any) -> int:
    return sum(runner.decode_steps for runner in getattr(model, "_runners", ()))


def streamed_bytes(model: Any, screened: bool = False) -> int:
    """Return the bytes of weights that this rank reads for one token.

    Embedding tables that are only looked up, and experts that the token is not routed to, do not count. A `screened`
    step is a greedy step of one or two rows, which reads only half of a split LM head.
    """
    runner = getattr(model, "_runner", None)
    if runner is None or model._linear:
        timed_module = model if model.can_generate() else model.base_model  # An encoder is timed without its head.
        return round(sum(_stored_bytes(weight) * share for weight, share in streamed_parameters(timed_module)))
    ours = runner.model
    tables = [ours.positions, ours.types, None if ours.embed_tokens is ours.head else ours.embed_tokens]
    total = ours.store.nbytes - sum(table.nbytes for table in tables if table is not None)
    if screened and ours.head is not None and ours.head.format is SPLIT_INT8 and ours.head.layout.panels:
        total -= ours.head.data.nbytes // 2
    for moe in (sublayer.op for sublayer in ours.sublayers if isinstance(sublayer.op, Moe)):
        total -= (moe.up.weight.nbytes + moe.down.weight.nbytes) * (1 - moe.spec.active / moe.spec.experts)
    return round(total)


def weight_size(engine: Any) -> float | None:
    """Return the average bytes per weight of a fused model's matrices, or None if the model is not fused."""
    if engine.coverage != "fused":
        return None
    matrices = {id(matrix): matrix for matrix in engine._runner.model.store.matrices.values()}.values()
    return sum(matrix.nbytes for matrix in matrices) / sum(math.prod(matrix.shape) for matrix in matrices)


def streamed_parameters(model: Any) -> list[tuple[torch.Tensor, float]]:
    """Return each parameter outside the embedding tables and towers, with the fraction of it that one token reads."""
    active = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    in_towers = {module for tower in multimodal.towers(model).values() for module in tower.modules()}
    modules = [module for module in model.modules() if not (isinstance(module, nn.Embedding) or module in in_towers)]
    return [
        (weight, active / len(weight) if active and weight.dim() == 3 and "Experts" in type(module).__name__ else 1.0)
        for module in modules
        for weight in module.parameters(recurse=False)
    ]


def _stored_bytes(weight: Any) -> int:
    operand = getattr(weight, "operand", None)
    if operand is None:
        return weight.nbytes
    packed = operand.matrices[0].weight
    if isinstance(packed, MixedWeight):  # The modules that it stacks are counted together.
        return weight.numel() * packed.nbytes // math.prod(packed.shape)
    return weight.numel() // packed.inputs * packed.format.row_size(packed.inputs) * packed.data.itemsize
