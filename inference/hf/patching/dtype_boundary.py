"""The entry points of a 16-bit model whose torch modules run in fp32.

Most CPUs run torch's 16-bit convolutions, attention and small products many times slower than fp32 ones, and our
kernels take fp32 activations. So on a CPU the linear tier computes in fp32. These methods widen the caller's inputs,
and return outputs in the model's own dtype.
"""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from .replacement import InstanceMethod

_running: ContextVar[object | None] = ContextVar("running_model", default=None)
_FP32_FIELDS_OF_GENERATE = ("scores", "logits", "sequences_scores", "token_timestamps")
_WIDENS_LOGITS = re.compile(r"^ {8}logits = .*\.float\(\)$", re.MULTILINE)


def install(model: Any, dtype: torch.dtype, fused: Collection[str]) -> None:
    """Wrap the public methods of `model` and of the models inside it, except those at the `fused` paths."""
    owner, inside_fused = object(), tuple(f"{path}." for path in fused)
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not f"{path}.".startswith(inside_fused):
            for name in _entry_points(module):
                _Boundary(module, name, dtype, owner).install()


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


class _Boundary(InstanceMethod):
    """Only the outermost call converts. The model's calls to its own parts stay in fp32."""

    def __init__(self, module: Any, method: str, dtype: torch.dtype, owner: object) -> None:
        """All the boundaries of one model have the same `owner`."""
        super().__init__(module, method)
        self._dtype, self._owner = dtype, owner
        self._patched = vars(module).get(method)
        """What the user had put in the method's place."""
        self._fp32_fields = _FP32_FIELDS_OF_GENERATE if method == "generate" else _fp32_fields(self.stock)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self._patched or self.stock
        if _running.get() is self._owner:
            return method(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, _widen, (args, kwargs))
        token = _running.set(self._owner)
        try:
            output = method(*args, **kwargs)
        finally:
            _running.reset(token)
        if not isinstance(output, ModelOutput):
            return tree_map_only(Tensor, self._narrow, output)
        for name in output.keys() - self._fp32_fields:
            output[name] = tree_map_only(Tensor, self._narrow, output[name])
        return output

    def _narrow(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if x.dtype is torch.float32 and x.dim() else x  # transformers keeps a loss in fp32.


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _fp32_fields(method: Any) -> tuple[str, ...]:
    """Some language models, such as Mamba, return fp32 logits in every dtype."""
    with suppress(OSError, TypeError):  # It has no source.
        if _WIDENS_LOGITS.search(inspect.getsource(method)):
            return ("logits",)
    return ()
