"""Turns chat messages into token ids, for the server and the commands.

The text is that of `apply_chat_template`. Only the template may write control tokens: where a message spells one,
such as `<|im_end|>`, it is tokenized as ordinary text.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jinja2

from .control_tokens import ControlTokens

Message = dict[str, Any]
"""A `role`, a `content` and perhaps a `name`. The content is a string or a list of `{"type": "text", "text": ...}`."""

_PROBES = ("probe1", "probe2")
_PROBE_CONVERSATIONS = {"user": ["user"], "system": ["system", "user"], "assistant": ["user", "assistant", "user"]}


class ChatTemplate:
    """A tokenizer's chat template. Any number of threads may share one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Some templates read only strings and some only lists of parts, and given the other form they drop the text.
        self._needs_parts: set[str] = set()
        self._reads_parts: set[str] = set()
        samples = [tokenizer.get_chat_template()]
        for role in _PROBE_CONVERSATIONS:
            from_string, from_parts = self._probe(role, _PROBES[0]), self._probe(role, _parts(_PROBES))
            samples += [from_string, from_parts]
            is_printed_list = re.search(rf"""['"]text['"]: ['"]{_PROBES[0]}""", from_parts)
            if _PROBES[0] in from_parts and not is_printed_list:
                if _PROBES[0] not in from_string:
                    self._needs_parts.add(role)
                if _PROBES[1] in from_parts:
                    self._reads_parts.add(role)
        # The samples show the markers that the template assembles, as in `'<|' + role + '|>'`.
        self._control = ControlTokens(tokenizer, template_text="\n".join(samples))

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt for the assistant's next turn. Raise `ValueError` if the template refuses the messages."""
        return self._apply([self._in_template_form(message) for message in messages])

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Return the token ids of `render(messages)`.

        A template may trim, join or rewrite the messages, so searching them for control tokens is not enough. They
        are rendered a second time, masked so that they cannot spell any. What remains is the template's own.
        """
        text = self.render(messages)
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        found = Counter(token for token in ids if token in self._control.spellings)
        mask = _Mask(self._control, messages, text)
        masked_text = self.render(mask.apply(messages)) if mask.is_needed else text
        matches = self._control.find(masked_text)
        from_template = Counter(match.token for match in matches)
        from_messages = found - from_template
        if not from_messages:
            return ids

        # The template should still see the markers that it acts on and removes, like `</think>` in an earlier answer.
        # It may remove a marker from the answers, and leave the same one in a question.
        markers = {self._control.spellings[token] for token in self._control.markers}
        consumed = {self._control.spellings[token] for token in self._control.markers - from_messages.keys()}
        choices = [markers] if consumed == markers else [markers, consumed]
        for in_answers in filter(None, choices):
            partly_masked = self.render(mask.apply(messages, keep=consumed, keep_in_answers=in_answers))
            partly_matched = self._control.find(partly_masked)
            if Counter(match.token for match in partly_matched) <= from_template:
                masked_text, matches = partly_masked, partly_matched
                break
        return self._control.encode(mask.remove(masked_text), matches)

    def _apply(self, messages: list[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None

    def _in_template_form(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if not isinstance(content, str):
            if role in self._reads_parts:
                return message
            content = "\n".join(part["text"] for part in content)
        return message | {"content": _parts([content]) if role in self._needs_parts else content}

    def _probe(self, role: str, content: Any) -> str:
        """Render a short conversation in which `role` has this content. Return "" if the template fails on it."""
        messages = [
            {"role": role, "content": content}
            if speaker == role
            else self._in_template_form({"role": speaker, "content": "Hi"})
            for speaker in _PROBE_CONVERSATIONS[role]
        ]
        with suppress(ValueError):
            return self._apply(messages)
        return ""


class _Mask:
    """Swaps the characters that begin or end a control token for unused ones, one for one."""

    def __init__(self, control: ControlTokens, messages: Sequence[Message], rendered: str) -> None:
        characters = {character for text in _texts(messages) for character in set(text)}
        # A name may also be the middle of a token, as in `'<|' + name + '|>'`.
        names = {message.get("name", "") for message in messages}
        in_names = {character for name in names if control.has_substring(name) for character in name}
        delimiters = set(filter(control.is_delimiter, characters))
        used = characters | set(rendered)
        unused = (point for point in range(0x10FFFD, 0xDFFF, -1) if chr(point) not in used)
        self._for_names = dict(zip(map(ord, delimiters | in_names), unused, strict=False))
        self._for_content = {point: mask for point, mask in self._for_names.items() if chr(point) in delimiters}
        self.is_needed = bool(self._for_names)

    def apply(
        self, messages: Sequence[Message], keep: Collection[str] = (), keep_in_answers: Collection[str] = ()
    ) -> list[Message]:
        """Return masked copies of the messages. The strings in `keep_in_answers` stay as they are in the assistant's
        content, and those in `keep` in any other."""
        kept, kept_in_answers = (
            re.compile(f"({'|'.join(map(re.escape, sorted(strings))) or '(?!)'})")
            for strings in (keep, keep_in_answers)
        )

        def mask(role: str, text: str) -> str:
            pieces = (kept_in_answers if role == "assistant" else kept).split(text)
            pieces[::2] = [piece.translate(self._for_content) for piece in pieces[::2]]
            return "".join(pieces)

        return [
            message
            | {"content": _map_content(partial(mask, message["role"]), message["content"])}
            | ({"name": message["name"].translate(self._for_names)} if "name" in message else {})
            for message in messages
        ]

    def remove(self, text: str) -> str:
        return text.translate({mask: point for point, mask in self._for_names.items()})


def _parts(texts: Iterable[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _map_content(change: Callable[[str], str], content: Any) -> Any:
    return change(content) if isinstance(content, str) else _parts(change(part["text"]) for part in content)


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        content = message["content"]
        yield message.get("name", "")
        yield from [content] if isinstance(content, str) else (part["text"] for part in content)
