"""Three paths beside the stock model, in interleaved rounds: a long prompt, the torch fallback, and the watch."""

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

from inference import init_inference
from inference.bench import speed
from inference.hf.checkpoint import decode_plainly

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}


def interleaved(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after a round that warms up."""
    times = [{name: run() for name, run in runs.items()} for _ in range(1 + rounds)][1:]
    return {name: statistics.median(each[name] for each in times) for name in runs}


def load(args: argparse.Namespace, dtype: torch.dtype) -> Any:
    return decode_plainly(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype))


def long_prompt(args: argparse.Namespace) -> None:
    stock, ids = load(args, torch.float32), torch.randint(1000, (1, args.prompt or 4096))
    models = {"stock": stock} | {name: init_inference(copy.deepcopy(stock), dtype=name) for name in ("fp32", "int8")}

    def first_token(model: Any) -> float:
        return speed.timed_generate(model, ids, 1).first

    found = interleaved({name: partial(first_token, model) for name, model in models.items()}, args.rounds)
    for name, seconds in found.items():
        print(f"{name}: first token in {seconds:.2f} s, {found['stock'] / seconds:.2f} times stock fp32's speed")


def fallback(args: argparse.Namespace) -> None:
    os.environ["DS_KI_FALLBACK"] = "True"
    ids = torch.randint(1000, (args.batch, args.prompt or 32))

    def step(model: Any) -> float:
        return speed.timed_generate(model, ids, 32).step or 0.0

    for name, dtype in DTYPES.items():
        stock = load(args, dtype)
        ours = init_inference(copy.deepcopy(stock), dtype=name)
        found = interleaved({"stock": partial(step, stock), "ours": partial(step, ours)}, args.rounds)
        print(f"{name}: {1e3 * found['ours']:.1f} ms a step, {found['stock'] / found['ours']:.2f} times stock's speed")


def watch(args: argparse.Namespace) -> None:
    """Times the watches inside real queries, where each finds the processor's caches as the last pass left them."""
    ids = torch.randint(1000, (1, args.prompt or 16))
    for name in "fp32", "int8":
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        forward = init_inference(model, dtype=name).module.forward
        checks: dict[Any, list[float]] = {forward._watch: [], forward._config_watch: []}
        for each, times in checks.items():
            each.obstacle = partial(_timed, each.obstacle, times)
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
    cases = {"long-prompt": long_prompt, "fallback": fallback, "watch": watch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder; not for watch")
    parser.add_argument("--prompt", type=int, help="tokens")
    parser.add_argument("--batch", type=int, default=1, help="for fallback")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
