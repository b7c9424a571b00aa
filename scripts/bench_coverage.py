"""Times the linear tier, the newer encoders and a mixture of experts, for docs/linear.md and performance.md.

    python scripts/bench_coverage.py [linear] [hybrids] [encoders] [experts]

Stock and ours take turns, and each figure is a median of the rounds' ratios.
"""

import copy
import statistics
import sys
import tempfile
import warnings
from functools import partial
from typing import Any
from unittest import mock

import peft
import torch
import transformers

from inference import families, from_pretrained, init_inference, terminal
from inference.bench import limits, random_model, speed
from inference.bench.workloads import Workload
from inference.hf.checkpoint import reset_generation_config

ROUNDS = 5
DECODING = [Workload("decode", 1, 16, 24), Workload("prefill", 1, 256, 1)]
ENCODING = [Workload("encode", 1, 16), Workload("encode", 8, 128)]
# OLMoE-1B-7B's layers, of which it has 16.
MIXTURE = {"hidden_size": 2048, "intermediate_size": 1024, "num_experts": 64, "num_experts_per_tok": 8}
HYBRIDS = {
    "Qwen3.5-0.8B shape": transformers.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
}


def load(name: str, task: Any) -> Any:
    return reset_generation_config(task.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False))


def with_lora(model: Any) -> Any:
    """Add an adapter to every linear layer of the blocks, which costs the most."""
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval().requires_grad_(False)


def with_hook(engine: Any) -> Any:
    next(
        module for module in engine.base_model.modules() if isinstance(module, torch.nn.Embedding)
    ).register_forward_hook(lambda *args: None)
    return engine


def linear_tier(model: Any, dtype: str) -> Any:
    with mock.patch.dict(families.FAMILIES, clear=True):
        return init_inference(copy.deepcopy(model), dtype=dtype, **speed.TIMING_CONFIG)


def compare(name: str, stock: Any, engines: dict[str, Any], workloads: list[Workload]) -> list[dict[str, str]]:
    rows = []
    for workload in workloads:
        rounds = ROUNDS * (8 if workload.tokens == 16 else 1)
        times = [[workload.time(model)[0] for model in (stock, *engines.values())] for _ in range(1 + rounds)][1:]
        ratios = [statistics.median(taken[0] / taken[1 + index] for taken in times) for index in range(len(engines))]
        row = {label: f"{ratio:.2f}x" for label, ratio in zip(engines, ratios, strict=True)}
        rows.append({"Model": name.rpartition("/")[2], "Workload": workload.label} | row)
    return rows


def show(rows: list[dict[str, str]]) -> None:
    print(
        terminal.markdown({key: (key, "" if key in ("Model", "Workload", "Weights") else "s") for key in rows[0]}, rows)
    )


def linear() -> None:
    models = [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", transformers.AutoModelForCausalLM, DECODING),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM, DECODING),
        ("google-bert/bert-base-uncased", transformers.AutoModel, ENCODING),
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, ENCODING),
    ]
    rows = []
    for name, task, workloads in models:
        stock = load(name, task)
        engines = {dtype: linear_tier(stock, dtype) for dtype in ("fp32", "int8", "int4")}
        engines["int8, fused with a hook"] = with_hook(
            init_inference(copy.deepcopy(stock), dtype="int8", **speed.TIMING_CONFIG)
        )
        engines["int8 with LoRA"] = linear_tier(with_lora(copy.deepcopy(stock)), "int8")
        rows += compare(name, stock, engines, workloads)
    show(rows)


@mock.patch.dict(families.FAMILIES, clear=True)
def hybrids() -> None:
    """Time hybrid models with their families taken away. Each is saved in bf16, and then loaded as users do."""
    rows = []
    for name, config in HYBRIDS.items():
        with tempfile.TemporaryDirectory() as folder:
            random_model.build(config, torch.bfloat16).save_pretrained(folder)
            stock = load(folder, transformers.AutoModelForCausalLM)
            engines = {
                dtype: reset_generation_config(from_pretrained(folder, dtype=dtype)) for dtype in ("bf16", "int8")
            }
            engines["int8, converted from fp32"] = init_inference(copy.deepcopy(stock), dtype="int8")
            rows += compare(name, stock, engines, DECODING)
    show(rows)


def encoders() -> None:
    rows = []
    for name in "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base":
        stock = load(name, transformers.AutoModel)
        engines = {
            dtype: init_inference(copy.deepcopy(stock), dtype=dtype, **speed.TIMING_CONFIG)
            for dtype in ("fp32", "int8")
        }
        rows += compare(name, stock, engines, ENCODING)
    show(rows)


def experts() -> None:
    config = transformers.OlmoeConfig(**MIXTURE, num_hidden_layers=4)
    bandwidth, rows = limits.bandwidth(torch.device("cpu")), []
    for dtype in "bf16", "int8", "int4":
        engine = init_inference(
            reset_generation_config(random_model.build(config, torch.bfloat16)), dtype=dtype, **speed.TIMING_CONFIG
        )
        size, step = speed.streamed_bytes(engine, screened=True), partial(Workload("decode", 1, 16, 32).time, engine)
        rounds = [(size / step()[0], bandwidth.read(2)) for _ in range(1 + ROUNDS)][1:]
        rate, share = (statistics.median(values) for values in zip(*((a, a / b) for a, b in rounds), strict=True))
        prefill = statistics.median(512 / Workload("prefill", 1, 512, 1).time(engine)[0] for _ in range(3))
        row = {"Weights": dtype, "MB read a token": f"{size / 1e6:.0f}", "Decode, tokens/s": f"{rate / size:.0f}"}
        rows.append(row | {"Of the read bandwidth": f"{share:.0%}", "Prefill, tokens/s": f"{prefill:.0f}"})
    show(rows)


if __name__ == "__main__":
    parts = {"linear": linear, "hybrids": hybrids, "encoders": encoders, "experts": experts}
    warnings.filterwarnings("ignore", ".*stock forward")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for part in sys.argv[1:] or parts:
            parts[part]()
