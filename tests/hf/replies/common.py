"""A model's format with its tokenizer, and tools of many shapes."""

import json
from functools import cache

from inference.hf.detokenize import Vocabulary
from inference.hf.grammar import GrammarCompiler
from inference.hf.replies import ReplyFormat, join_deltas

from .. import real_templates

FORMATS = ["qwen3", "qwen3_5_think", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "gemma4", "gptoss"]
FORMATS += ["lfm2_2_5_v3", "smollm2"]
"""One model for each format."""
QUESTION = [{"role": "user", "content": "Hi"}]


def tool(name, properties=None, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties or {}, **keywords}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters, "strict": strict},
    }


def calls_of(message):
    calls = (call["function"] for call in message.get("tool_calls", []))
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


class Model:
    def __init__(self, tokenizer):
        self.tokenizer, self.format, self.vocabulary = tokenizer, ReplyFormat(tokenizer), Vocabulary(tokenizer)
        self.stops = self.format.stop_token_ids | {tokenizer.eos_token_id}
        self.compiler = GrammarCompiler(tokenizer, len(tokenizer), self.stops)
        self.prompt = self.render(QUESTION, add_generation_prompt=True)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def written(self, calls=(), content="", reasoning=None):
        """Return the tokens of a reply, as the template renders it."""
        message = {"role": "assistant", "content": content}
        if reasoning:
            message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)
        if calls:
            functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
            message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": call} for call in functions]
        text, prompt = self.render([*QUESTION, message], tokenize=False), self.tokenizer.decode(self.prompt)
        assert text.startswith(prompt)
        tokens = self.encode(text.removeprefix(prompt))
        return tokens[: next((at for at, token in enumerate(tokens) if token in self.stops), None)]

    def deltas(self, tokens, stops=(), prompt=None, **request):
        stream, deltas = self.format.stream(self.vocabulary, prompt or self.prompt, stops, **request), []
        for token in [*tokens, None]:
            deltas.append(stream.add(token, token is None))
            if stream.stopped:
                break
        return deltas

    def read(self, reply, **options):
        return join_deltas(self.deltas(self.encode(reply) if isinstance(reply, str) else reply, **options))

    def mask(self, **request):
        return self.compiler.compile(self.format.grammar(self.prompt, **request)).new_mask()


@cache
def model(name):
    return Model(real_templates.tokenizer(name))
