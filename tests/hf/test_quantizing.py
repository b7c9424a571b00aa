"""int4, calibration and keep_precision, on whole models."""

import copy
import json
import threading

import pytest
import torch
import transformers

from inference import InferenceConfig, from_pretrained, init_inference
from inference.hf.conversion import calibration, calibration_inputs, sensitivity
from inference.hf.conversion.calibration import Calibration
from inference.hf.conversion.origin import Origin
from inference.runtime.target import Target

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends
from ..loading.compare import assert_identical
from ..loading.test_packed import check_round_trip
from ..tasks import models

BATCH = tiny.padded([9, 4], "right")
REAL = BATCH["attention_mask"].bool()


def converted(stock, **settings):
    return init_inference(copy.deepcopy(stock), **{"dtype": "int4"} | settings)


def formats(engine):
    return {name: matrix.format.name for name, matrix in engine._runner.model.store.matrices.items()}


def error(engine, stock, batch=BATCH):
    real = batch["attention_mask"].bool()
    return tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real])


@on_main_backends
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "olmoe"])
def test_int4_gives_what_stock_does_with_its_weights(family, device):
    stock, batch = tiny.model(family).to(device), tiny.padded([9, 4], "right", device)
    engine, dequantized = converted(stock), copy.deepcopy(stock)
    dequantized.load_state_dict(engine.module.state_dict())
    assert error(engine, dequantized, batch) < TOLERANCE["int8"] * (3 if family in tiny.MIXTURES else 1)
    assert error(engine, stock, batch) < TOLERANCE["int4"]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_every_family_is_calibrated(family):
    engine = converted(tiny.model(family))
    matrices = engine._runner.model.store.matrices
    measured = {
        name: matrix for name, matrix in matrices.items() if matrix.format.quantized and min(matrix.shape) >= 32
    }
    assert engine.coverage == "fused" and (family in tiny.ENCODERS or "int4" in formats(engine).values())
    assert all("columns" in matrix.parts for name, matrix in measured.items() if family not in tiny.MIXTURES[1:3])


@pytest.mark.parametrize("name", models.MODELS)
def test_every_task_is_calibrated(name, recwarn):
    engine = init_inference(models.model(name), dtype="int8", self_check=False)
    stores = [runner.model.store for runner in engine._runners]
    assert stores and all(any("columns" in matrix.parts for matrix in store.matrices.values()) for store in stores)
    assert not [warning for warning in recwarn if "without calibration" in str(warning.message)]


def test_a_warning_names_a_model_that_takes_none_of_our_inputs(monkeypatch):
    monkeypatch.setattr(calibration_inputs, "candidates", lambda model: [{"input_ids": torch.tensor([[10**6]])}])
    with pytest.warns(UserWarning, match="LlamaForCausalLM takes none of the inputs"):
        converted(tiny.model("llama"))


def test_a_decoder_keeps_only_its_token_matrices_in_8_bits():
    found = formats(converted(tiny.model("llama")))
    assert {name: format_name for name, format_name in found.items() if format_name != "int4"} == {
        "embedding": "int8",
        "head": "int8_split",
    }


@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("sensitive", [0, 1])
def test_an_encoder_keeps_its_sensitive_matrices_in_8_bits(sensitive, calibrate):
    """In 4 bits, one block's QKV matrix alone would exceed the budget. The other block adds almost nothing to the
    residual stream, wherever it stands."""
    stock = tiny.model("bert", transformers.AutoModel)
    quiet = stock.encoder.layer[1 - sensitive]
    for layer in quiet.attention.output.dense, quiet.output.dense:
        layer.weight *= 0.01
    stock.encoder.layer[sensitive].attention.self.query.weight *= 3
    stock.encoder.layer[sensitive].attention.self.value.weight *= 10
    stock.encoder.layer[sensitive].attention.output.dense.weight *= 3
    engine = converted(stock, calibrate=calibrate)
    found = formats(engine)
    assert found[f"layers.{sensitive}.attention.qkv"] == "int8"
    assert {format_name for name, format_name in found.items() if name.startswith(f"layers.{1 - sensitive}.")} == {
        "int4"
    }
    assert tiny.relative_error(engine(**BATCH)[0][REAL], stock(**BATCH)[0][REAL]) ** 2 < 1.5 * sensitivity.ERROR_BUDGET


