"""Measures how large each input of each matrix is, so that quantization can spend its precision on the large ones."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from ...config import Batches
from ...families.family import UnsupportedModel
from .. import traits
from ..inputs import call, copied, from_batch
from ..patching.parameter import ReadOnlyError
from . import calibration_inputs, clone_model
from .fp32_model import Fp32Model

if TYPE_CHECKING:
    from .origin import Origin

_MIN_TOKENS = 256  # A few words alone can give a worse result than no calibration.
# This fraction of the median square is added to every input's mean square, since a short text misses the inputs that
# are rarely large.
_SMOOTHING = 0.5


class _ReachedHead(Exception):
    """Stops the forward at the LM head's input, since nothing after it is measured."""


class Calibration:
    def __init__(self, origin: "Origin", batches: Batches | None) -> None:
        """Run the model on `batches`. If there are none, or they are very small, also run a transformers model on
        synthetic inputs."""
        self.stock = Fp32Model(origin)
        self.calls: list[tuple[Any, dict[str, Any]]] = []
        """The calls that were measured: a model inside `stock`, and its keyword arguments."""
        self._head = getattr(traits.lm_head(origin.model), "weight", None)
        self._square_sums: dict[Tensor, tuple[Tensor, int]] = {}
        """For each parameter, the sum of each input's squares, and the count of rows."""
        self._token_mask: Tensor | None = None
        model, self.stock.hooks.observer = self.stock.module, self._observe
        prefer_sdpa(model)
        self._convolutions: set[Tensor] = set()
        hooks = list(self._observe_convolutions(origin.model))
        for index, batch in enumerate(batches.inputs if batches else ()):
            try:
                self._run(model, from_batch(batch, model))
            except MemoryError:
                raise
            except ReadOnlyError as error:
                raise UnsupportedModel(f"The forward of {type(model).__name__} writes to its own weights") from error
            except Exception as error:
                raise ValueError(
                    f"{type(model).__name__} does not take batch {index} of calibrate: {error!r}"
                ) from error
        if traits.is_plain_module(model):  # A matrix that only a few rows reached is better left without calibration.
            self._square_sums = {weight: sums for weight, sums in self._square_sums.items() if sums[1] >= _MIN_TOKENS}
        elif (
            max(
                (count for weight, (_, count) in self._square_sums.items() if weight not in self._convolutions),
                default=0,
            )
            < _MIN_TOKENS
        ):
            self._run_synthetic(model)
        for inner in self._unreached_models():
            self._run_synthetic(inner)
        self.reached_base_model = any(called in (model, traits.base_model(model)) for called, _ in self.calls)
        """Whether the base model ran. A task head may refuse inputs that it takes, as BART's classifier does."""
        self.stock.hooks.observer = None
        for hook in hooks:
            hook.remove()

    def input_sizes(self) -> dict[Tensor, Tensor]:
        """Return the root mean square of each input, for every parameter that finite inputs reached."""
        means = {
            weight: total / count for weight, (total, count) in self._square_sums.items() if total.isfinite().all()
        }
        for weight in self._convolutions & means.keys():  # Every tap reads the same channels.
            means[weight] = means[weight].repeat(weight.shape[2:].numel())
        return {weight: smoothed_sizes(mean).float().cpu() for weight, mean in means.items()}

    def _observe_convolutions(self, original: Any) -> Iterator[RemovableHandle]:
        """Measure the input channels of each convolution that a fused model might pack as a matrix."""
        for path, module in original.named_modules():
            is_matrix = type(module) is nn.Conv1d or (type(module) is nn.Conv2d and module.kernel_size == (1, 1))
            if is_matrix and module.groups == 1:
                self._convolutions.add(module.weight)
                hook = partial(self._observe_channels, module.weight)
                yield self.stock.module.get_submodule(path).register_forward_pre_hook(hook)

    def _observe_channels(self, weight: Tensor, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].dim() == weight.dim():
            self._observe(weight, args[0].movedim(1, -1))

    def _unreached_models(self) -> Iterator[Any]:
        """Yield the inner models that no input has reached so far, such as a vision tower after a run on text."""
        for module in list(self.stock.module.modules())[1:]:
            if isinstance(module, PreTrainedModel):
                weights = [self.stock.originals.get(parameter) for parameter in module.parameters()]
                if not any(weight in self._square_sums for weight in weights):
                    yield module

    def _run_synthetic(self, model: Any) -> None:
        before = dict(self._square_sums)
        for inputs in calibration_inputs.candidates(model):
            with suppress(Exception):  # Each model refuses an input in its own way.
                return self._run(model, inputs)
            self._square_sums = dict(before)

    def _run(self, model: Any, inputs: dict[str, Any]) -> None:
        if traits.is_plain_module(model):
            kwargs = inputs
        else:
            kwargs = clone_model.without_cache(model) | {name: _as_tensor(value) for name, value in inputs.items()}
        kwargs = copied(kwargs, self.stock.device, torch.float32)
        mask = kwargs.get("attention_mask")
        self._token_mask = mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None
        with self.stock.running("Calibrating"), suppress(_ReachedHead):
            call(model, kwargs)
        self.calls.append((model, kwargs))

    def _observe(self, weight: Tensor, x: Tensor) -> None:
        """Add the squares of a product's input to the sums. A sequence's first token counts like any other, since its
        huge activations are what most needs protecting."""
        rows = x.reshape(-1, x.shape[-1])
        if self._token_mask is not None and weight.dim() == 2 and len(rows) == self._token_mask.numel():
            rows = rows[self._token_mask.flatten()]
        if len(rows):
            squares, count = self._square_sums.get(weight, (0, 0))
            self._square_sums[weight] = rows.square().sum(0).double() + squares, count + len(rows)
        if weight is self._head:
            raise _ReachedHead


def smoothed_sizes(mean_squares: Tensor) -> Tensor:
    """Return the size to assume for each input, given its measured mean square."""
    return (mean_squares + mean_squares.median() * _SMOOTHING).sqrt()


def prefer_sdpa(model: Any) -> None:
    """Select SDPA wherever it is supported. It takes fp32 and little memory, and makes the result independent of how
    the model was loaded."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module._supports_sdpa and module._can_set_attn_implementation():
            module.config._attn_implementation_internal = "sdpa"


def _as_tensor(value: Any) -> Any:
    """Turn a list or an array of numbers into a tensor, as a tokenizer would have made it."""
    is_numbers = not isinstance(value, Tensor) and (isinstance(value, list) or hasattr(value, "__array__"))
    return torch.atleast_2d(torch.as_tensor(value)) if is_numbers else value
