"""Time per token on one and on several CPU ranks of this machine, and the all-reduce's share of it.

    python scripts/bench_ranks.py --model openai-community/gpt2 --dtype fp32 --ranks 1 2

The cores are divided among the ranks. The time in a collective includes the wait for the slower rank.
"""

import argparse
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from inference import init_inference
from inference.bench.speed import PLAIN
from inference.distributed.ranks import Ranks


def time_collectives(spent: dict[str, float]) -> None:
    """The activations are the only fp32 tensors that the ranks exchange in the decode loop."""
    untimed = Ranks._run

    def timed(self: Ranks, collective: Any, tensor: torch.Tensor, options: Any) -> None:
        start = time.perf_counter()
        untimed(self, collective, tensor, options)
        spent["all-reduce" if tensor.dtype == torch.float32 else "lockstep"] += time.perf_counter() - start

    Ranks._run = timed  # type: ignore[method-assign]


class Marks:
    """A streamer that notes the clocks at the prompt and at each new token."""

    def __init__(self, spent: dict[str, float]) -> None:
        self.spent = spent
        self.marks: list[tuple[float, ...]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.marks.append((time.perf_counter(), self.spent["all-reduce"], self.spent["lockstep"]))

    def end(self) -> None:
        pass

    def per_token(self) -> list[float]:
        """Seconds in all, in all-reduces and in other collectives, for each token after the first."""
        steps = len(self.marks) - 2
        return [(last - first) / steps for first, last in zip(self.marks[1], self.marks[-1], strict=True)]


def measure(rank: int, size: int, store: str, options: argparse.Namespace) -> None:
    threads = max(options.threads // size, 1)
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    engine = init_inference(model, dtype=options.dtype, mp_size=size, **PLAIN)
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt), generator=torch.Generator().manual_seed(0))
    spent = dict.fromkeys(["all-reduce", "lockstep"], 0.0)
    time_collectives(spent)
    request = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens, "do_sample": False}
    runs = []
    for _ in range(1 + options.repeats):
        marks = Marks(spent)
        engine.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, streamer=marks, **request)
        runs.append(marks.per_token())
    total, reduce, lockstep = (statistics.median(column) for column in zip(*runs[1:], strict=True))
    if rank == 0:
        cells = options.model, options.dtype, size, threads, f"{1000 * total:.1f}"
        print("|", " | ".join(map(str, cells)), f"| {reduce / total:.0%} | {lockstep / total:.0%} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="over all ranks")
    parser.add_argument("--prompt", type=int, default=32, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs, after one to warm up")
    options = parser.parse_args()
    if options.tokens < 2 or min(options.repeats, options.prompt, options.threads, *options.ranks) < 1:
        parser.error("--tokens must be at least 2, and the other counts at least 1")
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # Loopback.
    print("| Model | Weights | Ranks | Threads a rank | ms a token | All-reduce | Lockstep |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (size, Path(folder, "store").as_uri(), options), nprocs=size)


if __name__ == "__main__":
    main()
