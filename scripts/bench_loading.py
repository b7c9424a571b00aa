"""The time and the memory that each way of loading a model takes to its first token, each in a fresh process.

By default the model has random weights in the shape of Llama-3.2-1B, in bf16 on disk. The clock starts once torch,
transformers and this package are imported, and the files are in the page cache.
"""

import argparse
import hashlib
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from inference import from_pretrained, init_inference, terminal
from inference.bench import footprint, random_model

COLUMNS = {
    "way": ("Loaded by", ""),
    "seconds": ("First token, s", ".2f"),
    "peak_mb": ("Peak, MB", ",.0f"),
    "over_packed": ("x packed", ".2f"),
    "process_mb": ("With imports, MB", ",.0f"),
    "private_mb": ("Not shared, MB", ",.0f"),
    "logits": ("Logits", ""),
}
CPU = torch.device("cpu")


def measure(
    args: argparse.Namespace, path: str, streaming: bool, settings: dict[str, Any], rank: int, ranks: int, store: str
) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(args.threads // ranks, 1))
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # Loopback.
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    ids, options = torch.arange(1, 9)[None], {"dtype": args.dtype, "mp_size": ranks} | settings
    before, private = footprint.in_use(CPU) or 0, footprint.private_memory() or 0
    footprint.reset_peak(CPU)
    start = time.perf_counter()
    if streaming:
        engine = from_pretrained(path, **options)
    else:
        engine = init_inference(transformers.AutoModelForCausalLM.from_pretrained(path), **options)
    engine.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
    return {
        "seconds": time.perf_counter() - start,
        "peak_mb": ((footprint.peak(CPU) or 0) - before) / 1e6,
        "process_mb": (footprint.peak(CPU) or 0) / 1e6,
        "private_mb": ((footprint.private_memory() or 0) - private) / 1e6,
        "logits": hashlib.sha256(engine(ids).logits.float().numpy()).hexdigest()[:8],
    }


def in_fresh_processes(
    args: argparse.Namespace, path: str, streaming: bool, settings: dict[str, Any], ranks: int
) -> list[Any]:
    """Run `measure` in a new process for each rank. `streaming` selects our `from_pretrained` over transformers'."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, get_context("spawn")) as pool:
        store = Path(folder, "store").as_uri()
        jobs = [pool.submit(measure, args, path, streaming, settings, rank, ranks, store) for rank in range(ranks)]
        return [job.result() for job in jobs]


def main(args: argparse.Namespace, work: Path) -> None:
    model, packed = args.model or str(work / "model"), str(work / "packed")
    if not args.model:
        random_model.random_llama().load().save_pretrained(model)
    from_pretrained(model, dtype=args.dtype).save_packed(packed)
    size = Path(packed, "packed.safetensors").stat().st_size / 1e6
    ways: dict[str, tuple[str, bool, dict[str, Any], int]] = {
        "transformers, then init_inference": (model, False, {}, 1),
        "from_pretrained": (model, True, {}, 1),
        "from_pretrained, no calibration": (model, True, {"calibrate": False}, 1),
        "from_pretrained, no self-check": (model, True, {"self_check": False}, 1),
        "from_pretrained, packed folder": (packed, True, {}, 1),
        "from_pretrained, each of two ranks": (model, True, {}, 2),
    }
    rounds = [{way: in_fresh_processes(args, *setup) for way, setup in ways.items()} for _ in range(args.rounds)]
    rows = []
    for way in ways:
        runs = [run for results in rounds for run in results[way]]
        row: dict[str, Any] = {key: statistics.median(run[key] for run in runs) for key in ("seconds", "private_mb")}
        row |= {key: max(run[key] for run in runs) for key in ("peak_mb", "process_mb")}
        row |= {"logits": " ".join({run["logits"] for run in runs})}
        rows.append(row | {"way": way, "over_packed": row["peak_mb"] / size})
    print(f"Packed size: {size:,.0f} MB. Median times and greatest peaks of {args.rounds} interleaved rounds.\n")
    print(terminal.markdown(COLUMNS, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a decoder's id or folder")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
