"""Saves tiny models as ordinary checkpoint folders, with a character-level tokenizer."""

import string

import tokenizers
import transformers

from tests import tiny

CHAT_TEMPLATE = "{% for m in messages %}Q:{{ m.content }}{% endfor %}{% if add_generation_prompt %} A:{% endif %}"


def tokenizer(chat_template=None):
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "\n", " ", *string.printable[:94], "é"]
    assert len(symbols) == tiny.VOCABULARY
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    special = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], symbols, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def save(folder, family, task=None, chat_template=None, **options):
    tiny.model(family, task, **options).save_pretrained(folder)
    tokenizer(chat_template).save_pretrained(folder)
    return folder


def stock_text(folder, prompt, new_tokens):
    """Return the text that unmodified transformers generates after the prompt."""
    ids = tokenizer()(prompt, return_tensors="pt").input_ids
    tokens = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=new_tokens)
    return tokenizer().decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)