def test_the_measured_error_predicts_that_of_int4(monkeypatch):
    stock = tiny.model("bert", transformers.AutoModel)
    batch = {"input_ids": torch.randint(3, tiny.VOCABULARY, (16, 32))}
    measured = Calibration(Origin(stock), InferenceConfig(calibrate=batch).calibrate)
    predicted = sum(sensitivity.measure(measured, measured.input_sizes(), Target.resolve(InferenceConfig())).values())
    monkeypatch.setattr(sensitivity, "ERROR_BUDGET", torch.inf)
    actual = tiny.relative_error(converted(stock, calibrate=batch)(**batch)[0], stock(**batch)[0]) ** 2
    assert 0.7 < predicted / actual < 1.4


def test_the_budget_goes_to_the_matrices_with_the_least_error_for_their_size(monkeypatch):
    monkeypatch.setattr(sensitivity, "ERROR_BUDGET", 5)
    errors, sizes = {"large": 4, "small": 2, "quiet": 1, "broken": torch.inf}, {"large": 8, "small": 1, "quiet": 1}
    assert sensitivity.choose(errors, sizes | {"broken": 100}) == {"small", "broken"}


def test_calibration_measures_the_real_tokens_of_the_users_batches(monkeypatch):
    monkeypatch.setattr(calibration, "_MIN_TOKENS", 18)
    stock, layer_inputs = tiny.model("llama"), []
    layer, batches = stock.model.layers[1].mlp.down_proj, [BATCH, {"input_ids": [5, 6, 7]}, torch.tensor([[8, 9]])]
    found = Calibration(Origin(stock), InferenceConfig(calibrate=batches).calibrate).input_sizes()
    layer.register_forward_pre_hook(lambda module, args: layer_inputs.append(args[0]))
    stock(**BATCH), stock(torch.tensor([[5, 6, 7]])), stock(batches[2])
    squares = torch.cat([layer_inputs[0][REAL], layer_inputs[1][0], layer_inputs[2][0]]).square().mean(0)
    torch.testing.assert_close(found[layer.weight], (squares + squares.median() / 2).sqrt())


def test_too_few_calibration_tokens_are_topped_up_with_built_in_inputs():
    stock = tiny.model("llama")
    weight, user_batches = (
        stock.model.layers[1].mlp.down_proj.weight,
        InferenceConfig(calibrate=torch.tensor([5, 6])).calibrate,
    )
    built_in_only, joined = (
        Calibration(Origin(stock), batches).input_sizes()[weight] for batches in (None, user_batches)
    )
    assert 0 < tiny.relative_error(joined, built_in_only) < 0.02


def test_built_in_calibration_inputs_leave_out_reserved_tokens():
    stock = tiny.model("bert", vocab_size=5000)
    stock.get_input_embeddings().weight[200:1000] *= 0.05
    ids = next(calibration_inputs.candidates(stock))["input_ids"]
    assert not ((ids >= 200) & (ids < 999)).any() and (ids < 200).any() and (ids >= 1000).any()


def test_a_model_with_an_attribute_that_cannot_be_copied_is_calibrated():
    stock = tiny.model("llama")
    stock.lock = threading.Lock()
    assert "columns" in init_inference(stock, dtype="int8")._runner.model.store.matrices["layers.0.mlp.up"].parts


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_calibration_helps_where_some_inputs_are_large(dtype):
    stock = tiny.model("llama")
    for layer in stock.model.layers:  # The same function, with two outlier channels.
        layer.post_attention_layernorm.weight[:2] *= 40
        layer.mlp.up_proj.weight[:, :2] /= 40
        layer.mlp.gate_proj.weight[:, :2] /= 40
    plain, calibrated = (
        converted(stock, dtype=dtype, calibrate=calibrate, self_check=False) for calibrate in (False, True)
    )
    assert error(calibrated, stock) < 0.5 * error(plain, stock)
    assert_identical(converted(stock, dtype=dtype, self_check=False), calibrated)


def test_a_first_token_with_huge_activations_is_no_worse():
    stock = tiny.model("llama")
    stock.model.embed_tokens.weight[1, 3] = 150
    engine, outlier_batch = converted(stock), copy.deepcopy(BATCH)
    outlier_batch["input_ids"][:, 0] = 1
    assert error(engine, stock, outlier_batch) < 1.25 * error(engine, stock)


