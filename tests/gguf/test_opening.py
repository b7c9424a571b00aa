"""Finding a GGUF file, the commands that take one, and bad files."""

import io
import shutil
import struct
import subprocess
import sys

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

from inference import UnsupportedModel, from_pretrained, load_tokenizer
from inference.hf.loading import open_pretrained
from inference.hf.loading.location import Location

from .editing import rewrite

SHARDS = [f"split-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
ONES = np.ones(32, np.float32), None


def weights(name, gguf_file=None, **hub_options):
    return open_pretrained(Location(str(name), hub_options), gguf_file).stock_model().state_dict()


def copy(files, folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(files / name, folder)
    return folder


def test_any_shard_opens_a_split_file(files, tmp_path):
    whole = weights(files / "llama-k-quants-quantized.gguf")
    copy(files, tmp_path / "Q4_K_M", *SHARDS)
    (tmp_path / "mmproj-F16.gguf").touch()
    for split in weights(files / SHARDS[1]), weights(tmp_path):
        torch.testing.assert_close(split, whole, atol=0, rtol=0)


def test_a_missing_or_renamed_shard_is_named(files, tmp_path):
    copy(files, tmp_path, *SHARDS[:2])
    with pytest.raises(FileNotFoundError, match=SHARDS[2]):
        from_pretrained(tmp_path / SHARDS[0])
    with pytest.raises(ValueError, match="one of 3 shards"):
        from_pretrained((tmp_path / SHARDS[0]).rename(tmp_path / "model.gguf"))


def test_a_folder_with_several_models_lists_them(files, tmp_path):
    copy(files, tmp_path, "llama.gguf", *SHARDS)
    (tmp_path / "config.json").write_text("{}")
    for error, gguf_file in (ValueError, None), (FileNotFoundError, "other.gguf"):
        with pytest.raises(error, match=f"llama.gguf, {SHARDS[0]}$"):
            from_pretrained(tmp_path, gguf_file=gguf_file)
    assert from_pretrained(tmp_path, gguf_file="llama.gguf").config.hidden_size == 32


def test_an_ordinary_checkpoint_comes_before_a_gguf_file_beside_it(files, tmp_path):
    open_pretrained(Location(str(files / "qwen2.gguf"))).stock_model().save_pretrained(tmp_path)
    copy(files, tmp_path, "llama.gguf")
    assert open_pretrained(Location(str(tmp_path))).config.model_type == "qwen2"


@pytest.mark.parametrize("is_listed", [True, False], ids=["listed", "offline"])
def test_a_repository_gives_all_the_shards(files, tmp_path, monkeypatch, is_listed):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    copy(files, repository / "snapshots" / commit / "Q4", *SHARDS)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    if is_listed:
        listing = ["README.md", "model-Q8_0.gguf", *(f"Q4/{name}" for name in SHARDS)]
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *args, **kwargs: listing)
        with pytest.raises(ValueError, match=f"Q4/{SHARDS[0]}, model-Q8_0.gguf"):
            from_pretrained("someone/model", cache_dir=tmp_path)
    gguf_file = f"Q4/{SHARDS[2]}" if is_listed else None
    torch.testing.assert_close(weights("someone/model", gguf_file, cache_dir=tmp_path), weights(files / SHARDS[0]))
    assert len(load_tokenizer("someone/model", gguf_file=gguf_file, cache_dir=tmp_path)) == 264


def test_pack_writes_the_tokenizer_and_chat_template(cli, files, tmp_path, monkeypatch):
    source = "--model", files, "--gguf-file", "llama-quantized.gguf"
    assert cli("pack", *source, "--out", tmp_path / "packed").status == 0
    answers = [
        cli("generate", *model, "--prompt", "the 12", "--max-new-tokens", 8)
        for model in (source, ("--model", files / source[-1]), ("--model", tmp_path / "packed"))
    ]
    tokens = len(["<|im_start|>", *"user\n", "the", " ", "1", "2", "<|im_end|>", "\n"])
    (text,) = {answer.out[: answer.out.index(f"\n{tokens} prompt tokens")] for answer in answers}
    monkeypatch.setattr(sys, "stdin", io.StringIO("the 12\n"))
    assert cli("chat", *source, "--max-new-tokens", 8).out == text


def test_a_quantized_file_is_not_refused_for_the_size_of_its_dequantized_model(cli, files, monkeypatch):
    path, needed = files / "llama-k-quants-quantized.gguf", []
    monkeypatch.setattr("inference.system.budget.require", lambda nbytes, *rest: needed.append(nbytes))
    assert cli("generate", "--model", path, "--max-new-tokens", 1).status == 0
    assert 0 < needed[0] < 1.2 * path.stat().st_size


@pytest.mark.slow
def test_bench_takes_a_file(cli, files):
    options = "--workloads", "decode", "--new-tokens", 4, "--repeats", 1, "--json"
    report = cli("bench", "--model", files, "--gguf-file", "llama-quantized.gguf", *options).json()
    assert report["model"] == str(files / "llama-quantized.gguf")
    assert (report["dtype"], report["stock_dtype"]) == ("GGUF Q4_0", "fp32")


def test_bench_names_no_stock_if_only_the_dequantized_model_is_too_large(cli, files, monkeypatch):
    path = files / "llama-k-quants-quantized.gguf"
    monkeypatch.setattr("inference.system.budget._ALWAYS_FITS", 0)
    monkeypatch.setattr("inference.system.container.free_memory", lambda: 3 * path.stat().st_size)
    assert "use --no-stock" in cli("bench", "--model", path, "--workloads", "decode", "--new-tokens", 2).error()


def test_llama_cpps_tag_points_to_gguf_file(cli):
    assert "Q4_K_M file with gguf_file or --gguf-file" in cli("generate", "--model", "someone/X-GGUF:Q4_K_M").error()


@pytest.mark.slow
def test_other_models_do_not_import_the_gguf_library():
    code = "import sys, inference.hf.checkpoint; sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_file_that_is_cut_anywhere_is_refused(cli, files, tmp_path):
    data, path = (files / "llama-quantized.gguf").read_bytes(), tmp_path / "cut.gguf"
    for size in 0, 3, 20, *range(100, 7000, 450), len(data) // 2, len(data) - 40:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"cut\.gguf is truncated"):
            from_pretrained(path)
    assert f"but has only {size:,}" in cli("generate", "--model", path).error()


@pytest.mark.parametrize(
    ("after", "skip", "value", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "truncated"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 1 << 60), "truncated"),
        (b"tokenizer.ggml.token_type", 8, struct.pack("<Q", 1 << 60), "but has only"),
        (b"token_embd.weight", 12, struct.pack("<Q", 1 << 40), "but has only"),
        (b"token_embd.weight", 12, struct.pack("<Q", 0), "impossible shape"),
        (b"token_embd.weight", 20, struct.pack("<I", 250), "unknown type: 250"),
        (b"token_embd.weight", 24, struct.pack("<Q", 1 << 40), "but has only"),
        (b"token_embd.weight", 24, struct.pack("<Q", 1), "misaligned"),
    ],
)
def test_a_damaged_header_is_refused(files, tmp_path, after, skip, value, message):
    data = bytearray((files / "llama.gguf").read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(value)] = value
    (tmp_path / "damaged.gguf").write_bytes(data)
    with pytest.raises((ValueError, UnsupportedModel), match=message):
        from_pretrained(tmp_path / "damaged.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.block_count": 1 << 30}, {}, "1073741824 layers"),
        ({"llama.attention.causal": False}, {}, "only GGUF files of decoders"),
        ({"llama.rope.dimension_count": 8}, {}, "RoPE to only 8"),
        ({"llama.rope.scaling.type": "novel"}, {}, "RoPE scaling.*novel"),
        ({"llama.feed_forward_length": 96}, {}, r"has the shape \[32, 64\], but its config needs \[32, 96\]"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "no place for.*blk.0.attn_q_norm"),
        ({}, {"blk.2.attn_norm.weight": ONES}, "no place for.*blk.2.attn_norm"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks 1 weights.*layers.1.mlp.up_proj"),
        ({}, {"output.weight": (np.zeros((1, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}, "type IQ2_XXS"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused_by_name(files, tmp_path, keys, tensors, message):
    with pytest.raises((ValueError, UnsupportedModel), match=message):
        from_pretrained(rewrite(files / "llama.gguf", tmp_path / "changed.gguf", keys, tensors))
