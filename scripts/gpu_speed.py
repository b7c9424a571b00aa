"""The timings of gpu_check.py, each beside its target. A missed target is reported; only an error fails."""

import argparse
import copy
import statistics
from typing import Any

import torch
import transformers

from inference import init_inference
from inference.bench import limits, ops, random_model, speed
from inference.ops import SoftmaxOp

_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def verdict(label: str, measured: float, target: float) -> None:
    print(f"{label}: {measured:.2f}, target {target}: {'met' if measured >= target else 'MISSED'}")


def standalone_ops(device: torch.device) -> None:
    # Far larger than the second-level cache, and long enough to hide the launch.
    ops.SCORES = (16, 16, 1024, 1024) if device.type == "cuda" else (2, 2, 8, 8)
    for dtype in (torch.bfloat16, torch.float32) if device.type == "cuda" else (torch.bfloat16,):
        cases = {case.name: case for case in ops.dense_cases(device, dtype)}
        # The other softmax is causal, so it reads half as much as the copy that it is held against.
        plain = ops.Case("plain softmax", cases["softmax"].x, SoftmaxOp(), lambda x: x.softmax(-1))
        for case in plain, cases["softmax"], cases["layer_norm"], cases["rms_norm"]:
            row = ops.measure(case)
            verdict(f"{case.name} {row['dtype']} over a copy", row["vs_copy"], 0.9)
            if "compile_error" in row:
                print(f"torch.compile failed: {row['compile_error']}")
            else:
                verdict(f"{case.name} {row['dtype']} over torch.compile", row["vs_compiled"], 1.0)


def decode(device: torch.device) -> None:
    new_tokens = 128 if device.type == "cuda" else 4
    if device.type != "cuda":
        random_model.SHAPE.update(_TINY)
    stock = random_model.random_llama().load().to(device)
    stock.generation_config.update(eos_token_id=None, pad_token_id=0)

    def seconds(label: str, model: Any, rows: int = 1, **options: Any) -> float:
        ids = torch.randint(3, 256, (rows, 128))
        runs = [speed.timed_generate(model, ids, new_tokens, **options) for _ in range(5)][2:]  # Two to warm up.
        step, first = statistics.median(run.step or 0 for run in runs), statistics.median(run.first for run in runs)
        print(f"{label}: {1e3 * step:.3f} ms a step, {1e3 * first:.1f} ms to the first token")
        return step

    bandwidth = limits.bandwidth(device).read()
    print(f"copy: {bandwidth / 1e9:.0f} GB/s")
    engine = init_inference(copy.deepcopy(stock), dtype="bf16", **speed.PLAIN)
    bf16 = seconds("bf16", engine)
    verdict("bf16 share of the copy's bandwidth", speed.streamed_bytes(engine) / bf16 / bandwidth, 0.6)
    seconds("bf16, top-k 50 and top-p 0.9", engine, do_sample=True, top_k=50, top_p=0.9)
    for rows in 4, 8, 16:
        seconds(f"bf16, batch {rows}", engine, rows)
    seconds(
        "bf16, no graph", init_inference(copy.deepcopy(stock), dtype="bf16", enable_cuda_graph=False, **speed.PLAIN)
    )
    verdict(
        "int8 over bf16", bf16 / seconds("int8", init_inference(copy.deepcopy(stock), dtype="int8", **speed.PLAIN)), 1.4
    )
    verdict("bf16 over stock eager", seconds("stock eager", stock) / bf16, 3)
    # On a GPU, generate compiles the decode step by itself when the cache is static.
    verdict("bf16 over stock compiled", seconds("stock compiled", stock, cache_implementation="static") / bf16, 1.2)


def machine(device: torch.device) -> None:
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(torch.cuda.get_device_properties(device) if torch.cuda.is_available() else "no GPU")


def main() -> None:
    parts = {"machine": machine, "decode": decode, "ops": standalone_ops}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU, whose figures mean nothing")
    args = parser.parse_args()
    if args.rehearse:
        print("A rehearsal on the CPU: these figures mean nothing.")
    elif args.part != "machine" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs without one")
    with torch.no_grad():
        parts[args.part](torch.device("cpu" if args.rehearse else "cuda"))


if __name__ == "__main__":
    main()
