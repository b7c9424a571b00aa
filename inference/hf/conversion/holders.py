"""Objects that hold Hugging Face models: pipelines, sentence-transformers' models and any other `nn.Module`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...engine import InferenceEngine
from ...engine.runner import Runner
from ...families.family import UnsupportedModel
from ..patching.forward import BodyForward
from ..patching.padding import call_skipping
from ..patching.parameter import PackedParameter
from ..patching.replacement import Replacement
from ..patching.watch import has_users_hooks

# Their results come from the logits of real tokens alone.
_MASKING_PIPELINES = ("FillMaskPipeline", "TokenClassificationPipeline")
_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")


def held_models(holder: Any) -> list[Any]:
    """The outermost Hugging Face models in it, or itself if it is one."""
    root = holder.model if _is_pipeline(holder) else holder
    if not isinstance(root, nn.Module) or not (found := list(dict.fromkeys(_outermost(root, models=True)))):
        raise UnsupportedModel(
            f"init_inference takes a transformers model, a pipeline or a module that holds such models, "
            f"not {type(holder).__name__}"
        )
    if any(isinstance(each, InferenceEngine) for each in root.modules()) or any(
        isinstance(each, PackedParameter) for each in root.parameters()
    ):
        raise UnsupportedModel("This model has already been converted by init_inference; load it again to change it")
    modules = [module for model in found for module in model.modules()]
    if len(set(modules)) < len(modules):
        raise UnsupportedModel(f"The models in this {type(holder).__name__} share modules: convert one of them alone")
    return found


def change(holder: Any) -> str | None:
    """What has been done to a fused model in it since, if that makes it run its stock forward."""
    forwards = (vars(module).get("forward") for module in (holder.model if _is_pipeline(holder) else holder).modules())
    return next(filter(None, (each.change() for each in forwards if isinstance(each, BodyForward))), None)


def follow(holder: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    """Moves the rest of the holder to where its models now are, and casts it if `dtype` is given."""
    if _is_pipeline(holder):
        holder.device, holder = device, holder.model
    for module in _outermost(holder, models=False):
        module._apply(lambda each: each.to(device, dtype if each.is_floating_point() else None), recurse=False)


def keep_skipping_padding(holder: Any, runners: dict[Any, Runner]) -> None:
    """Tells the models in it when their holder will mask their padded positions."""
    if _is_pipeline(holder):
        if _library_class(holder, "transformers") in _MASKING_PIPELINES and holder.model in runners:
            _PipelineForward(holder, runners[holder.model], "_forward").install()
        return
    bodies = {model.base_model: runner for model, runner in runners.items()}  # The holder may have dropped a head.
    for module in _outermost(holder, models=False):
        if _library_class(module, "sentence_transformers") == "SentenceTransformer" and "encode" not in vars(module):
            inside = [bodies[child] for child in module.modules() if child in bodies]
            if len(inside) == 1:
                _Encode(module, inside[0], "encode").install()


def _outermost(module: nn.Module, models: bool) -> Iterator[Any]:
    """The models at the top of the tree, or else all the modules around them."""
    is_model = isinstance(module, PreTrainedModel)
    if is_model == models:
        yield module
    if not is_model:
        for child in module.children():
            yield from _outermost(child, models)


def _is_pipeline(holder: Any) -> bool:
    """By name, since importing the pipelines takes seconds."""
    return any(
        (each.__module__, each.__name__) == ("transformers.pipelines.base", "Pipeline") for each in type(holder).__mro__
    )


def _library_class(value: Any, library: str) -> str:
    return type(value).__name__ if type(value).__module__.startswith(f"{library}.") else ""


def _is_untouched(module: nn.Module) -> bool:
    """No code of the user's sees what it returns."""
    return isinstance(vars(module).get("forward"), Replacement | None) and not has_users_hooks(module)


class _PipelineForward(Replacement):
    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return call_skipping(self.runner if _is_untouched(self.module.model) else None, self.stock, args, kwargs)


class _Encode(Replacement):
    """`SentenceTransformer.encode`. Its `forward` also returns the token embeddings, so that computes them all."""

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        wanted = self.__signature__.bind_partial(*args, **kwargs).arguments.get("output_value", "sentence_embedding")
        masked = wanted == "sentence_embedding" and self._pools_real_tokens()
        return call_skipping(self.runner if masked else None, self.stock, args, kwargs)

    def _pools_real_tokens(self) -> bool:
        stages = list(self.module)
        names = [_library_class(stage, "sentence_transformers") for stage in stages]
        if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(_AFTER_POOLING):
            return False
        return all(map(_is_untouched, (self.module, *stages, *stages[0].children())))
