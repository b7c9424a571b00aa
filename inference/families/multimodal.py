"""Multimodal models: a text model of a fused family, in a wrapper that feeds it the features of images and sounds.

For text alone such a wrapper changes nothing, so the text model's stack is the model's own. The wrapper's other
children are its towers. A wrapper that is not described here is fused too, but its own forward prepares every input.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .. import families
from ..spec import UNSCALED_LOGITS
from .family import Arguments, Family, UnsupportedModel, Wrapper

_TEXT_MODELS = ("language_model", "text_model")


def _by_first_axis(given: Arguments) -> Iterator[Arguments]:
    if given.get("image_sizes") is not None:  # LLaVA's Pixtral tower joins the images into one sequence.
        yield given
        return
    names = [name for name in ("pixel_values", "image_position_ids") if given.get(name) is not None]
    for index in range(len(given["pixel_values"])):
        yield given | {name: given[name][index : index + 1] for name in names}


def _by_tile(given: Arguments) -> Iterator[Arguments]:
    """The tiles are `[batch, tiles, ...]`, and those of zeros are padding."""
    names = [name for name in ("pixel_values", "pixel_attention_mask") if given.get(name) is not None]
    for row, tiles in enumerate(given["pixel_values"]):
        for index, tile in enumerate(tiles):
            if tile[0, 0, 0] != 0 or tile.any():
                yield given | {name: given[name][row : row + 1, index : index + 1] for name in names}


def _by_grid(given: Arguments) -> Iterator[Arguments]:
    """The patches of all images stand end to end."""
    grids = given["image_grid_thw"]
    for patches, grid in zip(given["pixel_values"].split(grids.prod(-1).tolist()), grids, strict=True):
        yield given | {"pixel_values": patches, "image_grid_thw": grid[None]}


@dataclass(frozen=True)
class _Description:
    placeholders: tuple[str, ...] = ()
    """The config's fields for the tokens that the wrapper embeds as others, even in a call with no image or sound."""
    ignores: tuple[str, ...] = ()
    """Arguments that the wrapper takes, and does not use for text."""
    position_offsets: str = ""
    scales_logits: bool = False
    """Whether the language model applies the scale and the soft cap that the text config has."""
    causal_masks: bool = False
    """Whether the wrapper makes causal masks even for a text model that would make bidirectional ones."""
    config_arguments: tuple[str, ...] = ()
    loads_towers: bool = False
    split_images: Callable[[Arguments], Iterator[Arguments]] | None = None


_GEMMA4 = _Description(("image_token_id", "video_token_id", "audio_token_id"), scales_logits=True)
_IDEFICS3 = _Description(config_arguments=("use_cache",), loads_towers=True, split_images=_by_tile)
_LLAVA_OPTIONS = ("vision_feature_layer", "vision_feature_select_strategy")
_QWEN = _Description(position_offsets="rope_deltas", split_images=_by_grid)
_DESCRIPTIONS = {
    "embedding_gemma2": _GEMMA4,
    "gemma3": _Description(("image_token_id",), ("labels",), causal_masks=True, split_images=_by_first_axis),
    "gemma4": replace(_GEMMA4, split_images=_by_first_axis),
    "gemma4_unified": _GEMMA4,
    "idefics3": _IDEFICS3,
    "llava": _Description(ignores=_LLAVA_OPTIONS, loads_towers=True, split_images=_by_first_axis),
    "mistral3": _Description(ignores=_LLAVA_OPTIONS),
    "qwen2_5_vl": replace(_QWEN, loads_towers=True),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": replace(_QWEN, loads_towers=True),
    "smolvlm": _IDEFICS3,
}
MODEL_TYPES = tuple(_DESCRIPTIONS)


def describe(model: Any) -> Family:
    config, name = model.config, text_model_name(model)
    if name is None:
        raise UnsupportedModel(families.no_fused_path(config.model_type))
    text, is_described = getattr(model, name), config.model_type in _DESCRIPTIONS
    family, description = families.describe(text), _DESCRIPTIONS.get(config.model_type, _Description(loads_towers=True))
    needs_causal_stack = description.causal_masks or not is_described
    if family.body or family.stack.reads_encoder or (needs_causal_stack and not family.stack.causal):
        raise UnsupportedModel(f"{config.model_type} is not supported around this {text.config.model_type} model")
    if not is_described and family.logits != UNSCALED_LOGITS:
        raise UnsupportedModel(f"It is not known whether {config.model_type} scales its logits as its text model does")
    tokens = (getattr(config, field) for field in description.placeholders)
    wrapper = Wrapper(
        is_described=is_described,
        arguments=frozenset(_parameters(model) - _parameters(text)),
        ignores=description.ignores,
        placeholders=frozenset(token for token in tokens if token is not None),
        position_offsets=description.position_offsets,
        config_arguments=description.config_arguments,
        loads_towers=description.loads_towers,
        split_images=description.split_images,
    )
    logits = family.logits if description.scales_logits else UNSCALED_LOGITS
    return replace(family, body=name, wrapper=wrapper, logits=logits)


def is_multimodal(config: Any) -> bool:
    """Tell whether the config is that of a described wrapper, or of another around a text model of a fused family."""
    if config.model_type in families.FAMILIES:
        return config.model_type in _DESCRIPTIONS
    text_type = getattr(getattr(config, "text_config", None), "model_type", None)
    return text_type in families.FAMILIES and not getattr(config, "is_encoder_decoder", False)


def text_model_name(base_model: Any) -> str | None:
    """Return the name of the text model in a wrapper, or None if this is no wrapper."""
    for name in _TEXT_MODELS:
        text = getattr(base_model, name, None)
        if getattr(text, "base_model", base_model) is text and is_multimodal(base_model.config):
            return name
    return None


def text_model(base_model: Any) -> Any:
    """Return the model from which the paths of a spec start: the text model in a wrapper, or else the base model."""
    name = text_model_name(base_model)
    return base_model if name is None else getattr(base_model, name)


def towers(model: Any) -> dict[str, Any]:
    """Return the modules that only images and sounds reach, by their paths in `model`."""
    base = model.base_model
    prefix, text_name = "" if model is base else f"{model.base_model_prefix}.", text_model_name(base)
    return {prefix + name: child for name, child in base.named_children() if text_name not in (None, name)}


def _parameters(model: Any) -> set[str]:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
