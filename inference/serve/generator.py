"""A served model that generates text: its defaults, its adapters, and how its inputs become checked tokens."""

import asyncio
from collections.abc import Mapping
from typing import Any

import torch

from ..batching.adapters import Adapter
from ..cached import cached_property
from ..engine import InferenceEngine
from ..engine.shared import SharedEngine
from ..hf.chat import ChatTemplate
from ..hf.checkpoint import Checkpoint, reset_generation_config
from ..hf.detokenize import Vocabulary, end_token_ids, stop_strings
from ..hf.generation.generate import Generate
from ..hf.grammar import Grammar, GrammarCompiler
from ..hf.images import read_message_images
from ..hf.loading.adapter import AdapterFolder
from ..hf.loading.location import Location
from ..hf.patching.adapter_names import NO_ADAPTER
from ..hf.replies import ReplyFormat
from ..runtime.target import Target
from .decoding import Completion, EngineDecoding, ImageEncoding, ImagePrompt, StockLoopDecoding
from .errors import RequestError, refusing, too_long
from .schemas import MAX_INPUTS, Conversation, Texts, as_prompt_list
from .worker import Service

_IMAGE_REQUESTS = 2
"""How many requests may hold pixels at once. A small file can become a hundred megabytes of them."""


def open_adapter(folder: str) -> AdapterFolder:
    if (adapter := AdapterFolder.find(Location(folder))) is None:
        raise ValueError(f"--adapter takes a folder that PEFT saved, and {folder} is not one")
    return adapter


