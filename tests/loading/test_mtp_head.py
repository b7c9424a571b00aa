"""Finding, packing and saving a checkpoint's multi-token prediction head."""

import json
import pickle

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inference import from_pretrained, init_inference
from inference.weights.quantized import INT4, INT8

from ..engine.mtp_checkpoints import checkpoint

QUICK = {"self_check": False, "calibrate": False}


def head_weights(engine):
    store = engine._runner.model.store
    named = {name: matrix.data for name, matrix in store.matrices.items()} | store.tensors
    return {name: values for name, values in named.items() if name.startswith("mtp.")}


def assert_same_head(engine, other):
    assert "MTP head" in repr(engine)
    torch.testing.assert_close(head_weights(engine), head_weights(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen3_5_text", "fp32"), ("qwen3_next", "int4"), pytest.param("deepseek_v3", "int4", marks=pytest.mark.slow)],
)
def test_a_packed_folder_and_a_pickle_keep_the_head(family, dtype, tmp_path):
    checkpoint(tmp_path / "stock", family, split_experts=True)
    engine = from_pretrained(tmp_path / "stock", dtype=dtype, **QUICK)
    engine.save_packed(tmp_path / "packed")
    assert_same_head(opened := from_pretrained(tmp_path / "packed"), engine)
    assert_same_head(pickle.loads(pickle.dumps(engine)), engine)
    prompt = torch.tensor([[5, 6, 7]])
    assert torch.equal(*(model.generate(prompt, max_new_tokens=12) for model in (opened, engine)))
    assert not head_weights(from_pretrained(tmp_path / "packed", speculate=False))
    assert not head_weights(from_pretrained(tmp_path / "packed", model_class=transformers.AutoModel))
    if dtype == "fp32":
        engine = from_pretrained(tmp_path / "stock", dtype="int8", **QUICK)
        assert_same_head(from_pretrained(tmp_path / "packed", dtype="int8", **QUICK), engine)


def test_the_head_of_an_int4_model_has_8_bits(tmp_path):
    checkpoint(tmp_path)
    matrices = from_pretrained(tmp_path, dtype="int4", **QUICK)._runner.model.store.matrices
    assert matrices["layers.0.mlp.up"].format is INT4
    assert {matrix.format for name, matrix in matrices.items() if name.startswith("mtp.")} == {INT8}


def test_a_packed_folder_with_a_part_of_a_head_is_not_written(tmp_path):
    checkpoint(tmp_path / "stock")
    engine = from_pretrained(tmp_path / "stock", **QUICK)
    del engine._runner.model.store.tensors["mtp.hidden_input.norm.weight"]
    with pytest.raises(ValueError, match=r"hidden_input\.norm"):
        engine.save_packed(tmp_path / "packed")


def test_init_inference_finds_the_head_in_shards_and_in_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    checkpoint(folder := repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    expected = from_pretrained(folder, **QUICK)

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in str(folder), "someone/tiny", "someone/absent", "/no/such folder":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.name_or_path = name
        engine = init_inference(model, **QUICK)
        if name in (str(folder), "someone/tiny"):
            assert_same_head(engine, expected)
        else:
            assert "MTP" not in repr(engine)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mtp.fc.weight", None, r"mtp\.fc\.weight is missing"),
        ("mtp.layers.0.self_attn.q_norm.weight", None, r"q_norm\.weight is missing"),
        ("mtp.layers.0.mlp.up_proj.weight", torch.zeros(3, 5), r"up_proj\.weight is torch.float32 \[3, 5\], not"),
    ],
)
def test_a_malformed_head_is_left_out_with_a_warning(name, value, message, tmp_path):
    stock, _ = checkpoint(
        tmp_path, edit=lambda tensors: tensors.pop(name) if value is None else tensors.update({name: value})
    )
    with pytest.warns(UserWarning, match=f"multi-token prediction head is left out: .*{message}"):
        engine = from_pretrained(tmp_path, **QUICK)
    assert not head_weights(engine)
    prompt = torch.tensor([[5, 6, 7]])
    assert torch.equal(*(model.generate(prompt, max_new_tokens=4) for model in (engine, stock)))
    assert not head_weights(from_pretrained(tmp_path, speculate=False, **QUICK))  # It is not even read.


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_head_that_is_not_finite_changes_no_token(dtype, tmp_path):
    checkpoint(tmp_path, edit=lambda tensors: tensors["mtp.norm.weight"].fill_(torch.nan))
    engines = [from_pretrained(tmp_path, dtype=dtype, speculate=speculate, **QUICK) for speculate in (True, False)]
    engines[0]._runner.draft_costs.step_cost = lambda rows: 1.0
    engines[0]._runner.draft_costs.pass_cost = lambda rows: 0.01
    assert torch.equal(*(engine.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=9) for engine in engines))
