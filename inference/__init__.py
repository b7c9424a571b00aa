"""Run Hugging Face models faster from PyTorch: ``engine = init_inference(model)``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import DeepSpeedInferenceConfig, InferenceConfig
    from .engine import InferenceEngine
    from .families.family import UnsupportedModel
    from .hf import from_pretrained, init_inference, load_tokenizer
    from .hf.chat import ChatTemplate
    from .hf.replies import parse_reply
    from .hf.transcription.transcriber import Transcriber

__all__ = [
    "ChatTemplate",
    "DeepSpeedInferenceConfig",
    "InferenceConfig",
    "InferenceEngine",
    "Transcriber",
    "UnsupportedModel",
    "from_pretrained",
    "init_inference",
    "load_tokenizer",
    "parse_reply",
]
__version__ = "0.1.0"

_LAZY_MODULES = {
    "ChatTemplate": ".hf.chat",
    "DeepSpeedInferenceConfig": ".config",
    "InferenceConfig": ".config",
    "InferenceEngine": ".engine",
    "Transcriber": ".hf.transcription.transcriber",
    "UnsupportedModel": ".families.family",
    "from_pretrained": ".hf",
    "init_inference": ".hf",
    "load_tokenizer": ".hf",
    "parse_reply": ".hf.replies",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `inference.ops` never imports transformers.
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)