class Generator:
    tasks = ("generate",)

    def __init__(self, checkpoint: Checkpoint, name: str, adapters: Mapping[str, str]) -> None:
        self._name, self._tokenizer, self.positions = name, checkpoint.tokenizer, checkpoint.positions
        self._adapters = {name: open_adapter(folder) for name, folder in adapters.items()}
        self.vocabulary = Vocabulary(self._tokenizer)
        self._processor, self._why_no_images = None, f"{name} takes no images"
        if "image" in checkpoint.skeleton.input_modalities:
            try:
                self._processor = checkpoint.processor
            except ValueError as error:  # It still serves text.
                self._why_no_images = str(error)
        self.takes_images = hasattr(self._processor, "image_processor")
        self.image_permits = asyncio.Semaphore(_IMAGE_REQUESTS)
        has_template = self._tokenizer.chat_template or getattr(self._processor, "chat_template", None)
        self._template = ChatTemplate(self._tokenizer, self._processor) if has_template else None
        self.reply_format = ReplyFormat(self._tokenizer, self._template.source if self._template else None)
        self._is_also_encoder = bool(checkpoint.sentence_files.modules)
        self.engine: SharedEngine | None = None
        """None if the model generates with transformers' loop."""
        self.first_position = 0

    def start(self, engine: InferenceEngine) -> dict[type, Service]:
        """Return the worker's services, by the type of their jobs."""
        model = engine.module
        self.token_ids = range(model.get_input_embeddings().num_embeddings)
        self.defaults = model.generation_config
        self.stop_token_ids = end_token_ids(self.defaults, self._tokenizer) | self.reply_format.stop_token_ids
        self._logits_size = max(len(self.token_ids), model.config.get_text_config().vocab_size)
        reset_generation_config(model)
        self._generate = generate = Generate.of(model)
        if generate is None or generate.fallback_reason():
            if self._adapters:
                raise ValueError(f"--adapter needs a fused model, and {self._name} is not: give each one as a --model")
            return {Completion: StockLoopDecoding(model, Target.resolve(engine.inference_config), self.grammar)}
        adapters, peft_names = self._attach_adapters(model, generate)
        self.engine, self.first_position = generate.engine, generate.first_position
        # An embedder's forward needs the same buffers, so it cannot run in the middle of a step.
        decoding = EngineDecoding(generate, adapters, self.grammar, may_pause=not self._is_also_encoder)
        return {Completion: decoding, ImagePrompt: ImageEncoding(generate, peft_names)}

    def _attach_adapters(
        self, model: Any, generate: Generate
    ) -> tuple[dict[str | None, Adapter | None], dict[str | None, str]]:
        """Return each adapter and PEFT's name for it, by the name that clients use. None stands for the model as it was
        loaded, which may have an adapter of its own."""
        adapters: dict[str | None, Adapter | None] = {None: generate.adapters(1)[0]}
        peft_names: dict[str | None, str] = {}
        if self._adapters:
            peft_names[None] = next(iter(getattr(model, "peft_config", ())), NO_ADAPTER)
        for index, (name, folder) in enumerate(self._adapters.items()):
            peft_names[name] = f"served{index}"
            folder.attach(model, peft_names[name])
            try:
                adapters[name] = generate.named_adapter(peft_names[name])
            except ValueError as error:
                raise ValueError(f"{folder.name} cannot share its base model ({error}): give it as a --model") from None
        return adapters, peft_names

    def grammar(self, lark: str) -> Grammar:
        return self._compiler.compile(lark)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer, self._logits_size, self.stop_token_ids)

    def stop_strings(self, requested: str | list[str]) -> list[str]:
        return stop_strings(requested) + stop_strings(self.defaults.stop_strings)

    def chat_prompt(self, body: Conversation, max_characters: int = 0) -> tuple[list[int], dict[str, torch.Tensor]]:
        """Return the prompt's token ids, and if it has images all the arguments of `generate`. Refuse a text that is
        clearly too long for the model, unless it is within `max_characters`."""
        if self._template is None:
            raise RequestError(400, f"{self._name} has no chat template: use /v1/completions", "messages")
        if body.has_images and not self.takes_images:
            raise RequestError(400, self._why_no_images, "messages")
        fields = body.model_dump(include={"messages", "tools"}, exclude_none=True)
        with refusing("messages"):
            conversation = read_message_images(fields["messages"]), fields["tools"], body.template_variables()
            if len(text := self._template.render(*conversation)) > max_characters:
                self._check_characters("messages", text)
            if not body.has_images:
                return self._template.encode(*conversation), {}
            inputs = self._template.inputs(*conversation)
            return inputs["input_ids"][0].tolist(), inputs

    def raw_prompts(self, prompts: Texts) -> list[list[int]]:
        """Return the token ids of each prompt of a completion. Here the text of a control token is that token."""
        items = as_prompt_list(prompts)
        if len(items) > MAX_INPUTS:
            raise RequestError(400, f"'prompt' has {len(items):,} items, and the limit is {MAX_INPUTS:,}", "prompt")
        return [self.check_prompt("prompt", self._encode(item) if isinstance(item, str) else item) for item in items]

    def _encode(self, prompt: str) -> list[int]:
        self._check_characters("prompt", prompt)
        return self._tokenizer(prompt, return_attention_mask=False, verbose=False)["input_ids"]

    def _check_characters(self, field: str, text: str) -> None:
        """Refuse a text that cannot fit, without the cost of tokenizing it."""
        if len(text) > (self.positions - 1) * self.vocabulary.max_token_chars:
            raise too_long(field, f"{len(text):,} characters", self.positions - 1)

    def check_prompt(self, field: str, ids: list[int], is_text: bool = True) -> list[int]:
        if not ids:
            raise RequestError(400, f"'{field}' has no tokens", field)
        if len(ids) >= self.positions:
            raise too_long(field, f"{len(ids):,} tokens", self.positions - 1)
        if is_text:
            self.check_ids(field, ids)
        if is_text and self._generate is not None:
            with refusing(field):
                self._generate.check_is_text(ids, f"'{field}'")
        return ids

    def check_ids(self, field: str, ids: list[int]) -> None:
        if ids and not (min(ids) in self.token_ids and max(ids) in self.token_ids):
            raise RequestError(400, f"'{field}' has a token id outside 0 to {self.token_ids[-1]}", field)
