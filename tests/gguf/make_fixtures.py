"""Makes fixtures.tar.xz with llama.cpp's own converter, quantizer, splitter and tokenizer.

    python -m tests.gguf.make_fixtures LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES

The converter needs the sentencepiece package. The present files are from the llama.cpp in llama-cpp-python 0.3.38.
"""

import json
import logging
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from transformers.convert_slow_tokenizer import bytes_to_unicode

from .originals import CASES, TEXT, VOCABULARY, original

SOURCE, BINARIES = map(Path, sys.argv[1:])
sys.path[:0] = str(SOURCE), str(SOURCE / "gguf-py")

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402
import gguf  # noqa: E402

CONTROL_TOKENS = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<｜User｜>"]  # noqa: RUF001
CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
K_QUANTS = {"attn_q": "q4_k", "attn_k": "q5_k", "attn_v": "q6_k", "attn_output": "iq4_xs"}
K_QUANTS |= {"ffn_gate": "q3_k", "ffn_up": "q2_k", "ffn_down": "iq4_nl"}
QUANTIZER_TYPES = {"gpt-oss": "MXFP4_MOE", "gemma2": "Q5_0", "qwen3": "Q8_0", "qwen3.5": "Q4_1", "phi3": "Q5_1"}
# Each fixture's vocabulary among llama.cpp's, and the keys that are changed in it.
VOCABULARIES = {name: (name, {}) for name in ("gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35")}
VOCABULARIES |= {pre: ("llama-bpe", {"pre": pre}) for pre in ("smollm", "tekken", "gpt-4o", "glm4", "deepseek-v3")}
VOCABULARIES["spm-without-space"] = "llama-spm", {"add_space_prefix": False}


def run(tool, *arguments):
    return subprocess.run([BINARIES / tool, *arguments], check=True, capture_output=True).stdout


def set_vocab(model):
    """Stands in for the converter's reading of a tokenizer: the bytes, some control tokens, and three merges."""
    writer, merges = model.gguf_writer, ["t h", "th e", "1 2"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*bytes_to_unicode().values(), *CONTROL_TOKENS, *(pair.replace(" ", "") for pair in merges)])
    writer.add_token_types([1] * 256 + [3] * len(CONTROL_TOKENS) + [1] * len(merges))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.add_chat_template(CHAT_TEMPLATE)


def convert(name, out, *options):
    with tempfile.TemporaryDirectory() as folder:
        model = original(name)
        model.save_pretrained(folder)
        if name.startswith("granite-hybrid"):  # The converter knows only the published checkpoints' spelling.
            config = Path(folder, "config.json")
            config.write_text(config.read_text().replace('"full_attention"', '"attention"'))
        # Gemma's converter cuts the embedding to the size of this file's vocabulary.
        vocabulary = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(vocabulary))
        options += ("--no-mtp",) if name.startswith("qwen3.5") else ()
        converter = conversion.get_model_class(type(model).__name__)
        with (
            mock.patch.object(getattr(converter, "Ministral3Model", converter), "set_vocab", set_vocab),
            mock.patch("sys.argv", ["convert", folder, "--model-name", name, "--outfile", str(out), *options]),
        ):
            convert_hf_to_gguf.main()


def make_model(name, folder):
    """Write the float file and the quantized one. bf16 and fp16 hold the weights exactly."""
    floating, quantized = folder / f"{name}.gguf", folder / f"{name}-quantized.gguf"
    options = {"qwen3.5-moe": ["--fuse-gate-up-exps"], "qwen2": ["--fuse-qkv"], "mistral": ["--fuse-qkv"]}.get(name, [])
    convert(name, floating, "--outtype", {"llama": "f32", "qwen2": "f16"}.get(name, "bf16"), *options)
    if name != "llama-k-quants":
        run("llama-quantize", floating, quantized, QUANTIZER_TYPES.get(name, "Q4_0"), "1")
        return
    types = [part for tensor, kind in K_QUANTS.items() for part in ("--tensor-type", f"{tensor}={kind}")]
    run("llama-quantize", *types, floating, quantized, "Q4_K_M", "1")
    floating.unlink()
    run("llama-gguf-split", "--split-max-tensors", "4", quantized, folder / "split")


def make_vocabulary(name, folder):
    """Keep only the tokens that could be part of the text, which leaves its segmentation as it was."""
    from inference.hf.loading.gguf.file import GgufFile  # The library's reader takes minutes on these files.

    source, changes = VOCABULARIES[name]
    metadata = GgufFile([SOURCE / "models" / f"ggml-vocab-{source}.gguf"]).metadata
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items() if ".ggml." in key} | changes
    tokens, types = list(keys["tokens"]), keys["token_type"]
    special = [token for token, kind in zip(tokens, types, strict=True) if kind in (3, 4)]
    text = f"{TEXT}{special[0]} after\n{special[1 % len(special)]}\n before {special[-1]}end"
    if keys["model"] == "gpt2":
        spelled = text.encode().decode("latin-1").translate(bytes_to_unicode())
    else:
        spelled = "\u2581" + text.replace(" ", "\u2581")
    named = [value for key, value in keys.items() if key.endswith("_token_id")]
    kept = [
        index
        for index, token in enumerate(tokens)
        if token in spelled or token in text or types[index] in (2, 6) or index in named or index < 256
    ]
    path, kept_tokens = folder / f"vocabulary-{name}.gguf", {tokens[index] for index in kept}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(metadata["general.name"])
    for key, value in keys.items():
        if key in ("tokens", "token_type", "scores"):
            value = [value[index] for index in kept]
        elif key == "merges":
            value = [pair for pair in value if pair.replace(" ", "") in kept_tokens]
        if key.endswith("_token_id"):
            writer.add_uint32(f"tokenizer.ggml.{key}", kept.index(value))
        else:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ids = json.loads(run("llama-tokenize", "-m", path, "--ids", "--no-escape", "--log-disable", "-p", text))
    path.with_suffix(".json").write_text(json.dumps({"text": text, "ids": ids}))


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            make_model(name, Path(folder))
        for name in VOCABULARIES:
            make_vocabulary(name, Path(folder))
        with tarfile.open(Path(__file__).with_name("fixtures.tar.xz"), "w:xz") as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main()
