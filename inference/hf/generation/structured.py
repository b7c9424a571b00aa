"""The `response_format` argument of `generate`. It becomes a logits processor, which any of transformers' loops can
run, and which ours turn into the native sampler's token masks."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers

from ...engine.request import TokenMask
from ..grammar import GrammarCompiler, json_rule, response_schema
from ..patching.replacement import InstanceMethod
from ..replies import ReplyFormat

NewMask = Callable[[list[int]], TokenMask]
TOKENIZER_LOADER = "_load_tokenizer"
"""The attribute in which `from_pretrained` leaves a function that opens the model's tokenizer."""
_own_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_compiler, _reply_format = lru_cache(4)(GrammarCompiler), lru_cache(4)(ReplyFormat)


class GrammarProcessor(transformers.LogitsProcessor):
    """Bans the tokens that a grammar rules out. It serves one call of `generate`."""

    def __init__(self, new_mask: NewMask) -> None:
        self.new_mask = new_mask
        self._masks: list[TokenMask] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._masks:
            self._masks, self._prompt_length = list(map(self.new_mask, input_ids.tolist())), input_ids.shape[1]
        words = np.zeros((len(scores), -(-scores.shape[1] // 32)), np.int32)
        for mask, generated, out in zip(self._masks, input_ids[:, self._prompt_length :].tolist(), words, strict=True):
            mask.fill(generated, out)
        bits = np.unpackbits(words.view(np.uint8), 1, scores.shape[1], bitorder="little")
        allowed = torch.from_numpy(bits).to(scores.device, torch.bool)
        masked = scores.masked_fill(~allowed, -torch.inf)
        # The grammar overrules a processor that has banned all that it allows, as `min_new_tokens` does at its end.
        return masked.masked_fill_(allowed & masked.isneginf().all(1, keepdim=True), 0)


def mask_maker(model: Any, response_format: Any, tokenizer: Any, eos_token_id: Any) -> NewMask | None:
    """Compile a `response_format` for the model. Return None if it asks for plain text."""
    if response_format is None or (schema := response_schema(response_format)) is None:
        return None
    stop_token_ids = frozenset(() if eos_token_id is None else torch.as_tensor(eos_token_id).flatten().tolist())
    tokenizer = _own_tokenizer(model) if tokenizer is None else tokenizer
    size = model.config.get_text_config(decoder=True).vocab_size
    compiler, reply_format = _compiler(tokenizer, size, stop_token_ids), _reply_format(tokenizer)
    compiler.compile(f"start: {json_rule(schema)}")  # A bad schema should fail before the prompt runs.
    # A model that reasons may do so first, and must close a reasoning block that its prompt has opened.
    return lambda prompt_ids: compiler.compile(reply_format.grammar(prompt_ids, schema)).new_mask()


def requested_format(kwargs: dict[str, Any], generation_config: Any) -> Any:
    """Return a call's `response_format`. Like any setting, it may be in the config, and a keyword overrides that."""
    return kwargs.get("response_format", getattr(generation_config, "response_format", None))


def with_grammar_processor(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of a call of `generate`, with a processor in place of any `response_format`."""
    passed = args[1] if len(args) > 1 else kwargs.get("generation_config")
    response_format = requested_format(kwargs, passed)
    kwargs = {name: value for name, value in kwargs.items() if name != "response_format"}
    if response_format is None:
        return kwargs
    if kwargs.get("cache_implementation") == "paged":  # transformers then drops all logits processors.
        raise ValueError('response_format does not work with cache_implementation="paged": use generate_batch')
    configs = passed, model.generation_config
    eos_choices = kwargs.get("eos_token_id"), *(config and config.eos_token_id for config in configs)
    eos_token_id = next((eos for eos in eos_choices if eos is not None), None)
    if new_mask := mask_maker(model, response_format, kwargs.get("tokenizer"), eos_token_id):
        processors = [*(kwargs.get("logits_processor") or ()), GrammarProcessor(new_mask)]
        kwargs["logits_processor"] = transformers.LogitsProcessorList(processors)
    return kwargs


class StructuredGenerate(InstanceMethod):
    """transformers' `generate` with `response_format`, for a model that is not fused."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, "generate")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **with_grammar_processor(self.module, args, kwargs))


def _own_tokenizer(model: Any) -> Any:
    if model not in _own_tokenizers:
        by_name = partial(transformers.AutoTokenizer.from_pretrained, model.name_or_path, trust_remote_code=False)
        try:
            tokenizer = vars(model).get(TOKENIZER_LOADER, by_name)() if model.name_or_path else None
        except (OSError, ValueError):
            tokenizer = None
        if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):  # It is empty if it has no files.
            raise ValueError("response_format needs a tokenizer, and none opens beside this model: pass tokenizer=...")
        _own_tokenizers[model] = tokenizer
    return _own_tokenizers[model]
