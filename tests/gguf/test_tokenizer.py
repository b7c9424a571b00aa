import json

import pytest
import transformers
from gguf import TokenType

from inference import InferenceConfig, from_pretrained, load_tokenizer
from inference.hf.chat import ChatTemplate
from inference.hf.conversion import calibration_text
from inference.hf.loading import open_pretrained
from inference.hf.loading.gguf.file import GgufFile
from inference.hf.loading.gguf.tokenizer import end_token_ids
from inference.hf.loading.location import Location

from .editing import needs_new_mappings, rewrite
from .originals import TEXT

VOCABULARIES = ["deepseek-v3", "gemma-4", "gpt-2", "llama-spm", "phi-3", "smollm", "spm-without-space"]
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


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED])
def test_the_end_of_a_turn_is_a_control_token_whatever_its_type(files, tmp_path, kind):
    types = GgufFile([files / "llama.gguf"]).metadata["tokenizer.ggml.token_type"]
    types[259] = kind.value
    path = rewrite(files / "llama.gguf", tmp_path / "other.gguf", {"tokenizer.ggml.token_type": types})
    tokenizer = load_tokenizer(path)
    assert tokenizer("the<|im_end|>").input_ids == [262, 259]
    assert tokenizer.decode([262, 259], skip_special_tokens=True) == "the"
    assert end_token_ids(GgufFile([path])) == [257, 259]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (
            {"temp": 0.7, "top_p": 0.8, "min_p": 0.05},
            {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "min_p": 0.05},
        ),
        ({"top_k": -1}, {"do_sample": True, "top_k": 0}),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
    ],
)
def test_the_files_generation_settings_are_kept_also_after_packing(files, tmp_path, sampling, expected):
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    keys["tokenizer.ggml.suppress_tokens"] = [5, 260, 9999]
    engine = from_pretrained(rewrite(files / "llama.gguf", tmp_path / "other.gguf", keys))
    engine.save_packed(tmp_path / "packed")
    for config in engine.generation_config, from_pretrained(tmp_path / "packed").generation_config:
        config.validate(strict=True)
        settings = {key: value for key, value in config.to_diff_dict().items() if not key.endswith(("_id", "_version"))}
        assert settings == expected | {"suppress_tokens": [5, 260]}


def test_a_packed_folder_does_not_take_its_familys_normalizer(cli, files, tmp_path):
    assert cli("pack", "--model", files / "qwen2.gguf", "--out", tmp_path).status == 0
    text = "e\u0301 12"
    assert load_tokenizer(tmp_path)(text).input_ids == load_tokenizer(files / "qwen2.gguf")(text).input_ids
    assert (
        "\n6 prompt tokens"
        in cli("generate", "--model", tmp_path, "--raw", "--prompt", text, "--max-new-tokens", 1).out
    )


def test_calibration_text_starts_from_the_files_tokenizer(files):
    location = Location(str(files.parent), {"subfolder": files.name})
    origin = open_pretrained(location, "llama.gguf").origin(InferenceConfig())
    assert load_tokenizer(files / "llama.gguf").decode(calibration_text._openings(origin)[0]).startswith("Chapter 7")


def test_a_file_with_an_unknown_tokenizer_is_packed_and_takes_the_originals(cli, files, tmp_path):
    path = rewrite(files / "llama.gguf", tmp_path / "other.gguf", {"tokenizer.ggml.pre": "novel"})
    assert "Pack the file, and save the original model's tokenizer" in cli("generate", "--model", path).error()
    result = cli("pack", "--model", path, "--out", tmp_path / "packed")
    assert result.status == 0 and "warning: Going on without a tokenizer" in result.err
    load_tokenizer(files / "llama.gguf").save_pretrained(tmp_path / "packed")
    assert cli("generate", "--model", tmp_path / "packed", "--max-new-tokens", 1).status == 0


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
