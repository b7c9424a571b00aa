"""The models that the benchmarks run."""

from typing import Any

from .records import Model

SMALL = Model("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
MEDIUM = Model("SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct")
LARGE = Model("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
GPT2 = Model("GPT-2", "openai-community/gpt2")
MINILM = Model("MiniLM-L6", "sentence-transformers/all-MiniLM-L6-v2", "encoder")
RERANKER = Model("MiniLM-L6 reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "encoder")
CLASSIFIER = Model("DistilBERT", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "encoder")
BERT = Model("BERT-base", "google-bert/bert-base-uncased", "encoder")
MODERNBERT = Model("ModernBERT-base", "answerdotai/ModernBERT-base", "encoder")
VIT = Model("ViT-base", "google/vit-base-patch16-224", "vision")
T5 = Model("Flan-T5-small", "google/flan-t5-small", "text-to-text")
WHISPER = Model("Whisper-base", "openai/whisper-base", "speech")
WAV2VEC2 = Model("wav2vec2-base", "facebook/wav2vec2-base-960h", "ctc")
SMOLVLM = Model("SmolVLM-256M", "HuggingFaceTB/SmolVLM-256M-Instruct", "multimodal")

_SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}


def _shape(label: str, model_type: str, sizes: tuple[int, ...], **fields: Any) -> Model:
    config = {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **fields}
    return Model(f"{label} shape", SMALL.hub_id, shape=config)


QWEN3_5 = _shape(
    "Qwen3.5-0.8B",
    "qwen3_5_text",
    (24, 1024, 8, 2, 256, 248_320),
    intermediate_size=3584,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
    rope_parameters=_QWEN_ROPE,
)
QWEN3 = _shape("Qwen3-0.6B", "qwen3", (28, 1024, 16, 8, 128, 151_936), intermediate_size=3072, tie_word_embeddings=True)
LFM2 = _shape(
    "LFM2-350M",
    "lfm2",
    (16, 1024, 16, 8, 64, 65_536),
    intermediate_size=4608,
    block_auto_adjust_ff_dim=False,
    full_attn_idxs=[2, 5, 8, 10, 12, 14],
)
GEMMA4 = _shape(
    "Gemma 4 E2B",
    "gemma4_text",
    (35, 1536, 8, 1, 256, 262_144),
    intermediate_size=6144,
    num_kv_shared_layers=20,
    use_double_wide_mlp=True,
    layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
    final_logit_softcapping=30.0,
)
GPT_OSS = _shape("Four layers of the gpt-oss-20b", "gpt_oss", (4, 2880, 64, 8, 64, 201_088), num_local_experts=32)
