"""The entry points of a 16-bit model whose torch modules run in fp32.

Most CPUs run torch's 16-bit convolutions, attention and small products many times slower than fp32 ones, and our
kernels take fp32 activations. So on a CPU the linear tier computes in fp32. These methods widen the caller's inputs,
and return outputs in the model's own dtype.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from ..traits import is_plain_module
from .replacement import InstanceMethod

_running: ContextVar[object | None] = ContextVar("running_model", default=None)
_NARROW = torch.float16, torch.bfloat16
_FP32_FIELDS_OF_GENERATE = ("scores", "logits", "sequences_scores", "token_timestamps")
_INTERMEDIATE_FIELDS = ("hidden_states", "attentions")
_MODEL_WIDENS_LOGITS = re.compile(r"^ {8}logits = .*\.float\(\)$|logits = logits\.float\(\) /", re.MULTILINE)
_HEAD_WIDENS_LOGITS = re.compile(r"logits = .*(\.float\(\)|float32)")


def install(model: Any, dtype: torch.dtype, fused: Collection[str], fp32_modules: Collection[nn.Module]) -> None:
    """Wrap the public methods of the models that are not at the `fused` paths, and direct calls to the other modules.

    `fp32_modules` are those whose weights transformers keeps in fp32."""
    owner, inside_fused = object(), tuple(f"{path}." for path in fused)
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) or module is model:
            _IgnoreCast(module, "_apply", dtype).install()
        if isinstance(module, PreTrainedModel) and not f"{path}.".startswith(inside_fused):
            fp32_logits = ("logits",) if _has_fp32_logits(module, fp32_modules) else ()
            for name in _entry_points(module):
                fp32_fields = _FP32_FIELDS_OF_GENERATE if name == "generate" else fp32_logits
                _Boundary(module, name, dtype, owner, fp32_fields).install()
        elif _holds_tensors(module):  # Its `forward` is left alone, since fusing looks for its own there.
            _Boundary(module, "_call_impl", dtype, owner).install()
            for name in _public_methods(module, with_forward=module is model) if is_plain_module(model) else ():
                _Boundary(module, name, dtype, owner).install()


def _holds_tensors(module: nn.Module) -> bool:
    """Tell whether the module has parameters or buffers. Modules without any keep their input's dtype, and some of
    them, such as `transformers.activations.gelu`, are shared by every model."""
    return next(chain(module.parameters(), module.buffers()), None) is not None


def _entry_points(model: Any) -> Iterator[str]:
    """Yield `forward`, `generate`, and the model's own public methods that take tensors, like `get_image_features`."""
    own_classes = [cls for cls in type(model).__mro__ if cls not in (*PreTrainedModel.__mro__, GenerationMixin)]
    names = {
        name
        for cls in own_classes
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and "Tensor" in str(inspect.signature(method))
        if not name.startswith(("_", "prepare_inputs"))
    }
    yield from sorted(names | {"forward"} | ({"generate"} if hasattr(model, "generate") else set()))


