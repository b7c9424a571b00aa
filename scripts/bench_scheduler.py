"""Times threads that share a model, drafts and prefix reuse, as Markdown for docs/scheduler.md."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from bench_stock import interleaved

from inference import from_pretrained, terminal
from inference.bench import speed, tasks
from inference.hf.checkpoint import reset_generation_config

CALLERS, PROMPT, NEW, LONG, QUERIES = 8, 32, 64, 6000, 50
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def seconds(*calls: Callable[[], Any]) -> float:
    """Time the calls, all made at once and each on a new thread."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(calls)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()
    return time.perf_counter() - start


def decoding(engine: Any, rounds: int) -> list[dict[str, Any]]:
    ids = torch.randint(1000, (CALLERS, PROMPT), generator=torch.Generator().manual_seed(0))
    generate, rows = partial(engine.generate, max_new_tokens=NEW), []
    for name, options in {"greedy": {}, "threads sample with top-k, top-p and a penalty": SAMPLING}.items():
        runs: dict[str, Callable[[], float]] = {"batch": partial(seconds, partial(generate, ids))}
        runs["threads"] = partial(seconds, *(partial(generate, row[None], **options) for row in ids))
        rows.append(_row(f"`generate`, {name}: tokens/s", CALLERS * NEW, interleaved(runs, rounds)))
    return rows


def encoding(dtype: str, rounds: int) -> dict[str, Any]:
    engine = from_pretrained(ENCODER, dtype=dtype)
    ids = torch.randint(1000, (CALLERS, 16), generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def queries(ids: torch.Tensor) -> None:
        for _ in range(QUERIES):
            engine(ids)

    runs: dict[str, Callable[[], float]] = {"batch": partial(seconds, partial(queries, ids))}
    runs["threads"] = partial(seconds, *(partial(queries, row[None]) for row in ids))
    return _row("MiniLM-L6 on 16 tokens: queries/s", CALLERS * QUERIES, interleaved(runs, rounds))


def _row(name: str, count: int, times: dict[str, float]) -> dict[str, Any]:
    return {
        "work": name,
        **{key: count / taken for key, taken in times.items()},
        "share": times["batch"] / times["threads"],
    }


def waiting(engine: Any) -> str:
    """Short requests arrive early, midway and late in a long prompt, each in a run of its own."""
    long, short = torch.randint(1000, (1, LONG)), torch.randint(1000, (1, PROMPT))
    total = statistics.median(speed.timed_generate(engine, long, 1).total for _ in range(3))
    waits = []
    with ThreadPoolExecutor(1) as pool:
        for share in 0.1, 0.5, 0.85:
            running = pool.submit(speed.timed_generate, engine, long, 1)
            time.sleep(share * total)
            waits.append(speed.timed_generate(engine, short, 8).first)
            running.result()
    return (
        f"A prompt of {LONG:,} tokens takes {total:.1f} s. A request of {PROMPT} tokens that arrives meanwhile has its "
        f"first token within {1000 * max(waits):.0f} ms, which is {max(waits) / total:.1%} of that."
    )


def threads(args: argparse.Namespace) -> None:
    engine = from_pretrained(args.model, dtype=args.dtype, **speed.TIMING_CONFIG)
    reset_generation_config(engine.module)
    columns = {
        "work": ("", ""),
        "batch": (f"One batch of {CALLERS}", ",.0f"),
        "threads": (f"{CALLERS} threads", ",.0f"),
    }
    rows = [*decoding(engine, args.rounds), encoding(args.dtype, args.rounds)]
    print(terminal.markdown(columns | {"share": ("Ratio", ".2f")}, rows), waiting(engine), sep="\n\n")


def drafts(args: argparse.Namespace) -> None:
    engine, tokenizer = (
        from_pretrained(args.model, dtype=args.dtype),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )
    print(terminal.markdown(tasks.DRAFT_COLUMNS, tasks.drafts(engine, tokenizer, 192, args.rounds)))


def reuse(args: argparse.Namespace) -> None:
    engine, tokenizer = (
        from_pretrained(args.model, dtype=args.dtype),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )
    print(tasks.describe_reuse(tasks.reuse(engine, tokenizer, args.rounds)))


if __name__ == "__main__":
    cases = {"threads": threads, "drafts": drafts, "reuse": reuse}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
