"""Time per token on one and on several CPU ranks of this machine, and the time of one all-reduce.

    python scripts/bench_ranks.py --model openai-community/gpt2 --dtype fp32 --ranks 1 2

The cores are divided among the ranks. All the groups stay loaded and take turns, so that they meet the same noise.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers

from inference import from_pretrained, terminal
from inference.batching.step import Step
from inference.bench.speed import TIMING_CONFIG
from inference.distributed import cores
from inference.distributed.ranks import Ranks
from inference.ops.plan.collectives import all_reduce
from inference.runtime.abi import TOKEN
from inference.runtime.plan import Plan

COLUMNS = {
    "model": ("Model", ""),
    "dtype": ("Weights", ""),
    "ranks": ("Ranks", ""),
    "ms": ("ms a token", ".1f"),
    "ratio": ("Over the first", ".2f"),
    "us": ("All-reduce of 8 KB, µs", ",.1f"),
    "same": ("Same tokens", ""),
}
DEFAULT_MODELS = [("openai-community/gpt2", "fp32"), ("HuggingFaceTB/SmolLM2-360M-Instruct", "int8")]
NUM_ALL_REDUCES = 200


class TimingStreamer:
    """A streamer that notes the time of the prompt and of each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def all_reduce_seconds(ranks: Ranks) -> float:
    """Return the mean time of an all-reduce, over many in one plan."""
    step, x = Step(1, 0, torch.device("cpu")), torch.zeros(1, 2048)
    step.load(np.zeros(1, TOKEN))

    def all_reduces() -> None:
        for _ in range(NUM_ALL_REDUCES):
            all_reduce(ranks, step, x)

    plan = Plan(all_reduces)
    ranks.agree("work")
    with ranks.forward_pass():
        start = time.perf_counter()
        plan()
        return (time.perf_counter() - start) / NUM_ALL_REDUCES


def serve(pipe: Connection, variables: dict[str, Any], store: str, options: argparse.Namespace) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    rank, size = variables["LOCAL_RANK"], variables["LOCAL_WORLD_SIZE"]
    cores.use_threads(max(options.threads // size, 1))
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    engine = from_pretrained(options.model, dtype=options.dtype, mp_size=size, **TIMING_CONFIG)
    prompt = torch.randint(engine.config.vocab_size, (1, options.prompt), generator=torch.Generator().manual_seed(0))
    request = {"max_new_tokens": options.tokens, "min_new_tokens": 0, "eos_token_id": None, "do_sample": False}
    assert engine._runner is not None
    while pipe.recv():
        clock = TimingStreamer()
        tokens = engine.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **request)
        per_token = (clock.times[-1] - clock.times[1]) / (len(clock.times) - 2)
        pipe.send((per_token, all_reduce_seconds(engine._runner.ranks), tokens.tolist()))
    dist.destroy_process_group()


class Group:
    def __init__(self, size: int, gloo: bool, folder: str, options: argparse.Namespace) -> None:
        self.size, self._pipes = size, []
        self.name = f"{size} x {max(options.threads // size, 1)} threads" + ", gloo" * gloo
        context, store = multiprocessing.get_context("spawn"), Path(folder, f"{size}-{gloo}").as_uri()
        variables = {"LOCAL_WORLD_SIZE": size, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}  # Loopback.
        variables |= {"DS_KI_FALLBACK": "all_reduce"} if gloo else {}
        for rank in range(size):
            parent_end, child_end = context.Pipe()
            arguments = child_end, variables | {"LOCAL_RANK": rank}, store, options
            context.Process(target=serve, args=arguments, daemon=True).start()
            child_end.close()
            self._pipes.append(parent_end)
        self.tokens = self.run()[2]

    def run(self) -> tuple[float, float, Any]:
        for pipe in self._pipes:
            pipe.send(True)
        first, *_ = [pipe.recv() for pipe in self._pipes]
        return first

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(False)


def compare(options: argparse.Namespace, folder: str) -> list[dict[str, Any]]:
    kinds = [(size, gloo) for size in options.ranks for gloo in (False, True)[: 1 + (options.gloo and size > 1)]]
    groups = [Group(*kind, folder, options) for kind in kinds]
    rounds = [[group.run() for group in groups] for _ in range(options.repeats)]
    for group in groups:
        group.close()
    return [
        {
            "model": options.model,
            "dtype": options.dtype,
            "ranks": group.name,
            "ms": 1e3 * statistics.median(results[index][0] for results in rounds),
            "ratio": statistics.median(results[index][0] / results[0][0] for results in rounds),
            "us": 1e6 * statistics.median(results[index][1] for results in rounds) if group.size > 1 else None,
            "same": "yes" if group.tokens == groups[0].tokens else "no",
        }
        for index, group in enumerate(groups)
    ]


def main(options: argparse.Namespace) -> None:
    rows = []
    for model, dtype in [(options.model, options.dtype)] if options.model else DEFAULT_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(argparse.Namespace(**vars(options) | {"model": model, "dtype": dtype}), folder)
    print(terminal.markdown(COLUMNS, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="by default GPT-2 in fp32, and then SmolLM2-360M in int8")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--gloo", action="store_true", help="also without shared memory")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="over all ranks")
    parser.add_argument("--prompt", type=int, default=32, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens")
    parser.add_argument("--repeats", type=int, default=15, help="timed rounds, after one to warm up")
    args = parser.parse_args()
    if args.tokens < 2 or min(args.repeats, args.prompt, args.threads, *args.ranks) < 1:
        parser.error("--tokens must be at least 2, and the other counts at least 1")
    main(args)
