"""Every benchmark case, by table. A table whose name is on a `<!-- figures: NAME -->` mark is written into the docs."""

import shlex
from dataclasses import replace

from . import models
from . import workloads as work
from .contenders import (
    CTRANSLATE2,
    FASTER_WHISPER,
    LLAMA_SERVER,
    REFERENCE,
    TRANSFORMERS,
    calling,
    limit,
    llama_cpp,
    loading,
    onnx_runtime,
    openvino,
    ours,
    python,
    server,
)
from .models import BERT, LARGE, MEDIUM, MINILM, QWEN3_5, SMALL, VIT, WHISPER
from .records import Case, Contender, Model, Workload

SUMMARY = "headline"
"""The table that gives only our lead over transformers and over the fastest peer."""
_GGUF_TYPES = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0"}
_DECODING = [work.decode(), work.decode(rows=8), work.prefill()]
_LONG_CONTEXT = [work.slow(work.prefill(4096), 1), work.slow(work.decode(length=4096), 1)]


def _decoder(model: Model, format: str, *peers: Contender) -> Case:
    contenders = [ours(format), llama_cpp(_GGUF_TYPES[format]), *peers, limit(format)]
    return Case(model, format, contenders, _DECODING if model.shape else [*_DECODING, work.KL])


def _encoder(model: Model, *workloads: Workload) -> Case:
    peers = [onnx_runtime(), openvino(), openvino("static", fixed_shapes=True), TRANSFORMERS]
    return Case(model, "int8", [ours(), *peers, limit()], [*workloads, work.COSINE])


def _only(case: Case, *indices: int) -> Case:
    return replace(case, workloads=[case.workloads[index] for index in indices])


def _feature(model: Model, setting: str, on: Contender, off: Contender, *workloads: Workload) -> Case:
    return Case(model, setting, [replace(on, label="With"), replace(off, label="Without")], workloads)


def _pipeline(model: Model, workload: Workload) -> Case:
    task = {"pipeline": workload.label}
    return Case(model, "int8", [replace(one, config=task) for one in (ours(), TRANSFORMERS)], [workload])


_LARGE_INT8 = _decoder(LARGE, "int8", openvino(), TRANSFORMERS)
_LARGE_INT4 = _decoder(LARGE, "int4", openvino("int4"))
_QWEN_INT8 = _decoder(QWEN3_5, "int8", TRANSFORMERS)
_SMALL_INT8 = _decoder(SMALL, "int8", openvino(), onnx_runtime(), CTRANSLATE2, TRANSFORMERS)
_SMALL_FP32 = [ours("fp32"), openvino("fp32"), replace(REFERENCE, label=TRANSFORMERS.label), limit("fp32")]
_TEXTS = [work.encode(1, 16), work.encode(8, 128)]
_BERT = _encoder(BERT, *_TEXTS)
_SENTENCES, _PAIRS = loading(ours(), "SentenceTransformer"), loading(ours(), "CrossEncoder")
_EMBEDDERS = [onnx_runtime(), openvino("static")]
_WHISPERS = [server(), FASTER_WHISPER, calling(FASTER_WHISPER, "faster-whisper, batched", batched=True)]
_TRANSCRIPTION = Case(WHISPER, "int8", _WHISPERS, [work.transcribe(7, False), work.slow(work.transcribe(60, True))])
_CHAT = Case(
    MEDIUM, "int8", [server(), LLAMA_SERVER], [work.chat(1), work.slow(work.chat(8)), work.slow(work.chat(8, True))]
)
_LORA = ours(lora_rank=16)

