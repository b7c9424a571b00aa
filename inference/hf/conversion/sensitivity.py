"""Chooses the matrices that an int4 model keeps in 8 bits, by the error that 4 bits would add to the model's output.

The stock model runs on the calibration inputs, and each linear layer is also computed in int4 on the same input. The
difference, weighted by the stock model's gradient, is to first order that layer's share of the output's error. So one
forward pass and one backward pass measure every layer.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from ...ops.plan.linear import LinearOp
from ...ops.plan.projection import Projection
from ...runtime.target import Target
from ...weights.packed import Packer
from ...weights.quantized import INT4
from .. import traits
from ..inputs import call
from . import calibration_inputs
from .calibration import Calibration
from .fp32_model import Fp32Model

ERROR_BUDGET = 0.004
"""The error that the 4-bit matrices together may add. For an encoder it is the relative squared error of the last
hidden states, and the cosine with stock falls by half as much. For a model that generates it is half of the KL
divergence of the next token."""


def applies_to(model: Any) -> bool:
    """Tell whether the model's sensitive matrices are kept in 8 bits. A decoder-only model generates at the speed of
    reading its weights, so all of its blocks stay in 4 bits."""
    return not traits.can_generate(model) or getattr(model.config, "is_encoder_decoder", False)


def choose(errors: Mapping[str, float], sizes: Mapping[str, int]) -> set[str]:
    """Return the matrices to keep in 8 bits. Those with the least error for their size use up the budget first."""
    kept, total = set(), 0.0
    for name in sorted(errors, key=lambda name: errors[name] / sizes[name]):
        if total + errors[name] <= ERROR_BUDGET:
            total += errors[name]
        else:
            kept.add(name)
    return kept


def measure(calibration: Calibration, input_sizes: Mapping[Tensor, Tensor], target: Target) -> dict[Tensor, float]:
    """Return the error that each parameter would add to the output if it alone were in int4."""
    samples: dict[Tensor, list[float]] = defaultdict(list)
    short_errors: dict[Tensor, float] = {}  # A text of a word or two depends on other matrices than a long one does.
    for model, inputs in calibration.calls:
        if applies_to(model):
            for weight, error in _Measurement(calibration.stock, input_sizes, target).run(model, inputs).items():
                samples[weight].append(error)
            if (
                not short_errors
                and not traits.is_plain_module(model)
                and (short := calibration_inputs.shortened(inputs))
            ):
                short_errors = _Measurement(calibration.stock, input_sizes, target).run(model, short)
    return {weight: max(statistics.fmean(errors), short_errors.get(weight, 0)) for weight, errors in samples.items()}


class _Measurement:
    """One forward and one backward pass."""

    def __init__(self, stock: Fp32Model, input_sizes: Mapping[Tensor, Tensor], target: Target) -> None:
        self._stock, self._input_sizes, self._target = stock, input_sizes, target
        self._errors: dict[Tensor, float] = defaultdict(float)

    def run(self, model: Any, inputs: dict[str, Any]) -> dict[Tensor, float]:
        layers = [
            module
            for module in traits.base_model(model).modules()
            if isinstance(module, nn.Linear | Conv1D) and module._parameters.get("weight") in self._stock.originals
            if module is not traits.lm_head(model)
        ]
        try:
            with ExitStack() as stack, self._stock.running("Measuring int4's error"), torch.enable_grad():
                stack.enter_context(_recomputing_blocks(model))
                for layer in layers:
                    stack.enter_context(layer.register_forward_hook(self._attach))
                _objective(model, inputs).backward()
        except MemoryError:
            raise
        except Exception:  # The model has no usable gradient, so every layer may be sensitive.
            return {self._stock.originals[layer.weight]: torch.inf for layer in layers}  # type: ignore[index]
        return {weight: error if error >= 0 else torch.inf for weight, error in self._errors.items()}  # Not NaN.

    def _attach(self, layer: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
        output = output if output.requires_grad else output.detach().requires_grad_()
        return _OnBackward.apply(output, args[0], partial(self._add_error, layer))

    def _add_error(self, layer: Any, x: Tensor, output: Tensor, gradient: Tensor) -> None:
        weight, device = self._stock.originals[layer.weight], self._target.device
        matrix = layer.weight.unpack().T if isinstance(layer, Conv1D) else layer.weight.unpack()
        packed = Packer.for_target(self._target).pack(matrix, INT4, input_sizes=self._input_sizes.get(weight))
        rounded = Projection(packed, LinearOp(self._target))(x.to(device), torch.float32).to(x.device)
        effects = (rounded if layer.bias is None else rounded.add_(layer.bias)).sub_(output).mul_(gradient)
        # Each output feature has independent rounding errors, but all the tokens of a sequence share the same ones.
        self._errors[weight] += float(torch.atleast_2d(effects).sum(-2).square().sum())


class _OnBackward(torch.autograd.Function):
    """Passes a layer's output on, and later calls `callback` with its input, its output and the gradient."""

    @staticmethod
    def forward(context: Any, output: Tensor, x: Tensor, callback: Callable[..., None]) -> Tensor:
        context.save_for_backward(x, output)
        context.callback = callback
        return output.clone()  # The model may change it in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        context.callback(*context.saved_tensors, gradient)
        return gradient, None, None


@contextmanager
def _recomputing_blocks(model: nn.Module) -> Iterator[None]:
    """Use gradient checkpointing, so that the activations of only one block are in memory at a time."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _objective(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Run the model, and return a random scalar whose squared change is, on average, the error to be measured."""
    if not traits.can_generate(model):
        return _random_projection(_base_model_output(model, inputs), inputs)
    # A decoder largely ignores a meaningless input, so the encoder's own error is counted too.
    output = call(model, inputs | {"return_dict": True})
    return _sampled_log_probability(output.logits) + _random_projection(output.get("encoder_last_hidden_state"), inputs)


class _BaseModelDone(Exception):
    """Carries the base model's output out of the forward, since the task head is not measured."""


def _base_model_output(model: Any, inputs: dict[str, Any]) -> Any:
    def stop(module: nn.Module, args: Any, output: Any) -> None:
        raise _BaseModelDone(output)

    try:
        with traits.base_model(model).register_forward_hook(stop):
            return call(model, inputs)
    except _BaseModelDone as done:
        return done.args[0]


def _sampled_log_probability(logits: Tensor) -> Tensor:
    """Return a scalar whose squared change is, on average, half of the mean KL divergence."""
    log_probabilities = logits.flatten(0, -2).log_softmax(-1)
    tokens = torch.multinomial(log_probabilities.detach().exp().cpu(), 1).to(logits.device)
    return log_probabilities.gather(1, tokens).sum() / (4 * len(tokens)) ** 0.5


def _random_projection(output: Any, inputs: dict[str, Any]) -> Tensor:
    """Return a scalar whose squared change is, on average, the relative squared error of the hidden states."""
    outputs = tree_leaves(getattr(output, "last_hidden_state", output))  # CLIP has an output for each tower.
    states = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad and x.dim() > 1]
    mask, total = inputs.get("attention_mask"), torch.zeros((), dtype=torch.float32, device="cpu")
    for x in states:
        x = x[mask.bool()] if isinstance(mask, Tensor) and mask.shape == x.shape[:-1] else x
        unit = x / x.detach().norm(dim=-1, keepdim=True).clamp(min=1e-12)
        directions = torch.randn(unit.shape, dtype=torch.float32, device="cpu").to(unit.device)
        total = total + (unit * directions).sum().cpu() / (len(states) * unit.shape[:-1].numel()) ** 0.5
    return total
