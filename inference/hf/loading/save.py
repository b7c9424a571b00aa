"""Writes a converted model as a packed folder."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ...architecture import summarize
from ...config import DTYPE_NAMES
from ...weights import file
from ...weights.entries import HEAD
from ..conversion import self_check
from ..patching.forward import BodyForward, HeadForward
from ..patching.parameter import PackedParameter
from . import atomic
from .location import Location
from .manifest import CONFIG, GENERATION_CONFIG, MANIFEST, SELF_CHECK, STOCK, TENSORS, Manifest, frequency_records
from .packed_folder import BadFolder, PackedFolder

_WEIGHT_FILES = ("model*.safetensors", "model*.safetensors.index.json", "pytorch_model*.bin")


def save_packed(model: Any, folder: str | os.PathLike[str], save_more: Callable[[Path], object] | None = None) -> None:
    """`save_more` writes other files, such as the tokenizer's, into the folder that it is given."""
    body, folder = _body(model), Path(folder)
    check_destination(folder)
    with atomic.staged(folder) as stage, torch.no_grad():
        before = _other_files(folder)
        if save_more is not None:
            save_more(stage)
        added = sorted(str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file())
        others = before if save_more is None else added
        _write(model, body, stage, others)
        _check_it_opens(model, stage)
    for name in set(before) - {*others, MANIFEST, TENSORS, CONFIG, GENERATION_CONFIG}:
        (folder / name).unlink(missing_ok=True)  # The last model's chat template must not pass for this one's.


def check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: a packed model is a folder")
    if found := [path.name for pattern in _WEIGHT_FILES for path in folder.glob(pattern)]:
        raise FileExistsError(f"{folder} holds an ordinary checkpoint ({found[0]}): pack into a folder of its own")
    config = folder / CONFIG
    if config.exists() and not (folder / MANIFEST).exists() and b'"model_type"' not in config.read_bytes():
        raise FileExistsError(f"{config} is not a model's config, and would be lost: pack into a folder of its own")


def _body(model: Any) -> BodyForward:
    """Our forward of the base model, if it still stands for the model."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"save_packed saves a transformers model, not the {type(model).__name__} that holds one")
    forwards = [vars(module).get("forward") for module in model.modules()]
    bodies = [each for each in forwards if isinstance(each, BodyForward)]
    if not bodies:
        raise ValueError("The model does not run on packed weights, so there are none to save: use save_pretrained")
    packed = bodies[0].runner.model
    if packed.store.ranks.size > 1:
        raise ValueError("This rank holds only its shard. Save with mp_size=1: the folder then opens at any mp_size.")
    change = bodies[0].change()
    if packed.head is not None:
        head = vars(model.get_output_embeddings()).get("forward")
        change = change or (head.change() if isinstance(head, HeadForward) else "an LM head that was replaced")
    if change:
        raise ValueError(f"A packed folder cannot hold {change}")
    return bodies[0]


def _other_files(folder: Path) -> list[str]:
    """Those that the last save into this folder added."""
    with suppress(OSError, ValueError):
        listed = Manifest.read(folder / MANIFEST).other_files
        return [name for name in listed if (folder / name).parent.resolve().is_relative_to(folder.resolve())]
    return []


def _write(model: Any, body: BodyForward, stage: Path, other_files: list[str]) -> None:
    packed = body.runner.model
    store, tied = packed.store, packed.head is packed.embed_tokens
    records, tensors = {}, dict(store.tensors)
    for name, weight in store.matrices.items():
        if not (tied and name == HEAD):
            records[name], own = file.matrix_tensors(name, weight)
            tensors |= own
    tensors |= {STOCK + name: each for name, each in _stock_tensors(model).items()}
    sample = self_check.record(body)
    recorded = sample.inputs | {"hidden": sample.hidden} | ({} if sample.logits is None else {"logits": sample.logits})
    tensors |= {SELF_CHECK + name: each for name, each in recorded.items()}

    manifest = Manifest(
        model_class=type(model).__name__,
        weights=store.precision.weights.name,  # type: ignore[arg-type]  # pydantic checks these two.
        dtype=DTYPE_NAMES[store.precision.dtype],  # type: ignore[arg-type]
        architecture=summarize(packed.stack).model_dump(mode="json"),
        frequencies=frequency_records(packed.stack),
        generation_config=model.can_generate(),
        tied_head=tied,
        matrices=records,
        checksums=file.write(stage / TENSORS, tensors),
        other_files=other_files,
    )
    (stage / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [manifest.model_class], store.precision.dtype
    if packed.head is not None and not tied:  # transformers unties them if a checkpoint holds two different matrices.
        config.tie_word_embeddings = False
    config.to_json_file(stage / CONFIG)
    if manifest.generation_config:
        model.generation_config.to_json_file(stage / GENERATION_CONFIG)


def _stock_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The entries of its state dict that the store does not hold."""
    tensors = {name: each for name, each in model.named_parameters() if not isinstance(each, PackedParameter)}
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                tensors[f"{path}.{name}".lstrip(".")] = buffer.clone()
    return tensors


def _check_it_opens(model: Any, stage: Path) -> None:
    """Only the config is saved of the modules, so a model with layers cut or added by hand might not."""
    try:
        written = PackedFolder(Location(str(stage)))
        written.use_class(type(model))
        written.weightless_model()
    except BadFolder as error:
        raise ValueError(f"The model differs from its config, so its folder would not open: {error.cause}") from error