def _public_methods(module: nn.Module, with_forward: bool) -> list[str]:
    """Return the methods that a plain module adds to torch's, such as `forward_features` or `decode`. They may have no
    annotations, so all count as entry points."""
    own_classes = [cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.")]
    names = {
        name for cls in own_classes for name in vars(cls) if not (name.startswith("_") or hasattr(nn.Module, name))
    }
    names |= {"forward"} if with_forward else set()
    methods = (name for name in sorted(names) if inspect.isfunction(inspect.getattr_static(type(module), name)))
    return [name for name in methods if callable(getattr(module, name))]


class _Wrapper(InstanceMethod):
    def __init__(self, module: Any, method: str, dtype: torch.dtype) -> None:
        super().__init__(module, method)
        self._dtype = dtype
        self._patched = vars(module).get(method)
        """The method that was already patched onto the instance, if any."""


class _IgnoreCast(_Wrapper):
    """Replaces `nn.Module._apply`, so that a cast to the dtype that the model counts as having changes nothing."""

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        sample = fn(torch.empty(0, dtype=torch.float32, device="cpu"))
        if sample.dtype == self._dtype and sample.device.type == "cpu":
            return self.module
        return (self._patched or self.stock)(fn, recurse)


class _Boundary(_Wrapper):
    """Widens a method's inputs and narrows its outputs. Only the outermost call converts, so the model's calls to its
    own parts stay in fp32."""

    def __init__(
        self, module: Any, method: str, dtype: torch.dtype, owner: object, fp32_fields: Collection[str] = ()
    ) -> None:
        """All the boundaries of one model have the same `owner`."""
        super().__init__(module, method, dtype)
        self._owner, self._fp32_fields = owner, fp32_fields

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        method = self._patched or self.stock
        if _running.get() is self._owner:
            return method(*args, **kwargs)
        inputs = _WidenedInputs()
        args, kwargs = inputs.widen((args, kwargs))
        token = _running.set(self._owner)
        try:
            output = method(*args, **kwargs)
        finally:
            _running.reset(token)
        inputs.write_back()
        if not isinstance(output, ModelOutput):
            return tree_map_only(Tensor, self._narrow, output)
        for name in output.keys() - self._fp32_fields:
            narrow = partial(self._narrow, is_intermediate=name.endswith(_INTERMEDIATE_FIELDS))
            output[name] = tree_map_only(Tensor, narrow, output[name])
        return output

    def _narrow(self, x: Tensor, is_intermediate: bool = False) -> Tensor:
        if is_intermediate and x.requires_grad:  # No gradient of the logits would reach a copy.
            return x
        return x.to(self._dtype) if x.dtype is torch.float32 and x.dim() else x  # transformers keeps a loss in fp32.


class _WidenedInputs:
    """Widens the 16-bit tensors among a call's arguments. A model may change an argument, such as a list or a tensor
    that it uses as a cache, so its changes to the copies are passed on to the originals."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        """Each original and its copy, by the original's id."""
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        """Each original list or dict, its copy, and what the copy held before the call."""

    def widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _NARROW:
                return value
            if id(value) not in self._tensors:
                needs_grad = torch.is_grad_enabled()
                with torch.inference_mode(False), torch.set_grad_enabled(needs_grad):
                    self._tensors[id(value)] = value, value.float()  # An inference tensor would count no changes.
            return self._tensors[id(value)][1]
        if not any(isinstance(leaf, Tensor) and leaf.dtype in _NARROW for leaf in tree_leaves(value)):
            return value
        copy = tree_map(self.widen, value, is_leaf=lambda inner: inner is not value)
        if isinstance(value, list | dict):
            self._containers.append((value, copy, _contents(copy)))
        return copy

    def write_back(self) -> None:
        for tensor, copy in self._tensors.values():
            if copy._version:
                tensor.copy_(copy)
        originals = {id(copy): original for original, copy, *_ in (*self._tensors.values(), *self._containers)}
        for container, copy, before in self._containers:
            if list(map(id, _contents(copy))) == list(map(id, before)):
                continue
            if isinstance(container, list):
                container[:] = [originals.get(id(item), item) for item in copy]
            else:
                container.clear()
                container.update({key: originals.get(id(item), item) for key, item in copy.items()})


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has_fp32_logits(model: Any, fp32_modules: Collection[nn.Module]) -> bool:
    """Tell whether the model returns fp32 logits in every dtype, as Mamba does."""
    head = model.get_output_embeddings()
    return head in fp32_modules or _forward_has(model, _MODEL_WIDENS_LOGITS) or _forward_has(head, _HEAD_WIDENS_LOGITS)


def _forward_has(module: Any, pattern: re.Pattern[str]) -> bool:
    with suppress(AttributeError, OSError, TypeError):  # It has no source, or is no module.
        return bool(pattern.search(inspect.getsource(type(module).forward)))
    return False
