"""How much of a model's error each of its matrices adds.

Each converted module gets the stock one's input, so its error is its own. That error is then weighed by the stock
model's gradient, which gives to second order what it does to the KL divergence or to the cosine. One pass serves all.
"""

import glob
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..weights.packed import PackedWeight
from .agreement import DecoderAgreement, EncoderAgreement

_MORE_BYTES = 0.2  # Of the matrices' size, which a suggestion may add.


def report(stock: Any, ours: Any, agreement: DecoderAgreement | EncoderAgreement) -> dict[str, Any]:
    errors = added_errors(stock, ours, agreement)
    suggestion = _suggest(stock, ours, errors)
    return {"module_errors": errors} | ({"suggestion": suggestion} if suggestion else {})


def added_errors(stock: Any, ours: Any, agreement: DecoderAgreement | EncoderAgreement) -> dict[str, float]:
    """By the name of each module that has a matrix, what it adds to the mean of the KL divergence, of one less the
    cosine, or of half a score's squared error."""
    sums: dict[str, float] = defaultdict(float)

    def weigh(name: str, error: Tensor, gradient: Tensor) -> None:
        effects = (error * gradient).sum(-1)
        # A decoder's tokens are as many samples. An encoder's errors add up in its pooled output.
        sums[name] += (effects.sum(-1) if agreement.pools and effects.dim() > 1 else effects).square().sum().item()

    def compare(name: str, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        with torch.no_grad():
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.to(ours.dtype) if x.is_floating_point() else x, (args, kwargs)
            )
            error = ours.get_submodule(name)(*args, **kwargs).float() - output
        output = output if output.requires_grad else output.detach().requires_grad_()
        output.register_hook(partial(weigh, name, error))
        return output.clone()  # The model may change it in place.

    samples, generator = 0, torch.Generator().manual_seed(0)
    with ExitStack() as hooks, torch.enable_grad():
        for name, module in _with_matrices(stock):
            sums[name] = 0.0
            hooks.enter_context(module.register_forward_hook(partial(compare, name), with_kwargs=True))
        for objective, count in agreement.probes(stock, generator):
            objective.backward(retain_graph=agreement.pools)
            samples += count
    return {name: total / samples / 2 for name, total in sums.items()}


def _suggest(stock: Any, ours: Any, errors: dict[str, float]) -> dict[str, Any] | None:
    """The quantized matrices that add the most error for the bytes that keeping them would cost."""
    members: dict[int, list[str]] = defaultdict(list)
    packed: dict[int, PackedWeight] = {}
    for name in errors:
        for weight in ours.get_submodule(name).parameters(recurse=False):
            if operand := getattr(weight, "operand", None):
                matrix = operand.matrices[0].weight
                packed[id(matrix)] = matrix
                members[id(matrix)].append(name)
    choices = []
    for key, matrix in packed.items():
        if matrix.format.quantized:
            weights = [each for name in members[key] for each in stock.get_submodule(name).parameters(recurse=False)]
            itemsize = 2 if all(torch.equal(each, each.bfloat16().float()) for each in weights) else 4
            cost = max(math.prod(matrix.shape) * itemsize - matrix.nbytes, 1)
            choices.append((sum(errors[name] for name in members[key]), cost, members[key][0]))
    size, total = sum(each.nbytes for each in packed.values()), sum(errors.values())
    kept, spent, saved = [], 0, 0.0
    for error, cost, name in sorted(choices, key=lambda each: -each[0] / each[1]):
        if name not in kept and spent + cost <= _MORE_BYTES * size and error / cost > total / size / 2:
            kept.append(name)
            spent, saved = spent + cost, saved + error
    if not kept:
        return None
    return {
        "keep_precision": [glob.escape(name) for name in kept],
        "more_bytes": spent,
        "error_left": 1 - saved / total,
    }


def _with_matrices(model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, module in model.named_modules():
        if any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
            yield name, module