_IMPORTS = "import torch; from transformers import AutoModelForCausalLM, AutoTokenizer; "
_STOCK_TOKEN = (
    "ids = AutoTokenizer.from_pretrained('{model}')('Bread is', return_tensors='pt'); "
    "print(AutoModelForCausalLM.from_pretrained('{model}').generate(**ids, max_new_tokens=1), flush=True)"
)
_GENERATE = ("-m", "inference", "generate", "--model={model}", "--prompt=Bread is", "--max-new-tokens=2")
_STARTS = [
    python("Packed folder", *_GENERATE, packed=True),
    python("Checkpoint", *_GENERATE, "--dtype=int8"),
    python("transformers", "-c", _IMPORTS + _STOCK_TOKEN),
    python(
        "Importing the model's class", "-c", _IMPORTS + "from transformers import LlamaForCausalLM; print(flush=True)"
    ),
    python("Importing the auto classes", "-c", _IMPORTS + "print(flush=True)"),
]
_EMBED_COMMAND = shlex.split("-m inference embed --model={model} --input={input} --output={scratch}/o.jsonl --truncate")
_EMBED_SCRIPT = (
    "import json; from sentence_transformers import SentenceTransformer as S; "
    "json.dump(S('{model}').encode(open('{input}').readlines()).tolist(), open('{scratch}/out.json', 'w'))"
)
_OP_WAYS = {"`out=`": "out", "New output": "ours", "Eager torch": "eager", "A copy": "copy"}
_OPS = "plain_softmax", "softmax", "layer_norm", "layer_norm_residual", "rms_norm", "mask"
_FORMATS = [ours(format, format) for format in ("fp32", "fp16", "bf16", "int8", "int4")]

