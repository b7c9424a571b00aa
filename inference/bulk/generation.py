"""Answers the prompts of a file, on the engine's continuous batch."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

from ..config import InferenceConfig
from ..engine.sampler import random_bits
from ..hf.checkpoint import Checkpoint
from ..hf.detokenize import TextStream, Vocabulary, end_token_ids, stop_strings
from ..hf.generation.stream import Item, continue_prompts
from ..hf.grammar import response_schema
from ..hf.replies import ReplyFormat, ReplyStream
from .job import DONE, Finish, Result, ShowProgress, Texts, windows

WINDOW_ROWS, WINDOW_CHARACTERS = 1024, 1 << 20
"""This much of the file is tokenized at a time."""
UNFINISHED = "cut short by --max-new-tokens"


class Generation:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: InferenceConfig,
        encode: Callable[[str], dict[str, Any]],
        is_chat: bool,
        seed: int | None,
        **options: Any,
    ) -> None:
        """`encode` turns a row's text into the inputs of `generate`. `options` are its other arguments."""
        checkpoint.check_request(config, 1, options["max_new_tokens"])
        self._checkpoint, self._config, self._encode = checkpoint, config, encode
        self._seed, self._options = secrets.randbits(64) if seed is None else seed, options
        self._vocabulary = Vocabulary(checkpoint.tokenizer)
        self._schema = response_schema(options["response_format"]) if "response_format" in options else None
        self._format = ReplyFormat(checkpoint.tokenizer) if is_chat or self._schema is not None else None
        self.columns = ["response", *["reasoning"] * bool(self._format and self._format.may_reason), "finish_reason"]

    def run(self, texts: Texts, finish: Finish, show_progress: ShowProgress) -> None:
        model = self._checkpoint.engine(self._config).module
        ends = end_token_ids(model.generation_config, self._checkpoint.tokenizer)
        ends |= self._format.stop_token_ids if self._format else frozenset()
        stops = stop_strings(model.generation_config.stop_strings)

        def items(window: list[tuple[int, str]]) -> Iterator[Item]:
            for number, text in window:
                try:
                    yield Item(number, self._prompt(text), random_bits(self._seed, number))
                except ValueError as error:
                    finish(number, error)

        groups = (list(items(window)) for window in windows(texts, WINDOW_ROWS, WINDOW_CHARACTERS))
        overrides = {"eos_token_id": sorted(ends) or None, "stop_strings": None, "num_beams": 1}
        for item, tokens in continue_prompts(model, groups, **self._options, **overrides):
            finish(item.key, tokens if isinstance(tokens, Exception) else self._result(item, tokens, ends, stops))

    def _prompt(self, text: str) -> list[int]:
        new_tokens = self._options["max_new_tokens"]
        room = self._checkpoint.positions - new_tokens + 1
        limit = f"and the model has room for {room:,} tokens beside {new_tokens:,} new ones"
        if len(text) > room * self._vocabulary.max_token_chars:  # It is refused without the cost of tokenizing it.
            raise ValueError(f"the prompt has {len(text):,} characters, {limit}")
        if not 0 < len(token_ids := self._encode(text)["input_ids"][0].tolist()) <= room:
            raise ValueError(f"the prompt has {len(token_ids):,} tokens, {limit}")
        return token_ids

    def _result(self, item: Item, tokens: list[int], ends: frozenset[int], stops: list[str]) -> Result:
        if self._format is None:
            stream = ReplyStream(TextStream(self._vocabulary, stops, item.token_ids))
        else:
            stream = self._format.stream(self._vocabulary, item.token_ids, stops, self._schema)
        deltas = []
        for at, token in enumerate(tokens, 1):
            deltas.append(stream.add(None if token in ends else token, last=at == len(tokens)))
            if stream.stopped:
                break
        is_whole = stream.stopped or tokens[-1] in ends
        fields = {
            "response": "".join(delta.content for delta in deltas),
            "reasoning": "".join(delta.reasoning for delta in deltas),
            "finish_reason": "stop" if is_whole else "length",
        }
        return Result({column: fields[column] for column in self.columns}, DONE if is_whole else UNFINISHED)
