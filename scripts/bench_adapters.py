"""Times models with and without LoRA adapters on every linear layer, as Markdown for docs/adapters.md."""

import argparse
import inspect
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import peft
import torch
import transformers
from bench_stock import interleaved

from inference import from_pretrained, terminal
from inference.bench import speed
from inference.hf.checkpoint import reset_generation_config

NAMES = ["a", "b", "c", "d"]
CALLERS, PROMPT, NEW, PREFILL = 8, 32, 64, 512
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
Call = Callable[[], Any]


def engines(name: str, args: argparse.Namespace) -> tuple[Any, Any]:
    """Return an engine that has never had an adapter, and one with four. The first adapter is active."""
    # Calibration changes only the values of the weights.
    plain, adapted = (from_pretrained(name, dtype=args.dtype, calibrate=False, **speed.TIMING_CONFIG) for _ in range(2))
    for engine in plain, adapted:
        reset_generation_config(engine.module)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Already found a `peft_config`")
    for adapter in NAMES:
        adapted.add_adapter(peft.LoraConfig(r=args.rank, target_modules="all-linear"), adapter)
    for path, weight in adapted.named_parameters():
        if ".lora_B." in path:  # PEFT starts them at zero, which the kernels would skip.
            weight.data.normal_(0, 0.01)
    adapted.set_adapter(NAMES[0])
    return plain, adapted.eval()


def at_once(calls: Sequence[Call]) -> None:
    with ThreadPoolExecutor(len(calls)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def compare(work: str, count: int, without: Call, adapted: Call, rounds: int) -> dict[str, Any]:
    """Time whole calls, with all their overhead. Each call does `count` units of work."""

    @torch.inference_mode()
    def seconds(call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    times = interleaved({"without": partial(seconds, without), "with": partial(seconds, adapted)}, rounds)
    rates = {name: count / taken for name, taken in times.items()}
    return {"work": work, **rates, "ratio": rates["with"] / rates["without"]}


def decoder(args: argparse.Namespace) -> list[dict[str, Any]]:
    both, names = engines(args.model, args), [NAMES[row % len(NAMES)] for row in range(CALLERS)]
    ids, long = torch.randint(1000, (CALLERS, PROMPT)), torch.randint(1000, (1, PREFILL))
    plain, adapted = (partial(engine.generate, max_new_tokens=NEW) for engine in both)
    plain_threads = [partial(plain, row[None]) for row in ids]
    threads = [partial(adapted, row[None], adapter_names=[name]) for row, name in zip(ids, names, strict=True)]

    def own_loop(engine: Any) -> None:
        output = engine(ids[:1])
        for _ in range(NEW - 1):
            output = engine(output.logits[:, -1:].argmax(-1), **{CACHE: output[CACHE]})

    cases: dict[str, tuple[int, Call, Call]] = {
        "One request": (NEW, partial(plain, ids[:1]), partial(adapted, ids[:1])),
        "A batch of eight, under four adapters": (
            CALLERS * NEW,
            partial(plain, ids),
            partial(adapted, ids, adapter_names=names),
        ),
        "Eight threads, under four adapters": (
            CALLERS * NEW,
            partial(at_once, plain_threads),
            partial(at_once, threads),
        ),
        f"Prefill of {PREFILL} tokens": (
            PREFILL,
            partial(plain, long, max_new_tokens=1),
            partial(adapted, long, max_new_tokens=1),
        ),
        "A loop over `forward`": (NEW, partial(own_loop, both[0]), partial(own_loop, both[1])),
    }
    return [compare(f"{work}: tokens/s", *case, args.rounds) for work, case in cases.items()]


def encoder(args: argparse.Namespace) -> list[dict[str, Any]]:
    (plain, adapted), rows = engines(ENCODER, args), []
    for batch, length, names in (1, 16, None), (32, 128, None), (32, 128, NAMES * 8):
        ids, under = torch.randint(1000, (batch, length)), ", under four adapters" if names else ""
        calls = partial(plain, ids), partial(adapted, ids, adapter_names=names)
        rounds = args.rounds * (50 if batch == 1 else 3)
        rows.append(compare(f"MiniLM-L6, {batch} x {length} tokens{under}: texts/s", batch, *calls, rounds))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the decoder")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    columns = {"work": ("", ""), "without": ("No adapter", ",.0f"), "with": ("With", ",.0f"), "ratio": ("Ratio", ".2f")}
    print(terminal.markdown(columns, decoder(arguments) + encoder(arguments)))
