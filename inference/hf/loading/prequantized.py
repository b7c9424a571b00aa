"""Streams a checkpoint that transformers cannot leave in its files: a GGUF file, or quantized safetensors.

A subclass reads the files. transformers then builds the model around lazy tensors, so that names, ties and buffers are
as in any model that it loads.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cached import cached_property
from ...config import DTYPE_NAMES, InferenceConfig
from ...spec import StackSpec
from ...system.resident import MappedPages
from ...weights import regrouping
from ...weights.entries import Entry
from ...weights.formats import FP16, WeightFormat
from ...weights.groupwise import GROUPWISE
from ...weights.joined import Joined, LazyJoinMode
from ...weights.layout import row_chunks
from ...weights.lazy import LazyMatrix
from ...weights.precision import BY_DTYPE
from ...weights.source import TensorSource
from ..conversion.mtp_head import mtp_head_among
from ..conversion.origin import Origin
from ..conversion.source import read_model
from ..skeleton import building
from .location import Location
from .pretrained import Pretrained, no_loading_bar
from .stream import StreamedOrigin


class FileWeights(NamedTuple):
    state: dict[str, Tensor]
    """The weights, under names that transformers loads. A matrix that is not a plain view of the file is a
    `LazyMatrix`, and experts that the file stacks are a `Joined` of those."""
    mapped: Sequence[Tensor]
    """Contiguous views of the files' private mappings. Their pages are released as the weights are read."""


class PrequantizedCheckpoint(Pretrained):
    def __init__(self, location: Location, name: str, config: Any, dtype: torch.dtype) -> None:
        """`config` describes the dequantized model, so it has no `quantization_config`."""
        super().__init__(name, config, dtype)
        self._location = location

    def read_weights(self, dtype: torch.dtype) -> FileWeights:
        """Fetch, map and check the files. The lazy tensors have `dtype`."""
        raise NotImplementedError

    def generation_config(self) -> Any:
        """Return the checkpoint's `GenerationConfig`, or None if the model's config decides it."""
        return None

    def settings(self, requested: InferenceConfig) -> InferenceConfig:
        if self.quantization is not None and requested.dtype is None and requested.calibrate:
            raise ValueError(f"{self.name} is already quantized ({self.quantization}): leave calibrate out")
        if self.quantization is not None and requested.dtype is not None and not requested.dtype.is_floating_point:
            warnings.warn(
                f"{self.name} is already quantized ({self.quantization}), so dtype={DTYPE_NAMES[requested.dtype]!r} "
                "rounds its weights twice. Leave dtype out to keep them, or quantize the original checkpoint.",
                stacklevel=3,
            )
        return super().settings(requested)

    def origin(self, requested: InferenceConfig) -> Origin:
        dtype = requested.dtype if requested.dtype is not None and requested.dtype.is_floating_point else self.dtype
        if not requested.replace_with_kernel_inject and requested.mp_size == 1:
            return Origin(self.stock_model(dtype))
        weights = self.read_weights(dtype)
        with LazyJoinMode():
            model = self._model(dict(weights.state), dtype)
        origin = _FileOrigin(model, dtype, cache(lambda: self.new_skeleton(dtype)), self._location)
        origin.state, origin.mapped = weights
        if self.quantization is not None and requested.dtype is None:
            origin.weights_format, origin.calibrates = GROUPWISE, False
        return origin

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        dtype = dtype or self.dtype
        state = self.read_weights(dtype).state.items()
        lazy_types = LazyMatrix, Joined
        return self._model({name: x.materialize() if isinstance(x, lazy_types) else x for name, x in state}, dtype)

    def _model(self, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
        with building(), no_loading_bar():
            model, loading_info = self._load_state(state, dtype)
        if mismatched := sorted(loading_info["mismatched_keys"]):
            name, found, wanted = mismatched[0]
            raise ValueError(f"{name} of {self.name} has the shape {list(found)}, but its config needs {list(wanted)}")
        if missing := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise ValueError(f"{self.name} lacks {len(missing)} weights of {type(model).__name__}: {missing[:3]}")
        if model.can_generate() and (generation_config := self.generation_config()) is not None:
            model.generation_config = generation_config
        model.name_or_path = model.config.name_or_path = self.name
        return model


class _FileOrigin(StreamedOrigin):
    state: Mapping[str, Tensor] = {}
    mapped: Sequence[Tensor] = ()

    def existing_format(self, entry: Entry) -> WeightFormat | None:
        if self.weights_format is None:
            return None
        matrix = read_model(self.model, [entry], self.read).matrices[entry.name]
        if regrouping.is_quantized(matrix):
            return GROUPWISE
        # A GGUF model counts as fp32, but the matrices that it leaves unquantized are often fp16.
        chunks = (matrix[rows] for rows in row_chunks(matrix.shape[0], matrix.shape[1], torch.device("cpu")))
        is_fp16 = self.dtype is torch.float32 and all(torch.equal(x, x.half().float()) for x in chunks)
        return FP16 if is_fp16 else BY_DTYPE[self.dtype]

    def mtp_weights(self, stack: StackSpec, entries: list[Entry]) -> TensorSource | None:
        return mtp_head_among(self.model, stack, entries, self.state, self.state.__getitem__, self.read)

    def _inner(self, path: str, skeleton: Callable[[], Any]) -> StreamedOrigin:
        inner = _FileOrigin(self.model.get_submodule(path), self.dtype, skeleton, self._location)
        inner.mapped, inner.weights_format, inner.calibrates = self.mapped, self.weights_format, self.calibrates
        return inner

    @cached_property
    def _pages(self) -> MappedPages:
        return MappedPages(self.mapped)
