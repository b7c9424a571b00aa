"""Multimodal models: a text model of a fused family, in a wrapper that feeds it the features of images and sounds.

For text alone such a wrapper changes nothing, so the text model's stack is the model's own. The towers stay in torch.
"""

import inspect
from dataclasses import dataclass, replace
from typing import Any

from .. import families
from ..spec import UNSCALED_LOGITS
from .family import Family, UnsupportedModel, Wrapper

TEXT_MODEL = "language_model"
"""The name of the text model in its wrapper. The wrapper's other children are the towers."""


@dataclass(frozen=True)
class _Description:
    placeholders: tuple[str, ...] = ()
    """The config's fields for the tokens that the wrapper embeds as others, even in a call with no image or sound."""
    ignores: tuple[str, ...] = ()
    """Arguments that the wrapper takes, and does not use for text."""
    position_offsets: str = ""
    scales_logits: bool = True
    """Whether the language model applies the scale and the soft cap that the text config has."""
    causal_masks: bool = False
    """Whether the wrapper makes causal masks even for a text model that would make bidirectional ones."""


_GEMMA4 = _Description(placeholders=("image_token_id", "video_token_id", "audio_token_id"))
_QWEN = _Description(position_offsets="rope_deltas")
_DESCRIPTIONS = {
    "embedding_gemma2": _GEMMA4,
    "gemma3": _Description(("image_token_id",), ignores=("labels",), scales_logits=False, causal_masks=True),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "mistral3": _Description(ignores=("vision_feature_layer",), scales_logits=False),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
}
MODEL_TYPES = tuple(_DESCRIPTIONS)


def describe(model: Any) -> Family:
    config, description, text = model.config, _DESCRIPTIONS[model.config.model_type], getattr(model, TEXT_MODEL)
    family = families.describe(text)
    if family.body or family.stack.reads_encoder or (description.causal_masks and not family.stack.causal):
        raise UnsupportedModel(f"{config.model_type} is not supported around this {text.config.model_type} model")
    tokens = (getattr(config, field) for field in description.placeholders)
    wrapper = Wrapper(
        arguments=frozenset(_parameters(model) - _parameters(text)),
        ignores=description.ignores,
        placeholders=frozenset(token for token in tokens if token is not None),
        position_offsets=description.position_offsets,
    )
    logits = family.logits if description.scales_logits else UNSCALED_LOGITS
    return replace(family, body=TEXT_MODEL, wrapper=wrapper, logits=logits)


def is_multimodal(config: Any) -> bool:
    return config.model_type in _DESCRIPTIONS


def text_model(base_model: Any) -> Any:
    """Return the model from which the paths of a spec start: the text model in a wrapper, or else the base model."""
    is_wrapper = hasattr(base_model, TEXT_MODEL) and is_multimodal(base_model.config)
    return getattr(base_model, TEXT_MODEL) if is_wrapper else base_model


def towers(model: Any) -> dict[str, Any]:
    """Return the modules that only images and sounds reach, by their paths in `model`."""
    base = model.base_model
    prefix = "" if model is base else f"{model.base_model_prefix}."
    children = base.named_children() if is_multimodal(base.config) else ()
    return {prefix + name: child for name, child in children if name != TEXT_MODEL}


def _parameters(model: Any) -> set[str]:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
