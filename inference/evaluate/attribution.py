"""Attributes a model's error to its weight matrices.

Each converted module gets the stock module's input, so that no earlier error reaches it. Its error is then weighted by
the stock model's gradient, which gives its second-order effect on the KL divergence or on the cosine. One pass measures
every module.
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

_MAX_EXTRA_SIZE = 0.2  # The fraction by which a `keep_precision` suggestion may grow the matrices.


def report(stock: Any, ours: Any, agreement: DecoderAgreement | EncoderAgreement) -> dict[str, Any]:
    errors = added_errors(stock, ours, agreement)
    suggestion = _suggest(stock, ours, errors)
    return {"module_errors": errors} | ({"suggestion": suggestion} if suggestion else {})


def added_errors(stock: Any, ours: Any, agreement: DecoderAgreement | EncoderAgreement) -> dict[str, float]:
    """Return, by name, the error that each module with a matrix adds.
    The measure is the mean of the KL divergence, of 1 - cosine, or of half a score's squared error."""
    sums: dict[str, float] = defaultdict(float)

    def weigh(name: str, error: Tensor, gradient: Tensor) -> None:
        effects = (error * gradient).sum(-1)
        # Each token of a decoder is one sample. An encoder's errors add up in its pooled output.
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
        for name, module in _modules_with_matrices(stock):
            sums[name] = 0.0
            hooks.enter_context(module.register_forward_hook(partial(compare, name), with_kwargs=True))
        for objective, count in agreement.probes(stock, generator):
            objective.backward(retain_graph=agreement.pools)
            samples += count
    return {name: total / samples / 2 for name, total in sums.items()}


def _suggest(stock: Any, ours: Any, errors: dict[str, float]) -> dict[str, Any] | None:
    """Suggest `keep_precision`: the quantized matrices with the most error per byte that keeping them would cost."""
    module_names: dict[int, list[str]] = defaultdict(list)
    packed: dict[int, PackedWeight] = {}
    for name in errors:
        for weight in ours.get_submodule(name).parameters(recurse=False):
            if operand := getattr(weight, "operand", None):
                matrix = operand.matrices[0].weight
                packed[id(matrix)] = matrix
                module_names[id(matrix)].append(name)
    choices = []
    for key, matrix in packed.items():
        if matrix.format.quantized:
            weights = [
                weight for name in module_names[key] for weight in stock.get_submodule(name).parameters(recurse=False)
            ]
            itemsize = 2 if all(torch.equal(weight, weight.bfloat16().float()) for weight in weights) else 4
            cost = max(math.prod(matrix.shape) * itemsize - matrix.nbytes, 1)
            choices.append((sum(errors[name] for name in module_names[key]), cost, module_names[key][0]))
    total_bytes, total_error = sum(matrix.nbytes for matrix in packed.values()), sum(errors.values())
    kept, extra_bytes, removed_error = [], 0, 0.0
    for error, cost, name in sorted(choices, key=lambda choice: -choice[0] / choice[1]):
        if (
            name not in kept
            and extra_bytes + cost <= _MAX_EXTRA_SIZE * total_bytes
            and error / cost > total_error / total_bytes / 2
        ):
            kept.append(name)
            extra_bytes, removed_error = extra_bytes + cost, removed_error + error
    if not kept:
        return None
    return {
        "keep_precision": [glob.escape(name) for name in kept],
        "more_bytes": extra_bytes,
        "error_left": 1 - removed_error / total_error,
    }


def _modules_with_matrices(model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, module in model.named_modules():
        if any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
            yield name, module