def test_calibration_leaves_the_generator_and_the_users_hooks_alone():
    stock, calls = tiny.model("gpt2").train(), []
    stock.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    before = torch.get_rng_state()
    init_inference(stock, dtype="int4")
    assert torch.equal(torch.get_rng_state(), before) and not calls


@pytest.mark.parametrize(
    ("family", "model_dtype"), [("llama", torch.bfloat16), ("gpt2", None), ("qwen3_moe", None), ("albert", None)]
)
def test_streaming_and_packed_folders_give_the_same_bits(family, model_dtype, tmp_path):
    tiny.model(family).to(model_dtype).save_pretrained(tmp_path / "stock")
    task = transformers.AutoModelForMaskedLM if family == "albert" else transformers.AutoModelForCausalLM
    engine = from_pretrained(tmp_path / "stock", dtype="int4")
    assert_identical(engine, init_inference(task.from_pretrained(tmp_path / "stock"), dtype="int4"))
    check_round_trip(engine, tmp_path / "packed")


def test_a_floating_folder_is_calibrated_when_it_is_opened_in_int4(tmp_path):
    stock, engine = tiny.pair("llama")
    engine.save_packed(tmp_path)
    assert_identical(from_pretrained(tmp_path, dtype="int4"), converted(stock))


@pytest.mark.parametrize("model_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_kept_modules_keep_their_values_here_and_in_a_folder(model_dtype, tmp_path, device):
    stock, patterns = tiny.model("llama").to(model_dtype), ["*.0.self_attn.v_proj", "model.layers.1.mlp", "lm_head"]
    engine = converted(stock, keep_precision=patterns)
    same = {
        name for name, weight in engine.module.state_dict().items() if torch.equal(weight, stock.state_dict()[name])
    }
    expected = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    expected += [f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")]
    assert {name for name in same if "norm" not in name} == {f"{name}.weight" for name in [*expected, "lm_head"]}
    engine.save_packed(tmp_path)
    assert_identical(from_pretrained(tmp_path), engine)
    assert_identical(from_pretrained(tmp_path, keep_precision=patterns, calibrate=True), engine)
    with pytest.raises(ValueError, match=r"keep_precision cannot restore layers\.0\.mlp\.up"):
        from_pretrained(tmp_path, keep_precision="*.up_proj")


def test_a_folder_cannot_be_calibrated_afterwards(tmp_path):
    converted(tiny.model("llama"), dtype="int8", calibrate=False).save_packed(tmp_path)
    with pytest.raises(ValueError, match="without calibration"):
        from_pretrained(tmp_path, calibrate=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_precision": "down_proj"}, r"matches no module.*'model\.layers\.0\.mlp\.down_proj'"),
        ({"keep_precision": [3]}, "keep_precision"),
        ({"calibrate": "Some text"}, "batches of model inputs"),
        ({"calibrate": ["Some text"]}, "tokenizer"),
        ({"calibrate": []}, "no batches"),
        ({"calibrate": [BATCH, {"input_ids": [[tiny.VOCABULARY]]}]}, "does not take batch 1 of calibrate"),
        ({"kv_dtype": "int4"}, "kv_dtype 'int4' is not supported"),
    ],
)
def test_bad_settings_are_named_and_change_nothing(settings, message):
    stock = tiny.model("llama")
    with pytest.raises(ValueError, match=message):
        init_inference(stock, dtype="int4", **settings)
    assert_identical(stock, tiny.model("llama"))


def test_a_config_with_batches_still_compares_and_prints():
    config = InferenceConfig(dtype=" INT4", calibrate=iter([BATCH]), keep_precision="lm_head", kv_dtype="Int8")
    saved = json.loads(config.model_dump_json())
    assert (saved["calibrate"], saved["keep_precision"], saved["kv_dtype"]) == (True, ["lm_head"], "torch.int8")
    assert config == config.model_copy() and "1 batches" in repr(config) and InferenceConfig(**saved).calibrates


@on_main_backends
def test_greedy_tokens_are_the_argmax_of_the_full_logits(device):
    engine = converted(tiny.model("llama", vocab_size=700).to(device))
    request = tiny.padded([5], "left", device) | {"max_new_tokens": 8, "eos_token_id": None}
    logits = engine.generate(**request, output_logits=True, return_dict_in_generate=True).logits
    assert torch.equal(engine.generate(**request)[0, 5:], torch.cat(logits).argmax(1))
