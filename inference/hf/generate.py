"""Our own loop for plain greedy decoding and sampling. Every other request runs transformers' loop on our forward."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation.configuration_utils import GenerationMode

from ..engine.decoding import Decoding
from ..engine.runner import Runner
from ..models.family import ModelMap
from ..ops.sample import MAX_BANNED, Sampling
from ..runtime.batch import Batch
from . import compat
from .conventions import may_switch_frequencies, pack_for
from .forward import Replacement
from .lockstep import FirstRanksScores

# transformers does not pass these on to a custom loop, or the caller would look into them afterwards.
_STOCK_LOOP_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus", "tokenizer", *compat.CACHE_NAMES)
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


class _NeedsStockLoop(Exception):
    """Raised before any token is made or streamed, once transformers has resolved what the request asks for."""


class Generate(Replacement):
    def __init__(self, module: Any, runner: Runner, layout: ModelMap) -> None:
        super().__init__(module, runner, "generate")
        self._layout = layout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 4 and all(kwargs.get(name) is None for name in _STOCK_LOOP_ARGUMENTS):
            loop = partial(_loop, self.runner, self._layout, kwargs.get("streamer"))
            try:
                return self.stock(*args, **kwargs | {"streamer": None, "custom_generate": loop})
            except _NeedsStockLoop:
                pass
        return self.stock(*args, **kwargs)


def _loop(
    runner: Runner,
    layout: ModelMap,
    streamer: Any,
    /,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> torch.Tensor:
    config = generation_config
    plain = config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    if not plain or config.return_dict_in_generate or model.training or model._forward_hooks:
        raise _NeedsStockLoop
    if config.do_sample and runner.model.config.stock_sampling:
        raise _NeedsStockLoop
    sampling, banned_until = _sampling(logits_processor, config.do_sample)
    prompts = _prompts(runner, layout, model, input_ids, inputs)
    stop = _Stop(stopping_criteria, config.max_length)
    if may_switch_frequencies(layout, prompts, stop.length):
        raise _NeedsStockLoop
    padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)

    if streamer is not None:
        streamer.put(input_ids.cpu())
    decoding = Decoding(runner, prompts, stop.length - prompts.length)
    columns = [input_ids.numpy(force=True).astype(np.int64)]
    for length in range(prompts.length, max(stop.length, prompts.length + 1)):
        if length == max(banned_until, prompts.length):
            sampling = replace(sampling, banned=())
        column = np.full((prompts.rows, 1), padding, np.int64)
        column[decoding.rows, 0] = decoding.next(sampling)
        columns.append(column)
        if streamer is not None:
            streamer.put(torch.tensor(column[:, 0]))
        going = ~stop(columns, input_ids.device)[decoding.rows]
        if not going.any():
            break
        if stop.tokens.size:  # Without an end token, transformers lets stopped rows run on.
            decoding.keep(going)
    if streamer is not None:
        streamer.end()
    return torch.from_numpy(np.concatenate(columns, axis=1)).to(input_ids.device)


def _sampling(processors: Any, do_sample: bool) -> tuple[Sampling, int]:
    """The sampler's settings, and the length at which its ban on the end tokens lifts."""
    settings: dict[str, Any] = {"temperature": 1.0}
    waiting = list(_WARPERS)
    banned: set[tuple[int, ...]] = set()
    until = 0
    for processor in processors:
        kind = type(processor)
        if kind is FirstRanksScores:  # Our loop shares the first rank's picks instead.
            continue
        if kind in waiting and do_sample:
            keeps_more = getattr(processor, "min_tokens_to_keep", 1) > 1
            if keeps_more or getattr(processor, "filter_value", -np.inf) > -np.inf:
                raise _NeedsStockLoop
            waiting = waiting[waiting.index(kind) + 1 :]
            settings[_WARPERS[kind]] = getattr(processor, _WARPERS[kind])
            continue
        if kind is transformers.MinLengthLogitsProcessor:
            until = max(until, processor.min_length)
        elif kind is transformers.MinNewTokensLengthLogitsProcessor:
            until = max(until, processor.prompt_length_to_skip + processor.min_new_tokens)
        else:
            raise _NeedsStockLoop
        banned.add(tuple(processor.eos_token_id.flatten().tolist()))
        if len(banned) > 1 or len(max(banned)) > MAX_BANNED or len(waiting) < len(_WARPERS):
            raise _NeedsStockLoop
    return Sampling(**(settings if do_sample else {}), banned=max(banned, default=())), until


def _prompts(runner: Runner, layout: ModelMap, model: Any, input_ids: torch.Tensor, inputs: dict[str, Any]) -> Batch:
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
    compat.pop_cache(inputs)
    others = {name for name, value in inputs.items() if value is not None} - {"logits_to_keep", "use_cache"}
    if others or input_ids.dim() != 2 or not input_ids.numel() or getattr(model.config, "is_causal", True) is False:
        raise _NeedsStockLoop
    shape = len(input_ids), input_ids.shape[1]
    batch = pack_for(layout, shape, runner.device, ids=input_ids, mask=mask, positions=positions)
    if batch.dense is not None or (mask is not None and not mask[:, -1].all()):
        raise _NeedsStockLoop
    runner.model.check_ids(input_ids.numpy(force=True))
    return batch


class _Stop:
    """The stopping criteria, with the two usual ones checked without torch."""

    def __init__(self, criteria: Any, length: int) -> None:
        self.length = length
        self.tokens = np.empty(0, np.int64)
        self._others = transformers.StoppingCriteriaList()
        self._done: np.ndarray | bool = False
        for criterion in criteria:
            if type(criterion) is transformers.MaxLengthCriteria:
                self.length = criterion.max_length
            elif type(criterion) is transformers.EosTokenCriteria:
                self.tokens = np.append(self.tokens, criterion.eos_token_id.numpy(force=True))
            elif hasattr(criterion, "eos_token_id"):
                raise _NeedsStockLoop
            else:
                self._others.append(criterion)

    def __call__(self, columns: list[np.ndarray], device: torch.device) -> np.ndarray:
        """Which rows have stopped by now."""
        done = (columns[-1] == self.tokens).any(1) | self._done
        if self._others:
            done |= self._others(torch.from_numpy(np.concatenate(columns, axis=1)).to(device), None).numpy(force=True)
        self._done = done
        return done
