"""The script that torchrun starts in test_machines.py. Each rank reports in JSON files."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch

from inference import from_pretrained


def main(model, folder, until_lost):
    def report(name, **fields):
        path = Path(folder, f"{name}-{os.environ['RANK']}.json")
        path.with_suffix(".part").write_text(json.dumps(fields))
        path.with_suffix(".part").rename(path)

    engine = from_pretrained(model, dtype="fp32", mp_size=int(os.environ["WORLD_SIZE"]), speculate=False)
    ids, seconds = torch.arange(1, 9)[None], []

    def generate():
        return engine.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, eos_token_id=None)

    for _ in range(5):
        start, tokens = time.perf_counter(), generate()
        seconds.append((time.perf_counter() - start) / 32)
    link, cpus = type(engine._runner.ranks.link).__name__, sorted(os.sched_getaffinity(0))
    fields = {"link": link, "cpus": cpus, "threads": torch.get_num_threads(), "shm": os.listdir("/dev/shm")}
    report("ran", tokens=tokens.tolist(), ms=1e3 * statistics.median(seconds), **fields)
    try:
        while until_lost == "True":
            generate()
    except RuntimeError as error:
        report("lost", error=str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
