"""Streams an ordinary checkpoint. transformers resolves its names and maps its files, which takes no memory; the
conversion then reads each tensor a piece at a time, and unmaps the pages (system/resident.py)."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from transformers.utils import SAFE_WEIGHTS_NAME

from ... import families, terminal
from ...config import InferenceConfig
from ...families.family import Family, UnsupportedModel
from ...spec import StackSpec
from ...weights.entries import Entry
from ...weights.joined import LazyJoinMode
from ...weights.source import TensorSource
from ..conversion.casting import kept_in_fp32
from ..conversion.mtp_head import read_mtp_head
from ..conversion.origin import Origin
from ..conversion.source import read_model
from ..skeleton import building
from .location import Location
from .pretrained import LoadingOrigin, Pretrained, no_loading_bar
from .shards import open_shard, shard_names
from .tokenizer import open_tokenizer

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_QUANTIZED_SUFFIXES = ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv"
"""transformers would ignore tensors with these names, and leave their layers random or unscaled."""


class StockCheckpoint(Pretrained):
    allows_pickles = False
    """Whether .bin files are accepted. They are loaded as transformers loads them, which may take their full size."""
    allows_missing = True
    """Whether weights that the files lack may be random, with transformers' warning."""

    def __init__(self, location: Location, config: Any) -> None:
        super().__init__(location.name, config, named_dtype(config) or torch.float32)
        self._location = location

    def origin(self, requested: InferenceConfig) -> Origin:
        """Return the model with its files mapped. It counts as loaded in the requested dtype if that is a floating one,
        and else in the config's. A cast while loading would hold the whole model, so each piece is cast as it is
        read."""
        floating = requested.dtype if requested.dtype is not None and requested.dtype.is_floating_point else None
        dtype = floating or named_dtype(self.config)
        stored = self._stored_dtypes()
        with LazyJoinMode():
            model = self.stock_model(next(iter(stored)) if len(stored) == 1 else dtype)
        dtype = dtype or model.dtype
        skeleton = cache(lambda: self.new_skeleton(dtype))
        if model.dtype != dtype:
            _restore_buffers(model, skeleton())
        return StreamedOrigin(model, dtype, skeleton, self._location)

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        options = {"dtype": dtype or "auto", "use_safetensors": None if self.allows_pickles else True}
        with building(), no_loading_bar():
            model, loading_info = self.model_class.from_pretrained(
                self.name,
                config=self.config,
                trust_remote_code=False,
                output_loading_info=True,
                **options | self._location.options | {"force_download": False},  # The files have just been fetched.
            )
        # Only training reads wav2vec2's embedding for masked frames, and many checkpoints leave it out.
        optional = "pooler", "masked_spec_embed"
        missing = sorted(key for key in loading_info["missing_keys"] if not any(name in key for name in optional))
        if missing and not self.allows_missing:
            raise ValueError(f"{self.name} lacks {len(missing)} weights of {type(model).__name__}: {missing[:3]}")
        return model

    def _stored_dtypes(self) -> set[torch.dtype]:
        """Return the dtypes of the checkpoint's floating-point tensors. This downloads the files."""
        names, dtypes = shard_names(self._location), set()
        if not names and not self.allows_pickles:
            raise FileNotFoundError(
                f"Found no {SAFE_WEIGHTS_NAME} of {self.name}, whole or in shards. If it has only .bin files, which "
                "are pickles, load it with transformers and call init_inference."
            )
        for name in names:
            with open_shard(self._location, name) as file:
                keys = file.keys()
                dtypes |= {file.get_slice(key).get_dtype() for key in keys}
            if found := next((key for key in keys if key.endswith(_QUANTIZED_SUFFIXES)), None):
                raise UnsupportedModel(f"{self.name} is quantized (it has {found}), but has no quantization_config")
        return {dtype for name, dtype in _FLOATS.items() if name in dtypes}


def named_dtype(config: Any) -> torch.dtype | None:
    """Return the dtype that a config names. Some multimodal checkpoints name it only for their text model."""
    return config.dtype or config.get_text_config().dtype


class StreamedOrigin(LoadingOrigin):
    def __init__(self, model: Any, dtype: torch.dtype, skeleton: Callable[[], Any], location: Location) -> None:
        """`skeleton` returns the model's skeleton in `dtype`, since some of a family's constants are rounded to it."""
        super().__init__(model)
        self.dtype, self._skeleton, self._location = dtype, skeleton, location

    def family(self) -> Family:
        families.check_known(self.model.config)
        return families.describe(self._skeleton().base_model)

    def inside(self, known: Iterable[str]) -> dict[str, Origin]:
        def origin(path: str) -> Origin:
            return self._inner(path, lambda: self._skeleton().get_submodule(path))

        return {path: origin(path) for path in known}

    def _inner(self, path: str, skeleton: Callable[[], Any]) -> "StreamedOrigin":
        return StreamedOrigin(self.model.get_submodule(path), self.dtype, skeleton, self._location)

    def weights(self, entries: Sequence[Entry]) -> TensorSource:
        """What transformers keeps in fp32 is not cast. Routers' biases differ by less than a step of bf16."""
        in_fp32 = kept_in_fp32(self.model, self.dtype)
        small = (entry for entry in entries if entry.kind in ("router", "vector"))
        kept = [entry for entry in small if in_fp32.search(f"{entry.ref.paths[0]}.{entry.ref.parameter}")]
        cast, exact = super().weights(entries), read_model(self.model, kept)
        return TensorSource({**cast.matrices, **exact.matrices}, {**cast.tensors, **exact.tensors})

    def mtp_weights(self, stack: StackSpec, entries: list[Entry]) -> TensorSource | None:
        return read_mtp_head(self.model, stack, entries, self.dtype, self._location.find)

    def tokenizer(self) -> Any:
        return open_tokenizer(self._location)

    def read(self, values: torch.Tensor) -> torch.Tensor:
        return super().read(values).to(self.dtype if values.is_floating_point() else values.dtype)

    def progress_bar(self, label: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
        return terminal.progress_bar(label, total)


def _restore_buffers(model: Any, skeleton: Any) -> None:
    """Take the buffers that transformers computes, such as Gemma's embedding scale, from the fp32 `skeleton`.

    `model` has the dtype of the files, and so they were rounded to that one and not to the one that the user chose.
    """
    for path, module in model.named_modules():
        for name in module._non_persistent_buffers_set:
            if (rounded := module._buffers.get(name)) is not None and rounded.dtype in (torch.float16, torch.bfloat16):
                module._buffers[name] = skeleton.get_submodule(path).get_buffer(name)
