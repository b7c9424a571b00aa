"""Chooses the class that a checkpoint is loaded as, and says what kind of model that class is. `from_pretrained` and
every command follow these rules."""

import inspect
import json
from contextlib import suppress
from typing import Any, Literal

import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ... import families
from ...families import multimodal
from .location import Location

Kind = Literal["decoder", "encoder", "text-to-text", "speech", "ctc", "vision", "other"]
"""A decoder generates text. An encoder turns text into vectors or scores, even if its attention is causal. "speech" is
Whisper, and "ctc" is a speech encoder with a CTC head."""


def default_class(name: str, config: Any, saved_class: str | None) -> Any:
    """Return the class that the model was saved as. Return an auto class if the config names none, or names a causal
    language model that transformers lacks."""
    if saved_class is None:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not _is_bidirectional(config)
        return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    if hasattr(transformers, saved_class):
        return getattr(transformers, saved_class)
    if saved_class.endswith("ForCausalLM"):
        return transformers.AutoModelForCausalLM
    raise ValueError(
        f"{name} was saved as {saved_class}, which transformers lacks: pass model_class to from_pretrained. The "
        "commands take the folder that save_packed then writes."
    )


def embedder_class(location: Location, config: Any, saved_class: str | None) -> Any:
    """Return the class for a sentence embedder, whose config often names a head that was cut off. Only a decoder that
    still has its LM head keeps it."""
    saved = getattr(transformers, saved_class or "", None)
    if saved is not None and saved.__name__.endswith("EncoderModel"):
        return saved
    if saved is not None and kind_of(saved, config) == "decoder" and _has_lm_head(location, config):
        return saved
    return transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel


def resolve(name: str, config: Any, saved_class: str | None, wanted: Any) -> Any:
    """Return the model class for `wanted`, a model class or an auto class. Refuse one that does not fit the model."""
    config_class = type(config)
    if (mapping := getattr(wanted, "_model_mapping", None)) is not None:
        if config_class not in mapping:
            raise ValueError(f"{wanted.__name__} has no class for the {config.model_type!r} family")
        found = mapping[config_class]
        candidates = found if isinstance(found, tuple) else [found]  # DeiT has two image classifiers.
        wanted = next((candidate for candidate in candidates if candidate.__name__ == saved_class), candidates[0])
    if not (isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel)):
        raise TypeError(f"model_class must be a transformers model class or auto class, not {wanted!r}")
    # Some families have a config of their own, and borrow the classes of another.
    borrowed = getattr(transformers.MODEL_MAPPING.get(config_class, None), "config_class", config_class)
    if getattr(wanted, "config_class", None) not in (config_class, borrowed, type(config_for(wanted, config))):
        raise ValueError(f"{wanted.__name__} cannot load {name}, a {config.model_type!r} model")
    return wanted


def config_for(model_class: Any, config: Any) -> Any:
    """Return the text config if the class is only the text model of a multimodal checkpoint, as Qwen3.5's causal
    language model is. transformers renames the weights for the classes that its auto class loads in this way."""
    is_causal_lm = model_class is transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_text_model = is_causal_lm and model_class.config_class is config.sub_configs.get("text_config")
    return config.get_text_config() if is_text_model else config


def kind_of(model_class: Any, config: Any) -> Kind:
    generates, reads_text = model_class.can_generate(), model_class.main_input_name == "input_ids"
    if model_class.__name__.endswith("EncoderModel"):
        return "encoder"
    if model_class.__name__.endswith("ForCTC"):
        return "ctc"
    if generates and config.is_encoder_decoder:
        return "speech" if config.model_type == "whisper" else "text-to-text" if reads_text else "other"
    if _is_bidirectional(config):
        return "encoder"
    if generates:
        return "decoder" if reads_text else "other"
    if config.model_type in multimodal.MODEL_TYPES:
        return "encoder"
    if config.model_type in families.FAMILIES and "pixel_values" in inspect.signature(model_class.forward).parameters:
        return "vision"
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    return "encoder" if is_causal and reads_text else "other"


def _has_lm_head(location: Location, config: Any) -> bool:
    if getattr(config, "tie_word_embeddings", False):
        return True
    names = []
    with suppress(ValueError, LookupError, TypeError, SafetensorError):  # Loading the weights reports any damage.
        if index := location.find(SAFE_WEIGHTS_INDEX_NAME):
            names = list(json.loads(index.read_bytes())["weight_map"])
        elif weights := location.find(SAFE_WEIGHTS_NAME):
            with safe_open(weights, "pt") as file:
                names = file.keys()
    return any(name.endswith(("lm_head.weight", "embed_out.weight")) for name in names)


def _is_bidirectional(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
