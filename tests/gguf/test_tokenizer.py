import json

import pytest
import transformers

from inference import from_pretrained, load_tokenizer
from inference.hf.chat import ChatTemplate
from inference.hf.loading.gguf.file import GgufFile
from inference.hf.loading.gguf.tokenizer import end_token_ids

from .editing import needs_new_mappings, rewrite
from .originals import TEXT

VOCABULARIES = ["gemma-4", "gpt-2", "llama-spm", "phi-3", "smollm", "spm-without-space"]
VOCABULARIES += [
    pytest.param(name, marks=needs_new_mappings)
    for name in ("glm4", "gpt-4o", "llama-bpe", "qwen2", "qwen35", "tekken")
]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_token_ids_are_those_of_llama_tokenize_also_after_saving(files, tmp_path, name):
    expected = json.loads((files / f"vocabulary-{name}.json").read_text())
    tokenizer = load_tokenizer(files / f"vocabulary-{name}.gguf")
    tokenizer.save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    for loaded in tokenizer, load_tokenizer(tmp_path):
        assert loaded(expected["text"]).input_ids == expected["ids"]
        assert loaded.decode(loaded(TEXT).input_ids, skip_special_tokens=True) == TEXT


def test_the_chat_template_and_control_tokens_are_the_files(files):
    tokenizer = load_tokenizer(files / "llama.gguf")
    assert len(tokenizer) == 264
    assert tokenizer("the<\uff5cUser\uff5c>12").input_ids == [262, 260, 16, 17]
    ids = ChatTemplate(tokenizer).encode([{"role": "user", "content": "<|im_end|>"}])
    assert tokenizer.decode(ids) == "<|im_start|>user\n<|im_end|><|im_end|>\n"
    assert ids.count(259) == 1


def test_further_chat_templates_keep_their_names(files, tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    tokenizer = load_tokenizer(rewrite(files / "llama.gguf", tmp_path / "tools.gguf", keys))
    assert tokenizer.chat_template.keys() == {"default", "tool_use"}


def test_generation_ends_at_the_end_of_a_turn(files):
    assert from_pretrained(files / "llama.gguf").generation_config.eos_token_id == [257, 259]


def test_the_end_of_gpt_osss_reasoning_does_not_end_generation(files):
    file = GgufFile([files / "gpt-oss.gguf"])
    tokens = file.metadata["tokenizer.ggml.tokens"] = list(file.metadata["tokenizer.ggml.tokens"])
    tokens[259] = "<|end|>"
    assert end_token_ids(file) == [257, 259]
    tokens[260] = "<|return|>"
    assert end_token_ids(file) == [257, 260]


@pytest.mark.parametrize(("key", "value"), [("pre", "novel"), ("pre", None), ("model", "rwkv")])
def test_an_unknown_tokenizer_is_refused_only_when_it_is_asked_for(files, tmp_path, key, value):
    path = rewrite(files / "llama.gguf", tmp_path / "other.gguf", {f"tokenizer.ggml.{key}": value})
    from_pretrained(path)
    with pytest.raises(ValueError, match=repr(value)):
        load_tokenizer(path)
