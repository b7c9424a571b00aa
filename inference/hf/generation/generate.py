"""`generate` on the scheduler. A request that our loops cannot serve runs transformers' loop on our forward."""

import sys
from functools import partial
from typing import Any

import torch
import transformers

from ...engine.callers import Callers
from ...engine.drafters import Assistant, Lookup
from ...engine.runner import Runner
from ...engine.sequence import Drafter, Rules, Sequence
from ...families.family import Family
from ...runtime.batch import Inputs
from .. import compat
from ..patching import cache, encoder_states, stems
from ..patching.config_watch import ConfigWatch
from ..patching.conventions import pack_for
from ..patching.padding import call_skipping
from ..patching.replacement import Replacement
from ..patching.watch import Watch
from .beams import beam_search
from .prompts import Prompts
from .rules import NeedsStockLoop, Stop
from .sampling import sample

# transformers does not pass these on to a custom loop.
_STOCK_LOOP_ARGUMENTS = ("assistant_tokenizer", "custom_generate", "synced_gpus", "token_healing")
_STOCK_LOOP_SETTINGS = ("assistant_early_exit", "use_mtp", "speculation_type", "low_memory")
_ONE_TOKEN = Inputs(1, 1, torch.zeros(1, 1, dtype=torch.int64, device="cpu"))
_BEAM_MODES = ("beam_search", "beam_sample")
_MODES = ("greedy_search", "sample", "assisted_generation", *_BEAM_MODES)


