"""Writes the checkpoints in `fixtures/` with their makers' own code, which the tests do not depend on.

    pip install --no-deps --target MAKERS auto-gptq==0.7.1 autoawq==0.2.7.post3 auto-round==0.16.1 gptqmodel==7.7.0 \
        logbar pypcre threadpoolctl tokenicer device-smi defuser py-cpuinfo
    PYTHONPATH=MAKERS python -m tests.loading.quantized.make_fixtures

The scales and zero points are chosen here. The maker's layer packs the weights, and its own code gives them back. Each
folder's `expected.safetensors` has the logits of the stock model on those weights.
"""

import importlib
import importlib.util
import shutil
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from ... import tiny
from .checkpoints import FIXTURES, INPUT_IDS, edit_config

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 64}


def import_alone(name):
    """Import a module without the `__init__` of its parents, which need older releases of transformers."""
    parts = name.split(".")
    for parent in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if parent not in sys.modules:
            sys.modules[parent] = importlib.util.module_from_spec(importlib.util.find_spec(parent))
    return importlib.import_module(name)


def rounded(weight, bits, group_size, sym=False, desc_act=False):
    """Return a layer with the rounded weights, its `[outputs, groups]` scales and zero points, and `g_idx`."""
    inputs, top = weight.shape[1], 2**bits - 1
    g_idx = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:  # Layers that read one input have one order, since it comes from the input's statistics.
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    groups = [weight[:, g_idx == group] for group in g_idx.unique()]
    low = torch.stack([-group.abs().amax(1) if sym else group.amin(1).clamp(max=0) for group in groups], 1)
    high = -low if sym else torch.stack([group.amax(1).clamp(min=0) for group in groups], 1)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round()
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top)
    layer = torch.nn.Linear(inputs, len(weight), bias=False).requires_grad_(False)
    layer.weight.copy_((codes - zeros[:, g_idx]) * scales[:, g_idx])
    return layer, scales, zeros, g_idx.int()


def stored(packed):
    return {name: x.half() if x.is_floating_point() else x.clone() for name, x in packed.state_dict().items()}


def auto_gptq(weight, bits, group_size, **options):
    """Only the layer for consecutive groups wraps a zero point of 0, and only the other one follows `g_idx`."""
    module = "qlinear_cuda" if options.get("desc_act") else "qlinear_cuda_old"
    packed = import_alone(f"auto_gptq.nn_modules.qlinear.{module}").QuantLinear(
        bits, group_size, *weight.T.shape, False
    )
    packed.pack(*rounded(weight, bits, group_size, **options))
    return stored(packed), packed.float()(torch.eye(weight.shape[1])).T


def gptqmodel(weight, bits, group_size, v1=False, sym=False, desc_act=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    packed = TorchLinear(bits, group_size, sym, desc_act, *weight.T.shape, bias=False)
    packed.pack_original(*rounded(weight, bits, group_size, sym, desc_act))
    values = packed.float().dequantize_weight().T
    if v1:
        convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    return stored(packed), values


def auto_round(weight, bits, group_size, module, sym=False):
    packed = import_alone(f"auto_round_extension.torch.{module}").QuantLinear(bits, group_size, *weight.T.shape, False)
    packed.device = "cpu"
    packed.pack(*rounded(weight, bits, group_size, sym)[:3], device="cpu")
    return stored(packed), packed.float()(torch.eye(weight.shape[1])).T


def auto_awq(weight, group_size):
    gemm = import_alone("awq.modules.linear.gemm")
    layer, scales, zeros, _ = rounded(weight, 4, group_size)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T, zeros=zeros.T)
    return stored(packed), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size).T


