"""Writes a converted model as a packed folder."""

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.parametrize import type_before_parametrizations as plain_class
from transformers import PreTrainedModel

from ...architecture import summarize
from ...config import DTYPE_NAMES, InferenceConfig
from ...engine.linear_tier import LinearTier
from ...families.family import Family
from ...weights import file
from ...weights.entries import HEAD
from ..conversion import audit, linear, linear_check, self_check, towers
from ..patching.forward import BodyForward
from ..patching.parameter import PackedParameter
from ..patching.peft_layers import find_peft_layers
from ..patching.task import in_task_head
from ..patching.watch import has_user_hooks, patched_methods
from . import atomic
from .destination import MODEL_FILES, Destination, check_destination, file_hashes
from .location import Location
from .manifest import (
    CONFIG,
    GENERATION_CONFIG,
    LINEAR,
    MANIFEST,
    SELF_CHECK,
    STOCK,
    TENSORS,
    LinearRecord,
    Manifest,
    StackRecord,
    frequency_records,
    stack_prefix,
)
from .packed_folder import BadFolder, PackedFolder

_FusedForwards = dict[str, list[BodyForward]]
"""Our forwards in each fused model, by its path: first that of its main stack, and then any other."""


def save_packed(model: Any, folder: str | os.PathLike[str], save_more: Callable[[Path], object] | None = None) -> None:
    """Save `model` into `folder`. `save_more` writes other files, such as the tokenizer's, into a staging folder."""
    bodies, folder = _fused_forwards(model), Path(folder)
    check_destination(folder)
    with atomic.staged(folder) as stage, torch.no_grad():
        destination = Destination(folder)
        if save_more is not None:
            save_more(stage.path)
        added = destination.claim(stage.path, sorted(set(atomic.list_files(stage.path)) - set(MODEL_FILES)))
        manifest = _write_model(model, bodies, stage.path)
        configs = [CONFIG, GENERATION_CONFIG] if manifest.generation_config else [CONFIG]
        manifest.other_files, manifest.file_hashes = added, file_hashes(stage.path, configs + added)
        kept: list[str] = []
        # The previous model's tokenizer stays only if nothing replaces it and it can belong to this model.
        if save_more is None and (previous := destination.manifest) and _same_architecture(previous, manifest):
            kept = manifest.other_files = previous.other_files
            manifest.file_hashes |= {name: previous.file_hashes[name] for name in kept if name in previous.file_hashes}
        manifest.write(stage.path / MANIFEST)
        _check_round_trip(model, bodies, stage.path)
        destination.claim(stage.path, configs)
        destination.retire(stage, kept)


def _tier(model: Any) -> LinearTier | None:
    return vars(model).get(linear.ATTRIBUTE)


def _fused_forwards(model: Any) -> _FusedForwards:
    """Return the forwards of each fused model, by its path. Raise if the model was changed after conversion."""
    if not isinstance(model, PreTrainedModel) and isinstance(model, torch.nn.Module) and _tier(model):
        raise TypeError(
            f"save_packed saves a transformers model, and no config could rebuild this {type(model).__name__}: save "
            "its weights before init_inference, and convert it again after loading them"
        )
    advice = "save the base model, and load the adapter on it; or merge them before init_inference"
    if not isinstance(model, PreTrainedModel):
        message = f"save_packed saves a transformers model, not the {type(model).__name__} that holds one"
        raise TypeError(f"{message}: {advice}" if hasattr(model, "peft_config") else message)
    if any(find_peft_layers(model)):
        raise ValueError(f"A packed folder cannot hold an adapter: {advice}")
    tier, parameters = _tier(model), dict(model.named_parameters(remove_duplicate=False))
    for entry in tier.entries if tier else ():
        if not isinstance(parameters.get(entry.name), PackedParameter):
            raise ValueError(f"A packed folder cannot hold {entry.name}, which was changed after init_inference")
    return {path: _stack_forwards(model.get_submodule(path)) for path in (tier.fused if tier else [""])}


def _stack_forwards(model: Any) -> list[BodyForward]:
    forwards = [vars(module).get("forward") for module in model.modules()]
    bodies = sorted(
        (forward for forward in forwards if isinstance(forward, BodyForward)), key=lambda forward: forward.family.name
    )
    if not bodies:
        raise ValueError("The model does not run on packed weights, so there are none to save: use save_pretrained")
    packed = bodies[0].runner.model
    if packed.store.ranks.size > 1:
        raise ValueError("This rank holds only its shard. Save with mp_size=1: the folder then opens at any mp_size.")
    change = next(filter(None, (body.change() for body in bodies)), None)
    for name, parameter in model.get_output_embeddings().named_parameters() if packed.head else ():
        operand = getattr(parameter, "operand", None)
        if not isinstance(parameter, PackedParameter) or (operand and operand.matrices[0].weight is not packed.head):
            change = change or f"the LM head's {name}, which was changed after init_inference"
    if change:
        raise ValueError(f"A packed folder cannot hold {change}")
    return bodies


def _same_architecture(previous: Manifest, new: Manifest) -> bool:
    stacks = [{path: stack.architecture for path, stack in saved.stacks.items()} for saved in (previous, new)]
    shapes = {name: (matrix.outputs, matrix.inputs) for name, matrix in previous.matrices.items()}
    # Which matrices the linear tier packs depends on the format, so the previous save may have more.
    linear_matrices = {name: matrix for name, matrix in new.matrices.items() if name.startswith(LINEAR)}
    return stacks[0] == stacks[1] and all(
        shapes.get(name) == (matrix.outputs, matrix.inputs) for name, matrix in linear_matrices.items()
    )


