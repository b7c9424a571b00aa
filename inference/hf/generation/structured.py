"""The `response_format` and `tools` arguments of `generate`. They become a logits processor, which any of transformers'
loops can run, and which ours turn into the native sampler's token masks."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from transformers.utils import get_json_schema

from ...engine.request import TokenMask
from ..grammar import GrammarCompiler, response_schema
from ..patching.replacement import InstanceMethod
from ..replies import ReplyFormat

NewMask = Callable[[list[int]], TokenMask]
TOKENIZER_LOADER = "_load_tokenizer"
"""The attribute in which `from_pretrained` leaves a function that opens the model's tokenizer."""
_TOOL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
_own_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_compiler = lru_cache(4)(GrammarCompiler)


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


def mask_maker(
    model: Any, response_format: Any, tokenizer: Any, eos_token_id: Any, **tool_options: Any
) -> NewMask | None:
    """Compile a `response_format`, and OpenAI's options for tools. Return None if they constrain nothing."""
    schema = None if response_format is None else response_schema(response_format)
    if schema is None and not tool_options:
        return None
    tokenizer = _own_tokenizer(model) if tokenizer is None else tokenizer
    # The grammar depends on the prompt, since a model must close a reasoning block that its prompt has opened.
    grammar: Callable[[list[int]], Any] = partial(ReplyFormat.of(tokenizer).grammar, schema=schema, **tool_options)
    if (for_no_prompt := grammar([])) is None:
        return None
    compiler = _compiler(tokenizer, model.config.get_text_config(decoder=True).vocab_size, _id_set(eos_token_id))
    compiler.compile(for_no_prompt)  # A bad schema should fail before the prompt runs.
    return lambda prompt_ids: compiler.compile(grammar(prompt_ids)).new_mask()


def requested_format(kwargs: dict[str, Any], generation_config: Any) -> Any:
    """Return a call's `response_format`. Like any setting, it may be in the config, and a keyword overrides that."""
    return kwargs.get("response_format", getattr(generation_config, "response_format", None))


def with_grammar_processor(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of a call of `generate`, with a processor in place of `response_format` and the tools."""
    passed = args[1] if len(args) > 1 else kwargs.get("generation_config")
    response_format = requested_format(kwargs, passed)
    tool_options = {name: kwargs[name] for name in _TOOL_OPTIONS if kwargs.get(name) is not None}
    kwargs = {name: value for name, value in kwargs.items() if name not in ("response_format", *_TOOL_OPTIONS)}
    if response_format is None and not tool_options:
        return kwargs
    if kwargs.get("cache_implementation") == "paged":  # transformers then drops all logits processors.
        raise ValueError('response_format and tools do not work with cache_implementation="paged": leave that out')
    if len(args) > 2:
        raise TypeError("With response_format or tools, pass logits_processor and later arguments by keyword")
    configs = passed, model.generation_config
    eos_choices = kwargs.get("eos_token_id"), *(config and config.eos_token_id for config in configs)
    eos, tokenizer = next((eos for eos in eos_choices if eos is not None), None), kwargs.get("tokenizer")
    if tools := tool_options.get("tools"):
        tool_options["tools"] = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
        ends_of_calls = ReplyFormat.of(_own_tokenizer(model) if tokenizer is None else tokenizer).stop_token_ids
        if not ends_of_calls <= _id_set(eos):
            eos = kwargs["eos_token_id"] = sorted(ends_of_calls | _id_set(eos))
    if new_mask := mask_maker(model, response_format, tokenizer, eos, **tool_options):
        processors = [*(kwargs.get("logits_processor") or ()), GrammarProcessor(new_mask)]
        kwargs["logits_processor"] = transformers.LogitsProcessorList(processors)
    return kwargs


class StructuredGenerate(InstanceMethod):
    """transformers' `generate` with `response_format` and `tools`, for a model that is not fused."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, "generate")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **with_grammar_processor(self.module, args, kwargs))


def _id_set(token_ids: Any) -> frozenset[int]:
    return frozenset(() if token_ids is None else torch.as_tensor(token_ids).flatten().tolist())


def _own_tokenizer(model: Any) -> Any:
    if model not in _own_tokenizers:
        by_name = partial(transformers.AutoTokenizer.from_pretrained, model.name_or_path, trust_remote_code=False)
        try:
            tokenizer = vars(model).get(TOKENIZER_LOADER, by_name)() if model.name_or_path else None
        except (OSError, ValueError):
            tokenizer = None
        if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):  # It is empty if it has no files.
            raise ValueError("Schemas and tools need a tokenizer, and the model has none saved: pass tokenizer=...")
        _own_tokenizers[model] = tokenizer
    return _own_tokenizers[model]
