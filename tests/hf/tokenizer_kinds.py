"""Tiny tokenizers of each kind that chat models use. Each can write any ASCII text."""

import string

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from ..serve import running


def byte_level():
    """Return a byte-level BPE tokenizer, like GPT-2's and Qwen's."""
    return running.tokenizer()


def sentencepiece():
    """Return a Llama 2 style tokenizer.

    A space belongs to the next word, the first space is dropped, and rare characters are bytes.
    """
    symbols = ["<s>", "▁", "▁a", "▁b", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    core = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def unigram():
    """Return a tokenizer like T5's: it normalizes, and plain text can produce one of its control tokens."""
    pieces = [("<unk>", 0.0), ("<|end|>", 0.0), *((symbol, -5.0) for symbol in "▁" + string.printable)]
    core = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    core.decoder = decoders.Metaspace(prepend_scheme="never")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


def in_python():
    """Return a tokenizer that has no Rust back end."""
    return transformers.ByT5Tokenizer(extra_ids=0)
