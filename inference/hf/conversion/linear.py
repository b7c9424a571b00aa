"""The linear tier: the model keeps its forward, and the weights of its linear layers become handles that multiply."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from ... import families
from ...config import Batches, InferenceConfig
from ...distributed.ranks import Ranks
from ...engine.linear_tier import LinearTier
from ...families import multimodal
from ...families.family import UnsupportedModel
from ...runtime.target import Target
from ...weights.precision import Precision
from ...weights.store import check_memory, pack
from .. import traits
from . import linear_check, tolerance
from .casting import Casting
from .fused import FusedConversion
from .handles import PackedPart, make_handles
from .origin import Origin
from .quantizing import FormatSelector

ATTRIBUTE = "_linear_tier"
"""The attribute in which a converted model keeps its `LinearTier`."""


class LinearConversion:
    """The constructor packs and checks a model for the linear tier, and does not change the model."""

    def __init__(
        self,
        origin: Origin,
        reason: str,
        fused: dict[str, FusedConversion],
        settings: InferenceConfig,
        precision: Precision,
        target: Target,
        quantizing: FormatSelector,
    ) -> None:
        """`fused` has each model inside this one that is fused, by its path."""
        model, casting = origin.model, Casting(origin.model, origin.dtype, precision, target.device)
        fused_handles = {old: new for inner in fused.values() for old, new in inner.handles.items()}
        entries = [
            entry
            for weight, entry in origin.linear_entries(precision, target).items()
            if weight not in fused_handles and casting.dtype_of(entry.name, weight) == precision.dtype
        ]
        entries = quantizing.apply_keep_precision(origin, entries)
        weights = origin.weights(entries)
        check_memory(entries, weights, precision, Ranks(), target)
        entries, weights = quantizing.apply_measurements(origin, entries, weights, Ranks())
        store = pack(entries, weights, precision, Ranks(), target, origin.progress)
        part = PackedPart(model, entries, store, target)
        self.tier = LinearTier(reason, entries, store, target, tuple(fused))
        self.handles = make_handles(*part)
        if settings.self_check:
            tolerance.check_matrices(part, weights)
            parts = [*(inner.part for inner in fused.values()), part]
            batches = settings.calibrate if isinstance(settings.calibrate, Batches) else None
            linear_check.check(origin, parts, fused_handles | self.handles, casting, batches)


def check_packable(model: Any) -> None:
    """Refuse a model that even the linear tier cannot run: one that is already quantized, or not on one device."""
    if not traits.is_plain_module(model) and getattr(model.config, "quantization_config", None):
        raise UnsupportedModel(
            "The model is already quantized (quantization_config): give its name or folder to inference.from_pretrained"
        )
    device = traits.device(model)
    for name, weight in model.named_parameters():
        if weight.device != device:
            where = "has no values: it is on the meta device" if weight.is_meta else f"is on {weight.device}"
            raise UnsupportedModel(f"{name} {where}. Load the model on one device, without offloading.")


def find_known_models(module: torch.nn.Module, path: str = "") -> Iterator[str]:
    """Yield the paths of the outermost inner models of a known family, such as a vision model's language model."""
    for name, child in module.named_children():
        inner = f"{path}.{name}".lstrip(".")
        model_type = child.config.model_type if isinstance(child, PreTrainedModel) else None
        if model_type not in families.FAMILIES or model_type in multimodal.MODEL_TYPES:
            yield from find_known_models(child, inner)
        elif type(child.base_model).__name__ == MODEL_MAPPING_NAMES.get(model_type):  # Other classes borrow configs.
            yield inner
