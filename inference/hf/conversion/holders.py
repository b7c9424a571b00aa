"""Finds the models in what `init_inference` is given: a pipeline, a sentence-transformers model or any `nn.Module`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...engine import InferenceEngine
from ...engine.runner import Runner
from ...families.family import UnsupportedModel
from ..patching import module_walks
from ..patching.forward import BodyForward
from ..patching.padding import call_skipping_padding, call_skipping_pooler
from ..patching.parameter import PackedParameter
from ..patching.replacement import Replacement
from ..patching.watch import has_user_hooks

# The results of these pipelines come only from the logits of tokens that are not padding.
_MASKING_PIPELINES = ("FillMaskPipeline", "TokenClassificationPipeline")
_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")


def held_models(holder: Any) -> list[Any]:
    """Return the outermost Hugging Face models in `holder`, which may itself be one. A module that holds none is
    itself the model."""
    root = holder.model if _is_pipeline(holder) else holder
    if not isinstance(root, nn.Module):
        parts = [name for name, part in getattr(holder, "__dict__", {}).items() if isinstance(part, nn.Module)]
        raise UnsupportedModel(
            f"init_inference takes an nn.Module or a transformers pipeline, not {type(holder).__name__}"
            + (f". Call it on each of the modules that you want converted: {', '.join(parts)}" if parts else "")
        )
    if any(isinstance(module, InferenceEngine) for module in root.modules()) or any(
        isinstance(weight, PackedParameter) for weight in root.parameters()
    ):
        raise UnsupportedModel("This model has already been converted by init_inference; load it again to change it")
    if not (found := list(dict.fromkeys(_outermost(root, models=True)))):
        _check_plain_module(root)
        return [root]
    modules = [module for model in found for module in model.modules()]
    if len(set(modules)) < len(modules):
        raise UnsupportedModel(f"The models in this {type(holder).__name__} share modules: convert one of them alone")
    return found


def _check_plain_module(model: nn.Module) -> None:
    kind = type(model).__name__
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedModel(
                f"{path or 'The model'} is a TorchScript module, which cannot reach our kernels: pass the Python one"
            )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedModel(f"{name} of {kind} has no values yet: call the model once before init_inference")
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise UnsupportedModel(
                f"{name} of {kind} is a {type(tensor).__name__}: pass the model before it is quantized or sharded"
            )
    if not any(weight.is_floating_point() for weight in model.parameters()):
        raise UnsupportedModel(f"{kind} has no floating-point parameters, so there is nothing to convert")


def change(holder: Any) -> str | None:
    """Describe a change since conversion that makes a fused model in `holder` run its stock forward, if there is
    one."""
    forwards = (vars(module).get("forward") for module in (holder.model if _is_pipeline(holder) else holder).modules())
    return next(filter(None, (forward.change() for forward in forwards if isinstance(forward, BodyForward))), None)


def follow(holder: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    """Move the holder's other modules to its models' new `device`, and cast them if `dtype` is given."""
    if _is_pipeline(holder):
        holder.device, holder = device, holder.model
    for module in _outermost(holder, models=False):
        module._apply(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None), recurse=False)


def patch_methods(holder: Any, runners: dict[Any, Runner]) -> None:
    """Patch the holder's methods to tell its models which results are not read, and to repeat no walk of them."""
    if _is_pipeline(holder):
        if _library_class(holder, "transformers") in _MASKING_PIPELINES and holder.model in runners:
            _PipelineForward(holder, runners[holder.model], "_forward").install()
        return
    bodies = {model.base_model: runner for model, runner in runners.items()}  # The holder may have dropped a head.
    for module in _outermost(holder, models=False):
        if _library_class(module, "sentence_transformers") in ("SentenceTransformer", "CrossEncoder", "SparseEncoder"):
            module_walks.install(module)
        if _library_class(module, "sentence_transformers") == "SentenceTransformer" and "encode" not in vars(module):
            inside = [bodies[child] for child in module.modules() if child in bodies]
            if len(inside) == 1:
                _Encode(module, inside[0], "encode").install()


def ignores_pooler(sentence_model: Any) -> bool:
    """Tell whether the transformer has a pooler that the library does not read, and that has no hook."""
    stage = next(iter(sentence_model))
    outputs = [way["method_output_name"] for way in getattr(stage, "modality_config", {}).values()]
    model = stage._modules.get("model") if outputs == ["last_hidden_state"] else None
    pooler = None if model is None else model._modules.get("pooler")
    return pooler is not None and all(map(_is_untouched, pooler.modules()))


def _outermost(module: nn.Module, models: bool) -> Iterator[Any]:
    """Yield the outermost transformers models if `models` is true, and otherwise all the modules outside them."""
    is_model = isinstance(module, PreTrainedModel)
    if is_model == models:
        yield module
    if not is_model:
        for child in module.children():
            yield from _outermost(child, models)


def _is_pipeline(holder: Any) -> bool:
    """Recognize a pipeline by the name of its base class, since importing the pipelines takes seconds."""
    return any(
        (cls.__module__, cls.__name__) == ("transformers.pipelines.base", "Pipeline") for cls in type(holder).__mro__
    )


def _library_class(value: Any, library: str) -> str:
    return type(value).__name__ if type(value).__module__.startswith(f"{library}.") else ""


def _is_untouched(module: nn.Module) -> bool:
    """Tell whether the module has no hook or patched forward through which the user could see its output."""
    return isinstance(vars(module).get("forward"), Replacement | None) and not has_user_hooks(module)


class _PipelineForward(Replacement):
    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return call_skipping_padding(
            self.runner if _is_untouched(self.module.model) else None, self.stock, args, kwargs
        )


class _Encode(Replacement):
    """Replaces `SentenceTransformer.encode`. Its `forward` also returns the token embeddings, so it skips no
    padding."""

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs
        wanted = arguments.get("output_value", "sentence_embedding")
        if wanted != "sentence_embedding" or not self._pools_real_tokens():
            return call_skipping_padding(None, self.stock, args, kwargs)
        poolerless = self.runner if ignores_pooler(self.module) else None
        return call_skipping_pooler(poolerless, call_skipping_padding, self.runner, self.stock, args, kwargs)

    def _pools_real_tokens(self) -> bool:
        stages = list(self.module)
        names = [_library_class(stage, "sentence_transformers") for stage in stages]
        if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(_AFTER_POOLING):
            return False
        return all(map(_is_untouched, (self.module, *stages, *stages[0].children())))
