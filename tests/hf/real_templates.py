"""Real chat templates, which trl ships, on tokenizers of bytes that have each model's own control tokens."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

import tokenizers
import transformers


class Model(NamedTuple):
    """The spellings of a model's added tokens, separated by spaces. `markers` are those that are not special."""

    eos: str
    special: str
    markers: str = ""
    bos: str | None = None


_QWEN = Model("<|im_end|>", "<|im_start|>", "<tool_call> </tool_call>")
_QWEN3 = _QWEN._replace(markers=f"{_QWEN.markers} <tool_response> </tool_response> <think> </think>")
_LLAMA = Model("<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>", bos="<|begin_of_text|>")
_MISTRAL = Model(
    "</s>",
    "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    bos="<s>",
)
_MISTRAL3 = _MISTRAL._replace(
    special=f"{_MISTRAL.special} [ARGS] [THINK] [/THINK] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [MODEL_SETTINGS] "
    "[/MODEL_SETTINGS]"
)
_GEMMA4 = Model(
    "<eos>",
    "<|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> "
    '<tool_response|> <|"|>',
    bos="<bos>",
)
_LFM2 = Model(
    "<|im_end|>",
    "<|im_start|> <|tool_list_start|> <|tool_list_end|> <|tool_call_start|> <|tool_call_end|> "
    "<|tool_response_start|> <|tool_response_end|>",
    bos="<|startoftext|>",
)

MODELS = {
    "qwen2_5": _QWEN,
    "qwen3": _QWEN3,
    "qwen3_5_think": _QWEN3,
    "qwen3_coder": _QWEN3,
    "llama3_1": _LLAMA,
    "llama3_2": _LLAMA,
    "mistral_7b_v0_3": _MISTRAL,
    "mistral_nemo": _MISTRAL,
    "mistral_medium_3_5": _MISTRAL3,
    "gemma4": _GEMMA4,
    "gemma4_v10": _GEMMA4,
    "gptoss": Model("<|return|>", "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>"),
    "lfm2": _LFM2,
    "lfm2_2_5_v3": _LFM2._replace(markers="<think> </think>"),
    "glm4moe": _QWEN3._replace(eos="<|user|>", special="[gMASK] <sop> <|system|> <|assistant|> <|observation|>"),
    "smollm2": Model("<|im_end|>", "<|im_start|>"),
}
"""By the name of the template's file."""


def template(name):
    """Return a template's source. Importing trl would take seconds."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name):
    """Return a new tokenizer with one token for each byte, and the control tokens and chat template of `name`."""
    model = MODELS[name]
    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: at for at, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*filter(None, [model.bos]), model.eos, *model.special.split()])
    core.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in model.markers.split()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template(name), bos_token=model.bos, eos_token=model.eos
    )
