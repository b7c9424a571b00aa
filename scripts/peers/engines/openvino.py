"""OpenVINO: optimum's stateful export, run through a bare infer request with the latency hint."""

import tempfile
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ..catalog import Model
from ..photographs import photographs
from ..workspace import Workspace
from .base import Setting, SteppedRunner, decoder_inputs, encoder_inputs


def slice_before_head(graph: ov.Model) -> None:
    """Slice the hidden states before the LM head, so that prefill skips unused logits, as OpenVINO GenAI does."""
    head = graph.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    start = ops.parameter([1], np.int64, name="logits_from")
    start.output(0).set_names({"logits_from"})
    kept = ops.slice(head.input_value(0), start, np.array([2**31 - 1]), np.array([1]), np.array([1]))
    head.input(0).replace_source_output(kept.output(0))
    graph.add_parameters([start])
    graph.validate_nodes_and_infer_types()


class OpenVino(SteppedRunner):
    @staticmethod
    def export(model: Model, workspace: Workspace, target: Path) -> None:
        import nncf
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        task = "text-generation-with-past" if model.is_decoder else "feature-extraction"
        with tempfile.TemporaryDirectory(dir=target) as scratch:
            source = str(workspace.checkpoint(model))
            main_export(source, scratch, task=task, library_name="transformers", ov_config=OVConfig(dtype="fp32"))
            graph = ov.Core().read_model(Path(scratch) / "openvino_model.xml")
            if model.is_decoder:
                slice_before_head(graph)
            ov.save_model(graph, target / "fp32.xml", compress_to_fp16=False)
            ov.save_model(graph, target / "fp16.xml", compress_to_fp16=True)
            if model.kind == "vision":  # OpenVINO's usual int8 here also quantizes activations, and is much faster.
                examples = nncf.Dataset([image[None] for image in photographs(source, 32, seed=1)])
                graph.reshape([1, 3, 224, 224])
                quantized = nncf.quantize(graph, examples, model_type=nncf.ModelType.TRANSFORMER)
            else:
                quantized = nncf.compress_weights(graph)
            ov.save_model(quantized, target / "int8.xml", compress_to_fp16=False)

    def __init__(self, setting: Setting) -> None:
        core = ov.Core()
        has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precision = "bf16" if has_bf16 and setting.format != "fp32" else "f32"
        weights = setting.format
        if weights == "bf16":
            # With bf16 instructions the fp32 weights are narrowed on loading. Without them bf16 arithmetic is
            # emulated, and the fast way to two bytes a weight is fp16 storage under fp32 arithmetic.
            weights = "fp32" if has_bf16 else "fp16"
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": setting.threads,
            "INFERENCE_PRECISION_HINT": precision,
        }
        path = setting.workspace.model_dir(setting.model, "openvino") / f"{weights}.xml"
        compiled = core.compile_model(path, "CPU", options)
        self.request = compiled.create_infer_request()
        self.description = f"{ov.get_version().split('-')[0]}, {weights} file, {precision} precision hint"

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        if past == 0:
            self.request.reset_state()
        inputs = decoder_inputs(ids, past, keep) | {"beam_idx": np.arange(len(ids), dtype=np.int32)}
        return self.request.infer(inputs, share_inputs=True, share_outputs=True)["logits"]

    def encode(self, ids: np.ndarray) -> np.ndarray:
        return self.request.infer(encoder_inputs(ids), share_inputs=True, share_outputs=True)["last_hidden_state"]


RUNNER = OpenVino