def _record(body: BodyForward, *others: BodyForward) -> StackRecord:
    packed = body.runner.model
    return StackRecord(
        architecture=summarize(packed.stack).model_dump(mode="json"),
        frequencies=frequency_records(packed.stack),
        tied_head=packed.head is not None and packed.head is packed.embed_tokens,
        others=[_record(other) for other in others],
    )


def _write_model(model: Any, bodies: _FusedForwards, stage: Path) -> Manifest:
    """Write the weights and the configs, and return the manifest that describes them."""
    parts = {
        stack_prefix(path): (
            stacks[0].runner.model.store,
            {body.family.prefix: self_check.record(body) for body in stacks},
        )
        for path, stacks in bodies.items()
    }
    tier, linear_record = _tier(model), None
    if tier is not None:
        parts[LINEAR] = tier.store, {"": linear_check.record(model)}
        linear_record = LinearRecord(
            reason=tier.reason, transposed={entry.name: entry.ref.transposed for entry in tier.entries}
        )
    records, tensors = {}, {STOCK + name: tensor for name, tensor in _stock_tensors(model).items()}
    for prefix, (store, samples) in parts.items():
        # A matrix that entries share goes under the first of their names, or the embedding's.
        names = sorted(store.matrices, key=lambda name: name == HEAD)
        for name in {id(store.matrices[name]): name for name in reversed(names)}.values():
            records[prefix + name], matrix_tensors = file.matrix_tensors(prefix + name, store.matrices[name])
            tensors |= matrix_tensors
        tensors |= {prefix + name: tensor for name, tensor in store.tensors.items()}
        for stack, sample in samples.items():
            results = {"hidden": sample.hidden} | ({} if sample.logits is None else {"logits": sample.logits})
            tensors |= {
                prefix + stack + SELF_CHECK + name: tensor for name, tensor in (sample.inputs | results).items()
            }
    precision = store.precision
    manifest = Manifest(
        model_class=type(model).__name__,
        weights=precision.weights.name,  # type: ignore[arg-type]  # pydantic checks these two.
        dtype=DTYPE_NAMES[precision.dtype],  # type: ignore[arg-type]
        stacks={path: _record(*stacks) for path, stacks in bodies.items()},
        linear=linear_record,
        eager_attention=model.config._attn_implementation == "eager",
        generation_config=model.can_generate(),
        matrices=dict(sorted(records.items())),
        checksums=file.write(stage / TENSORS, tensors),
        other_files=[],
    )
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [manifest.model_class], precision.dtype
    # transformers unties them if a checkpoint holds two different matrices.
    # In a model with an encoder, that key would also untie the two embeddings.
    if len(bodies.get("", ())) == 1 and bodies[""][0].runner.model.head and not manifest.stacks[""].tied_head:
        config.tie_word_embeddings = False
    manifest.config = config.to_json_string()
    (stage / CONFIG).write_text(manifest.config, encoding="utf-8")
    if manifest.generation_config:
        model.generation_config.to_json_file(stage / GENERATION_CONFIG, keys_to_pop=["compile_config"])
    return manifest


def _stock_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return the entries of the model's state dict that the store does not hold."""
    tensors = {name: weight for name, weight in model.named_parameters() if not isinstance(weight, PackedParameter)}
    tensors |= towers.stored_weights(model)
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                tensors[f"{path}.{name}".lstrip(".")] = buffer.clone()
    return tensors


def _check_round_trip(model: Any, bodies: _FusedForwards, stage: Path) -> None:
    """Check that the staged folder opens as the same model. The modules are rebuilt from the config alone, so a model
    that was edited by hand might fail to open, or open as a different one."""
    try:
        written = PackedFolder(Location(str(stage)))
        written.use_class(type(model))
        written.check()
        difference = next(
            _stock_differences(model, written.skeleton, bodies[""][0].family if "" in bodies else None), None
        )
        if not difference and len(bodies.get("", ())) != 1:  # A single stack's only tie is in its record.
            difference = _tying_difference(model, written.origin(InferenceConfig()).model)
    except BadFolder as error:
        difference = error.cause
    if difference:
        raise ValueError(f"The model differs from its config, so its folder would not give it back: {difference}")


def _tying_difference(model: Any, opened: Any) -> str | None:
    """Describe a parameter that is tied in only one of the two models. `named_parameters` lists a tied parameter under
    its first name alone."""
    names = dict(model.named_parameters()).keys() ^ dict(opened.named_parameters()).keys()
    return f"{min(names)} is tied otherwise" if names else None


def _stock_differences(model: Any, skeleton: Any, fused: Family | None) -> Iterator[str]:
    """Describe how the model differs from its config's skeleton, in the modules that no `Watch` covers. In a `fused`
    model those are only the task head, the stems and the pooler."""
    shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
    for name, tensor in sorted(_stock_tensors(model).items()):
        if tensor.shape != shapes.get(name):
            yield f"{name} {'has another shape' if name in shapes else 'is not'} in its config's model"
    modules = dict(model.named_modules())
    for path, expected in skeleton.named_modules():
        if (fused and path and not in_task_head(model, fused, path)) or (
            path not in modules and path.startswith("pooler")
        ):
            continue
        if (module := modules.get(path)) is None or plain_class(module) is not plain_class(expected):
            yield f"{path} is not a {type(expected).__name__}"
        elif path and (has_user_hooks(module) or any(patched_methods(module))):
            yield f"{path} has a hook or a patched method"
        else:
            saved = expected._buffers.keys() - expected._non_persistent_buffers_set
            yield from audit.edited_settings(path, module, expected, saved)
            yield from (
                f"{path}.{name} is missing"
                for name, _ in expected.named_parameters(recurse=False)
                if getattr(module, name) is None
            )
