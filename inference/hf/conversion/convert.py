"""`init_inference`. Everything that can fail happens before the model is first changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ... import families
from ...config import DTYPE_NAMES, Architecture, ConfigSource, InferenceConfig, load_config
from ...distributed import groups
from ...engine import InferenceEngine
from ...engine.runner import Runner
from ...families.family import UnsupportedModel
from ...layers.storage import Storage
from ...layers.transformer import Transformer
from ...runtime import backend, huge_pages
from ..generation.generate import Generate
from ..generation.lockstep import ShardedGenerate
from ..generation.step_inputs import StepInputs
from ..patching.forward import BodyForward, HeadForward, WordsForward
from ..patching.parameter import PackedParameter
from ..patching.task import TaskForward, stock_class_name
from . import audit, holders, self_check
from .source import WeightReader


def init_inference(model: Any, config: ConfigSource = None, **kwargs: Any) -> InferenceEngine:
    """Converts a Hugging Face model in place to run on our kernels, and puts it in eval mode. `model` may also hold
    such models: a pipeline, a `SentenceTransformer`, a `CrossEncoder` or any other `nn.Module`.

    `config` is an `InferenceConfig`, a dict or the path of a JSON file; keywords override it. A model that cannot
    be run correctly is refused by name and left as it was.
    """
    requested = load_config(config, **kwargs)
    conversions = [_Conversion(each, requested) for each in holders.held_models(model)]
    first, cast = conversions[0], [each.dtype for each in conversions if each.dtype != each.model.dtype]
    if cast or any(each.device != each.model.device for each in conversions):
        holders.follow(model, first.device, cast[0] if cast else None)
    for conversion in conversions:
        conversion.install()
    runners = {each.model: each.runner for each in conversions if each.runner is not None}
    holders.keep_skipping_padding(model, runners)
    if isinstance(model, torch.nn.Module):
        model.eval()
    huge_pages.trim()
    return InferenceEngine(model, first.settings, *runners.values())


class _Conversion:
    """Making one checks and packs a model. Only `install` changes it."""

    def __init__(self, model: Any, requested: InferenceConfig) -> None:
        self.model, self.settings = model, requested
        self.runner: Runner | None = None
        self.device = groups.local_device(requested, model.device)
        _check_device(model.device, self.device)
        self.dtype = _activation_dtype(requested, model.dtype, self.device)
        if requested.replace_with_kernel_inject or requested.mp_size > 1:
            with self._plain_torch():
                self._pack()
        elif requested.dtype == torch.int8:
            raise ValueError("dtype='int8' needs replace_with_kernel_inject=True; DS_KI_FALLBACK runs it on torch")

    @contextmanager
    def _plain_torch(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _pack(self) -> None:
        model, base, device = self.model, self.model.base_model, self.device
        self._layout = layout = families.describe(base)
        resolved = {"dtype": self.settings.dtype or self.dtype, "device": device}
        self.settings = settings = _with_architecture(self.settings, layout.architecture, **resolved)
        head, body = model.get_output_embeddings(), base.get_submodule(layout.body)
        audit.check_code(model, body, head)
        # Our loop feeds the head straight from the last block, so nothing may stand between them.
        generates = model.can_generate() and set(model.children()) == {base, head}
        self._generates = generates and bool(stock_class_name(model)) and "generate" not in vars(model)
        self._reader = WeightReader(base, layout, head)
        ranks = groups.join(settings, device)
        with ranks.call():
            self.runner = Runner(Transformer(Storage(settings, device, self.dtype, ranks), self._reader.read()))
            audit.check_settings(base)
            self._forward = BodyForward(body, self.runner, layout)
            self._task = None if model is base else TaskForward(model, self.runner)
            if settings.self_check:
                self_check.check(model, self._forward, self._generates)
                self.runner.release()

    def install(self) -> None:
        model, runner = self.model, self.runner
        with self._plain_torch():
            if runner is not None:
                self._reader.replace(model, runner.model)
                del self._reader
            _cast(model, self.device, self.dtype)
        model.eval()
        if runner is None:
            return
        model.requires_grad_(False)
        words, head = model.base_model.get_submodule(self._layout.words), model.get_output_embeddings()
        _drop_training_hooks(words)
        WordsForward(words, runner).install()
        self._forward.install()
        if head is not None:
            HeadForward(head, runner).install()
        if self._task is not None:
            self._task.install()
        if self._generates:
            Generate(model, runner, self._layout).install()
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


def _drop_training_hooks(words: torch.nn.Module) -> None:
    """Gradient checkpointing and PEFT leave hooks that change no value, but would send every call to the stock
    forward. `disable_input_require_grads` removes only the latest."""
    for key, hook in list(words._forward_hooks.items()):
        if getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads."):
            del words._forward_hooks[key]


def _activation_dtype(config: InferenceConfig, own: torch.dtype, device: torch.device) -> torch.dtype:
    if config.dtype is not None and config.dtype.is_floating_point:
        return config.dtype
    if own not in DTYPE_NAMES or not own.is_floating_point:
        raise UnsupportedModel(f"The model is {own}: pass dtype='fp32', 'fp16' or 'bf16'")
    if config.dtype == torch.int8 and device.type == "cuda" and own != torch.bfloat16:
        return torch.float16
    return own


def _with_architecture(config: InferenceConfig, architecture: Architecture, **resolved: Any) -> InferenceConfig:
    # DeepSpeed's configs carry triangular_masking whatever the model, and DeepSpeed too lets the model decide.
    for name in sorted(config.model_fields_set & Architecture.model_fields.keys() - {"triangular_masking"}):
        given, found = getattr(config, name), getattr(architecture, name)
        if given != found and given != Architecture.model_fields[name].default:
            raise ValueError(f"{name}={given!r} was given, but the model has {found!r}: leave it out")
    return config.model_copy(update=dict(architecture) | resolved)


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
