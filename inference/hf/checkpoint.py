"""A model that a command names. Whatever its config can tell is known, and checked, before any weight is fetched."""

import shutil
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import huggingface_hub
import torch
import transformers

from .. import env, families, model_path, terminal
from ..cache.dense import CacheShape
from ..cached import cached_property
from ..config import INT4_DTYPE, InferenceConfig
from ..engine import InferenceEngine
from ..families import multimodal
from ..families.family import UnsupportedModel
from ..spec import PagedKV
from ..system import budget
from ..weights.formats import BLOCK
from . import sentence_models
from .api import make_engine
from .conversion.convert import resolve_precision
from .loading import open_pretrained
from .loading.location import Location
from .loading.model_classes import Kind
from .loading.packed_folder import BadFolder
from .loading.pretrained import Pretrained
from .loading.sentence_files import SentenceFiles
from .loading.stream import StockCheckpoint
from .loading.tokenizer import UnknownTokenizer, open_tokenizer

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)

ALL_KINDS: tuple[Kind, ...] = get_args(Kind)
TEXT_KINDS: tuple[Kind, ...] = ("decoder", "encoder")
SPEECH_KINDS: tuple[Kind, ...] = ("speech", "ctc")
MEASURED_KINDS: tuple[Kind, ...] = (*TEXT_KINDS, "text-to-text", "speech", "vision")
"""The kinds of model that `accuracy` and `bench` can make inputs for."""
MEMORY_ADVICE = "less text or a narrower dtype"
_KIND_NAMES = {
    "decoder": "causal language models",
    "encoder": "text encoders",
    "text-to-text": "models for translation",
    "speech": "Whisper",
    "ctc": "speech models with a CTC head",
    "vision": "image encoders",
}


