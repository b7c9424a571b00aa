"""Measure cells of one engine, in its environment: `python -m peers.worker JOB`.

Standard output carries one JSON line when a cell's model is loaded and one with its result. Whatever a library prints
goes to standard error.
"""

import gc
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from . import accuracy, timing
from .catalog import ACCURACY, ENGINES, MODELS, WORKLOADS, Model
from .engines import runner_class
from .engines.base import Runner, Setting
from .workspace import Workspace


def measure(runner: Runner, model: Model, task: str, scratch: Path) -> dict[str, float]:
    def load(name: str) -> np.ndarray:
        return np.load(scratch / f"{model.name}-{name}.npy")

    if task == ACCURACY:
        actual = accuracy.outputs(runner, model, load(task))
        return accuracy.errors(model, actual, load("reference"))
    return timing.measure(runner, WORKLOADS[task], load(task))


def main() -> None:
    job = json.loads(sys.argv[1])
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    runners: dict[Setting, Runner] = {}
    for name, weight_format, task in job["cells"]:
        setting = Setting(Workspace(Path(job["root"])), MODELS[name], weight_format, job["threads"])
        try:
            if setting not in runners:
                runners.clear()
                gc.collect()
                runners[setting] = runner_class(ENGINES[job["engine"]])(setting)
            send(status="loaded")
            figures = measure(runners[setting], setting.model, task, Path(job["scratch"]))
            send(status="ok", description=runners[setting].description, megabytes=runners[setting].megabytes, **figures)
        except Exception as error:
            traceback.print_exc()
            send(status="failed", detail=" ".join(f"{type(error).__name__}: {error}".split())[:300])


if __name__ == "__main__":
    main()
