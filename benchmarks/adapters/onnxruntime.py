"""ONNX Runtime: optimum's export, the transformer fusions, and per-channel dynamic quantization for int8."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ..records import Setup
from .base import Adapter, Batch, decoder_inputs, export_task, graph_inputs


class Engine(Adapter):
    version = f"ONNX Runtime {ort.__version__}"

    @staticmethod
    def export(setup: Setup, target: Path) -> None:
        import onnx
        import transformers
        from onnxruntime.quantization import QuantType, quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model
        from optimum.exporters.onnx import onnx_export_from_model

        kind, path = setup.model.kind, target / "model.onnx"
        loader = getattr(transformers, "AutoModel" + {"decoder": "ForCausalLM", "ctc": "ForCTC"}.get(kind, ""))
        # The attention fusions match the eager graph, not the one that SDPA is exported as.
        module = loader.from_pretrained(setup.checkpoint, attn_implementation="eager")
        with tempfile.TemporaryDirectory(dir=target) as scratch:
            onnx_export_from_model(module, scratch, task=export_task(setup), do_validation=False, no_post_process=True)
            fused = optimize_model(
                str(Path(scratch) / "model.onnx"),
                model_type={"decoder": "gpt2", "vision": "vit"}.get(kind, "bert"),
                num_heads=module.config.num_attention_heads,
                hidden_size=module.config.hidden_size,
                opt_level=1,
            )
        fused.topological_sort()
        if kind == "decoder":
            _slice_before_head(fused.model.graph)
        onnx.save(fused.model, path)
        if setup.format == "int8":
            quantize_dynamic(
                path,
                path,
                ["MatMul", "Attention", "Gather"],  # Its dynamically quantized convolution is slower than fp32's.
                weight_type=QuantType.QInt8,
                per_channel=True,
                reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),  # vpmaddubsw saturates on 8-bit weights.
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = setup.threads
        self._session = ort.InferenceSession(setup.folder / "model.onnx", options, providers=["CPUExecutionProvider"])
        self._shapes = {argument.name: argument.shape for argument in self._session.get_inputs()}
        self._first_output = [self._session.get_outputs()[0].name]
        self._cache: Batch = {}

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        if past == 0:
            shapes = {name: shape for name, shape in self._shapes.items() if name.startswith("past")}
            self._cache = {name: np.zeros((len(ids), size[1], 0, size[3]), np.float32) for name, size in shapes.items()}
            self._outputs = ["logits", *(name.replace("past_key_values", "present") for name in shapes)]
        logits, *present = self._session.run(self._outputs, decoder_inputs(ids, past, keep) | self._cache)
        self._cache = dict(zip(self._cache, present, strict=True))
        return logits

    def encode(self, batch: Batch) -> np.ndarray:
        return self._session.run(self._first_output, graph_inputs(batch, list(self._shapes)))[0]


def _slice_before_head(graph: Any) -> None:
    """Slice the hidden states before the LM head of an `onnx.GraphProto`, so that prefill skips unused logits."""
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
