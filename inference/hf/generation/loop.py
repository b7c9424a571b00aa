"""The decoding loop that transformers' `generate` is given, and calls once it has prepared a request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...batching.adapters import RowAdapters
from ...engine.runner import DraftModel, Runner
from ...engine.shared import SharedEngine
from ...engine.speculative import NgramDrafter
from ...families.family import Family
from .. import compat
from ..patching import cache, encoder_states
from ..patching.padding import call_skipping_padding
from .beams import beam_search
from .params import StopRules
from .prompts import Prompts
from .sampling import sample
from .stock_loop import NeedsStockLoop
from .trace import Trace

_STOCK_LOOP_SETTINGS = ("assistant_early_exit", "use_mtp", "speculation_type", "low_memory")
_BEAM_MODES = ("beam_search", "beam_sample")
_MODES = ("greedy_search", "sample", "assisted_generation", *_BEAM_MODES)


@dataclass(frozen=True, eq=False)
class Loop:
    """The loop of one call of `generate`. Whisper's `generate` calls it once for every segment."""

    runner: Runner
    family: Family
    engine: SharedEngine
    streamer: Any
    assistant: DraftModel | None
    caller_gave_cache: bool
    adapters: Callable[[int], RowAdapters]
    """Returns the LoRA adapter of each of so many rows."""
    trace: Trace | None = None
    """Is filled at each call, for word timestamps. transformers' loop returns its attention weights instead."""
    returns_cache: bool = True
    """False if the cache in the output would not reach the caller."""

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        request = input_ids, logits_processor, stopping_criteria, generation_config
        mode = generation_config.get_generation_mode().value
        if mode in _BEAM_MODES and self.streamer is not None:
            raise ValueError("A streamer cannot be used with beam search: set num_beams to 1")
        try:  # The caller's callbacks may run the encoder, and read its padding.
            return call_skipping_padding(None, self._run_on_engine, (model, *request, mode, dict(inputs)), {})
        except NeedsStockLoop as reason:
            # To begin again would run an encoder twice, and Whisper would decode its earlier segments again.
            if not self.family.others or mode not in _MODES:
                raise
            reason.report(self.runner)
        if self.trace is not None:
            generation_config.output_attentions = inputs["output_attentions"] = True
        if mode in _BEAM_MODES:
            return model._beam_search(*request, **inputs)
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        return model._sample(*request, streamer=self.streamer, **inputs)

    def _run_on_engine(
        self,
        model: Any,
        ids: torch.Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        mode: str,
        inputs: dict[str, Any],
    ) -> Any:
        kv_cache = compat.pop_cache(inputs)
        if not self.caller_gave_cache and not (config.return_dict_in_generate and self.returns_cache):
            kv_cache = None  # Nobody will see the one that transformers made.
        if reason := _fallback_reason(self.runner, config, mode, kv_cache):
            raise NeedsStockLoop(reason)
        stop, adapters = StopRules(criteria, config.max_length), self.adapters(len(ids))
        prompts = Prompts(model, self.runner, self.family, ids, inputs, config, kv_cache, stop.max_length, adapters)
        if mode in _BEAM_MODES:
            return beam_search(self.engine, prompts, processors, stop, config, self.trace)
        assistant = self.assistant and self.assistant._replace(max_tokens=config.num_assistant_tokens or None)
        speculates = assistant or self.runner.config.speculate or config.prompt_lookup_num_tokens
        new_drafter = NgramDrafter if speculates else lambda: None
        return sample(self.engine, prompts, processors, stop, config, self.streamer, new_drafter, assistant, self.trace)


def _fallback_reason(runner: Runner, config: Any, mode: str, kv_cache: Any) -> str | None:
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
        return cache.fallback_reason(kv_cache)
    if reason := encoder_states.cache_fallback_reason(kv_cache):
        return reason
    return "a filled cache" if kv_cache.get_seq_length() or kv_cache.cross_attention_cache.get_seq_length() else None