def write(name, settings, pack, family="llama", overrides=(), scaled_activation=None, **options):
    """`overrides` has another function than `pack`, or None, for the modules whose names end in a certain way."""
    model = tiny.model(family, **SIZES | {"tie_word_embeddings": True} | options).half()
    folder, overrides = (
        FIXTURES / name,
        {"embed_tokens": None, "wte": None, "wpe": None, "gate": None, **dict(overrides)},
    )
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    dequantized = dict(tensors)
    for module in [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dim() == 2]:
        if pack_module := next((other for end, other in overrides.items() if module.endswith(end)), pack):
            orient = torch.t if family == "gpt2" else torch.clone
            weight = orient(tensors.pop(f"{module}.weight").float())
            if not settings.get("desc_act") or "meta" in settings:
                weight[3, :64].abs_()  # A group without negative weights has a zero point of 0.
            parts, values = pack_module(weight)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            dequantized[f"{module}.weight"] = orient(values)
    with tempfile.TemporaryDirectory() as plain:
        model.config.save_pretrained(plain)
        save_file({name: x.contiguous() for name, x in dequantized.items()}, f"{plain}/model.safetensors")
        stock = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    if scaled_activation:
        tensors[f"{scaled_activation}.scales"] = scales = torch.rand(SIZES["intermediate_size"]).add(0.5).half()
        activation = import_alone("awq.modules.act").ScaledActivation(stock.get_submodule(scaled_activation), scales)
        stock.set_submodule(scaled_activation, activation)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    save_file({"logits": stock(INPUT_IDS).logits}, folder / "expected.safetensors")
    (folder / "generation_config.json").unlink()
    edit_config(folder, quantization_config=settings)


@torch.no_grad()
def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    torch.manual_seed(0)

    def gptq(name, maker, sizes, settings=(), **options):
        maker_options = {"v1": True} if maker is gptqmodel and "gptq_v2" not in str(settings) else {}
        write(
            name,
            {"quant_method": "gptq", **sizes, **dict(settings)},
            partial(maker, **sizes, **maker_options),
            **options,
        )

    def awq(name, **options):
        settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
        write(name, settings, partial(auto_awq, group_size=32), **options)

    meta = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    gptq("autogptq_zero_of_0", auto_gptq, {"bits": 4, "group_size": 32, "sym": False})
    gptq("autogptq_desc_act", auto_gptq, {"bits": 4, "group_size": 32, "sym": True, "desc_act": True})
    gptq("autogptq_8_bits_gpt2", auto_gptq, {"bits": 8, "group_size": -1, "sym": True}, family="gpt2", n_inner=96)
    gptq("gptqmodel_zero_of_0", gptqmodel, {"bits": 4, "group_size": 64, "sym": False, "desc_act": True}, meta)
    experts = {"num_experts": 2, "num_experts_per_tok": 2}
    gptq(
        "gptqmodel_experts", gptqmodel, {"bits": 4, "group_size": 32, "sym": True}, meta, family="qwen3_moe", **experts
    )
    dynamic = {"q_proj": {"bits": 8}, "up_proj": {"bits": 3}, "down_proj": {"bits": 2, "group_size": 64}}
    overrides = {end: partial(gptqmodel, **{"group_size": 32} | sizes) for end, sizes in dynamic.items()}
    settings = {f"+:.*{end}": sizes for end, sizes in dynamic.items()} | {"-:.*o_proj": {}}
    gptq(
        "gptqmodel_v2_dynamic",
        gptqmodel,
        {"bits": 4, "group_size": 32, "sym": False},
        meta | {"checkpoint_format": "gptq_v2", "lm_head": True, "dynamic": settings},
        overrides=overrides | {"o_proj": None},
        tie_word_embeddings=False,
    )
    for name, packing, module, sym in (
        ("autoround_as_gptq", "auto_round:auto_gptq", "qlinear_torch_zp", True),
        ("autoround_own_packing", "auto_round", "qlinear_torch", False),
    ):
        sizes = {"bits": 4, "group_size": 32, "sym": sym}
        settings = {"quant_method": "auto-round", "packing_format": packing, **sizes}
        write(name, settings, partial(auto_round, module=module, **sizes))
    awq("autoawq_phi3", family="phi3")
    awq("autoawq_scaled_activation", family="starcoder2", scaled_activation="model.layers.0.mlp.act")


if __name__ == "__main__":
    main()
