"""Files that llama.cpp's tools made, against the checkpoints that they were made from."""

import inspect

import numpy as np
import pytest
import torch
import transformers
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridRMSNormGated

from inference import from_pretrained
from inference.hf.loading import open_pretrained
from inference.hf.loading.location import Location
from inference.weights.joined import Joined
from inference.weights.lazy import LazyMatrix

from .editing import needs_new_mappings, rewrite
from .originals import CASES, VOCABULARY, original

IDS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))
needs_grouped_norm = pytest.mark.skipif(
    "group_size" not in inspect.signature(GraniteMoeHybridRMSNormGated).parameters,
    reason="older releases of transformers normalize all of Granite's Mamba groups together",
)


def cases(quick, without=()):
    def marks(name):
        newer = [needs_new_mappings] if name in ("qwen3.5-moe", "lfm2") else []
        newer += [needs_grouped_norm] if name.startswith("granite-hybrid") else []
        return newer + ([] if name in quick else [pytest.mark.slow])

    return [pytest.param(name, marks=marks(name)) for name in CASES if name not in without]


def stock(path):
    return open_pretrained(Location(str(path))).stock_model(torch.float32).requires_grad_(False)


def relative_error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", cases(["llama", "llama-3", "gemma4", "qwen3.5"], ["llama-k-quants"]))
def test_a_float_file_gives_the_logits_of_its_original(files, name):
    engine, model = from_pretrained(files / f"{name}.gguf", dtype="fp32"), original(name)
    assert engine._runner is not None
    for ids in IDS[:, :12], IDS:  # longrope switches between these lengths.
        torch.testing.assert_close(engine(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", cases(["llama-k-quants", "gpt-oss"]))
def test_a_quantized_file_gives_the_logits_of_its_dequantized_weights(files, tmp_path, monkeypatch, name):
    path = files / f"{name}-quantized.gguf"
    expected = stock(rewrite(path, tmp_path / "dequantized.gguf", dequantize=True))(IDS).logits
    if name != "gemma4":  # Its per-layer embeddings are rounded to fp16.
        torch.testing.assert_close(stock(path)(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    monkeypatch.setenv("DS_KI_FALLBACK", "True")  # The kernels round activations, which can change a token's experts.
    engine = from_pretrained(path)
    assert engine._runner.model.store.precision.weights.name == "groupwise"
    logits = engine(IDS).logits
    if "kv_lora_rank" in CASES[name][1]:  # kv_b_proj is rounded to 8 bits, which changes a few tokens' experts.
        assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75) < 0.02
    else:
        assert relative_error(logits, expected) < 3e-3  # The groups' scales are rounded to fp16.


def test_the_kernels_run_a_mix_of_types(files):
    path = files / "llama-k-quants-quantized.gguf"
    assert relative_error(from_pretrained(path)(IDS).logits, stock(path)(IDS).logits) < 0.02


@pytest.mark.parametrize("name", cases(["llama-k-quants"]))
def test_a_packed_folder_keeps_a_quantized_file(files, tmp_path, name):
    engine = from_pretrained(files / f"{name}-quantized.gguf")
    engine.save_packed(tmp_path / "packed")
    packed = from_pretrained(tmp_path / "packed")
    assert torch.equal(packed(IDS).logits, engine(IDS).logits)
    assert torch.equal(*(model.generate(IDS[:1], max_new_tokens=4) for model in (packed, engine)))


def test_a_dtype_converts_from_the_codes(files):
    path = files / "llama-k-quants-quantized.gguf"
    expected = stock(path)(IDS).logits
    torch.testing.assert_close(from_pretrained(path, dtype="fp32")(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.warns(UserWarning, match="GGUF Q4_K_M.*twice"):
        assert relative_error(from_pretrained(path, dtype="int8")(IDS).logits, expected) < 0.05


@pytest.mark.parametrize("name", ["llama", "llama-k-quants-quantized", "gemma4-quantized", "gpt-oss-quantized"])
def test_no_matrix_is_read_whole(files, monkeypatch, name):
    monkeypatch.delattr(Joined, "materialize")
    read_whole, materialize = [], LazyMatrix.materialize
    monkeypatch.setattr(LazyMatrix, "materialize", lambda self: read_whole.append(self.shape) or materialize(self))
    from_pretrained(files / f"{name}.gguf")
    assert [shape for shape in read_whole if min(shape) >= 32] == []


def test_a_float_file_keeps_its_dtype(files):
    for name, dtype in ("llama", torch.float32), ("qwen2", torch.float16), ("qwen3", torch.bfloat16):
        checkpoint = open_pretrained(Location(str(files / f"{name}.gguf")))
        assert (checkpoint.dtype, checkpoint.quantization) == (dtype, None)
    assert open_pretrained(Location(str(files / "split-00001-of-00003.gguf"))).quantization == "GGUF Q4_K_M"


def test_rope_freqs_become_the_scaling_that_made_them(files):
    config = open_pretrained(Location(str(files / "llama-3.gguf"))).config
    assert config.rope_parameters == original("llama-3").config.rope_parameters


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_its_queries_by_the_hidden_size(files, tmp_path, name, layers):
    norms = {f"blk.{layer}.attn_norm.weight": (np.ones(32, np.float32), None) for layer in range(layers)}
    path = rewrite(files / f"{name}.gguf", tmp_path / "deep.gguf", {f"{name}.block_count": layers}, norms)
    assert open_pretrained(Location(str(path))).config.query_pre_attn_scalar == 32 // 4


def test_a_multi_token_prediction_head_is_skipped(files, tmp_path):
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    head = {"blk.2.nextn.enorm.weight": (np.ones(32, np.float32), None)}
    path = rewrite(files / "qwen3.5.gguf", tmp_path / "mtp.gguf", keys, head)
    torch.testing.assert_close(stock(path)(IDS).logits, original("qwen3.5")(IDS).logits, atol=1e-4, rtol=1e-4)


def test_a_file_opens_as_its_base_model(files):
    engine = from_pretrained(files / "qwen2.gguf", model_class=transformers.AutoModel, dtype="fp32")
    expected = original("qwen2").model(IDS).last_hidden_state
    torch.testing.assert_close(engine(IDS).last_hidden_state, expected, atol=1e-4, rtol=1e-4)
