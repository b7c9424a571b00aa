"""Builds a GGUF file's tokenizer, which gives the same token ids as llama.cpp's.

transformers' own conversion does not: it ignores pre-tokenizers that it does not know, SmolLM's among them, as well as
`add_space_prefix` and control tokens outside the byte alphabet. Its split patterns and its rule for merges are used.
"""

import re
from collections.abc import Sequence
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.integrations.gguf import gguf_tokenizer_mapping
from transformers.tokenization_utils_base import generate_merges

from ..tokenizer import UnknownTokenizer
from .file import GgufFile, Metadata

_SPACE = "\u2581"
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_END_OF_TURN = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<end_of_utterance>"),
    *("<|eot|>", "<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}

# The values of `tokenizer.ggml.pre` that split words as GPT-2 does, with or without first isolating each digit.
_GPT2_WORDS = ("exaone4", "gpt-2", "mpt", "olmo", "phi-2")
_GPT2_WORDS_AND_DIGITS = ("codeshell", "command-r", "exaone", "minerva-7b", "refact", "smollm", "starcoder")
# These begin a text with BOS by default, and never split a word that is itself a token.
_LIKE_LLAMA3 = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"),
    *("tekken", "pixtral"),
)
# DeepSeek-V3 isolates runs of digits, then Chinese and Japanese, and then words.
_DEEPSEEK_V3_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def read_tokenizer(file: GgufFile) -> Any:
    """Return the file's tokenizer with its chat template, or None if it has no vocabulary."""
    keys = _vocabulary_keys(file)
    if "tokens" not in keys:
        return None
    tokens, kind = list(keys["tokens"]), keys["model"]
    stored_types = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    # Some files give the end of a turn an ordinary type, so llama.cpp goes by its text.
    types = [TokenType.CONTROL if token in _END_OF_TURN else stored_types[index] for index, token in enumerate(tokens)]
    if kind not in ("gpt2", "llama", "gemma4"):
        raise UnknownTokenizer(f"{file.name} has a tokenizer of the kind {kind!r}, which is not supported")
    named = {name: tokens[index] for name, index in _special_ids(keys).items()}
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = _byte_level(file, keys, vocab) if kind == "gpt2" else _sentencepiece(keys, vocab, types, named)
    backend.add_tokens(_added_tokens(file, tokens, types))

    prefix = "tokenizer.chat_template"
    templates = {
        key[len(prefix) + 1 :] or "default": text
        for key, text in file.metadata.items()
        if re.match(rf"{prefix}(\.|$)", key)
    }
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        add_bos_token=kind == "gemma4" or keys.get("add_bos_token", kind == "llama" or keys.get("pre") in _LIKE_LLAMA3),
        add_eos_token=keys.get("add_eos_token", False),
        chat_template=templates if templates.keys() - {"default"} else templates.get("default"),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **named,
    )


def end_token_ids(file: GgufFile) -> list[int]:
    """Return the tokens that end generation. A file names one or two, and llama.cpp knows the others by their text."""
    keys = _vocabulary_keys(file)
    declared = [keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys]
    found = {text: index for index, text in enumerate(keys.get("tokens", ())) if text in _END_OF_TURN}
    if "<|return|>" in found:  # In gpt-oss, <|end|> closes the reasoning, and the answer follows.
        found.pop("<|end|>", None)
    return list(dict.fromkeys([*declared, *found.values()]))


def _vocabulary_keys(file: GgufFile) -> Metadata:
    prefix = "tokenizer.ggml."
    keys = Metadata({key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)})
    for key in "token_type", "scores":
        if key in keys and len(keys[key]) != len(keys["tokens"]):
            raise ValueError(f"{file.name} has {len(keys['tokens'])} tokens, but {len(keys[key])} of {prefix}{key}")
    return keys


def _special_ids(keys: Metadata) -> dict[str, int]:
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if keys["model"] == "llama" else {}
    ids = {name: keys.get(f"{key}_token_id", defaults.get(key, -1)) for name, key in _SPECIAL_TOKENS.items()}
    return {name: index for name, index in ids.items() if 0 <= index < len(keys["tokens"])}


def _added_tokens(file: GgufFile, tokens: list[str], types: Sequence[int]) -> list[AddedToken]:
    """Return the tokens that are matched whole, before the text is split."""
    # No key says that Phi-3's markers swallow the whitespace after them, so llama.cpp goes by the model's name.
    is_phi3 = bool(re.search("phi-?3", file.metadata.get("general.name", ""), re.IGNORECASE))
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, types, strict=True)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    ]


def _listed_merges(keys: Metadata, vocab: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in keys["merges"])
    return [(left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab]


def _byte_level(file: GgufFile, keys: Metadata, vocab: dict[str, int]) -> Tokenizer:
    name = keys.get("pre")
    patterns = getattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS", {})  # Older releases have none.
    if name in ("glm4", "glm5") and patterns:  # They differ only in adding no BOS.
        name = "llama3"
    steps: list[Any]
    if name in _GPT2_WORDS or name in _GPT2_WORDS_AND_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True)] if name in _GPT2_WORDS_AND_DIGITS else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False))
    elif name in patterns or name == "deepseek-v3":
        splits = _DEEPSEEK_V3_SPLITS if name == "deepseek-v3" else [patterns[name]]
        steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        hint = "" if patterns else " but may be known to transformers 5.27 or later"
        raise UnknownTokenizer(
            f"{file.name} has the pre-tokenizer {name!r} (tokenizer.ggml.pre), which is unknown{hint}"
        )
    backend = Tokenizer(models.BPE(vocab, _listed_merges(keys, vocab), ignore_merges=name in _LIKE_LLAMA3))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def _sentencepiece(keys: Metadata, vocab: dict[str, int], types: Sequence[int], named: dict[str, str]) -> Tokenizer:
    if keys["model"] == "gemma4":
        merges, adds_space = _listed_merges(keys, vocab), False
    else:
        scores = {token: keys["scores"][index] for token, index in vocab.items() if types[index] == TokenType.NORMAL}
        if len(set(scores.values())) == 1:  # Converted without its scores. The vocabulary is in their order.
            scores = {token: -vocab[token] for token in scores}
        merges, adds_space = generate_merges(vocab, scores), keys.get("add_space_prefix", True)
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=named.get("unk_token"), fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding, decoding = [normalizers.Prepend(_SPACE), *encoding], [*decoding, decoders.Strip(" ", left=1)]
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend
