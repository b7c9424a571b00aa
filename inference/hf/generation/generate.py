"""Our own loop for greedy decoding and sampling. Every other request runs transformers' loop on our forward."""

from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation.configuration_utils import GenerationMode

from ...engine.decoding import Decoding
from ...engine.runner import Runner
from ...families.family import Family
from ...runtime.batch import Batch, Inputs
from .. import compat
from ..patching import cache
from ..patching.config_watch import ConfigWatch
from ..patching.conventions import may_switch_frequencies, pack_for
from ..patching.replacement import Replacement
from ..patching.watch import Watch
from .rules import Choice, NeedsStockLoop, Stop

# transformers does not pass these on to a custom loop.
_STOCK_LOOP_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus", "token_healing")


class Generate(Replacement):
    def __init__(self, module: Any, runner: Runner, family: Family) -> None:
        """Made after the forwards have been replaced."""
        super().__init__(module, runner, "generate")
        self.family = family
        self._watch, self._config_watch = Watch(module, "generate"), ConfigWatch(self._body, family.body)

    @property
    def _body(self) -> Any:
        return self.module.base_model.get_submodule(self.family.body)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 4 and not any(kwargs.get(name) for name in _STOCK_LOOP_ARGUMENTS) and self._is_plain():
            loop = partial(_loop, self, kwargs.get("streamer"), compat.has_cache(kwargs))
            try:
                request = self._without_tokenizer(args, kwargs)
                return self.stock(*args, **request | {"streamer": None, "custom_generate": loop})
            except NeedsStockLoop:
                pass
        return self.stock(*args, **kwargs)

    def _is_plain(self) -> bool:
        """Our loop calls no module, so nothing may be attached to one."""
        model = self.module
        hooked = model._forward_hooks or model._forward_pre_hooks
        return not (model.training or hooked or self._watch.obstacle(model) or self._config_watch.obstacle(self._body))

    def _without_tokenizer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """transformers drops the tokenizer on the way to a custom loop, so its stop strings become a criterion."""
        if kwargs.get("tokenizer") is None:
            return kwargs
        configs = (self.module.generation_config, *args[1:2], kwargs.get("generation_config"))
        if len(args) > 3 or any(each and (each.stop_strings is not None or each.token_healing) for each in configs):
            raise NeedsStockLoop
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
    given_cache: bool,
    /,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Any:
    runner, config, kv_cache = owner.runner, generation_config, compat.pop_cache(inputs)
    if not given_cache and not config.return_dict_in_generate:
        kv_cache = None  # Nobody will see the one that transformers made.
    _check_request(runner, config, kv_cache)
    choice, stop = Choice(logits_processor, config), Stop(stopping_criteria, config.max_length)
    past = 0 if kv_cache is None else kv_cache.get_seq_length()
    prompts = _prompts(owner, model, input_ids, inputs, config, past)
    if may_switch_frequencies(owner.family, prompts, stop.length - past):
        raise NeedsStockLoop
    padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    # Finished rows are dropped, unless the caller's code sees every row, as it does in transformers' loop.
    drops_rows = stop.tokens.size > 0 and kv_cache is None and not choice.needs_logits

    if streamer is not None:
        streamer.put(input_ids.cpu())
    start = input_ids.shape[1]
    buffers = None if kv_cache is None else cache.adopt(kv_cache, len(runner.model.blocks))
    history = _History(input_ids)
    done, blank = np.zeros(prompts.rows, bool), np.full(prompts.rows, padding, np.int64)
    ends = set(stop.tokens.tolist())
    with Decoding(runner, prompts, stop.length - start, buffers) as decoding:
        for length in range(start, max(stop.length, start + 1)):
            sampling = choice.sampling if length < choice.banned_until else choice.unbanned
            column = blank.copy()
            if choice.needs_logits:
                column[:] = runner.draw(choice.process(history.tensor(), decoding.logits()), sampling)
            else:
                column[decoding.rows] = decoding.next(sampling)
            if ends:  # Without an end token, transformers lets stopped rows run on.
                column[done] = padding
            tokens = column.tolist()
            if min(tokens) < 0 and (column[~done] < 0).any():
                raise FloatingPointError("The logits are not finite: check the weights, or use bf16 or fp32 for fp16")
            history.append(column)
            if streamer is not None:
                streamer.put(torch.tensor(column, device="cpu"))
            if stop.others or not ends.isdisjoint(tokens):
                done |= (column[:, None] == stop.tokens).any(1)
                if stop.others:
                    done |= stop.others(history.tensor(), choice.scores).numpy(force=True)
                if done.all():
                    break
                if drops_rows:
                    decoding.keep(~done[decoding.rows])
            decoding.feed(column[decoding.rows])
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return history.tensor()
    fields = {"sequences": history.tensor(), "scores": choice.scores, "logits": choice.logits}
    return compat.model_output("GenerateDecoderOnlyOutput", kv_cache, **fields)


def _check_request(runner: Runner, config: Any, kv_cache: Any) -> None:
    if (
        config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        or (config.do_sample and runner.config.stock_sampling)
        or (config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states))
        or config.cache_implementation == "quantized"
        or (kv_cache is not None and (config.use_cache is False or cache.obstacle(kv_cache)))
    ):
        raise NeedsStockLoop


def _prompts(
    owner: Generate, model: Any, input_ids: torch.Tensor, inputs: dict[str, Any], config: Any, past: int
) -> Batch:
    """The tokens after the `past` cached ones."""
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
    others = {name for name, value in inputs.items() if value is not None} - {"logits_to_keep", "use_cache"}
    if others or input_ids.dim() != 2 or not input_ids.numel() or getattr(model.config, "is_causal", True) is False:
        raise NeedsStockLoop
    rows, length = input_ids.shape
    covered = compat.mask_length(mask, config)
    if past and (past >= length or covered != length):
        raise NeedsStockLoop  # The ids do not begin with the cached tokens.
    if covered not in (None, length):
        raise ValueError(f"attention_mask has shape {[rows, covered]}, but input_ids has {[rows, length]}")
    if positions is not None:
        positions = positions[..., past - length :]
    ids, runner = input_ids[:, past:], owner.runner
    runner.check_ids(ids)
    batch = pack_for(owner.family, Inputs(rows, length - past, ids, mask, positions, past=past), runner.device)
    if batch.dense is not None or (mask is not None and not mask[:, -1].all()):
        raise NeedsStockLoop
    return batch


class _History:
    """The prompts and the tokens so far."""

    def __init__(self, prompts: torch.Tensor) -> None:
        self._joined = prompts.long()
        self._columns: list[np.ndarray] = []

    def append(self, column: np.ndarray) -> None:
        self._columns.append(column)

    def tensor(self) -> torch.Tensor:
        if self._columns:
            new = torch.from_numpy(np.stack(self._columns, axis=1)).to(self._joined.device)
            self._joined, self._columns = torch.cat([self._joined, new], 1), []
        return self._joined
