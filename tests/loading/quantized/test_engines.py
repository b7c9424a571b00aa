"""Engines made from quantized safetensors give the dequantized model's results."""

import json
import pickle
import re

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inference import from_pretrained
from inference.weights.groupwise import VARIANTS

from ... import tiny
from ...engine import mtp_checkpoints
from ...families.variants import every_expert
from ...multimodal import models as multimodal
from ..compare import assert_identical
from .checkpoints import FIXTURES, INPUT_IDS, SIZES, compressed, copy_fixture, edit_config, fp8, mxfp4, quantize

ROUNDED_ACTIVATIONS = 0.04
"""The relative error of tiny models' logits with 8-bit activations. Rounding their weights to 4 bits gives over 0.2."""
slow = pytest.mark.slow


def some_quick(names, *quick):
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]


def expected_logits(name):
    return load_file(FIXTURES / name / "expected.safetensors")["logits"]


def formats(engine):
    return {name: matrix.format for name, matrix in engine._runner.model.store.matrices.items()}


def assert_close_to(engine, expected, tolerance=ROUNDED_ACTIVATIONS):
    assert tiny.relative_error(engine(INPUT_IDS).logits, expected) < tolerance


def assert_reopens(engine, folder):
    engine.save_packed(folder)
    reopened = from_pretrained(folder)
    assert formats(reopened) == formats(engine)
    assert torch.equal(reopened(INPUT_IDS).logits, engine(INPUT_IDS).logits)
    return reopened


@pytest.mark.parametrize("name", some_quick(sorted(path.name for path in FIXTURES.iterdir()), "autogptq_desc_act"))
def test_gptq_and_awq_keep_their_codes(name, streaming, tmp_path):
    with streaming():
        engine = from_pretrained(FIXTURES / name, allow_linear=False)
    assert {format for entry, format in formats(engine).items() if entry.endswith(("up", "down"))} <= set(VARIANTS)
    pieces = (getattr(matrix, "pieces", [matrix]) for matrix in engine._runner.model.store.matrices.values())
    assert sum(all(piece.format in VARIANTS for piece in matrix) for matrix in pieces) == 4
    assert_close_to(engine, expected_logits(name))
    tokens = engine.generate(INPUT_IDS[:, :3], max_new_tokens=1, do_sample=False)
    assert expected_logits(name)[0, 2, tokens[0, -1]] > expected_logits(name)[0, 2].max() - 0.1
    assert_reopens(engine, tmp_path)


def test_a_dtype_converts_the_weights_and_warns_if_that_rounds_twice(streaming):
    folder, expected = FIXTURES / "gptqmodel_v2_dynamic", expected_logits("gptqmodel_v2_dynamic")
    with streaming():
        assert_close_to(from_pretrained(folder, dtype="fp32"), expected, 1e-5)
        with pytest.warns(UserWarning, match=r"\(GPTQ\).*rounds its weights twice"):
            assert_close_to(from_pretrained(folder, dtype="int8"), expected)


FAMILIES = {
    "gpt_oss": (mxfp4, r"experts\.\w+_proj$"),
    "mixtral": (lambda: compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),),
    "deepseek_v3": (lambda: fp8([16, 32]),),
    "qwen3_next": (lambda: fp8([32, 32], "ue8m0"),),
    "phi3": (fp8,),
    "gpt_neox": (lambda: compressed("int-quantized", strategy="channel"), r"(dense\w*|query_key_value)\.weight$"),
}


