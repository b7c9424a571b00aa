"""The engines, and the ways of calling them, that the cases compare."""

from dataclasses import replace
from typing import Any

from .records import Contender

TRANSFORMERS = Contender("transformers", "stock.Engine", "as saved")
REFERENCE = Contender("transformers in fp32", "stock.Engine", "fp32")
LIMIT = Contender("Of the limit", "ours.Engine", method="{}_limit")
FASTER_WHISPER = Contender("faster-whisper", "ctranslate2.Engine")
CTRANSLATE2 = Contender("CTranslate2", "ctranslate2.Engine")
LLAMA_SERVER = Contender(
    "llama-server", "server.LlamaServer", config={"file": ("llama_cpp", "Q8_0"), "fields": {"cache_prompt": False}}
)


def ours(format: str = "int8", label: str = "Ours", **config: Any) -> Contender:
    """Return our engine. Unless `config` turns them on, speculative decoding and prefix caching are off."""
    return Contender(label, "ours.Engine", format, config)


def limit(format: str = "int8") -> Contender:
    return replace(LIMIT, format=format)


def llama_cpp(format: str) -> Contender:
    return Contender("llama.cpp", "llama_cpp.Engine", format)


def onnx_runtime(format: str = "int8") -> Contender:
    return Contender("ONNX Runtime", "onnxruntime.Engine", format)


def openvino(format: str = "int8", **config: Any) -> Contender:
    return Contender("OpenVINO, static" if format == "static" else "OpenVINO", "openvino.Engine", format, config)


def server(label: str = "Ours", **config: Any) -> Contender:
    return Contender(label, "server.Engine", config={"speculate": False, "prefix_cache_mb": 0} | config)


def python(label: str, *arguments: str, packed: bool = False) -> Contender:
    return Contender(label, "command.Engine", config={"arguments": arguments, "packed": packed})


def calling(contender: Contender, label: str, method: str | None = None, **options: Any) -> Contender:
    """Return a contender that calls the same loaded model in another way."""
    return replace(contender, label=label, method=method, options=options)


def loading(contender: Contender, model_class: str) -> Contender:
    return replace(contender, config={**contender.config, "model_class": model_class})
