"""The torch fallback and the standalone ops beside stock torch, as Markdown; and what the watch costs a short query."""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from inference import init_inference, terminal
from inference.bench import ops, speed
from inference.hf.checkpoint import reset_generation_config

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,
    "int4": torch.float32,
}


def interleaved(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return the median seconds of each run over interleaved rounds, after one warm-up round."""
    times = [{name: run() for name, run in runs.items()} for _ in range(1 + rounds)][1:]
    return {name: statistics.median(round_times[name] for round_times in times) for name in runs}


def load(args: argparse.Namespace, dtype: torch.dtype) -> Any:
    return reset_generation_config(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype))


def fallback(args: argparse.Namespace) -> None:
    os.environ["DS_KI_FALLBACK"] = "True"
    ids = torch.randint(1000, (args.batch, args.prompt or 32))

    def step(model: Any) -> float:
        return speed.timed_generate(model, ids, 12).step or 0.0

    ratios = {}
    for name, dtype in DTYPES.items():
        stock = load(args, dtype)
        ours = init_inference(copy.deepcopy(stock), dtype=name, **speed.TIMING_CONFIG)
        seconds = interleaved({"stock": partial(step, stock), "ours": partial(step, ours)}, args.rounds)
        ratios[name] = f"{seconds['stock'] / seconds['ours']:.2f}x"
    print(terminal.markdown({name: (name, "s") for name in ratios}, [ratios]))


def standalone_ops(args: argparse.Namespace) -> None:
    names = {"ours": "New output", "out": "`out=`", "eager": "Eager torch", "compiled": "torch.compile", "copy": "Copy"}
    columns = {"op": ("Op", ""), "dtype": ("dtype", "")} | {f"{key}_ms": (name, ".1f") for key, name in names.items()}
    print(terminal.markdown(columns, ops.measure_all()["rows"]))


def watch(args: argparse.Namespace) -> None:
    """Time the checks for model and config changes inside real queries, so that they find the processor's caches as the
    last forward pass left them."""
    ids = torch.randint(1000, (1, args.prompt or 16))
    for name in "fp32", "int8":
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        forward = init_inference(model, dtype=name).module.forward
        checks: dict[Any, list[float]] = {forward._watch: [], forward._config_watch: []}
        for watcher, times in checks.items():
            watcher.fallback_reason = partial(_timed, watcher.fallback_reason, times)
        queries: list[float] = []
        with torch.inference_mode():
            for _ in range(500 * args.rounds):
                _timed(partial(model, ids, torch.ones_like(ids)), queries)
        check, query = 1e6 * sum(map(statistics.median, checks.values())), 1e6 * statistics.median(queries)
        print(f"{name}: {check:.0f} of {query:.0f} microseconds, {check / query:.1%}")


def _timed(function: Callable[..., Any], times: list[float], *args: Any) -> Any:
    start = time.perf_counter()
    result = function(*args)
    times.append(time.perf_counter() - start)
    return result


if __name__ == "__main__":
    cases = {"fallback": fallback, "ops": standalone_ops, "watch": watch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder, for fallback")
    parser.add_argument("--prompt", type=int, help="tokens")
    parser.add_argument("--batch", type=int, default=1, help="for fallback")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
