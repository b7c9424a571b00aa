"""A model as the commands name it. What its config can tell is known, and checked, before any weight is fetched."""

import inspect
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import torch
import transformers

from .. import env, families, terminal
from ..cached import cached_property
from ..config import InferenceConfig
from ..engine import InferenceEngine
from ..families.family import UnsupportedModel
from ..runtime import budget
from ..runtime.kv_cache import CacheShape
from ..weights.formats import BLOCK
from . import pooling
from .api import make_engine
from .conversion.convert import resolve_precision
from .loading import open_pretrained
from .loading.location import Location
from .loading.packed_folder import BadFolder
from .loading.pretrained import Pretrained
from .loading.stream import StockCheckpoint

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

Task = Literal["saved", "language", "bare"]
"""Which class a model is loaded as. "saved" is its own. Otherwise a decoder has its LM head, and an encoder its own
head or, if "bare", none."""
Kind = Literal["decoder", "encoder", "text-to-text", "speech", "vision", "other"]


class Checkpoint:
    def __init__(self, source: str | Pretrained, task: Task = "language", any_kind: bool = False) -> None:
        """Unless it may be of `any_kind`, or is loaded as it was saved, it must be a decoder or a text encoder."""
        _quieten()
        self._pretrained = pretrained = _open(source) if isinstance(source, str) else source
        self.name, self.config = pretrained.name, pretrained.config.get_text_config()
        saved = getattr(transformers, pretrained.saved_class or "", None)
        self.kind = _kind(pretrained, saved)
        self.is_encoder = self.kind == "encoder"
        self.generates = not self.is_encoder
        if any_kind and self.kind in ("text-to-text", "speech", "vision"):
            task = "saved"
        if task == "saved" and pretrained.saved_class and saved is None:
            raise ValueError(
                f"{self.name} was saved as {pretrained.saved_class}, which transformers lacks. To keep its head, call "
                "from_pretrained with model_class, and then save_packed."
            )
        usual = transformers.AutoModel if self.is_encoder else transformers.AutoModelForCausalLM
        # A multiple-choice head takes groups of passages, which no command forms.
        own_head = task == "language" and self.is_encoder and not str(pretrained.saved_class).endswith("MultipleChoice")
        own_head |= str(pretrained.saved_class).endswith("EncoderModel")  # T5's auto class would add a decoder.
        known = self.kind in ("decoder", "encoder") and type(pretrained.config) in usual._model_mapping
        if task != "saved" and not known:
            more = ", and models for translation, Whisper and image encoders" if any_kind else ""
            raise ValueError(
                f"This command runs causal language models and text encoders{more}. {self.name} is a "
                f"{pretrained.config.model_type!r} model: use inference.from_pretrained"
            )
        pretrained.use_class(saved if saved and (task == "saved" or own_head) else usual)
        self.skeleton = pretrained.skeleton
        self.positions: int = max(getattr(self.config, "max_position_embeddings", None) or 0, 0) or sys.maxsize
        if self.is_encoder:  # RoBERTa's positions start after its padding id.
            table = getattr(getattr(self.skeleton.base_model, "embeddings", None), "position_embeddings", None)
            self.positions -= 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1

    @cached_property
    def tokenizer_if_any(self) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            if not any(map(Location(self.name).find, _TOKENIZER_FILES)):
                return None
            raise ValueError(f"The tokenizer of {self.name} does not load: {_first_line(error)}") from error
        # For some families, transformers makes an empty one if it finds no files.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None

    @property
    def tokenizer(self) -> Any:
        if self.tokenizer_if_any is None:
            raise ValueError(f"{self.name} has no tokenizer files: save the tokenizer beside the model")
        return self.tokenizer_if_any

    @cached_property
    def processor(self) -> Any:
        """For images or sound."""
        try:
            processor = transformers.AutoProcessor.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise ValueError(f"The processor of {self.name} does not load: {_first_line(error)}") from error
        if isinstance(processor, transformers.PreTrainedTokenizerBase):  # The auto class falls back on it.
            raise ValueError(f"{self.name} has no processor files: save the processor beside the model")
        return processor

    def save_preprocessing(self, folder: Path) -> None:
        """Its tokenizer, and the settings of its pooling and of its processor for images or sound."""
        if self.tokenizer_if_any is not None:
            self.tokenizer_if_any.save_pretrained(folder)
        location = Location(self.name)
        for name in (*_PROCESSOR_FILES, *pooling.files(location)):
            if path := location.find(name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)

    @property
    def packed_dtype(self) -> torch.dtype | None:
        """A packed folder's weight format."""
        return self._pretrained.weights_dtype

    def own_dtype(self) -> torch.dtype:
        return self.packed_dtype or self._pretrained.dtype

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """The stock model on the CPU, by default in its own dtype. A packed folder is unpacked."""
        with self._loading():
            return self._pretrained.stock_model(dtype).eval().requires_grad_(False)

    def engine(
        self, settings: InferenceConfig, flags: env.Flags | None = None, loaded_in: torch.dtype | None = None
    ) -> InferenceEngine:
        """What `from_pretrained` gives; or, from a checkpoint, what it would if that were saved in `loaded_in`."""
        settings = self._pretrained.settings(settings)
        with self._loading():
            origin = self._pretrained.origin(settings, loaded_in)
        return make_engine(origin.model, [origin], settings, flags or env.read())

    def check_request(self, settings: InferenceConfig, rows: int, length: int, extra: int = 0) -> None:
        """Refuses `rows` sequences of `length` tokens, with `extra` bytes beside them, if they cannot fit."""
        if length > self.positions:
            raise ValueError(f"The request takes {length:,} positions, and {self.name} has {self.positions:,}")
        device = settings.device or torch.device("cpu")
        wanted = settings.model_copy(update={"dtype": settings.dtype or self.packed_dtype})
        precision = resolve_precision(wanted, self._pretrained.dtype, device)
        token = getattr(self.config, "hidden_size", 0) * precision.dtype.itemsize
        with suppress(UnsupportedModel):  # Of another family's cache nothing is known.
            stack = families.describe(self.skeleton.base_model).stack
            shapes = [
                CacheShape(each.kv_heads, each.head_size, precision.unseen_cache, device) for each in stack.attentions
            ]
            token += stack.causal * sum(each.slot_bytes for each in shapes)
        block = precision.weights.row_size(8 * BLOCK) * precision.weights.dtype.itemsize // 8
        needed = self.skeleton.num_parameters() // BLOCK * block + rows * length * token
        what = f"{self.name} with {rows:,} x {length:,} tokens"
        budget.require(needed // settings.mp_size + extra, device, what, "less text or a narrower dtype")

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (BadFolder, MemoryError):
            raise
        except Exception as error:  # Each file format has errors of its own.
            raise ValueError(f"The weights of {self.name} do not load: {_first_line(error)}") from error


def encode(tokenizer: Any, prompt: str | list[dict[str, str]]) -> torch.Tensor:
    """The tokens, `[1, length]`, of a text or of a conversation."""
    chat = not isinstance(prompt, str)
    if chat:
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt").input_ids


def decode_plainly(model: Any) -> Any:
    """Drops the checkpoint's penalties and end token, so that every model decodes the same number of tokens. An
    encoder-decoder keeps its config, without which it does not know how to begin."""
    if model.can_generate() and not model.config.is_encoder_decoder:
        model.generation_config = transformers.GenerationConfig()
    return model


def _kind(pretrained: Pretrained, saved: Any) -> Kind:
    config, generates = pretrained.config, saved is not None and saved.can_generate()
    if str(pretrained.saved_class).endswith("EncoderModel") and saved is not None:
        return "encoder"
    if generates and config.is_encoder_decoder and config.model_type == "whisper":
        return "speech"
    if generates and config.is_encoder_decoder and saved.main_input_name == "input_ids":
        return "text-to-text"
    sees = saved is not None and "pixel_values" in inspect.signature(saved.forward).parameters
    if sees and config.model_type in families.FAMILIES:
        return "vision"
    return "encoder" if pretrained.is_encoder else "other" if config.is_encoder_decoder else "decoder"


def _open(name: str) -> Pretrained:
    try:
        pretrained = open_pretrained(Location(name))
    except BadFolder:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load the model {name!r}: {_first_line(error)}") from error
    if isinstance(pretrained, StockCheckpoint):
        pretrained.allows_pickles, pretrained.allows_missing = True, False
    return pretrained


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _quieten() -> None:
    if not env.read().verbose:
        transformers.logging.set_verbosity_error()
        huggingface_hub.logging.set_verbosity_error()
    if not (sys.stderr.isatty() and terminal.is_first_rank()):
        transformers.logging.disable_progress_bar()
