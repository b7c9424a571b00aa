"""A model in a GGUF file."""

import copy
import os
from typing import Any

import torch
import transformers

from ...skeleton import without_weights
from ..location import Location
from ..prequantized import FileWeights, PrequantizedCheckpoint
from . import locate, tokenizer, weights
from .blocks import FLOAT_TYPES
from .config import read_config
from .file import GgufFile, Metadata

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class GgufCheckpoint(PrequantizedCheckpoint):
    def __init__(self, location: Location, file_name: str) -> None:
        """Download the file if needed, since its config is inside it."""
        paths = locate.fetch(location, file_name)
        self._file = file = GgufFile(paths)
        config = read_config(file)
        config.dtype = FLOAT_TYPES.get(file.main_type, torch.float32)
        name = os.path.join(location.folder or location.name, file_name)
        super().__init__(Location(str(paths[0])), name, config, config.dtype)
        self.quantization = file.quantization and f"GGUF {file.quantization}"

    def read_weights(self, dtype: torch.dtype) -> FileWeights:
        # The names are those of the causal language model, from which transformers loads any other class.
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        return weights.read_weights(self._file, without_weights(model_class, copy.deepcopy(self.config)), dtype)

    def generation_config(self) -> Any:
        config, metadata = self.config, self._file.metadata
        suppressed = metadata.get("tokenizer.ggml.suppress_tokens", ())
        return transformers.GenerationConfig(
            bos_token_id=config.bos_token_id,
            eos_token_id=tokenizer.end_token_ids(self._file) or None,
            pad_token_id=config.pad_token_id,
            suppress_tokens=[token for token in suppressed if 0 <= token < config.vocab_size] or None,
            repetition_penalty=metadata.get("general.sampling.penalty_repeat"),
            **_sampling(metadata),
        )


def _sampling(metadata: Metadata) -> dict[str, Any]:
    """The converter copies the original's sampling settings, but not `do_sample`, without which transformers would
    neither use nor save them. In llama.cpp a temperature of 0 means greedy, and a `top_k` below 1 means no limit."""
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    settings = {name: max(value, 0) for name, value in found.items() if value is not None}
    return settings | {"do_sample": True} if settings and settings.get("temperature") != 0 else {}
