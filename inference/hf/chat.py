"""Turns chat messages, with their tools and images, into a model's inputs, for the server and the commands.

The text is that of `apply_chat_template`. Only the template may write control tokens: where a message, a tool or a
variable spells one, such as `<|im_end|>` or `<image>`, it is tokenized as ordinary text.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .chat_mask import Mask
from .chat_messages import Conversation, Message, Tool
from .chat_renderer import Renderer
from .control_tokens import ControlTokens, Match

Tools = Sequence[Tool] | None
Variables = Mapping[str, Any] | None


class ChatTemplate:
    """The chat template of a processor, or else of a tokenizer. Any number of threads may share one.

    Messages and tools have OpenAI's shapes. `template_kwargs` sets the template's own variables, such as
    `enable_thinking`. Every method raises `ValueError` for a conversation that the model cannot be given.
    """

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        template = getattr(processor, "chat_template", None)
        if not template and not tokenizer.chat_template:
            raise ValueError("The model has no chat template")
        self.tokenizer, self._processor = tokenizer, processor
        self._is_processors = bool(template)
        self._renderer = Renderer(tokenizer, template["default"] if isinstance(template, dict) else template or None)
        self.source = self._renderer.source
        self.renders_tools = self._renderer.renders_tools
        """If false, the tools are described in the system prompt, and calls are text in the Hermes format."""
        self.takes_images = hasattr(processor, "image_processor")
        media = [str(value) for name, value in vars(processor).items() if name.endswith("_token")] if processor else []
        self._control = ControlTokens(tokenizer, template_text="\n".join(self._renderer.samples + media))

    def render(self, messages: Sequence[Message], tools: Tools = None, template_kwargs: Variables = None) -> str:
        """Return the prompt for the assistant's next turn. An image is the template's placeholder in it."""
        return self._render(Conversation.read(messages, tools, template_kwargs))

    def encode(self, messages: Sequence[Message], tools: Tools = None, template_kwargs: Variables = None) -> list[int]:
        """Return the token ids of the prompt."""
        conversation = Conversation.read(messages, tools, template_kwargs)
        if self._needs_processor(conversation):
            return self._process(conversation)["input_ids"][0].tolist()
        return self._tokenize(conversation)

    def inputs(
        self, messages: Sequence[Message], tools: Tools = None, template_kwargs: Variables = None
    ) -> dict[str, torch.Tensor]:
        """Return the arguments of `generate`, as a batch of one."""
        conversation = Conversation.read(messages, tools, template_kwargs)
        if self._needs_processor(conversation):
            return self._process(conversation)
        ids = torch.tensor([self._tokenize(conversation)])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _needs_processor(self, conversation: Conversation) -> bool:
        """A processor's template may leave the first token to the processor, as LLaVA's does."""
        return self._is_processors or bool(conversation.images)

    def _render(self, conversation: Conversation) -> str:
        if conversation.images and not self.takes_images:
            raise ValueError("The model takes no images")
        text = self._renderer.render(conversation)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The messages hold {text[error.start]!a}, which is half of a character") from None
        return text

    def _tokenize(self, conversation: Conversation) -> list[int]:
        text = self._render(conversation)
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        found = Counter(token for token in ids if token in self._control.spellings)
        separated = self._separate(conversation, text, found)
        return ids if separated is None else self._control.encode(*separated)

    def _separate(self, conversation: Conversation, text: str, found: Counter[int]) -> tuple[str, list[Match]] | None:
        """Return the prompt and the template's own control tokens in it, or None if all those `found` are its own.

        A template may trim, join or rewrite the messages, so searching them for control tokens is not enough. They
        are rendered a second time, masked so that they cannot spell any. What remains is the template's own.
        """
        try:
            mask = Mask(self._control, conversation, text)
            masked_text = self._renderer.render(mask.apply()) if mask.is_needed else text
        except RecursionError:
            raise ValueError("A schema or a call's arguments are nested too deeply") from None
        matches = self._control.find(masked_text)
        from_template = Counter(match.token for match in matches)
        from_messages = found - from_template
        if not from_messages:
            return None

        # The template should still see the markers that it acts on and removes, like `</think>` in an earlier answer.
        # It may remove a marker from the answers, and leave the same one in a question.
        markers = {self._control.spellings[token] for token in self._control.markers}
        consumed = {self._control.spellings[token] for token in self._control.markers - from_messages.keys()}
        choices = [markers] if consumed == markers else [markers, consumed]
        for in_answers in filter(None, choices):
            partly_masked = self._renderer.render(mask.apply(keep=consumed, keep_in_answers=in_answers))
            partly_matched = self._control.find(partly_masked)
            if Counter(match.token for match in partly_matched) <= from_template:
                masked_text, matches = partly_masked, partly_matched
                break
        return mask.remove(masked_text), matches

    def _process(self, conversation: Conversation) -> dict[str, torch.Tensor]:
        """Run the processor, which takes all control text for tokens. So it is shown the end token in place of each
        that the template did not write, and that token is then replaced by the text's own ids."""
        text = self._render(conversation)
        separated = self._separate(conversation, text, Counter(match.token for match in self._control.find(text)))
        if separated is None:
            return self._run_processor(text, conversation.images)

        text, own = separated[0], set(separated[1])
        end, end_id = self.tokenizer.eos_token or "", self.tokenizer.eos_token_id
        pieces, replacements, position = [], [], 0
        for match in self._control.find(text):
            if match not in own or match.token == end_id:
                pieces += [text[position : match.start], end]
                replacements.append(None if match in own else text[match.start : match.end])
                position = match.end
        inputs = self._run_processor("".join(pieces) + text[position:], conversation.images)
        ids = inputs["input_ids"][0].tolist()
        if ids.count(end_id) != len(replacements):
            raise ValueError("A message spells a control token, which this model's processor cannot keep as text")
        # After another token, since SentencePiece puts a space at the start of a text.
        spelled = {
            spelling: self._control.encode(end + spelling, [Match(end_id, 0, len(end))])[1:] if spelling else [end_id]
            for spelling in set(replacements)
        }
        remaining = iter(replacements)
        groups = [spelled[next(remaining)] if token == end_id else [token] for token in ids]
        counts = torch.tensor([len(group) for group in groups])
        per_token = {name: x.repeat_interleave(counts, 1) for name, x in inputs.items() if x.shape == (1, len(ids))}
        return inputs | per_token | {"input_ids": torch.tensor([[token for group in groups for token in group]])}

    def _run_processor(self, text: str, images: list[Any]) -> dict[str, torch.Tensor]:
        """Call the processor as its `apply_chat_template` does."""
        start = self.tokenizer.bos_token
        options = {"add_special_tokens": False} if start and text.startswith(start) else {}
        return dict(self._processor(text=text, images=[images] if images else None, return_tensors="pt", **options))
