"""`init_inference`. Everything that can fail happens before the model is first changed."""

from typing import Any

import torch
from transformers import PreTrainedModel

from .. import models
from ..config import DTYPE_NAMES, Architecture, ConfigSource, InferenceConfig, load_config
from ..engine import InferenceEngine
from ..engine.runner import Runner
from ..layers.storage import Storage
from ..layers.transformer import Transformer
from ..models.family import UnsupportedModel
from ..runtime import backend, comm, memory
from . import self_check
from .forward import BodyForward, HeadForward, WordsForward
from .generate import Generate
from .lockstep import ShardedGenerate
from .parameter import PackedParameter
from .step_inputs import StepInputs
from .task import TaskForward, stock_class_name
from .weights import WeightReader


def init_inference(model: Any, config: ConfigSource = None, **kwargs: Any) -> InferenceEngine:
    """Converts a Hugging Face model in place to run on our kernels, and puts it in eval mode.

    `config` is an `InferenceConfig`, a dict or the path of a JSON file; keywords override it. A model that cannot
    be run correctly is refused by name and left as it was.
    """
    requested = load_config(config, **kwargs)
    _check_model(model)
    device = comm.local_device(requested, model.device)
    _check_device(model.device, device)
    dtype = _activation_dtype(requested, model.dtype, device)
    if not requested.replace_with_kernel_inject and requested.mp_size == 1:
        if requested.dtype == torch.int8:
            raise ValueError("dtype='int8' needs replace_with_kernel_inject=True; DS_KI_FALLBACK runs it on torch")
        _cast(model, device, dtype)
        return InferenceEngine(model.eval(), requested, None)

    base = model.base_model
    layout = models.describe(base)
    settings = _with_architecture(requested, layout.architecture, dtype=requested.dtype or dtype, device=device)
    head = model.get_output_embeddings()
    body = base.get_submodule(layout.body)
    _check_forwards(model, body, head)
    # Our loop feeds the head straight from the last block, so nothing may stand between them.
    generates = model.can_generate() and set(model.children()) == {base, head}
    generates = generates and bool(stock_class_name(model)) and "generate" not in vars(model)
    reader = WeightReader(base, layout, head)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        runner = Runner(Transformer(Storage(settings, device, dtype, comm.join(settings, device)), reader.read()))
        forward = BodyForward(body, runner, layout)
        if settings.self_check:
            self_check.check(model, forward, generates)
            runner.release()
        reader.replace(model, runner.model)
        _cast(model, runner.device, dtype)
    del reader
    words = base.get_submodule(layout.words)
    _drop_training_hooks(words)
    WordsForward(words, runner).install()
    forward.install()
    if head is not None:
        HeadForward(head, runner).install()
    if model is not base:
        TaskForward(model, runner).install()
    if generates:
        Generate(model, runner, layout).install()
    if StepInputs.applies_to(model):
        StepInputs(model, runner).install()
    if settings.mp_size > 1 and model.can_generate():
        ShardedGenerate(model, runner).install()
    model.eval().requires_grad_(False)
    memory.trim()
    return InferenceEngine(model, settings, runner)


def _check_model(model: Any) -> None:
    if isinstance(model, InferenceEngine) or (
        isinstance(model, torch.nn.Module) and any(isinstance(each, PackedParameter) for each in model.parameters())
    ):
        raise UnsupportedModel("This model has already been converted by init_inference; load it again to change it")
    if hasattr(model, "peft_config") and not isinstance(model, PreTrainedModel):
        raise UnsupportedModel(f"{type(model).__name__} is a PEFT wrapper: call merge_and_unload() first")
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedModel(f"init_inference takes a transformers PreTrainedModel, not {type(model).__name__}")


def _check_device(own: torch.device, target: torch.device) -> None:
    if own.type == "meta":
        raise UnsupportedModel("The model has no values: it is on the meta device. Load it without offloading.")
    if target.type == "meta":
        raise ValueError("device='meta' holds no values, so no model can run there")
    if target != own:
        backend.check_present(target)


def _check_forwards(model: Any, body: Any, head: Any) -> None:
    """Our path stands for the stock arithmetic, so the modules that it bypasses must have no other."""
    bypassed = {each for name, each in body.named_modules() if not name.startswith("pooler")} | {head}
    for name, module in model.named_modules():
        place = f"{name or 'The model'} ({type(module).__name__})"
        # Removing accelerate's hook leaves the stock method behind, on the instance.
        patched = getattr(module.forward, "__func__", None) is not type(module).forward
        if "forward" in vars(module) and patched and (module in bypassed or module is model):
            raise UnsupportedModel(
                f"{place} has a patched forward. If accelerate's hooks did that, load the model without device_map "
                "or offloading; otherwise patch it after init_inference."
            )
        if module in bypassed and not type(module).forward.__module__.startswith(("torch.", "transformers.")):
            raise UnsupportedModel(
                f"{place} has a forward from {type(module).forward.__module__}, which our kernels would skip. "
                "Use the stock class: merge PEFT adapters with merge_and_unload(), and load unquantized."
            )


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
            module._buffers[name] = None if buffer is None else buffer.to(device)
    model.config.dtype = dtype
