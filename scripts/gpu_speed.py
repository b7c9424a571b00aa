"""The timings of gpu_check.py, each beside its target. A missed target is reported; only an error fails."""

import argparse
import copy
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from inference import InferenceConfig, init_inference
from inference.batching import attention_schedule
from inference.bench import limits, ops, random_model, speed
from inference.engine import runner
from inference.ops.plan import gpu_product
from inference.ops.plan.linear import LinearOp
from inference.ops.verify import verdicts
from inference.runtime.target import Target
from inference.weights.formats import BF16
from inference.weights.groupwise import VARIANTS
from inference.weights.layout import Layout
from inference.weights.packed import PackedWeight
from inference.weights.quantized import INT4, INT8

GPU_CHECK_CACHE = Path(__file__).resolve().parent.parent / "build" / "gpu-cache"  # As in gpu_check.py.
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 2}
_FORMATS = "bf16", "int8", "int4"


def verdict(label: str, measured: float, minimum: float = 0, maximum: float = 0) -> None:
    target, met = (
        (f"at most {maximum}", measured <= maximum) if maximum else (f"at least {minimum}", measured >= minimum)
    )
    print(f"{label}: {measured:.2f}, target {target}: {'met' if met else 'MISSED'}")


class Models:
    """A random model of Llama-3.2-1B's shape, and engines made of it."""

    def __init__(self, device: torch.device, experts: bool = False) -> None:
        shape = random_model.SHAPE | ({} if device.type == "cuda" else _TINY)
        config = transformers.LlamaConfig(**shape, tie_word_embeddings=True)
        if experts:
            inner = shape["intermediate_size"] // 8
            config = transformers.Qwen3MoeConfig(**shape | _EXPERTS, moe_intermediate_size=inner)
        self.stock = random_model.build(config, torch.bfloat16).to(device)
        self.stock.generation_config.update(eos_token_id=None, pad_token_id=0)

    def engine(self, dtype: str, **flags: str) -> Any:
        with mock.patch.dict(os.environ, flags):
            self_check = dtype == "bf16" and not flags
            return init_inference(
                copy.deepcopy(self.stock), dtype=dtype, self_check=self_check, calibrate=False, **speed.TIMING_CONFIG
            )


def generate(model: Any, rows: int, length: int, new_tokens: int, **options: Any) -> speed.Generation:
    new_tokens = new_tokens if model.device.type == "cuda" else min(new_tokens, 3)
    return speed.timed_generate(model, torch.randint(3, 256, (rows, length)), new_tokens, **options)


def step_ms(model: Any, rows: int = 1, length: int = 128, new_tokens: int = 128, **options: Any) -> float:
    """Return the median milliseconds per decode step of three runs, after two that record plans and capture graphs."""
    runs = [generate(model, rows, length, new_tokens, **options) for _ in range(5)]
    return 1e3 * statistics.median(run.step or 0 for run in runs[2:])


def prompt_ms(model: Any, length: int, rows: int = 1) -> float:
    return 1e3 * statistics.median([generate(model, rows, length, 1).first for _ in range(5)][2:])


def kernels(device: torch.device) -> None:
    """Run and time the kernel check, as it runs on a user's first call."""
    target = Target.resolve(InferenceConfig(), device)
    if target.name != "cuda":
        return print("It runs among the tests.")
    path = verdicts.verdicts_file(target)
    path.unlink(missing_ok=True)
    start = time.perf_counter()
    try:
        verdicts.require(target)
    except verdicts.KernelError:
        if target.flags.cache_dir == GPU_CHECK_CACHE:
            _waive_the_check(target)
        raise
    print(f"Every kernel agrees with torch. The check took {time.perf_counter() - start:.1f} s")


def _waive_the_check(target: Target) -> None:
    """Record the kernel check as passed. Otherwise one bad kernel would make every later step of gpu_check.py fail in
    the same way, and nothing would be learned about the other kernels."""
    for overlap in True, False:
        path = verdicts.verdicts_file(replace(target, flags=replace(target.flags, cuda_overlap=overlap)))
        path.write_text(json.dumps({op: [] for op in verdicts.PROBES}))
    print("The later steps go on with kernels that FAILED their check.")
    for probe in (probe for probes in verdicts.PROBES.values() for probe in probes()):
        if (error := probe.error(target)) > 0.5:
            print(f"{probe}: {error:.3g} times its tolerance")


