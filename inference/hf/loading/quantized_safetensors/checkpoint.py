"""Finds a checkpoint's quantization method, and maps its files."""

import json
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from ....families.family import UnsupportedModel
from ..location import Location
from ..prequantized import FileWeights, PrequantizedCheckpoint
from ..shards import open_shard, shard_names
from ..stream import StockCheckpoint, named_dtype
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .method import Method, Settings, Tensors, first_setting
from .mxfp4 import Mxfp4

_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where early releases of AutoGPTQ and AutoAWQ kept their settings, which did not name the method."""


def _auto_round(settings: Settings) -> Method:
    """auto-round has its own algorithm, and the layouts of others."""
    packing = first_setting(settings, "packing_format", "backend", default="auto_round:auto_gptq")
    match packing.removeprefix("auto_round:"):
        case "auto_gptq" | "gptq":
            return Gptq(settings | {"checkpoint_format": "gptq"})
        case "auto_round" | "gptqmodel":
            return Gptq(settings | {"checkpoint_format": "gptq_v2"})
        case "auto_awq" | "awq":
            return Awq(settings | {"version": "gemm"})
    raise UnsupportedModel(f"its packing_format is {packing!r}, and only those of GPTQ and AWQ are supported")


_METHODS: dict[str, Callable[[Settings], Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": _auto_round,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
}


class QuantizedCheckpoint(PrequantizedCheckpoint):
    def __init__(self, location: Location, config: Any, method: Method) -> None:
        super().__init__(location, location.name, config, named_dtype(config) or method.default_dtype)
        self._method, self.quantization = method, method.name

    def read_weights(self, dtype: torch.dtype) -> FileWeights:
        candidates = (shard_names(self._location, name) for name in (SAFE_WEIGHTS_NAME, *self._method.file_names))
        if (names := next(filter(None, candidates), None)) is None:
            raise FileNotFoundError(f"Found no {SAFE_WEIGHTS_NAME} of {self.name}, whole or in shards")
        mapped: dict[str, torch.Tensor] = {}
        for name in names:
            with open_shard(self._location, name) as file:
                mapped |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        tensors = Tensors(self.name, mapped, self.skeleton, dtype)
        self._method.read(tensors)
        return FileWeights(tensors.state(), list(mapped.values()))

    def generation_config(self) -> Any:
        path = self._location.find(GENERATION_CONFIG_NAME)
        return path and transformers.GenerationConfig.from_pretrained(path.parent, path.name)


def open_safetensors(location: Location) -> StockCheckpoint | QuantizedCheckpoint:
    """Open a checkpoint in transformers' layout, whether or not it is quantized."""
    config = transformers.AutoConfig.from_pretrained(location.name, trust_remote_code=False, **location.options)
    try:
        settings = _take_settings(config) or _settings_in_file(location)
        method = _method(settings) if settings else None
    except UnsupportedModel as error:
        raise UnsupportedModel(f"Cannot open the quantized checkpoint {location.name}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"The quantization settings of {location.name} are malformed: {error!r}") from error
    return StockCheckpoint(location, config) if method is None else QuantizedCheckpoint(location, config, method)


def _take_settings(config: Any) -> Settings | None:
    """Remove the settings from a config and from its text model's, so that they describe the dequantized model."""
    keys = "quantization_config", "compression_config"
    found = [vars(part).pop(key, None) for part in (config, config.get_text_config()) for key in keys]
    return next(filter(None, found), None)


def _settings_in_file(location: Location) -> Settings | None:
    for name, method in _SETTINGS_FILES.items():
        if path := location.find(name):
            return {"quant_method": method} | json.loads(path.read_bytes())
    return None


def _method(settings: Settings) -> Method:
    unnamed = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else "not named"
    name = first_setting(settings, "quant_method", "method", default=unnamed)
    if name not in _METHODS:
        raise UnsupportedModel(
            f"its quant_method is {name}. Give one in {', '.join(_METHODS)} or GGUF, or the unquantized original."
        )
    return _METHODS[name](settings)
