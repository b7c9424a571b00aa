"""`generate` on the scheduler. A request that our loops cannot serve runs transformers' loop on our forward."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from ...batching.adapters import Adapter
from ...batching.packing import Inputs
from ...engine.request import Drafter, Prompt, SamplingParams, Sequence
from ...engine.runner import DraftModel, Runner
from ...engine.shared import SharedEngine
from ...engine.speculative import NgramDrafter
from ...families import multimodal
from ...families.family import Family
from .. import compat
from ..patching import adapter_names, stems
from ..patching.config_watch import ConfigWatch
from ..patching.conventions import pack_for
from ..patching.padding import call_skipping_padding
from ..patching.replacement import Replacement
from ..patching.watch import Watch
from . import image_cache, whisper
from .adapters import GenerationAdapters
from .loop import Loop
from .prompts import Prompts
from .stock_loop import NeedsStockLoop
from .structured import with_grammar_processor

# transformers does not pass these on to a custom loop.
_STOCK_LOOP_ARGUMENTS = ("assistant_tokenizer", "custom_generate", "synced_gpus", "token_healing")
_ONE_TOKEN = Inputs(1, 1, torch.zeros(1, 1, dtype=torch.int64, device="cpu"))


class Generate(Replacement):
    def __init__(self, module: Any, family: Family, runner: Runner, encoder: Runner | None) -> None:
        """Construct it after the forwards have been replaced."""
        super().__init__(module, runner, "generate")
        self.family, self.engine, self._encoder = family, SharedEngine(runner), encoder
        self.first_position = int(pack_for(family, _ONE_TOKEN, torch.device("cpu")).table["position"][0])
        self._watch = Watch(module, "generate", exclude=tuple(multimodal.towers(module)), allows_lora=True)
        self._adapters = GenerationAdapters(module, family)
        base, body = multimodal.text_model(module.base_model), family.unwrapped.body
        bodies = [body] if encoder is None else [body, ""]  # T5's stacks have copies of its config.
        self._config_watches = {path: ConfigWatch(base.get_submodule(path), path) for path in bodies}

    @staticmethod
    def of(model: Any) -> "Generate | None":
        """Return the `generate` of a converted model or an engine, unless something has taken its place."""
        method = vars(model.module if "inference_config" in vars(model) else model).get("generate")
        method = getattr(method, "inner", method)  # A sharded model wraps it.
        return method if isinstance(method, Generate) else None

    def sequences(
        self, token_ids: list[int], params: SamplingParams, seeds: Iterable[int], adapter: Adapter | None = None
    ) -> list[Sequence]:
        """Return a continuation for each seed, of a prompt that is a list of tokens and nothing else."""
        prompt = Prompt(token_ids, self.first_position, adapter=adapter)
        return [Sequence(prompt, params, seed, self.new_drafter()) for seed in seeds]

    def new_drafter(self) -> Drafter | None:
        return NgramDrafter() if self.runner.config.speculate else None

    def media_prompt(self, inputs: dict[str, torch.Tensor], adapter_name: str | None, cache_salt: str) -> Prompt:
        """Run the towers on a processor's output for one row, and return the prompt that holds their features."""

        def prepared(
            model: Any,
            input_ids: torch.Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **rest: Any,
        ) -> Prompts:
            compat.pop_cache(rest)
            length = input_ids.shape[1] + 1
            return Prompts(model, self.runner, self.family, input_ids, rest, generation_config, None, length, [None])

        inputs = {name: value.to(self.runner.device) for name, value in inputs.items()}
        with image_cache.in_use(cache_salt), self._choosing(adapter_name):
            prompts = self.stock(**inputs, max_new_tokens=1, custom_generate=prepared)
        return replace(prompts.for_engine(self.runner.model.internal_cache_layout)[0], cache_salt=cache_salt)

    def named_adapter(self, name: str) -> Adapter | None:
        """Return the LoRA adapter that PEFT has under this name. Raise `ValueError` if our loop cannot apply it."""
        with self._choosing(name):
            if reason := self.fallback_reason():
                raise ValueError(f"the fused layers do not apply {reason}")
            return self.adapters(1)[0]

    def _choosing(self, adapter_name: str | None) -> AbstractContextManager[None]:
        return adapter_names.choosing(self.module, adapter_name and [adapter_name], (), {})

    def adapters(self, rows: int, is_expanded: bool = False) -> list[Adapter | None]:
        """Return each row's LoRA adapter: that of the running call's `adapter_names`, or else the active one. Ask
        `fallback_reason` first. With `is_expanded`, there is a row for each beam or returned sequence."""
        return self._adapters.for_rows(self.module, rows, is_expanded) if self._watch.lora_layers else [None] * rows

    def check_is_text(self, token_ids: list[int], name: str) -> None:
        """Refuse a prompt for `sequences` that has a token which stands for an image, a video or a sound."""
        if self.family.wrapper and (token := self.family.wrapper.find_placeholder(token_ids)) is not None:
            raise ValueError(f"{name} has the token {token}, a placeholder for an image or a sound, but must be text")

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = with_grammar_processor(self.module, args, kwargs)
        try:
            if len(args) > 4:
                raise NeedsStockLoop("more than four positional arguments")
            if reason := next(filter(kwargs.get, _STOCK_LOOP_ARGUMENTS), None) or self.fallback_reason():
                raise NeedsStockLoop(reason)
            assistant = self._assistant(kwargs.get("assistant_model"))
            loop = Loop(
                self.runner,
                self.family,
                self.engine,
                kwargs.get("streamer"),
                assistant,
                compat.has_cache(kwargs),
                partial(self.adapters, is_expanded=True),
            )
            request = self._without_tokenizer(args, kwargs) | {"custom_generate": loop}
            request = {name: value for name, value in request.items() if name not in ("streamer", "assistant_model")}
            if self.family.wrapper is not None:
                with image_cache.in_use():
                    return self.stock(*args, **request)
            if self._encoder is None:
                return self.stock(*args, **request)
            with stems.EncoderOutputCache(self._encoder).kept():
                return call_skipping_padding(self._encoder, whisper.adapted(self.stock), args, request)
        except NeedsStockLoop as needs_stock_loop:
            needs_stock_loop.report(self.runner)
        return self.stock(*args, **kwargs)

    def fallback_reason(self) -> str | None:
        """Return why our loop cannot stand for the model, if it cannot. It calls no module, so none may have a hook."""
        model = self.module
        if model.training:
            return "training mode"
        if model._forward_hooks or model._forward_pre_hooks:
            return "forward hooks on the model"
        if reason := self._watch.fallback_reason(model):
            return reason
        if self._watch.lora_layers and (reason := self._adapters.fallback_reason(model)):
            return reason
        base = multimodal.text_model(model.base_model)
        if any(getattr(owner.config, "is_causal", True) is False for owner in (model, base)):
            return "is_causal=False"
        configs = (watch.fallback_reason(base.get_submodule(path)) for path, watch in self._config_watches.items())
        return next(filter(None, configs), None)

    def _assistant(self, model: Any) -> DraftModel | None:
        if model is None:
            return None
        assistant = Generate.of(model)
        if assistant is None or assistant.fallback_reason():
            raise NeedsStockLoop("an assistant that is not fused")
        if self.family.others or assistant.family.others:
            raise NeedsStockLoop("an assistant with an encoder")
        if model.config.get_text_config().vocab_size != self.module.config.get_text_config().vocab_size:
            raise NeedsStockLoop("an assistant with another vocabulary")
        return DraftModel(assistant.runner, assistant.first_position)

    def _without_tokenizer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """transformers drops the tokenizer on the way to a custom loop, so its stop strings become a criterion."""
        if kwargs.get("tokenizer") is None:
            return kwargs
        configs = (self.module.generation_config, *args[1:2], kwargs.get("generation_config"))
        if len(args) > 3 or any(
            config and (config.stop_strings is not None or config.token_healing) for config in configs
        ):
            raise NeedsStockLoop("stop strings or token healing in a generation config")
        request = {name: value for name, value in kwargs.items() if name not in ("tokenizer", "stop_strings")}
        if kwargs.get("stop_strings") is not None:
            criteria = list(kwargs.get("stopping_criteria") or ())
            if not any(type(criterion) is transformers.StopStringCriteria for criterion in criteria):
                criteria.insert(0, transformers.StopStringCriteria(kwargs["tokenizer"], kwargs["stop_strings"]))
            request["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        return request
