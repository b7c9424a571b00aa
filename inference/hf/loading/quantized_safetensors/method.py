"""What the quantization methods share: their interface, and the checkpoint's tensors while they are being read."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ....families.family import UnsupportedModel
from ....weights.joined import Joined
from ....weights.lazy import LazyMatrix
from ....weights.prequantized import QuantizedMatrix
from .matrices import FP8_DTYPES

Settings = dict[str, Any]
"""A checkpoint's `quantization_config`."""
FLOATS = torch.float32, torch.float16, torch.bfloat16
_ACTIVATION_SUFFIXES = (
    *(f"{kind}_{term}" for kind in ("input", "output", "q", "k", "v") for term in ("scale", "zero_point")),
    *("input_global_scale", "input_scale_ub", "activation_scale", "qscale_act", "kv_scale", "prob_scale"),
)


class Tensors:
    """A checkpoint's tensors by name. A method takes those of each quantized weight, and puts a lazy one back."""

    def __init__(self, source: str, mapped: dict[str, Tensor], skeleton: Any, dtype: torch.dtype) -> None:
        self._source, self._skeleton, self._dtype = source, skeleton, dtype
        self._known_leaves = {_leaf(name) for name in skeleton.state_dict()} | {"bias"}
        self._left = {name: tensor for name, tensor in mapped.items() if not self._scales_activations(name)}
        self._lazy: dict[str, Tensor] = {}
        self._conv1d = {name for name, module in skeleton.base_model.named_modules() if isinstance(module, Conv1D)}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def prefixes(self, suffix: str = "", dtypes: Collection[torch.dtype] | None = None) -> list[str]:
        """Return what precedes `suffix` in the names of the tensors that are left and have one of these dtypes."""
        found = (name for name, tensor in self._left.items() if dtypes is None or tensor.dtype in dtypes)
        return [name.removesuffix(suffix) for name in found if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[torch.dtype] | None, *shape: int | None) -> Tensor:
        """Remove a tensor, and check its dtype and, if given, its shape. None stands for any dtype or any size."""
        if (tensor := self._left.pop(name, None)) is None:
            raise ValueError(f"{name} is missing")
        if dtypes is not None and tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        fits = len(shape) == tensor.dim() and all(
            want in (None, size) for want, size in zip(shape, tensor.shape, strict=True)
        )
        if not tensor.numel() or (shape and not fits):
            needed = ", ".join("any" if size is None else str(size) for size in shape) or "one with elements"
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not [{needed}]")
        return tensor

    def put(self, name: str, matrix: QuantizedMatrix) -> None:
        """Add a matrix that has the orientation of its parameter."""
        self._lazy[name] = LazyMatrix(matrix, self._dtype)

    def put_layer(self, module: str, matrix: QuantizedMatrix) -> None:
        """Add a layer's `[outputs, inputs]` matrix. The parameter of GPT-2's `Conv1D` is its transpose."""
        transposed = module.removeprefix(f"{self._skeleton.base_model_prefix}.") in self._conv1d
        self._lazy[f"{module}.weight"] = LazyMatrix(matrix, self._dtype, transposed)

    def put_experts(self, name: str, matrices: Sequence[QuantizedMatrix], transposed: bool = False) -> None:
        self._lazy[name] = Joined([[LazyMatrix(matrix, self._dtype)] for matrix in matrices], transposed)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Name the weight and the checkpoint in any error."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Cannot read {name} of {self._source}: {error}") from error

    def state(self) -> dict[str, Tensor]:
        """Return the model's weights. Whatever is left of a quantized weight is refused, since transformers would take
        codes for numbers, and would ignore a tensor that changes the layer's result."""
        tables = {tuple(module.weight.shape) for module in self._skeleton.modules() if isinstance(module, nn.Embedding)}
        self._drop_stray_biases()
        state = dict(self._lazy)
        for name, tensor in self._left.items():
            module, _, leaf = name.rpartition(".")
            holds_codes = tensor.dtype in FP8_DTYPES or (leaf.endswith("weight") and not tensor.is_floating_point())
            is_extra = leaf not in self._known_leaves and (
                leaf.startswith("weight_") or f"{module}.weight" in self._lazy
            )
            if holds_codes or is_extra or name in state:
                raise UnsupportedModel(
                    f"{self._source} has {name} ({tensor.dtype}), which its quantization method does not explain"
                )
            # transformers would cast an embedding or a head whole, and they are the largest weights.
            casts_table = tensor.dtype != self._dtype and tuple(tensor.shape) in tables
            state[name] = LazyMatrix(tensor, self._dtype) if casts_table else tensor
        return state

    def _drop_stray_biases(self) -> None:
        """AutoGPTQ saves a bias of zeros for each layer that has none. Any other would change the layer's result."""
        places, prefix = self._skeleton.state_dict(), self._skeleton.base_model_prefix
        rules = get_model_conversion_mapping(self._skeleton)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

        def has_place(name: str) -> bool:
            return name in places or rename_source_key(name, renamings, converters, prefix, places)[0] in places

        for module in self.prefixes(".bias"):
            bias = f"{module}.bias"
            if has_place(f"{module}.weight") and not has_place(bias) and self._left.pop(bias).any():
                raise UnsupportedModel(
                    f"{self._source} has {bias}, which is not zero, but its config's layer has no bias"
                )

    def _scales_activations(self, name: str) -> bool:
        """Tell whether a tensor only serves to quantize activations or the KV cache. Ours are finer, and need none."""
        return name.endswith(_ACTIVATION_SUFFIXES) and _leaf(name) not in self._known_leaves


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


class Method(ABC):
    """One `quant_method`. The constructor refuses the settings that we cannot follow, before any weight is fetched."""

    name: str
    default_dtype = torch.bfloat16
    """The model's dtype if its config names none."""
    file_names: Sequence[str] = ()
    """The names that the method's tools give to the weights' file, other than the usual one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @abstractmethod
    def read(self, tensors: Tensors) -> None:
        """Replace the tensors of each quantized weight. The tensors decide which weights those are, and their sizes."""


def first_setting(settings: Settings, *synonyms: str, default: str) -> str:
    """Return a text setting, which the tools spell in several ways, in lower case."""
    return str(next(filter(None, map(settings.get, synonyms)), default)).lower()


def group_sizes(settings: Settings) -> list[tuple[int, int]]:
    """Return the block sizes that GPTQ's or AWQ's settings name, for the model and for single modules."""
    overrides = [*(settings.get("dynamic") or {}).values(), *(settings.get("extra_config") or {}).values()]
    sizes = (
        part.get("group_size", part.get("q_group_size")) for part in (settings, *overrides) if isinstance(part, dict)
    )
    return [(1, size) for size in dict.fromkeys(sizes) if isinstance(size, int)]


def refuse_extras(settings: Settings) -> None:
    """Refuse what GPTQModel and auto-round can add to a layer besides its matrix."""
    for key in "rotation", "rotation_config", "spinquant_config", "adapter":
        if settings.get(key):
            raise UnsupportedModel(f"it needs further arithmetic at run time ({key})")
