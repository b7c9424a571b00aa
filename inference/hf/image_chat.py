"""Turns chat messages with images into the arguments of `generate`, with the model's own processor and template.

As in `chat.py`, only the template may write control tokens. So a message that spells `<image>` is text, and takes no
image's place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import torch

from .chat import Message
from .control_tokens import ControlTokens, special_token_ids


class ImageChat:
    """A message's content is a string, or a list of text parts and `{"type": "image", "image": a PIL image}`."""

    def __init__(self, processor: Any) -> None:
        if not getattr(processor, "chat_template", None) or not hasattr(processor, "image_processor"):
            raise ValueError("The model's processor has no chat template for images")
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._control = ControlTokens(self._tokenizer, template_text=str(processor.chat_template))

    def encode(self, messages: Sequence[Message]) -> dict[str, torch.Tensor]:
        """Return the inputs for the assistant's next turn, as a batch of one."""
        messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        if not any(self._control.find(text) for text in _texts(messages)):
            return self._checked_inputs(messages)
        # The processor reads control tokens in the text. So it is shown an unused one for each, which is then spelled.
        stand_in = self._unused_token(messages)
        spellings: list[str] = []
        replaced = [
            message | {"content": [self._replaced(part, stand_in, spellings) for part in message["content"]]}
            for message in messages
        ]
        inputs = self._checked_inputs(replaced)
        ids = inputs["input_ids"][0].tolist()
        if ids.count(stand_in) != len(spellings):
            raise ValueError(f"A message holds {spellings[0]!r}, which this model's template cannot keep as text")
        spelled = (self._control.encode(spelling, []) for spelling in spellings)
        pieces = [next(spelled) if token == stand_in else [token] for token in ids]
        counts = torch.tensor([len(piece) for piece in pieces])
        per_token = {name: x.repeat_interleave(counts, 1) for name, x in inputs.items() if x.shape == (1, len(ids))}
        return inputs | per_token | {"input_ids": torch.tensor([[token for piece in pieces for token in piece]])}

    def _checked_inputs(self, messages: list[Message]) -> dict[str, torch.Tensor]:
        """Run the processor, unless the template would join or trim the texts into a control token."""
        blank = _with_neutral_texts(messages)
        from_texts = sum(len(self._control.find(text)) for text in _texts(messages))
        found, from_template = (
            len(self._control.find(self._apply(chat, tokenize=False))) for chat in (messages, blank)
        )
        if found > from_template + from_texts:
            raise ValueError("The parts of a message together spell a control token: send them as one text")
        return dict(self._apply(messages, tokenize=True, return_dict=True, return_tensors="pt"))

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self._processor.apply_chat_template(messages, add_generation_prompt=True, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None

    def _unused_token(self, messages: list[Message]) -> int:
        """Return a special token that the processor does not write for these messages, and that marks no medium."""
        used = set(self._checked_inputs(_with_neutral_texts(messages))["input_ids"][0].tolist())
        media = [value for name, value in vars(self._processor).items() if name.endswith("_token")]
        for token in sorted(special_token_ids(self._tokenizer) & self._control.spellings.keys() - used):
            if self._control.spellings[token] not in map(str, media):
                return token
        raise ValueError("A message spells a control token, which this model's tokenizer cannot keep as text")

    def _replaced(self, part: dict[str, Any], stand_in: int, spellings: list[str]) -> dict[str, Any]:
        """Replace each control token in a part by `stand_in`, and append what it was to `spellings`."""
        if (text := part.get("text")) is None:
            return part
        pieces, position = [], 0
        for match in self._control.find(text):
            pieces += [text[position : match.start], self._control.spellings[stand_in]]
            spellings.append(text[match.start : match.end])
            position = match.end
        return part | {"text": "".join(pieces) + text[position:]}


def with_images(message: Message, images: Sequence[Any]) -> Message:
    """Put images before a message's text."""
    if not images:
        return message
    return message | {
        "content": [*({"type": "image", "image": image} for image in images), *_as_parts(message["content"])]
    }


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    return (part["text"] for message in messages for part in message["content"] if "text" in part)


def _with_neutral_texts(messages: Sequence[Message]) -> list[Message]:
    return [
        message | {"content": [part | {"text": "x"} if "text" in part else part for part in message["content"]]}
        for message in messages
    ]
