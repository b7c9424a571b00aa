"""A model by name. What its config can tell is known, and checked, before any weight is fetched."""

import sys
from functools import cached_property
from typing import Any

import huggingface_hub
import torch
import transformers

from ... import env, families, terminal
from ...config import InferenceConfig
from ...engine import budget


class Checkpoint:
    def __init__(self, name: str, config: Any = None, *, task_head: bool = True) -> None:
        """`task_head` says whether an encoder is loaded with the head that it was saved with."""
        _quieten()
        self.name, self.config = name, config or _read_config(name)
        if self.config.model_type not in families.FAMILIES:
            supported = ", ".join(sorted(families.FAMILIES))
            raise ValueError(f"{name} is of the {self.config.model_type!r} family; those supported are: {supported}")
        masked = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        self.is_encoder = masked and not getattr(self.config, "is_decoder", False)
        tasks = transformers.MODEL_MAPPING if self.is_encoder else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self.model_class = tasks[type(self.config)]
        saved_as = (self.config.architectures or [""])[0]
        # A multiple-choice head takes groups of passages, which no command forms.
        if self.is_encoder and task_head and saved_as and not saved_as.endswith("ForMultipleChoice"):
            self.model_class = getattr(transformers, saved_as, self.model_class)
        with torch.device("meta"):
            self.skeleton = self.model_class(self.config)
        self.positions: int = getattr(self.config, "max_position_embeddings", None) or sys.maxsize
        if self.is_encoder:  # RoBERTa's positions start after its padding id.
            table = getattr(self.skeleton.base_model.embeddings, "position_embeddings", None)
            self.positions -= 0 if getattr(table, "padding_idx", None) is None else self.config.pad_token_id + 1

    @cached_property
    def tokenizer(self) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"The tokenizer of {self.name} does not load: {_first_line(error)}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one if it finds no files.
            raise ValueError(f"{self.name} has no tokenizer files: save the tokenizer beside the model")
        return tokenizer

    def own_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """The stock model on the CPU, by default in its own dtype."""
        try:
            model, found = self.model_class.from_pretrained(self.name, dtype=dtype or "auto", output_loading_info=True)
        except Exception as error:  # Each file format has errors of its own.
            raise ValueError(f"The weights of {self.name} do not load: {_first_line(error)}") from error
        if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
            raise ValueError(f"{self.name} lacks {len(missing)} weights of {type(model).__name__}: {missing[:3]}")
        return model.eval().requires_grad_(False)

    def check_request(self, settings: InferenceConfig, rows: int, length: int, extra: int = 0) -> None:
        """Refuses `rows` sequences of `length` tokens, with `extra` bytes beside them, if they cannot fit."""
        if length > self.positions:
            raise ValueError(f"The request takes {length:,} positions, and {self.name} has {self.positions:,}")
        config, dtype = self.config, settings.dtype or self.own_dtype()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        cached = 0 if self.is_encoder else 2 * config.num_hidden_layers * kv_heads * head_size
        token_bytes = (cached + config.hidden_size) * max(dtype.itemsize, 2)
        needed = (self.skeleton.num_parameters() * dtype.itemsize + rows * length * token_bytes) // settings.mp_size
        what = f"{self.name} with {rows:,} x {length:,} tokens"
        budget.require(needed + extra, settings.device or torch.device("cpu"), what, "less text or a narrower dtype")


def decode_plainly(model: Any) -> Any:
    """Drops the checkpoint's penalties and end token, so that every model decodes the same number of tokens."""
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig()
    return model


def _read_config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load the model {name!r}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _quieten() -> None:
    if not env.read().verbose:
        transformers.logging.set_verbosity_error()
        huggingface_hub.logging.set_verbosity_error()
    if not (sys.stderr.isatty() and terminal.is_first_rank()):
        transformers.logging.disable_progress_bar()
