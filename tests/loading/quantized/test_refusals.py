"""What cannot be read is refused by name."""

import json
import os

import pytest
import torch

from inference import UnsupportedModel, from_pretrained, init_inference

from ... import tiny
from .checkpoints import copy_fixture, edit_config, edit_tensors, fp8, quantize

LAYER = "model.layers.0.mlp.down_proj"
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 4}}}}
ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes"),
        ({"load_in_8bit": True}, "quant_method is bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 5}, "5 bits"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (COMPRESSED | {"format": "marlin-24"}, "'marlin-24'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity.*sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": ROTATION}, "transform 'R4' rotates"),
    ],
)
def test_settings_are_refused_before_any_weight_is_needed(settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(UnsupportedModel, match=cause):
        from_pretrained(tmp_path)


def changed(suffix, change):
    def edit(tensors):
        tensors[LAYER + suffix] = change(tensors.get(LAYER + suffix))

    return lambda folder: edit_tensors(folder, edit)


def without(*suffixes):
    return lambda folder: edit_tensors(folder, lambda tensors: [tensors.pop(LAYER + suffix) for suffix in suffixes])


def with_settings(**fields):
    def edit(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_config(folder, quantization_config=settings | fields)

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "model.safetensors .* truncated"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (without(".qzeros"), f"{LAYER}.qzeros is missing"),
        (without(".qweight", ".qzeros", ".scales", ".g_idx"), f"lacks 1 weights.*{LAYER}"),
        (changed(".scales", lambda scales: scales[:, :32]), r"scales has the shape \[3, 32\]"),
        (changed(".qweight", lambda words: words.short()), "qweight is torch.int16"),
        (changed(".qweight", lambda words: words[:-1]), f"{LAYER}.* are not GPTQ's"),
        (changed(".g_idx", lambda groups: groups + 1), "g_idx does not put 32 inputs in each group"),
        (changed(".rotation", lambda _: torch.eye(4)), f"{LAYER}.rotation"),
        (changed(".bias", lambda _: torch.ones(64)), f"{LAYER}.bias, which is not zero"),
        (with_settings(checkpoint_format="gptq_v2"), "is its checkpoint_format right"),
        (with_settings(quant_method="awq"), "scales has the shape"),
        (with_settings(quant_method="fp8"), r"qweight \(torch.int32\), which .* does not explain"),
        (with_settings(dynamic=[1]), "settings of .* are malformed"),
        (lambda folder: edit_config(folder, intermediate_size=128), r"config needs \[64, 128\]"),
        (lambda folder: edit_config(folder, quantization_config=None), "is quantized .* no quantization_config"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, cause, tmp_path):
    damage(folder := copy_fixture("autogptq_desc_act", tmp_path))
    with pytest.raises((ValueError, OSError, UnsupportedModel), match=cause):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without(".weight_scale_inv"), "weight_scale_inv is missing"),
        (changed(".weight_scale_inv", lambda _: torch.ones(2, 5)), "5 scales along an axis of 72"),
        (changed(".weight", lambda values: values.float()), "weight_scale_inv .* does not explain"),
    ],
)
def test_fp8_values_are_never_used_without_their_scales(damage, cause, tmp_path):
    tiny.model("llama", num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    quantize(folder, *fp8([32, 32]))
    damage(folder)
    with pytest.raises((ValueError, UnsupportedModel), match=cause):
        from_pretrained(folder)


@pytest.mark.parametrize("fixture", ["autogptq_desc_act", "gptqmodel_experts"])
def test_autogptqs_biases_of_zero_are_dropped_quietly(fixture, tmp_path, monkeypatch):
    def add_biases(tensors):
        scales = {name: x for name, x in tensors.items() if name.endswith(".scales")}
        tensors |= {name.removesuffix("scales") + "bias": torch.zeros_like(x[0]) for name, x in scales.items()}

    edit_tensors(folder := copy_fixture(fixture, tmp_path), add_biases)
    monkeypatch.setattr("transformers.modeling_utils.logger.warning", pytest.fail)
    assert not any(name.endswith("proj.bias") for name, _ in from_pretrained(folder).named_parameters())


def test_a_folder_packed_from_a_quantized_checkpoint_cannot_be_calibrated(tmp_path):
    from_pretrained(copy_fixture("autogptq_desc_act", tmp_path)).save_packed(tmp_path / "packed")
    with pytest.raises(ValueError, match="already quantized: leave calibrate out"):
        from_pretrained(tmp_path / "packed", calibrate=True)


def test_init_inference_points_a_quantized_model_to_from_pretrained():
    model = tiny.model("llama", quantization_config={"quant_method": "gptq"})
    model.model.layers[0].mlp.up_proj = torch.nn.Identity()  # A quantizer puts its own layers in.
    with pytest.raises(UnsupportedModel, match=r"already quantized.*from_pretrained"):
        init_inference(model)