class Checkpoint:
    def __init__(
        self, source: str | Pretrained, kinds: Collection[Kind] = TEXT_KINDS, gguf_file: str | None = None
    ) -> None:
        """Open the model as the class that `from_pretrained` would. Refuse it unless it is of one of these kinds."""
        _silence_libraries()
        self._pretrained = pretrained = _open(source, gguf_file) if isinstance(source, str) else source
        self.name, self.config = pretrained.name, pretrained.config.get_text_config()
        self._source = source if isinstance(source, str) else self.name, gguf_file
        self.kind = pretrained.kind
        self.generates, self.is_encoder = self.kind == "decoder", self.kind == "encoder"
        if self.kind not in kinds:
            *others, last = (_KIND_NAMES[kind] for kind in kinds)
            raise ValueError(
                f"This command runs {', '.join(others)}{' and ' if others else ''}{last}. {self.name} is a "
                f"{pretrained.model_class.__name__}: use inference.from_pretrained"
            )
        self.skeleton = pretrained.skeleton
        self.positions: int = max(getattr(self.config, "max_position_embeddings", None) or 0, 0) or sys.maxsize
        if self.is_encoder:  # RoBERTa's positions start after its padding id.
            table = getattr(getattr(self.skeleton.base_model, "embeddings", None), "position_embeddings", None)
            self.positions -= 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1

    @cached_property
    def _tokenizer(self) -> Any:
        name, gguf_file = self._source
        if model_path.is_gguf(self.name):
            return open_tokenizer(Location(name), gguf_file)
        try:
            tokenizer = open_tokenizer(Location(name))
        except (OSError, ValueError) as error:
            if not any(map(Location(self.name).find, _TOKENIZER_FILES)):
                return None
            raise ValueError(f"The tokenizer of {self.name} does not load: {_first_line(error)}") from error
        # For some families, transformers makes an empty one if it finds no files.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None

    @cached_property
    def tokenizer_if_any(self) -> Any:
        """The tokenizer or None, for a command that can do without one."""
        try:
            return self._tokenizer
        except UnknownTokenizer as error:
            warnings.warn(f"Going on without a tokenizer: {error}", stacklevel=1)
            return None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError(f"{self.name} has no tokenizer files: save the tokenizer beside the model")
        return self._tokenizer

    @cached_property
    def processor(self) -> Any:
        """The model's processor for images or audio."""
        try:
            processor = transformers.AutoProcessor.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise ValueError(f"The processor of {self.name} does not load: {_first_line(error)}") from error
        if isinstance(processor, transformers.PreTrainedTokenizerBase):  # The auto class falls back on it.
            raise ValueError(f"{self.name} has no processor files: save the processor beside the model")
        return processor

    @cached_property
    def sentence_files(self) -> SentenceFiles:
        adapter = self._pretrained.adapter
        return SentenceFiles(Location(self.name) if adapter is None else adapter.sentence_location)

    def sentence_model(self, class_name: sentence_models.ClassName) -> Any:
        """Build the model's `SentenceTransformer` or `CrossEncoder`, as yet without the transformer's weights."""
        try:
            return sentence_models.build(class_name, self._pretrained, self.sentence_files)
        except Exception as error:  # Each of the library's modules has errors of its own.
            raise ValueError(f"Cannot open {self.name} as a {class_name}: {_first_line(error)}") from error

    def save_preprocessing(self, folder: Path) -> None:
        """Save the tokenizer, the processor for images or audio, and the modules of sentence-transformers."""
        if self.tokenizer_if_any is not None:
            self.tokenizer_if_any.save_pretrained(folder)
        location = Location(self.name)
        for name in _PROCESSOR_FILES:
            if path := location.find(name):
                shutil.copyfile(path, folder / name)
        self.sentence_files.copy_to(folder)

    @property
    def packed_dtype(self) -> torch.dtype | None:
        """The weight format of a packed folder, or None for an ordinary checkpoint."""
        return self._pretrained.weights_dtype

    @property
    def quantization(self) -> str | None:
        """The name of another program's quantization, if the weights have one."""
        return self._pretrained.quantization

    def native_dtype(self) -> torch.dtype:
        return self.packed_dtype or self._pretrained.dtype

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """Load the stock model on the CPU, by default in its saved dtype. A packed folder is unpacked."""
        with self._loading():
            model = self._pretrained.stock_model(dtype)
        if self._pretrained.adapter is not None:
            self._pretrained.adapter.attach(model)
        return model.eval().requires_grad_(False)

    def engine(self, settings: InferenceConfig, flags: env.Flags | None = None) -> InferenceEngine:
        """Return the engine that `from_pretrained` gives for these settings."""
        settings = self._pretrained.settings(settings)
        with self._loading():
            origin = self._pretrained.origin(settings)
        return make_engine(origin.model, [origin], settings, flags or env.read(), self._pretrained.adapter)

    def check_request(
        self, settings: InferenceConfig, rows: int, length: int, extra: int = 0, advice: str = MEMORY_ADVICE
    ) -> None:
        """Raise if `rows` sequences of `length` tokens, plus `extra` bytes, exceed the model's positions or memory."""
        if length > self.positions:
            raise ValueError(f"The request takes {length:,} positions, and {self.name} has {self.positions:,}")
        device = settings.device or torch.device("cpu")
        # A quantized file keeps its codes, which take at least as much as our own 4 bits.
        own_format = INT4_DTYPE if self.quantization else self.packed_dtype
        effective = settings.model_copy(update={"dtype": settings.dtype or own_format})
        precision = resolve_precision(effective, self._pretrained.dtype, device)
        token_bytes = getattr(self.config, "hidden_size", 0) * precision.dtype.itemsize
        with suppress(UnsupportedModel):  # The cache size of an unknown family cannot be estimated.
            stack = families.describe(self.skeleton.base_model).stack
            states = (op.state for op in stack.ops if isinstance(op.state, PagedKV))
            shapes = [CacheShape.of(state, precision.internal_cache_dtype, device) for state in states]
            token_bytes += stack.causal * sum(shape.slot_bytes for shape in shapes)
        block_bytes = precision.weights.row_size(8 * BLOCK) * precision.weights.dtype.itemsize // 8
        unread = sum(x.numel() for tower in multimodal.towers(self.skeleton).values() for x in tower.parameters())
        needed = (self.skeleton.num_parameters() - unread) // BLOCK * block_bytes + rows * length * token_bytes
        description = f"{self.name} with {rows:,} x {length:,} tokens"
        budget.require(needed // settings.mp_size + extra, device, description, advice)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (BadFolder, MemoryError):
            raise
        except Exception as error:  # Each file format has errors of its own.
            raise ValueError(f"The weights of {self.name} do not load: {_first_line(error)}") from error


def reset_generation_config(model: Any) -> Any:
    """Drop the checkpoint's penalties and EOS token, so that every model decodes the same number of tokens. An
    encoder-decoder keeps its config, which has the decoder's start tokens."""
    if model.can_generate() and not model.config.is_encoder_decoder:
        model.generation_config = transformers.GenerationConfig()
    return model


def _open(name: str, gguf_file: str | None) -> Pretrained:
    try:
        pretrained = open_pretrained(Location(name), gguf_file)
    except BadFolder:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load the model {name!r}: {_first_line(error)}") from error
    if isinstance(pretrained, StockCheckpoint):
        has_own_head = pretrained.adapter is not None and pretrained.adapter.num_labels is not None
        pretrained.allows_pickles, pretrained.allows_missing = True, has_own_head
    return pretrained


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _silence_libraries() -> None:
    if not env.read().verbose:
        transformers.logging.set_verbosity_error()
        huggingface_hub.logging.set_verbosity_error()
    if not (sys.stderr.isatty() and terminal.is_first_rank()):
        transformers.logging.disable_progress_bar()
