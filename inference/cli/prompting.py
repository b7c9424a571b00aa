"""Turns a command's messages and image files into the arguments of `generate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..cached import cached_property
from ..hf.chat import ChatTemplate
from ..hf.chat_messages import Message
from ..hf.checkpoint import Checkpoint
from ..hf.images import from_file


class Prompter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.takes_images = "image" in checkpoint.skeleton.input_modalities

    def read_images(self, paths: Sequence[Path]) -> list[Any]:
        if paths and not self.takes_images:
            raise ValueError(f"{self._checkpoint.name} takes no images: choose a vision-language model")
        return [from_file(path) for path in paths]

    def chat(self, messages: Sequence[Message]) -> dict[str, torch.Tensor]:
        """Return the inputs for the assistant's next turn. Only a message with images has a list as its content."""
        if all(isinstance(message["content"], str) for message in messages) and self.has_text_template:
            return {"input_ids": torch.tensor([self._text_template.encode(messages)])}
        return self._image_template.inputs(messages)

    def raw(self, text: str, images: Sequence[Any]) -> dict[str, torch.Tensor]:
        """Return the inputs that continue the text. It has a placeholder for each image, or else they come first."""
        if not images:
            return {"input_ids": self._checkpoint.tokenizer(text, return_tensors="pt").input_ids}
        processor = self._checkpoint.processor
        placeholder = str(getattr(processor, "boi_token", None) or processor.image_token)
        text = text if placeholder in text else placeholder * len(images) + text
        return dict(processor(text=text, images=list(images), return_tensors="pt"))

    @property
    def has_text_template(self) -> bool:
        return bool(self._checkpoint.tokenizer.chat_template)

    def has_template(self, with_images: bool) -> bool:
        """LLaVA and others keep their chat template in the processor alone."""
        return bool(self._checkpoint.processor.chat_template) if with_images else self.has_text_template

    @cached_property
    def _text_template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint.tokenizer)

    @cached_property
    def _image_template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint.tokenizer, self._checkpoint.processor)