class Generate(Replacement):
    def __init__(self, module: Any, family: Family, runner: Runner, encoder: Runner | None = None) -> None:
        """Made after the forwards have been replaced."""
        super().__init__(module, runner, "generate")
        self.family, self.callers, self._encoder = family, Callers(runner), encoder
        self.first_position = int(pack_for(family, _ONE_TOKEN, torch.device("cpu")).table["position"][0])
        self._watch = Watch(module, "generate")
        bodies = [family.body] if encoder is None else [family.body, ""]  # T5's stacks have copies of its config.
        self._config_watches = {path: ConfigWatch(module.base_model.get_submodule(path), path) for path in bodies}

    @staticmethod
    def of(model: Any) -> "Generate | None":
        """That of a converted model or an engine, unless something has taken its place."""
        method = vars(model.module if "inference_config" in vars(model) else model).get("generate")
        method = getattr(method, "inner", method)  # A sharded model's.
        return method if isinstance(method, Generate) else None

    def sequence(self, prompt: list[int], rules: Rules, seed: int) -> Sequence:
        """For a prompt that comes as a list of tokens and nothing else."""
        return Sequence(
            prompt.copy(), rules, seed, self.first_position, Lookup() if self.runner.config.speculate else None
        )

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) > 4:
                raise NeedsStockLoop("more than four positional arguments")
            if reason := next(filter(kwargs.get, _STOCK_LOOP_ARGUMENTS), None) or self.obstacle():
                raise NeedsStockLoop(reason)
            assistant = self._assistant(kwargs.get("assistant_model"))
            loop = partial(_loop, self, kwargs.get("streamer"), assistant, compat.has_cache(kwargs))
            request = self._without_tokenizer(args, kwargs) | {"custom_generate": loop}
            request = {name: value for name, value in request.items() if name not in ("streamer", "assistant_model")}
            if self._encoder is None:
                return self.stock(*args, **request)
            with stems.LastPass(self._encoder).kept():
                return call_skipping(self._encoder, self.stock, args, request)
        except NeedsStockLoop as detour:
            self.report(detour)
        return self.stock(*args, **kwargs)

    def report(self, detour: NeedsStockLoop) -> None:
        if self.runner.model.target.flags.verbose:
            print(f"fused-inference: generate runs transformers' loop, because of {detour}", file=sys.stderr)

    def obstacle(self) -> str | None:
        """Our loop calls no module, so nothing may be attached to one."""
        model = self.module
        if model.training:
            return "training mode"
        if model._forward_hooks or model._forward_pre_hooks:
            return "forward hooks on the model"
        if getattr(model.config, "is_causal", True) is False:
            return "is_causal=False"
        configs = (each.obstacle(model.base_model.get_submodule(path)) for path, each in self._config_watches.items())
        return self._watch.obstacle(model) or next(filter(None, configs), None)

    def _assistant(self, model: Any) -> Runner | None:
        if model is None:
            return None
        theirs = Generate.of(model)
        if theirs is None or theirs.obstacle():
            raise NeedsStockLoop("an assistant that is not fused")
        if self.family.other or theirs.family.other:
            raise NeedsStockLoop("an assistant with an encoder")
        if model.config.get_text_config().vocab_size != self.module.config.get_text_config().vocab_size:
            raise NeedsStockLoop("an assistant with another vocabulary")
        return theirs.runner

    def _without_tokenizer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """transformers drops the tokenizer on the way to a custom loop, so its stop strings become a criterion."""
        if kwargs.get("tokenizer") is None:
            return kwargs
        configs = (self.module.generation_config, *args[1:2], kwargs.get("generation_config"))
        if len(args) > 3 or any(each and (each.stop_strings is not None or each.token_healing) for each in configs):
            raise NeedsStockLoop("stop strings or token healing in a generation config")
        request = {name: value for name, value in kwargs.items() if name not in ("tokenizer", "stop_strings")}
        if kwargs.get("stop_strings") is not None:
            criteria = list(kwargs.get("stopping_criteria") or ())
            if not any(type(each) is transformers.StopStringCriteria for each in criteria):  # The caller's own wins.
                criteria.insert(0, transformers.StopStringCriteria(kwargs["tokenizer"], kwargs["stop_strings"]))
            request["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        return request


def _loop(
    owner: Generate,
    streamer: Any,
    assistant: Runner | None,
    given_cache: bool,
    /,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Any:
    rules = logits_processor, stopping_criteria, generation_config
    try:
        arguments = owner, streamer, assistant, given_cache, input_ids, *rules, dict(inputs)
        return call_skipping(None, _own_loop, arguments, {})  # The caller's callbacks may read an encoder's padding.
    except NeedsStockLoop as detour:
        # To begin again would run the encoder twice, and Whisper would decode its earlier segments again.
        mode = generation_config.get_generation_mode().value
        if owner.family.other is None or mode not in _MODES:
            raise
        owner.report(detour)
    if mode in _BEAM_MODES:
        return model._beam_search(input_ids, *rules, **inputs)
    if streamer is not None:
        streamer.put(input_ids.cpu())
    return model._sample(input_ids, *rules, streamer=streamer, **inputs)


def _own_loop(
    owner: Generate,
    streamer: Any,
    assistant: Runner | None,
    given_cache: bool,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
    inputs: dict[str, Any],
) -> Any:
    runner, kv_cache = owner.runner, compat.pop_cache(inputs)
    if not given_cache and not config.return_dict_in_generate:
        kv_cache = None  # Nobody will see the one that transformers made.
    mode = config.get_generation_mode().value
    if reason := _obstacle(runner, config, mode, kv_cache):
        raise NeedsStockLoop(reason)
    if mode in _BEAM_MODES and streamer is not None:
        raise ValueError("A streamer cannot be used with beam search: set num_beams to 1")
    stop = Stop(stopping_criteria, config.max_length)
    prompts = Prompts(runner, owner.family, input_ids, inputs, config, kv_cache, stop.length)
    if mode in _BEAM_MODES:
        return beam_search(owner.callers, prompts, logits_processor, stop, config)
    return sample(
        owner.callers, prompts, logits_processor, stop, config, streamer, partial(_drafter, runner, assistant, config)
    )


def _obstacle(runner: Runner, config: Any, mode: str, kv_cache: Any) -> str | None:
    if mode not in _MODES:
        return mode
    if name := next((name for name in _STOCK_LOOP_SETTINGS if getattr(config, name, None)), None):
        return name
    if config.do_sample and runner.config.stock_sampling:
        return "stock_sampling"
    if config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states):
        return "attentions or hidden states in the output"
    if config.cache_implementation == "quantized":
        return "a quantized cache"
    if kv_cache is None:
        return None
    if config.use_cache is False:
        return "a cache with use_cache=False"
    if not runner.model.stack.reads_encoder:
        return cache.obstacle(kv_cache)
    if reason := encoder_states.cache_obstacle(kv_cache):
        return reason
    return "a filled cache" if kv_cache.get_seq_length() or kv_cache.cross_attention_cache.get_seq_length() else None


def _drafter(runner: Runner, assistant: Runner | None, config: Any) -> Drafter | None:
    if assistant is not None:
        return Assistant(assistant, max(config.num_assistant_tokens or 20, 1))
    return Lookup() if runner.config.speculate or config.prompt_lookup_num_tokens else None
