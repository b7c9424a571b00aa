"""Exports wav2vec2 for ONNX Runtime, with its fused operators, and quantizes it in each of that library's ways."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

_FLOAT = {"DefaultTensorType": onnx.TensorProto.FLOAT}
_PERCENTILE = {"CalibPercentile": 99.9}  # Higher ones, and the full range, give far more word errors.
_CLIP_SAMPLES = 40000  # The histograms need clips of one length.


class _FusedAttention(torch.autograd.Function):
    """Exports as ONNX Runtime's fused attention, so that it does not depend on the optimizer's patterns."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        return query.clone()  # Only its shape is traced.

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        return graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=heads).setType(query.type())


def _attend(module: Any, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
    parts = module.q_proj(hidden), module.k_proj(hidden), module.v_proj(hidden)
    return module.out_proj(_FusedAttention.apply(*parts, module.num_heads)), None


class _Clips(quantization.CalibrationDataReader):
    def __init__(self, clips: Sequence[np.ndarray]) -> None:
        self._clips = (clip[:, :_CLIP_SAMPLES] for clip in clips)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return None if (clip := next(self._clips, None)) is None else {"input_values": clip}


def export(name: str, folder: Path, clips: Sequence[np.ndarray]) -> None:
    """Write `<variant>.onnx` into `folder` for each variant. Static quantization is calibrated on `clips`."""
    model = transformers.AutoModelForCTC.from_pretrained(name).eval()
    config, fp32 = model.config, folder / "fp32.onnx"
    torch.nn.utils.parametrize.remove_parametrizations(model.base_model.encoder.pos_conv_embed.conv, "weight")
    for layer in model.base_model.encoder.layers:
        layer.attention.num_heads = config.num_attention_heads
        layer.attention.forward = partial(_attend, layer.attention)
    names: dict[str, Any] = {"input_names": ["input_values"], "output_names": ["logits"]}
    axes = {"input_values": {1: "samples"}, "logits": {1: "frames"}}
    torch.onnx.export(
        model, (torch.tensor(clips[0]),), fp32, **names, dynamic_axes=axes, opset_version=17, dynamo=False
    )
    fused = optimize_model(str(fp32), "bert", config.num_attention_heads, config.hidden_size, opt_level=1)
    fused.topological_sort()
    # Shape inference stops at the fused operators, and the quantizer skips tensors of an unknown type.
    graph = fused.model.graph
    inner = (name for node in graph.node for name in node.output if name and name != "logits")
    del graph.value_info[:]
    graph.value_info.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in inner)
    onnx.save(fused.model, fp32)

    options = {"weight_type": QuantType.QInt8, "per_channel": True, "extra_options": _FLOAT}
    options["reduce_range"] = "vnni" not in Path("/proc/cpuinfo").read_text()  # vpmaddubsw saturates on 8-bit weights.

    def dynamic(source: Path, variant: str, *operators: str) -> None:
        quantization.quantize_dynamic(source, folder / f"{variant}.onnx", list(operators), **options)

    def static(variant: str, *operators: str, excluded: Sequence[str] = ()) -> Path:
        quantization.quantize_static(
            fp32, target := folder / f"{variant}.onnx", _Clips(clips), QuantFormat.QOperator, list(operators),
            activation_type=QuantType.QUInt8, nodes_to_exclude=list(excluded),
            calibrate_method=CalibrationMethod.Percentile, **options | {"extra_options": _PERCENTILE},
        )  # fmt: skip
        return target

    dynamic(fp32, "dynamic", "MatMul")
    dynamic(fp32, "dynamic-all", "MatMul", "Conv")
    first, *_ = (node.name for node in graph.node if node.op_type == "Conv")
    dynamic(static("static-conv", "Conv", excluded=[first]), "static-conv", "MatMul")
    static("static-all", "MatMul", "Conv")
    blockwise = MatMulNBitsQuantizer(onnx.load(fp32), bits=8, block_size=128, is_symmetric=True, accuracy_level=4)
    blockwise.process()
    onnx.save(blockwise.model.model, folder / "blockwise.onnx")