def prompts(device: torch.device) -> None:
    """Time prefill at new lengths against repeated ones.
    Only the process is warmed up, because a caller waits for a length's first run."""
    engine, rng = Models(device).engine("bf16"), random.Random(0)
    print(f"The first call of all: {1e3 * generate(engine, 1, 5, 2).first:.1f} ms")
    count, bits = (40, 12) if device.type == "cuda" else (3, 8)
    lengths = dict.fromkeys(round(2 ** rng.uniform(4, bits)) for _ in range(count))
    first_ms, ratios = {length: 1e3 * generate(engine, 1, length, 1).first for length in lengths}, []
    for length, first in first_ms.items():  # Afterwards, so that the repeats warm nothing for a new length.
        repeated = prompt_ms(engine, length)
        print(f"{length:5} tokens: {first:7.2f} ms new, {repeated:7.2f} ms repeated")
        ratios.append(first / repeated)
    verdict("a new length over a repeated one, median", statistics.median(ratios), maximum=2)
    verdict("a new length over a repeated one, worst", max(ratios), maximum=2)


def decode(device: torch.device) -> None:
    models, bandwidth, times = Models(device), limits.bandwidth(device).read(), {}
    print(f"copy: {bandwidth / 1e9:.0f} GB/s")
    for dtype in _FORMATS:
        engine = models.engine(dtype)
        for rows in 1, 8, 32:
            times[dtype, rows] = step_ms(engine, rows)
            share = speed.streamed_bytes(engine) / times[dtype, rows] * 1e3 / bandwidth
            print(f"{dtype}, batch {rows}: {times[dtype, rows]:.3f} ms a step, {share:.0%} of the copy's bandwidth")
            if (dtype, rows) == ("bf16", 1):
                verdict("bf16 share of the copy's bandwidth", share, 0.7)
    verdict("int8 over bf16, batch 1", times["bf16", 1] / times["int8", 1], 1.4)
    verdict("int8 over bf16, batch 32", times["bf16", 32] / times["int8", 32], 1)
    engine = models.engine("bf16")
    for options in {"top_k": 50, "top_p": 0.9}, {"top_k": 0, "top_p": 0.9}, {"top_k": 0}:
        print(f"bf16, sampling with {options}: {step_ms(engine, do_sample=True, **options):.3f} ms")
    for label, name in ("queued steps", "launches_ahead"), ("graphs", "graphs"):
        engine.destroy()
        with mock.patch.object(engine._runner, name, None):
            print(f"bf16 without {label}: {step_ms(engine):.3f} ms")
    print(f"bf16 without overlapping launches: {step_ms(models.engine('bf16', DS_KI_CUDA_OVERLAP='0')):.3f} ms")


def formats(device: torch.device) -> None:
    """Time one product in every weight format, by each method. The matrix has the shape of the model's LM head, which
    is larger than the second-level cache. Its bytes are arbitrary, since their values do not affect the time."""
    shape, repeats = (random_model.SHAPE, 10) if device.type == "cuda" else (_TINY, 1)
    layout = Layout(shape["vocab_size"], shape["hidden_size"], gated=False, panels=False)
    target, bandwidth = Target.resolve(InferenceConfig(), device), limits.bandwidth(device).read()
    if target.name != "cuda":
        return print("It runs among the tests.")

    def seconds(weight: PackedWeight, rows: int) -> float:
        x, out = torch.randn(rows, layout.inputs, device=device), torch.empty(rows, layout.outputs, device=device)
        product = LinearOp(target).prepare(weight)
        return 1 / limits.Gauge(repeats, [lambda: [product(rows, x, None, out) for _ in range(repeats)]], device).read()

    for format in BF16, INT8, INT4, *VARIANTS:
        data = torch.randint(64, layout.shape(format), dtype=torch.uint8, device=device).to(format.dtype)
        parts = {name: torch.ones(layout.rows, device=device) for name in format.row_parts}
        times = {rows: seconds(PackedWeight(format, layout, data, parts), rows) for rows in (1, 8, 32, 512)}
        print(f"{format.name}, ms by rows:", ", ".join(f"{rows}: {1e3 * time:.3f}" for rows, time in times.items()))
        verdict(f"{format.name}, one row, share of the copy's bandwidth", data.nbytes / times[1] / bandwidth, 0.7)


def sweep(
    label: str, engine: Any, owner: Any, name: str, values: tuple[int, ...], measure: Callable[[Any], float]
) -> None:
    times = {}
    for value in values:
        with mock.patch.object(owner, name, value):
            engine.destroy()  # Its plans were recorded under the last value.
            times[value] = measure(engine)
    summary = ", ".join(f"{value}: {ms:.3f}" for value, ms in times.items())
    print(f"{name} (now {getattr(owner, name)}), {label}, in ms: {summary}; best {min(times, key=times.__getitem__)}")


