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
from .file import GgufFile


class GgufCheckpoint(PrequantizedCheckpoint):
    def __init__(self, location: Location, file_name: str) -> None:
        """Download the file if needed, since its config is inside it."""
        self._file = file = GgufFile(locate.fetch(location, file_name))
        config = read_config(file)
        config.dtype = FLOAT_TYPES.get(file.main_type, torch.float32)
        super().__init__(location, os.path.join(location.folder or location.name, file_name), config, config.dtype)
        self.quantization = file.quantization and f"GGUF {file.quantization}"

    def read_weights(self, dtype: torch.dtype) -> FileWeights:
        # The names are those of the causal language model, from which transformers loads any other class.
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        return weights.read_weights(self._file, without_weights(model_class, copy.deepcopy(self.config)), dtype)

    def generation_config(self) -> Any:
        config = self.config
        return transformers.GenerationConfig(
            bos_token_id=config.bos_token_id,
            eos_token_id=tokenizer.end_token_ids(self._file) or None,
            pad_token_id=config.pad_token_id,
        )
