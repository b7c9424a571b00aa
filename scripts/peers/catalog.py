"""What is compared: the models, the engines, the workloads and the speed targets."""

from dataclasses import dataclass

FORMATS = ("fp32", "bf16", "int8")


@dataclass(frozen=True)
class Model:
    name: str
    hub_id: str
    label: str
    is_decoder: bool


@dataclass(frozen=True)
class Engine:
    name: str
    module: str  # under peers.engines
    label: str
    formats: tuple[str, ...]
    exported: bool  # runs a converted copy of the model, in the peers' environment
    time_box: float = 30  # seconds for one cell, warm-up included


@dataclass(frozen=True)
class Workload:
    name: str
    label: str
    kind: str  # "decode", "prefill" or "encode"
    batch: int
    length: int
    targets: tuple[float, float, float]  # our speed over the fastest peer's, in the order of FORMATS

    @property
    def unit(self) -> str:
        return "ms" if self.kind == "encode" else "tokens/s"


MODELS = {
    model.name: model
    for model in (
        Model("gpt2", "openai-community/gpt2", "GPT-2", is_decoder=True),
        Model("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M", is_decoder=True),
        Model("bert", "google-bert/bert-base-uncased", "BERT-base", is_decoder=False),
        Model("minilm", "sentence-transformers/all-MiniLM-L6-v2", "MiniLM-L6", is_decoder=False),
    )
}

ENGINES = {
    engine.name: engine
    for engine in (
        Engine("ours", "ours", "fused-inference", FORMATS, exported=False),
        Engine("llama.cpp", "llama_cpp", "llama.cpp", FORMATS, exported=True),
        Engine("openvino", "openvino", "OpenVINO", FORMATS, exported=True),
        Engine("onnxruntime", "onnxruntime", "ONNX Runtime", ("fp32", "int8"), exported=True),
        Engine("ctranslate2", "ctranslate2", "CTranslate2", ("fp32", "int8"), exported=True),
        Engine("transformers", "stock", "transformers", ("fp32", "bf16"), exported=False),
        Engine("compile", "compiled", "torch.compile", ("fp32", "bf16"), exported=False, time_box=90),
    )
}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode-1", "decode, batch 1", "decode", 1, 32, (1.0, 1.2, 1.5)),
        Workload("decode-8", "decode, batch 8", "decode", 8, 32, (1.3, 1.8, 2.5)),
        Workload("prefill-512", "prefill, 512 tokens", "prefill", 1, 512, (1.15, 1.5, 2.0)),
        Workload("encode-1x16", "encode, 1 x 16", "encode", 1, 16, (1.3, 1.4, 1.8)),
        Workload("encode-8x128", "encode, 8 x 128", "encode", 8, 128, (1.0, 1.05, 1.4)),
    )
}

ACCURACY = "accuracy"  # the one task that is not a timed workload
DECODE_STEPS = 32


def workloads_of(model: Model) -> list[Workload]:
    """The last is the longest, and its shape is also the one that accuracy is measured on."""
    return [workload for workload in WORKLOADS.values() if (workload.kind != "encode") == model.is_decoder]


def tasks_of(model: Model) -> list[str]:
    return [*(workload.name for workload in workloads_of(model)), ACCURACY]
