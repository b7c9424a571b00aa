"""Writes a converted model as a packed folder."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ...architecture import summarize
from ...config import DTYPE_NAMES
from ...weights import file
from ...weights.entries import HEAD
from ..conversion import audit, self_check
from ..patching.forward import BodyForward, HeadForward
from ..patching.parameter import PackedParameter
from ..patching.task import in_task_head
from ..patching.watch import has_users_hooks, patched_methods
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
        before, architecture = _last_save(folder)
        if save_more is not None:
            save_more(stage)
        added = sorted(str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file())
        others = before if save_more is None and architecture == _architecture(body) else added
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


def _last_save(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """The other files that the last save into this folder added, and its model's architecture."""
    with suppress(OSError, ValueError):
        last, root = Manifest.read(folder / MANIFEST), folder.resolve()
        inside = [name for name in last.other_files if (root / name).parent.resolve().is_relative_to(root)]
        return inside, last.architecture
    return [], {}


def _architecture(body: BodyForward) -> dict[str, Any]:
    return summarize(body.runner.model.stack).model_dump(mode="json")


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
        architecture=_architecture(body),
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
        model.generation_config.to_json_file(stage / GENERATION_CONFIG, keys_to_pop=["compile_config"])


def _stock_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The entries of its state dict that the store does not hold."""
    tensors = {name: each for name, each in model.named_parameters() if not isinstance(each, PackedParameter)}
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                tensors[f"{path}.{name}".lstrip(".")] = buffer.clone()
    return tensors


def _check_it_opens(model: Any, stage: Path) -> None:
    """Only the config is saved of the modules, so a model that was edited by hand might not, or not as itself."""
    try:
        written = PackedFolder(Location(str(stage)))
        written.use_class(type(model))
        written.check()
        difference = next(_stock_differences(model, written.skeleton), None)
    except BadFolder as error:
        difference = error.cause
    if difference:
        raise ValueError(f"The model differs from its config, so its folder would not give it back: {difference}")


def _stock_differences(model: Any, skeleton: Any) -> Iterator[str]:
    """In the task head and the pooler, which the body's watch does not see."""
    shapes = {name: each.shape for name, each in skeleton.state_dict().items()}
    for name, each in sorted(_stock_tensors(model).items()):
        if each.shape != shapes.get(name):
            yield f"{name} {'has another shape' if name in shapes else 'is not'} in its config's model"
    found = dict(model.named_modules())
    for path, twin in skeleton.named_modules():
        if (path and not in_task_head(model, path)) or (path not in found and path.startswith("pooler")):
            continue
        if (module := found.get(path)) is None or type(module) is not type(twin):
            yield f"{path} is not a {type(twin).__name__}"
        elif path and (has_users_hooks(module) or any(patched_methods(module))):
            yield f"{path} has a hook or a patched method"
        else:
            yield from audit.edited_settings(path, module, twin)
            yield from (
                f"{path}.{name} is missing"
                for name, _ in twin.named_parameters(recurse=False)
                if getattr(module, name) is None
            )
