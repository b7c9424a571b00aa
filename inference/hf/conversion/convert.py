"""Converts models in place. Everything that can fail happens before the model is first changed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ... import architecture, env
from ...config import DTYPE_NAMES, Architecture, InferenceConfig
from ...distributed import groups
from ...distributed.ranks import Ranks
from ...engine.runner import Runner
from ...families.family import UnsupportedModel
from ...layers.transformer import Transformer
from ...runtime import backend, resident
from ...runtime.target import Target
from ...weights.entries import EMBEDDING, model_entries
from ...weights.formats import Precision
from ...weights.source import TensorSource
from ...weights.store import check_memory, check_shapes, pack
from ..generation.generate import Generate
from ..generation.lockstep import ShardedGenerate
from ..generation.step_inputs import StepInputs
from ..patching.forward import BodyForward, EmbeddingForward, HeadForward
from ..patching.parameter import PackedParameter
from ..patching.task import TaskForward, stock_class_name
from . import audit, holders, self_check
from .handles import install_handles
from .origin import Origin
from .source import model_spec


def convert(
    model: Any, origins: Sequence[Origin], requested: InferenceConfig, flags: env.Flags
) -> tuple[InferenceConfig, list[Runner]]:
    """There is an origin for each transformers model that `model` is or holds. Returns the first one's settings."""
    conversions = [_Conversion(origin, requested, flags) for origin in origins]
    first, cast = conversions[0], [each.dtype for each in conversions if each.dtype != each.model.dtype]
    if cast or any(each.device != each.model.device for each in conversions):
        holders.follow(model, first.device, cast[0] if cast else None)
    for conversion in conversions:
        conversion.install()
    runners = {each.model: each.runner for each in conversions if each.runner is not None}
    holders.keep_skipping_padding(model, runners)
    if isinstance(model, torch.nn.Module):
        model.eval()
    resident.trim_heap()
    return first.settings, list(runners.values())


class _Conversion:
    """Making one checks and packs a model. Only `install` changes it."""

    def __init__(self, origin: Origin, requested: InferenceConfig, flags: env.Flags) -> None:
        self.model, self.settings = origin.model, requested
        self.runner: Runner | None = None
        self.device = groups.local_device(requested, self.model.device)
        _check_device(self.model.device, self.device)
        precision = resolve_precision(requested, origin.dtype, self.device)
        self.dtype = precision.dtype
        if requested.replace_with_kernel_inject or requested.mp_size > 1:
            with self._plain_torch():
                self._pack(origin, precision, Target.resolve(requested, backend.indexed(self.device), flags))
        elif precision.weights.quantized:
            name = precision.weights.name
            raise ValueError(f"dtype={name!r} needs replace_with_kernel_inject=True; DS_KI_FALLBACK runs it on torch")

    @contextmanager
    def _plain_torch(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _pack(self, origin: Origin, precision: Precision, target: Target) -> None:
        model, base = self.model, self.model.base_model
        self._family = family = origin.family()
        spec = model_spec(model, family)
        resolved = {"dtype": self.settings.dtype or self.dtype, "device": self.device}
        self.settings = settings = architecture.fill_in(self.settings, spec.stack, **resolved)
        head, body = model.get_output_embeddings(), base.get_submodule(family.body)
        audit.check_code(model, body, head)
        # Our loop feeds the head straight from the last block, so nothing may stand between them.
        generates = model.can_generate() and set(model.children()) == {base, head}
        self._generates = generates and bool(stock_class_name(model)) and "generate" not in vars(model)
        ranks = groups.join(settings, self.device)
        with ranks.call():
            self._entries = entries = model_entries(spec, ranks)
            audit.check_modules(model, spec.stack, entries)
            weights = origin.weights(entries)
            check_shapes(entries, weights)
            audit.check_against_config(base, entries)
            _check_same_model(ranks, settings, weights)
            check_memory(entries, weights, precision, ranks, target)
            target.backend_of("linear")  # A build that fails should do so before the slow parts.
            # The stock model runs first, so that its working memory is gone before the packed weights exist.
            reference = origin.reference(family, weights, self._generates) if settings.self_check else None
            store = pack(entries, weights, precision, ranks, target, origin.progress)
            self.runner = Runner(Transformer(spec, store, target), settings)
            self._forward = BodyForward(body, self.runner, family)
            self._task = None if model is base else TaskForward(model, self.runner)
            if reference is not None:
                self_check.check(model, self._forward, reference, self._generates)
                self.runner.release()

    def install(self) -> None:
        model, runner = self.model, self.runner
        with self._plain_torch():
            if runner is not None:
                install_handles(model, self._entries, runner.model.store, runner.device)
            _cast(model, self.device, self.dtype)
        model.eval()
        if runner is None:
            return
        model.requires_grad_(False)
        table = model.base_model.get_submodule(self._family.stack.embedding.tokens)
        head = model.get_output_embeddings()
        _drop_training_hooks(table)
        EmbeddingForward(table, runner).install()
        self._forward.install()
        if head is not None:
            HeadForward(head, runner).install()
        if self._task is not None:
            self._task.install()
        if self._generates:
            Generate(model, runner, self._family).install()
        if StepInputs.applies_to(model):
            StepInputs(model, runner).install()
        if self.settings.mp_size > 1 and model.can_generate():
            ShardedGenerate(model, runner).install()


def _check_device(own: torch.device, target: torch.device) -> None:
    if own.type == "meta":
        raise UnsupportedModel("The model has no values: it is on the meta device. Load it without offloading.")
    if target.type == "meta":
        raise ValueError("device='meta' holds no values, so no model can run there")
    if target != own:
        backend.check_present(target)


def _drop_training_hooks(table: torch.nn.Module) -> None:
    """Gradient checkpointing and PEFT leave hooks that change no value, but would send every call to the stock
    forward. `disable_input_require_grads` removes only the latest."""
    for key, hook in list(table._forward_hooks.items()):
        if getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads."):
            del table._forward_hooks[key]


def resolve_precision(config: InferenceConfig, own: torch.dtype, device: torch.device) -> Precision:
    keeps_own = config.dtype is None or not config.dtype.is_floating_point
    if keeps_own and (own not in DTYPE_NAMES or not own.is_floating_point):
        raise UnsupportedModel(f"The model is {own}: pass dtype='fp32', 'fp16' or 'bf16'")
    return Precision.resolve(config.dtype, own, device)


def _check_same_model(ranks: Ranks, settings: InferenceConfig, weights: TensorSource) -> None:
    if ranks.size > 1:
        table = weights.matrices[EMBEDDING]
        row = table[table.shape[0] - 1 : table.shape[0]].float()  # Tells checkpoints and seeds apart.
        fields = settings.model_dump_json(include={*Architecture.model_fields, "dtype"})
        ranks.agree("model and dtype", fields, row.numpy(force=True).tobytes())


def _cast(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Like `model.to`, but buffers keep their dtype: RoPE's frequencies would lose their precision."""
    for parameter in model.parameters():
        if not isinstance(parameter, PackedParameter):
            # A copy, because one parameter left in a mapped checkpoint would keep the whole file in memory.
            parameter.data = parameter.data.to(device, dtype if parameter.is_floating_point() else None, copy=True)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not isinstance(buffer, PackedParameter):
                module._buffers[name] = buffer.to(device)
    model.config.dtype = dtype
