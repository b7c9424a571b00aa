"""The config's `draft_model`: its settings, the check that it suits the model, and attaching it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from ...config import InferenceConfig
from ...distributed import groups
from ...engine.runner import DraftModel
from ...families.family import UnsupportedModel
from .. import traits
from ..generation.generate import Generate
from .origin import Origin

Check = Callable[[Origin], None]
Load = Callable[[str, InferenceConfig, Check], Any]

_MAX_DIFFERENT_SHARE = 0.01  # Models of one family pad their vocabularies differently, and add tokens of their own.
_SHARED_KEYS = ("mp_size", "tp_group", "enable_cuda_graph", "self_check")


def prepare(origin: Origin, config: InferenceConfig, load: Load) -> DraftModel:
    """Load the draft model if it is given by name, or raise why it cannot draft. Nothing changes the model."""
    if not _is_decoder(origin.model):
        raise ValueError(
            f"draft_model needs a decoder that generates text, and this is a {type(origin.model).__name__}"
        )
    if not config.replace_with_kernel_inject:
        raise ValueError("draft_model needs replace_with_kernel_inject=True")
    model = config.draft_model
    if is_name := isinstance(model, str):
        device = groups.local_device(config, traits.device(origin.model))
        # On the CPU a pass takes as long as reading the weights. On a GPU a small model is bound by its launches.
        dtype = "int4" if device.type == "cpu" else None
        shared = {key: getattr(config, key) for key in _SHARED_KEYS}
        settings = InferenceConfig.model_validate(shared | {"dtype": dtype, "device": device, "allow_linear": False})
        try:
            model = load(model, settings, partial(_check, origin))
        except (OSError, ValueError, UnsupportedModel) as error:
            raise ValueError(
                f"For {origin.model.name_or_path!r}, the draft model {model!r} cannot be used: {error}"
            ) from error
    if (generate := Generate.of(model)) is None or generate.family.others:
        raise ValueError("draft_model must be a fused decoder: give its name, or convert it with init_inference")
    if not is_name:
        _check(origin, Origin(generate.module))
    return DraftModel(generate.runner, generate.first_position)


def attach(model: Any, draft_model: DraftModel) -> None:
    if (generate := Generate.of(model)) is None or generate.family.others:
        warnings.warn(
            f"draft_model is not used, since this {type(model).__name__} keeps its own generate", stacklevel=4
        )
    else:
        generate.runner.draft_model = draft_model


def _is_decoder(model: Any) -> bool:
    return not traits.is_plain_module(model) and model.can_generate() and not model.config.is_encoder_decoder


def _check(origin: Origin, draft: Origin) -> None:
    if not _is_decoder(draft.model):
        raise ValueError(f"A draft model must be a decoder that generates text, not a {type(draft.model).__name__}")
    size, draft_size = (one.model.config.get_text_config().vocab_size for one in (origin, draft))
    if abs(size - draft_size) > _MAX_DIFFERENT_SHARE * size:
        raise ValueError(f"A draft model must have the model's vocabulary of {size:,} tokens, and has {draft_size:,}")
    if (tokenizer := origin.tokenizer_if_any()) and (draft_tokenizer := draft.tokenizer_if_any()):
        ids, draft_ids = tokenizer.get_vocab(), draft_tokenizer.get_vocab()
        if (different := len(ids.items() - draft_ids.items())) > _MAX_DIFFERENT_SHARE * size:
            raise ValueError(f"A draft model must have the model's vocabulary, and {different:,} of its tokens differ")
