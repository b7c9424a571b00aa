"""Each layout gives the weights that its maker's own code restores."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from inference.hf.loading import open_pretrained
from inference.hf.loading.location import Location
from inference.weights.joined import Joined, pieces
from inference.weights.lazy import LazyMatrix
from inference.weights.prequantized import QuantizedMatrix

from ... import tiny
from .checkpoints import FIXTURES, INPUT_IDS, SIZES, compressed, edit_tensors, fp8, mxfp4, quantize

FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}
MADE_HERE = {
    "int4 groups": lambda: compressed("pack-quantized", num_bits=4, group_size=32),
    "int4 zero points": lambda: compressed("pack-quantized", num_bits=4, group_size=16, symmetric=False),
    "int3 rows": lambda: compressed("pack-quantized", num_bits=3, strategy="channel", symmetric=False),
    "int8 packed": lambda: compressed("pack-quantized", num_bits=8, strategy="channel"),
    "int8 bytes": lambda: compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "int4 bytes": lambda: compressed("int-quantized", num_bits=4, group_size=32),
    "float rows": lambda: compressed("float-quantized", **FLOAT8, strategy="channel"),
    "float blocks": lambda: compressed("float-quantized", **FLOAT8, strategy="block", block_structure=[64, 64]),
    "mxfp8": lambda: compressed("mxfp8-quantized", **FLOAT8, group_size=32, scale_dtype=torch.uint8),
    "mxfp4": lambda: compressed("mxfp4-pack-quantized", **FLOAT4, group_size=32, scale_dtype=torch.uint8),
    "nvfp4": lambda: compressed(
        "nvfp4-pack-quantized", **FLOAT4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    "fp8 tensors": fp8,
    "fp8 partial blocks": lambda: fp8([40, 64]),
    "fp8 narrow blocks": lambda: fp8([16, 16], "ue8m0"),
}


def opened(folder):
    return open_pretrained(Location(str(folder)))


def matrices(folder):
    state = opened(folder).read_weights(torch.float32).state
    lazy = ((name, pieces(weight)[0]) for name, weight in state.items() if isinstance(weight, LazyMatrix | Joined))
    return {name.split(".")[-2]: weight.matrix for name, weight in lazy if isinstance(weight.matrix, QuantizedMatrix)}


def assert_same_weights(folder, stock, rtol=1e-6):
    torch.testing.assert_close(
        opened(folder).stock_model(torch.float32).state_dict(), stock.state_dict(), rtol=rtol, atol=1e-7
    )


def assert_any_rows_can_be_read(folder):
    for matrix in matrices(folder).values():
        whole = matrix[0 : matrix.shape[0]]
        for rows in slice(3, 4), slice(len(whole) // 2 - 3, len(whole) - 1):
            assert torch.equal(matrix[rows], whole[rows])


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def test_gptq_and_awq_give_their_makers_logits(folder):
    logits = opened(folder).stock_model(torch.float32)(INPUT_IDS).logits
    torch.testing.assert_close(logits, load_file(folder / "expected.safetensors")["logits"], rtol=0, atol=2e-5)
    assert_any_rows_can_be_read(folder)


def test_the_tensors_decide_each_modules_scheme():
    def schemes(name):
        found = matrices(FIXTURES / name).items()
        return {
            module: (x.scheme.bits, x.scheme.group, x.scheme.has_offsets, x.order is not None) for module, x in found
        }

    assert set(schemes("autogptq_desc_act").values()) == {(4, 32, False, True)}
    assert set(schemes("autogptq_zero_of_0").values()) == {(4, 32, True, False)}
    assert schemes("gptqmodel_v2_dynamic") == {
        **dict.fromkeys(["k_proj", "v_proj", "gate_proj", "lm_head"], (4, 32, True, False)),
        "q_proj": (8, 32, True, False),
        "up_proj": (3, 32, True, False),
        "down_proj": (2, 64, True, False),
    }


@pytest.mark.parametrize("case", MADE_HERE)
def test_compressed_tensors_and_fp8_give_their_makers_weights(case, tmp_path):
    tiny.model("llama", **SIZES, num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    stock = quantize(folder, *MADE_HERE[case]())
    assert_same_weights(folder, stock, 2**-7 if case == "nvfp4" else 1e-6)  # The library restores NVFP4 in bf16.
    assert_any_rows_can_be_read(folder)


@pytest.mark.parametrize("block", [None, [40, 64], [16, 16]])
def test_fp8_codes_are_within_half_a_step_and_large_values_stay_exact(block, tmp_path):
    tiny.model("llama", **SIZES, num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    expected = quantize(folder, *fp8(block)).model.layers[0].mlp.down_proj.weight.unflatten(1, (-1, 32))
    matrix = matrices(folder)["down_proj"]
    error = (matrix.groups(slice(0, 64)).dequantize(matrix.scheme).view_as(expected) - expected).abs()
    largest = expected.abs().amax(2, keepdim=True)
    assert (error <= largest / 127).all()
    if block != [16, 16]:  # There a group of codes spans two scales.
        assert (error <= 1e-6 * largest)[expected.abs() >= largest / 8].all()


def test_gpt_oss_experts_are_those_that_transformers_restores(tmp_path):
    tiny.model("gpt_oss", **SIZES, num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    quantize(folder, *mxfp4(), pattern=r"experts\.\w+_proj$")
    restoring = transformers.Mxfp4Config(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=restoring, dtype=torch.float32
    )
    assert_same_weights(folder, stock.float())


def test_a_model_saved_by_compressed_tensors_opens_without_its_activation_scales(tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    weights, inputs = {"num_bits": 4, "group_size": 32, "symmetric": False}, {"num_bits": 8, "strategy": "tensor"}
    groups = {
        "mlp": {"targets": ["re:.*mlp.*proj"], "weights": weights},
        "attention": {"targets": ["re:.*[qkv]_proj"], "weights": {"strategy": "channel"}, "input_activations": inputs},
    }
    model = tiny.model("llama", **SIZES, num_hidden_layers=1)
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, kv_cache_scheme=inputs))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.02, 0.05)
        elif name.endswith("weight_zero_point") and "mlp" in name:
            parameter.data.random_(-8, 8)
    compressor = pytest.importorskip("compressed_tensors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(str(tmp_path))
    compressor.decompress_model(model)
    assert {"input_scale", "k_scale"} <= {name.split(".")[-1] for name in load_file(tmp_path / "model.safetensors")}
    ours = opened(tmp_path).stock_model(torch.float32).state_dict()
    torch.testing.assert_close(ours, {name: model.state_dict()[name] for name in ours}, rtol=1e-6, atol=1e-7)


def test_actorder_gives_each_input_the_scale_of_its_group(tmp_path):
    """The library no longer writes `weight_g_idx`, so it quantizes the sorted inputs, and they are moved back."""
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    settings, pack = compressed("pack-quantized", num_bits=4, group_size=32)

    def quantizer(weight):
        places = torch.randperm(weight.shape[1])
        parts, restored = pack(weight)
        codes = helpers.unpack_from_int32(parts[".weight_packed"], 4, weight.shape)[:, places]
        return parts | {
            ".weight_packed": helpers.pack_to_int32(codes, 4),
            ".weight_g_idx": places.int() // 32,
        }, restored[:, places]

    tiny.model("llama", **SIZES, num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    assert_same_weights(folder, quantize(folder, settings, quantizer))


def test_fbgemm_fp8_has_a_scale_for_each_row(tmp_path):
    tiny.model("llama", **SIZES, num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    stock = quantize(folder, {"quant_method": "fbgemm_fp8"}, MADE_HERE["float rows"]()[1])
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.input_scale_ub": torch.ones(1)}))
    assert_same_weights(folder, stock)
