"""OpenVINO: optimum's stateful export, run through a bare infer request with the latency hint.

"int8" and "int4" compress the weights, and OpenVINO quantizes activations as it runs. "static" is NNCF's calibrated
int8, which is usual for encoders. With `fixed_shapes` in the config, the model is compiled for each input shape.
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ..records import Setup
from .base import Adapter, Batch, decoder_inputs, export_task, graph_inputs

_CALIBRATION_SAMPLES = 32


class Engine(Adapter):
    version = f"OpenVINO {ov.get_version().split('-')[0]}"

    @staticmethod
    def export(setup: Setup, target: Path) -> None:
        import nncf
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        with tempfile.TemporaryDirectory(dir=target) as scratch:
            options = {"task": export_task(setup), "library_name": "transformers", "ov_config": OVConfig(dtype="fp32")}
            main_export(setup.checkpoint, scratch, **options)
            graph = ov.Core().read_model(Path(scratch) / "openvino_model.xml")
            if setup.model.kind == "decoder":
                _slice_before_head(graph)
            if setup.model.kind == "vision":
                graph.reshape([-1, 3, 224, 224])
            if setup.format == "static":
                names = [port.any_name for port in graph.inputs]
                samples = nncf.Dataset([graph_inputs(batch, names) for batch in _calibration_batches(setup)])
                graph = nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER)
            elif setup.format == "int8":
                graph = nncf.compress_weights(graph)
            elif setup.format == "int4":
                graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT4_SYM, group_size=64)
            ov.save_model(graph, target / "model.xml", compress_to_fp16=setup.format == "bf16")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._core = ov.Core()
        has_bf16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self._options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": setup.threads}
        self._options["INFERENCE_PRECISION_HINT"] = "bf16" if has_bf16 and setup.format != "fp32" else "f32"
        self._graph = self._core.read_model(setup.folder / "model.xml")
        self._names = [port.any_name for port in self._graph.inputs]
        self._request = self._compile()
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _compile(self) -> ov.InferRequest:
        return self._core.compile_model(self._graph, "CPU", self._options).create_infer_request()

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        if past == 0:
            self._request.reset_state()
        return self.encode(decoder_inputs(ids, past, keep) | {"beam_idx": np.arange(len(ids), dtype=np.int32)})

    def encode(self, batch: Batch) -> np.ndarray:
        inputs = graph_inputs(batch, self._names)
        if (
            self.setup.config.get("fixed_shapes")
            and (shapes := {k: x.shape for k, x in inputs.items()}) != self._shapes
        ):
            self._graph.reshape(shapes)
            self._request, self._shapes = self._compile(), shapes
        return self._request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _calibration_batches(setup: Setup) -> list[Batch]:
    from transformers import AutoProcessor

    from ..photographs import photographs

    process = AutoProcessor.from_pretrained(setup.checkpoint)
    if setup.model.kind == "vision":
        return [dict(process(image, return_tensors="np")) for image in photographs(_CALIBRATION_SAMPLES, seed=1)]
    texts = [" ".join(text.split()) for text in topics.values()][-_CALIBRATION_SAMPLES:]
    return [dict(process(text, truncation=True, max_length=128, return_tensors="np")) for text in texts]


def _slice_before_head(graph: ov.Model) -> None:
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
