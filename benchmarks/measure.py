"""Measures cases: converts and loads their models, lets the contenders take turns, and stores each row."""

import hashlib
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from inference.bench import timer

from . import workspace
from .contenders import LIMIT
from .inputs import Inputs
from .records import Case, Contender, Model, Setup, Workload
from .worker import Worker, WorkerError
from .workspace import Workspace, is_peer

_SETTLE_SECONDS = 0.1  # An engine's idle threads spin for a while after its turn.
Row = dict[str, Any]
"""The `figures` of a workload's contenders, the first one's `speedups` over each, and the engines' `versions`."""


class Results:
    """The rows measured so far under one set of conditions, each in a file, so that a second run goes on from there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _path(self, case: Case, workload: Workload) -> Path:
        key = repr((case.model, list(case.contenders), workload.label, workload.unit))
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"

    def get(self, case: Case, workload: Workload) -> Row | None:
        return json.loads(path.read_text()) if (path := self._path(case, workload)).exists() else None

    def put(self, case: Case, workload: Workload, row: Row) -> None:
        self._path(case, workload).write_text(json.dumps(row))


class Bench(ExitStack):
    def __init__(self, space: Workspace, words: list[str]) -> None:
        super().__init__()
        space.root.mkdir(parents=True, exist_ok=True)
        self._space, self._words = space, words
        self._log = self.enter_context((space.root / "engines.log").open("wb"))
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._workers: dict[str, Worker] = {}
        self._references: dict[str, Any] = {}

    def prepare(self, case: Case) -> None:
        """Install the engines and convert the model for them, as far as that has not been done."""
        for contender in case.contenders:
            setup = self._space.setup(case.model, contender)
            if case.model.shape:
                workspace.produce(Path(setup.checkpoint), partial(workspace.save_random_weights, case.model))
            if exporter := contender.config.get("file"):
                setup = replace(setup, adapter=f"{exporter[0]}.Engine", format=exporter[1])
            if is_peer(setup.adapter):
                self._space.install_peers()
                workspace.produce(setup.folder, partial(self._export, setup))

    def _export(self, setup: Setup, target: Path) -> None:
        with closing(self._new_worker(setup)) as worker:  # A converter keeps much of the memory that it takes.
            worker.request("export", setup, target)

    def run(self, cases: Sequence[Case], results: Results) -> bool:
        """Measure the rows that `results` lacks, and return whether all succeeded.
        The cases run model by model, and each engine stays loaded while a later case needs it."""
        order = [case.model for case in cases]
        pending = [case for case in cases if any(results.get(case, work) is None for work in case.workloads)]
        pending.sort(key=lambda case: order.index(case.model))
        succeeded = True
        while pending:
            needed = [self._space.setup(case.model, contender) for case in pending for contender in case.contenders]
            for worker in self._workers.values():
                if worker.is_alive:
                    worker.request("keep_only", needed)
            case = pending.pop(0)
            try:
                self._run_case(case, results)
            except WorkerError as error:
                print(f"{case.model.label}, {case.setting} FAILED: {error}", file=sys.stderr, flush=True)
                succeeded = False
        return succeeded

    def _run_case(self, case: Case, results: Results) -> None:
        self.prepare(case)
        inputs = Inputs(case.model, self._words, self._scratch)
        for workload in case.workloads:
            if results.get(case, workload) is None:
                start = timer.now()
                results.put(case, workload, row := self._measure(case, workload, workload.arguments(inputs)))
                figures = ", ".join(f"{label} {figure:.4g}" for label, figure in row["figures"].items())
                title = ", ".join(filter(None, [case.model.label, case.setting, workload.label, workload.unit]))
                print(f"{timer.now() - start:4.0f} s  {title}: {figures}", file=sys.stderr, flush=True)

    def _measure(self, case: Case, workload: Workload, arguments: tuple[Any, ...]) -> Row:
        request = partial(self._request, case.model, workload, arguments)
        expected = [self._reference(case.model, workload, arguments)] if workload.reference else []
        row: Row = {"versions": sorted({self._load(case.model, contender) for contender in case.contenders} - {""})}
        if score := workload.score:
            scored = (contender for contender in case.contenders if contender.label != LIMIT.label)
            return row | {"figures": {one.label: score(request("call", one), *expected) for one in scored}}
        runs = {contender.label: partial(request, "time", contender) for contender in case.contenders}
        times = timer.interleave(runs, workload.rounds, workload.warm_up)
        first = times[case.contenders[0].label]
        return row | {
            "figures": {label: _in_unit(seconds, workload) for label, seconds in timer.medians(times).items()},
            "speedups": {label: timer.speedup(first, other) for label, other in times.items() if other is not first},
        }

    def _reference(self, model: Model, workload: Workload, arguments: tuple[Any, ...]) -> Any:
        """Return the reference's result. The last one is kept, since a model's cases follow one another."""
        assert workload.reference is not None
        if (key := repr((model, workload.method, arguments))) not in self._references:
            setup = self._space.setup(model, workload.reference)
            with closing(self._new_worker(setup)) as worker:
                worker.request("load", setup)
                self._references = {key: worker.request("call", setup, workload.method, arguments, {})}
        return self._references[key]

    def _load(self, model: Model, contender: Contender) -> str:
        setup = self._space.setup(model, contender)
        return self._worker(setup).request("load", setup)

    def _request(
        self, model: Model, workload: Workload, arguments: tuple[Any, ...], name: str, contender: Contender
    ) -> Any:
        setup, method = self._space.setup(model, contender), (contender.method or "{}").format(workload.method)
        time.sleep(_SETTLE_SECONDS)
        return self._worker(setup).request(name, setup, method, arguments, dict(contender.options))

    def _worker(self, setup: Setup) -> Worker:
        module = setup.adapter.partition(".")[0]
        if module not in self._workers or not self._workers[module].is_alive:
            self._workers[module] = self.enter_context(closing(self._new_worker(setup)))
        return self._workers[module]

    def _new_worker(self, setup: Setup) -> Worker:
        for_peers = is_peer(setup.adapter)
        return Worker(self._space.python(for_peers), self._space.environ(for_peers), self._log)


def _in_unit(seconds: float, workload: Workload) -> float:
    if workload.unit.endswith("/s"):
        return workload.amount / seconds
    return seconds / workload.amount * {"s": 1, "ms": 1000}[workload.unit]
