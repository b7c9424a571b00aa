"""Quantizes tiny checkpoints with the code of compressed-tensors and of transformers.

A quantizer takes a weight. It returns the tensors to store, by what follows the module's name, and the weight that the
maker's own code restores from them.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
INPUT_IDS = torch.tensor([[5, 61, 17, 33, 8, 42]])
SIZES = {"hidden_size": 64, "intermediate_size": 96}
_LAYERS = r"(proj\w*|\.w[123]|mtp\.fc|\.dense\w*|\.fc[12])\.weight$"


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields) + "\n")


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def copy_fixture(name, tmp_path):
    return Path(shutil.copytree(FIXTURES / name, tmp_path / name))


def quantize(folder, settings, quantizer, pattern=_LAYERS):
    """Quantize the matching weights of a saved model, in place. Return the dequantized stock model."""
    plain = Path(shutil.copytree(folder, folder.with_name(f"{folder.name}-dequantized")))
    restored = {}

    def replace(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            parts, restored[name] = quantizer(tensors.pop(name).float())
            tensors |= {name.removesuffix(".weight") + suffix: tensor for suffix, tensor in parts.items()}

    edit_tensors(folder, replace)
    assert restored
    edit_config(folder, quantization_config=settings)
    edit_tensors(plain, lambda tensors: tensors.update(restored))
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(plain).architectures[0])
    return model_class.from_pretrained(plain, dtype=torch.float32).requires_grad_(False)


def compressed(format, **weights):
    """Return the settings and the quantizer of a format of compressed-tensors."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme, utils

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)

    def quantizer(weight):
        whole = weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
        block = args.block_structure or whole
        low, high = (sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
        terms = utils.calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state["weight_scale"], state["weight_zero_point"] = (
            x.view(1) if args.strategy == "tensor" else x for x in terms
        )
        parts = compressor.compress(state, scheme)
        return {f".{name}": x for name, x in parts.items()}, compressor.decompress(parts, scheme)["weight"].float()

    config = QuantizationConfig(config_groups={"all": scheme}, format=format, quantization_status="compressed")
    return json.loads(config.model_dump_json()), quantizer


def fp8(block=None, scale_fmt="float"):
    """Return the settings and the quantizer of transformers' FP8. Its code takes only whole blocks, so the weight is
    padded for it, and cut to size again."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}
    owner = SimpleNamespace(quantization_config=SimpleNamespace(**settings))

    def quantizer(weight):
        (rows, columns), (height, width) = weight.shape[-2:], block or (1, 1)
        padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
        values, scales = Fp8Quantize(owner).convert({"layer.weight": padded}).values()
        restored = Fp8Dequantize(owner)._dequantize_one(values, scales, torch.float32)[..., :rows, :columns]
        name = ".weight" if weight.dim() == 2 else ""
        return {
            name: values[..., :rows, :columns],
            f"{name}_scale_inv": scales if block else scales.squeeze(),
        }, restored

    return settings, quantizer


def mxfp4():
    """Return the settings and the quantizer of gpt-oss's experts. transformers can only read them without a GPU, so
    compressed-tensors makes the bytes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    _, pack = compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32, scale_dtype=torch.uint8)

    def quantizer(weight):
        experts, inputs, outputs = weight.shape
        parts, _ = pack(weight.mT.reshape(-1, inputs))
        blocks = parts[".weight_packed"].view(experts, outputs, -1, 16)
        scales = parts[".weight_scale"].view(experts, outputs, -1)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, quantizer
