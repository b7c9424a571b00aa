"""One small file for each model family."""

from collections.abc import Callable
from typing import Any

from . import (
    bert,
    bloom,
    distilbert,
    gemma,
    gpt2,
    gpt_neo,
    gpt_neox,
    gptj,
    llama,
    mistral,
    nemotron,
    opt,
    phi3,
    qwen,
    roberta,
)
from .family import ModelMap, UnsupportedModel

FAMILIES: dict[str, Callable[[Any], ModelMap]] = {
    "bert": bert.describe,
    "bloom": bloom.describe,
    "distilbert": distilbert.describe,
    "gemma": gemma.describe,
    "gpt2": gpt2.describe,
    "gpt_neo": gpt_neo.describe,
    "gpt_neox": gpt_neox.describe,
    "gptj": gptj.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "nemotron": nemotron.describe,
    "opt": opt.describe,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe,
}


def describe(base_model: Any) -> ModelMap:
    family = base_model.config.model_type
    if family not in FAMILIES:
        raise UnsupportedModel(f"The {family!r} family is not supported; these are: {', '.join(sorted(FAMILIES))}")
    return FAMILIES[family](base_model)
