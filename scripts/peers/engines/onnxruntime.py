"""ONNX Runtime: optimum's export, the transformer fusions, and per-channel dynamic quantization for int8."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ..catalog import Model
from ..workspace import Workspace
from .base import Setting, SteppedRunner, decoder_inputs, encoder_inputs


def slice_before_head(graph: Any) -> None:
    """Slice the hidden states before the LM head, so that prefill skips unused logits.
    `graph` is an `onnx.GraphProto`."""
    from onnx import TensorProto, helper, numpy_helper

    index, head = next((index, node) for index, node in enumerate(graph.node) if "logits" in node.output)
    graph.input.append(helper.make_tensor_value_info("logits_from", TensorProto.INT64, [1]))
    graph.initializer.append(numpy_helper.from_array(np.array([2**31 - 1]), "logits_to"))
    graph.initializer.append(numpy_helper.from_array(np.array([1]), "logits_axis"))
    inputs = [head.input[0], "logits_from", "logits_to", "logits_axis"]
    head.input[0] = "kept_hidden"
    graph.node.insert(index, helper.make_node("Slice", inputs, ["kept_hidden"], name="keep_logits"))
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "kept_length"
    del graph.value_info[:]


class OnnxRuntime(SteppedRunner):
    @staticmethod
    def export(model: Model, workspace: Workspace, target: Path) -> None:
        import onnx
        from onnxruntime.quantization import QuantType, quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model
        from optimum.exporters.onnx import onnx_export_from_model
        from transformers import AutoModel, AutoModelForCausalLM

        loader = AutoModelForCausalLM if model.is_decoder else AutoModel
        # The attention fusions match the eager graph, not the one that SDPA is exported as.
        module = loader.from_pretrained(workspace.checkpoint(model), attn_implementation="eager")
        task = "text-generation-with-past" if model.is_decoder else "feature-extraction"
        with tempfile.TemporaryDirectory(dir=target) as scratch:
            onnx_export_from_model(module, scratch, task=task, do_validation=False, no_post_process=True)
            fused = optimize_model(
                str(Path(scratch) / "model.onnx"),
                model_type={"decoder": "gpt2", "encoder": "bert", "vision": "vit"}[model.kind],
                num_heads=module.config.num_attention_heads,
                hidden_size=module.config.hidden_size,
                opt_level=1,
            )
        fused.topological_sort()
        if model.is_decoder:
            slice_before_head(fused.model.graph)
        onnx.save(fused.model, target / "fp32.onnx")
        quantize_dynamic(
            target / "fp32.onnx",
            target / "int8.onnx",
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),  # vpmaddubsw saturates on 8-bit weights
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )

    def __init__(self, setting: Setting) -> None:
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = setting.threads
        path = setting.workspace.model_dir(setting.model, "onnxruntime") / f"{setting.format}.onnx"
        self.session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.cache_shapes = {arg.name: arg.shape for arg in self.session.get_inputs() if arg.name.startswith("past")}
        self.outputs = ["logits", *(name.replace("past_key_values", "present") for name in self.cache_shapes)]
        self.cache: dict[str, np.ndarray] = {}
        scheme = ", dynamic quantization per channel" if setting.format == "int8" else ""
        self.description = f"{ort.__version__}, transformer fusions{scheme}"

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        if past == 0:
            self.cache = {
                name: np.zeros((len(ids), heads, 0, width), np.float32)
                for name, (_, heads, _, width) in self.cache_shapes.items()
            }
        logits, *present = self.session.run(self.outputs, decoder_inputs(ids, past, keep) | self.cache)
        self.cache = dict(zip(self.cache, present, strict=True))
        return logits

    def encode(self, ids: np.ndarray) -> np.ndarray:
        return self.session.run(["last_hidden_state"], encoder_inputs(ids))[0]


RUNNER = OnnxRuntime