TABLES: dict[str, list[Case]] = {
    "decoders": [
        _LARGE_INT8,
        _LARGE_INT4,
        _QWEN_INT8,
        _decoder(QWEN3_5, "int4"),
        Case(SMALL, "fp32", _SMALL_FP32, _DECODING[::2]),
        _only(_decoder(SMALL, "bf16", openvino("bf16"), TRANSFORMERS), 0, 2),
        _SMALL_INT8,
        Case(SMALL, "int8", [ours(), llama_cpp("Q8_0"), openvino()], _LONG_CONTEXT),
        Case(LARGE, "Q4_K_M file", [ours("gguf", file=("llama_cpp", "Q4_K_M")), llama_cpp("Q4_K_M")], _DECODING[::2]),
    ],
    "bandwidth": [
        Case(
            LARGE,
            "",
            [ours("int4", "int4"), ours("int8", "int8")],
            [work.read_weights("greedy", {}), work.read_weights("sampled", work.SAMPLING)],
        )
    ],
    "drafts": [
        Case(
            LARGE,
            "int8",
            [
                ours(label="135M drafting", speculate=True, draft_model=SMALL.hub_id),
                ours(label="Prompt lookup alone", speculate=True),
                ours(label="No drafts"),
            ],
            [*map(work.answers, ["explanation", "story", "new code", "code edit"]), work.EIGHT_CALLERS],
        )
    ],
    "encoders": [
        _BERT,
        _encoder(models.MODERNBERT, *_TEXTS),
        _encoder(VIT, work.encode(1, label="1 image"), work.encode(8, label="8 images")),
        Case(
            models.WAV2VEC2,
            "int8",
            [ours(), onnx_runtime(), openvino(), TRANSFORMERS],
            [work.encode(1, 10, "10 s of speech"), work.SAME_FRAMES],
        ),
    ],
    "embeddings": [
        Case(MINILM, "`tokenizers` and the forward", [ours(), *_EMBEDDERS], [work.QUERY]),
        Case(
            MINILM,
            "`SentenceTransformer.encode`",
            [_SENTENCES, *_EMBEDDERS, loading(TRANSFORMERS, "SentenceTransformer")],
            [work.QUERY, work.MIXED_TEXTS],
        ),
    ],
    "overhead": [
        Case(model, setting, [first, replace(floor, label="What is inside it")], [workload])
        for model, setting, first, floor, workload in [
            (MINILM, "`encode`", _SENTENCES, calling(_SENTENCES, "", "library_and_forward"), work.QUERY),
            (models.RERANKER, "`predict`", _PAIRS, calling(_PAIRS, "", "library_and_forward"), work.PAIR),
            (MINILM, "`/v1/embeddings`", server(), _SENTENCES, work.QUERY),
        ]
    ],
    "tasks": [
        Case(models.T5, "int8", [ours(), CTRANSLATE2, TRANSFORMERS], [work.translate(256, 1), work.translate(256, 4)]),
        Case(models.SMOLVLM, "int8", [ours(), TRANSFORMERS], [work.DESCRIBE]),
    ],
    "server": [_CHAT, _TRANSCRIPTION],
    "features": [
        _feature(MEDIUM, "Prefix caching", ours(prefix_cache_mb=512), ours(), work.FOLLOW_UP),
        _feature(MEDIUM, "8 threads, not one batch", calling(ours(), "", threads=True), ours(), work.complete(8)),
        _feature(MEDIUM, "LoRA", calling(_LORA, "", adapters=True), ours(), work.complete(1), work.complete(8)),
        _feature(MINILM, "LoRA", _LORA, ours(), *_TEXTS),
        _feature(SMALL, "int8 KV cache", ours(kv_dtype="int8"), ours(), work.slow(work.decode(length=4096))),
        _feature(MEDIUM, "Two ranks, in the server", server(ranks=2), server(), work.chat(1)),
    ],
    "tiers": [
        Case(model, setting, [contender, TRANSFORMERS], workloads)
        for model, setting, contender, workloads in [
            (MEDIUM, "Linear tier", ours(linear_tier=True), _DECODING[::2]),
            (BERT, "Linear tier", ours(linear_tier=True), _TEXTS),
            (SMALL, "`DS_KI_FALLBACK`", ours(environ={"DS_KI_FALLBACK": "True"}), _DECODING[::2]),
        ]
    ],
    "start": [
        Case(SMALL, "int8", _STARTS, [replace(work.FIRST_TOKEN, rounds=5)]),
        Case(LARGE, "int8", _STARTS, [work.slow(work.FIRST_TOKEN, 1), work.PEAK_MEMORY]),
    ],
    "ops": [
        Case(
            Model("[8, 12, 512, 512]", ""),
            format,
            [Contender(label, "ops.Engine", format, options={"way": way}) for label, way in _OP_WAYS.items()],
            list(map(work.op, _OPS)),
        )
        for format in ("fp32", "bf16", "fp16")
    ],
    "formats": [
        *(Case(model, "", _FORMATS, [work.KL, work.TOP1]) for model in (SMALL, models.GPT2)),
        *(Case(model, "", _FORMATS, [work.COSINE]) for model in (MINILM, BERT)),
    ],
    "calibration": [
        Case(
            SMALL,
            format,
            [ours(format, "Default"), ours(format, "`calibrate=False`", calibrate=False), *more],
            [work.KL],
        )
        for format, more in [("int8", []), ("int4", [ours("int4", '`calibrate="thorough"`', calibrate="thorough")])]
    ],
    SUMMARY: [_only(_LARGE_INT8, 0, 2), _only(_LARGE_INT4, 0), _only(_QWEN_INT8, 0, 2), _only(_SMALL_INT8, 0)],
    # The docs leave out the tables below.
    "pipelines": [
        _pipeline(SMALL, work.pipeline("text-generation", lambda x, n: x.texts(n, 5, 40), 4, max_new_tokens=16)),
        _pipeline(models.CLASSIFIER, work.pipeline("text-classification", lambda x, n: x.texts(n, 5, 40), 20)),
        _pipeline(VIT, work.pipeline("image-classification", lambda x, n: x.images(n), 4)),
        _pipeline(WHISPER, work.pipeline("automatic-speech-recognition", lambda x, n: [x.speech(7)], 1)),
    ],
    "commands": [
        Case(
            MINILM,
            "int8",
            [python("Ours", *_EMBED_COMMAND, "--dtype=int8"), python("sentence-transformers", "-c", _EMBED_SCRIPT)],
            [work.EMBED_FILE],
        )
    ],
    "shapes": [
        _decoder(model, format)
        for model in (models.LFM2, models.QWEN3, models.GEMMA4, models.GPT_OSS)
        for format in ("int8", "int4")
    ],
    "soak": [
        Case(
            SMALL,
            "with two encoders",
            [server(also=[MINILM.hub_id, models.RERANKER.hub_id], speculate=True, prefix_cache_mb=512)],
            [work.soak(start, start + 500) for start in range(0, 2000, 500)],
        )
    ],
}
TABLES[SUMMARY] += [_only(_BERT, 0, 1), _only(_CHAT, 1), _only(_TRANSCRIPTION, 1)]