@pytest.mark.parametrize("family", some_quick(FAMILIES, "gpt_oss"))
def test_fused_families_follow_the_dequantized_model(family, streaming, tmp_path):
    method, *pattern = FAMILIES[family]
    options = every_expert(family) if family in tiny.MIXTURES else {}
    tiny.model(family, **SIZES | options).save_pretrained(folder := tmp_path / "model")
    stock = quantize(folder, *method(), *pattern)
    with streaming():
        engine, exact = (from_pretrained(folder, dtype=dtype, allow_linear=False) for dtype in (None, "fp32"))
    assert any(format in VARIANTS for format in formats(engine).values())
    assert_close_to(engine, stock(INPUT_IDS).logits)
    assert_close_to(exact, stock(INPUT_IDS).logits, 1e-5)
    request = {"inputs": INPUT_IDS, "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(exact.generate(**request), stock.generate(**request))
    assert_identical(assert_reopens(engine, tmp_path / "packed"), engine)


@slow
@pytest.mark.parametrize("family", [name for name in tiny.CONFIGS if name not in ("gpt2", "gte", "nomic_bert")])
def test_fused_families_stream_their_quantized_layers(family, streaming, tmp_path):
    """FP8 tools leave GPT-2's `Conv1D` alone. transformers splits the QKV matrix of GTE and Nomic, which widens it."""
    tiny.model(family, **every_expert(family) if family in tiny.MIXTURES else {}).save_pretrained(
        folder := tmp_path / "model"
    )
    tensors = load_file(folder / "model.safetensors").items()
    layers = [
        name for name, x in tensors if x.dim() == 2 and re.search(r"\.\d+\.(?!.*(gate|router)\.).*\.weight$", name)
    ]
    stock = quantize(folder, *fp8([16, 32]), "|".join(map(re.escape, layers)))
    with streaming():
        engine = from_pretrained(folder, allow_linear=False)
    assert any(format in VARIANTS for format in formats(engine).values())
    assert_close_to(engine, stock(INPUT_IDS).logits, 2 * ROUNDED_ACTIVATIONS)  # FP8's small values are rounded too.


@slow
def test_experts_that_the_file_stacks_keep_their_codes(streaming, tmp_path):
    model = tiny.model("qwen3_moe", **SIZES | every_expert("qwen3_moe"))
    model.save_pretrained(folder := tmp_path / "model", save_original_format=False)
    stock = quantize(folder, *fp8([32, 32]), pattern=r"experts\.\w+_proj$")
    with streaming():
        engine = from_pretrained(folder)
    assert any(format in VARIANTS for format in formats(engine).values())
    assert_close_to(engine, stock(INPUT_IDS).logits)


@slow
@pytest.mark.parametrize("quantizes_tower", [False, True])
def test_a_multimodal_model_has_its_settings_in_its_text_config(quantizes_tower, streaming, tmp_path):
    multimodal.model("gemma3").save_pretrained(folder := tmp_path / "model")
    settings, quantizer = fp8()
    stock = quantize(
        folder, None, quantizer, r"_proj\.weight$" if quantizes_tower else r"language_model.*_proj\.weight$"
    )
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text_config | {"quantization_config": settings})
    with streaming():
        engine = from_pretrained(folder, allow_linear=False)
    request = multimodal.with_images("gemma3")
    seen = request["attention_mask"].bool()
    assert tiny.relative_error(engine(**request).logits[seen], stock(**request).logits[seen]) < ROUNDED_ACTIVATIONS
    assert torch.equal(assert_reopens(engine, tmp_path / "packed")(**request).logits, engine(**request).logits)


def test_an_unknown_family_keeps_its_codes_in_the_linear_tier(streaming, tmp_path):
    config = transformers.AutoConfig.for_model("olmo", **tiny.CONFIGS["llama"] | SIZES, vocab_size=101, eos_token_id=2)
    tiny.randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder := tmp_path / "model")
    stock = quantize(folder, *fp8([32, 32]))
    with streaming(), pytest.warns(UserWarning, match="keeps its stock forward"):
        engine = from_pretrained(folder)
        assert_close_to(engine, stock(INPUT_IDS).logits)
        engine.save_packed(tmp_path / "packed")
        assert_identical(from_pretrained(tmp_path / "packed"), engine)
    assert engine.module._linear_tier.store.matrices["model.layers.0.mlp.up_proj.weight"].format in VARIANTS


@slow
@pytest.mark.parametrize(("family", "naming"), [("qwen3_5_text", "qwen"), ("deepseek_v3", "deepseek")])
def test_a_quantized_mtp_head_is_read_with_its_scales(family, naming, tmp_path):
    mtp_checkpoints.checkpoint(folder := tmp_path / "model", family, naming=naming, split_experts=True)
    quantize(folder, *fp8([16, 32]))
    engines = [from_pretrained(path, dtype="fp32", self_check=False) for path in (folder, f"{folder}-dequantized")]
    stores = (engine._runner.model.store.matrices.items() for engine in engines)
    ours, expected = (
        {name: x.unpack(torch.float32) for name, x in store if name.startswith("mtp.")} for store in stores
    )
    assert expected
    torch.testing.assert_close(ours, expected)
    engine = from_pretrained(folder)
    assert "MTP head" in repr(engine) and "MTP head" in repr(assert_reopens(engine, tmp_path / "packed"))


def test_shards_in_the_hubs_cache_open_with_their_generation_config(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    folder = copy_fixture("autoawq_phi3", repository / "snapshots").rename(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}  # This splits every layer.
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3, eos_token_id=[2, 7]).save_pretrained(folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    engine = from_pretrained("someone/tiny", cache_dir=tmp_path)
    assert_close_to(engine, expected_logits("autoawq_phi3"))
    assert engine.generate(INPUT_IDS).shape == (1, 9) and engine.generation_config.eos_token_id == [2, 7]
    assert torch.equal(pickle.loads(pickle.dumps(engine))(INPUT_IDS).logits, engine(INPUT_IDS).logits)


@pytest.mark.parametrize(
    ("name", "file", "settings", "weights"),
    [
        ("autogptq_desc_act", "quantize_config.json", {"bits": 4, "group_size": 32}, "gptq_model-4bit-32g"),
        ("autoawq_phi3", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "model"),
    ],
)
def test_early_checkpoints_have_their_settings_in_a_file(name, file, settings, weights, tmp_path):
    edit_config(folder := copy_fixture(name, tmp_path), quantization_config=None)
    (folder / file).write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / f"{weights}.safetensors")
    assert_close_to(from_pretrained(folder, dtype="fp32", self_check=False), expected_logits(name), 1e-5)