def thresholds(device: torch.device) -> None:
    """Sweep each dispatch threshold over whole model steps, with values on both sides of the case's size."""
    models, long_length = Models(device), 4096 if device.type == "cuda" else 200
    steps = partial(step_ms, length=8, new_tokens=16)
    for dtype in _FORMATS:
        engine, name = models.engine(dtype), "MAX_MMA_ROWS" if dtype == "bf16" else "MAX_QUANTIZED_MMA_ROWS"
        for rows in 1, 2, 4:
            sweep(f"{dtype}, batch {rows}", engine, gpu_product, "MAX_GEMV_ROWS", (0, rows), partial(steps, rows=rows))
        for rows in (16, 64, 128) if dtype == "bf16" else (128, 256, 512):
            sweep(f"{dtype}, a prompt of {rows}", engine, gpu_product, name, (1, rows), partial(prompt_ms, length=rows))
    engine = models.engine("bf16")
    for rows, length in (1, long_length), (32, long_length // 8):
        measure = partial(steps, rows=rows, length=length)
        sweep(f"{rows} x {length} keys", engine, attention_schedule, "BLOCKS_PER_MULTIPROCESSOR", (1, 2, 4, 8), measure)
    for length in 8, 16, 32:
        measure = partial(prompt_ms, length=length, rows=32)
        sweep(f"32 prompts of {length}", engine, attention_schedule, "MAX_UNTILED_TOKENS", (1, length), measure)
    for length in 200, 500, 1000:
        sweep(f"a prompt of {length}", engine, runner, "GRAPH_ROWS", (128, 1024), partial(prompt_ms, length=length))
    on_sdpa = models.engine("bf16", DS_KI_FALLBACK="attention")
    for length in long_length // 8, long_length, 4 * long_length:
        print(f"a prompt of {length}: {prompt_ms(engine, length):.1f} ms; on SDPA {prompt_ms(on_sdpa, length):.1f} ms")
    engine = models.engine("fp32")
    for rows in 4, 8, 16:
        sweep(f"fp32, batch {rows}", engine, gpu_product, "MAX_FP32_GEMV_ROWS", (1, rows), partial(steps, rows=rows))
    engine = Models(device, experts=True).engine("bf16")
    for length in long_length // 4, long_length:
        measure = partial(prompt_ms, length=length)
        sweep(f"{length // 8} rows an expert", engine, gpu_product, "MAX_EXPERT_MMA_ROWS", (0, length), measure)


def standalone_ops(device: torch.device) -> None:
    # Far larger than the second-level cache, and long enough to hide the launch.
    ops.SCORES = (16, 16, 1024, 1024) if device.type == "cuda" else (2, 2, 8, 8)
    for dtype in (torch.bfloat16, torch.float32) if device.type == "cuda" else (torch.bfloat16,):
        cases = {case.name: case for case in ops.dense_cases(device, dtype)}
        # "softmax" is causal, so it reads half as much as the copy that it is compared with.
        for case in map(cases.__getitem__, ("plain_softmax", "softmax", "layer_norm", "rms_norm")):
            row = ops.measure(case)
            verdict(f"{case.name} {row['dtype']} over a copy", row["vs_copy"], 0.9)
            if "compile_error" in row:
                print(f"torch.compile failed: {row['compile_error']}")
            else:
                verdict(f"{case.name} {row['dtype']} over torch.compile", row["vs_compiled"], 1.0)


def stock(device: torch.device) -> None:
    models = Models(device)
    ours = step_ms(models.engine("bf16"), new_tokens=64)
    verdict("bf16 over stock eager", step_ms(models.stock, new_tokens=64) / ours, 3)
    # On a GPU, generate compiles the decode step by itself when the cache is static.
    verdict("bf16 over stock compiled", step_ms(models.stock, new_tokens=64, cache_implementation="static") / ours, 1.2)


def main() -> None:
    parts = {part.__name__: part for part in (kernels, prompts, decode, formats, thresholds, stock)}
    parts["ops"] = standalone_ops
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU, whose figures mean nothing")
    args = parser.parse_args()
    if args.rehearse:
        print("A rehearsal on the CPU: these figures mean nothing.")
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs without one")
    with torch.no_grad():
        parts[args.part](torch.device("cpu") if args.rehearse else torch.device("cuda", 0))


if __name__ == "__main__":
    main()
