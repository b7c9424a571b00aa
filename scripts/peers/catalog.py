"""What is compared: the models, the engines, their formats and the workloads."""

from dataclasses import dataclass

FORMAT_CLASSES = {
    "fp32": ("fp32",),
    "bf16": ("bf16",),
    "int8": ("int8", "int8+kv8"),
    "int4": ("int4", "Q4_0", "IQ4_NL", "Q4_K_M"),
}
"""Weight formats are compared within their class. "int8+kv8" also has an int8 KV cache."""
FORMATS = {name: kind for kind, names in FORMAT_CLASSES.items() for name in names}
ACCURACY = "accuracy"  # the one task that is not a timed workload
DECODE_STEPS, OUTPUT_TOKENS, MAX_OUTPUT_TOKENS = 32, 48, 128
_COMMON_FORMATS = ("fp32", "bf16", "int8")


@dataclass(frozen=True)
class Engine:
    name: str
    module: str  # under peers.engines
    label: str
    formats: tuple[str, ...]
    exported: bool  # runs a converted copy of the model, in the peers' environment
    timeout: float = 60  # seconds for one cell, warm-up included


@dataclass(frozen=True)
class Workload:
    name: str
    label: str
    kind: str  # "decode", "prefill", "encode", or "call": an encoder and OUTPUT_TOKENS steps, with `batch` beams
    batch: int
    length: int

    @property
    def unit(self) -> str:
        return "ms" if self.kind in ("encode", "call") else "tokens/s"

    @property
    def is_long(self) -> bool:
        return self.length > 512


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("ours", "ours", "fused-inference", (*_COMMON_FORMATS, "int8+kv8", "int4"), exported=False),
        Engine("llama.cpp", "llama_cpp", "llama.cpp", (*_COMMON_FORMATS, "Q4_0", "IQ4_NL", "Q4_K_M"), exported=True),
        Engine("openvino", "openvino", "OpenVINO", _COMMON_FORMATS, exported=True),
        Engine("onnxruntime", "onnxruntime", "ONNX Runtime", ("fp32", "int8"), exported=True),
        Engine("ctranslate2", "ctranslate2", "CTranslate2", ("fp32", "int8"), exported=True),
        Engine("transformers", "stock", "transformers", ("fp32", "bf16"), exported=False),
        Engine("compile", "compiled", "torch.compile", ("fp32", "bf16"), exported=False, timeout=120),
    )
}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode-1", "decode, batch 1", "decode", 1, 32),
        Workload("decode-8", "decode, batch 8", "decode", 8, 32),
        Workload("prefill-512", "prefill, 512 tokens", "prefill", 1, 512),
        Workload("prefill-4096", "prefill, 4,096 tokens", "prefill", 1, 4096),
        Workload("decode-4096", "decode after 4,096", "decode", 1, 4096),
        Workload("encode-1x16", "encode, 1 x 16", "encode", 1, 16),
        Workload("encode-8x128", "encode, 8 x 128", "encode", 8, 128),
        Workload("greedy", "greedy", "call", 1, 256),
        Workload("beams-4", "4 beams", "call", 4, 256),
        Workload("beams-5", "5 beams", "call", 5, 256),
        Workload("image", "one image", "encode", 1, 0),
    )
}
_DECODING, _ENCODING = ("decode-1", "decode-8", "prefill-512"), ("encode-1x16", "encode-8x128")
_LONG_CONTEXT_FORMATS = {"ours": ("int8", "int8+kv8", "int4"), "llama.cpp": ("int8", "Q4_0"), "openvino": ("int8",)}


@dataclass(frozen=True)
class Model:
    name: str
    hub_id: str
    label: str
    workloads: tuple[str, ...]
    classes: tuple[str, ...] = tuple(FORMAT_CLASSES)
    engines: tuple[str, ...] = tuple(ENGINES)
    is_random: bool = False  # A random model uses the tokenizer of `hub_id`, and has no error to measure.
    kind: str = "decoder"  # or "encoder", "text-to-text", "speech" or "vision"

    @property
    def is_decoder(self) -> bool:
        return self.kind == "decoder"

    @property
    def auto_class(self) -> str:
        names = {"decoder": "ForCausalLM", "text-to-text": "ForSeq2SeqLM", "speech": "ForSpeechSeq2Seq"}
        return f"AutoModel{names.get(self.kind, '')}"


_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BASIC = ("fp32", "int8")  # the format classes of the encoder-decoder and vision comparisons
_CT2 = ("ours", "ctranslate2", "transformers")
_GRAPH_ENGINES = ("ours", "openvino", "onnxruntime", "transformers")
MODELS = {
    model.name: model
    for model in (
        Model("gpt2", "openai-community/gpt2", "GPT-2", _DECODING),
        Model("smollm2", _SMOLLM2, "SmolLM2-135M", (*_DECODING, "prefill-4096", "decode-4096")),
        Model("1b", _SMOLLM2, "1B shape", _DECODING[::2], ("int8", "int4"), ("ours", "llama.cpp"), is_random=True),
        Model("bert", "google-bert/bert-base-uncased", "BERT-base", _ENCODING, _COMMON_FORMATS, kind="encoder"),
        Model(
            "minilm", "sentence-transformers/all-MiniLM-L6-v2", "MiniLM-L6", _ENCODING, _COMMON_FORMATS, kind="encoder"
        ),
        Model("t5", "google/flan-t5-small", "Flan-T5-small", ("greedy", "beams-4"), _BASIC, _CT2, kind="text-to-text"),
        Model("whisper", "openai/whisper-base", "Whisper-base", ("greedy", "beams-5"), _BASIC, _CT2, kind="speech"),
        Model("vit", "google/vit-base-patch16-224", "ViT-base", ("image",), _BASIC, _GRAPH_ENGINES, kind="vision"),
    )
}


def workloads_of(model: Model) -> list[Workload]:
    return [WORKLOADS[name] for name in model.workloads]


def tasks_of(model: Model, engine: str, weight_format: str) -> list[str]:
    """Return the tasks to run for this model, engine and format.
    A long context takes minutes a round, so only the engines and formats that suit one run it."""
    supported = engine in model.engines and weight_format in ENGINES[engine].formats
    if not supported or FORMATS[weight_format] not in model.classes:
        return []
    runs_long = weight_format in _LONG_CONTEXT_FORMATS.get(engine, ())
    tasks = [
        workload.name
        for workload in workloads_of(model)
        if (runs_long if workload.is_long else weight_format != "int8+kv8")
    ]
    return tasks + [ACCURACY] * bool(tasks and not model.is_random)
