"""Builds the CUDA module, tests it, runs compute-sanitizer on it and times it, in under ten minutes.

It needs no network, no install and no model. A step that fails or overruns is reported, and the rest go on. Only the
standard library is imported here, so that a missing package is a line in the report.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 570
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SPEED = [sys.executable, str(ROOT / "scripts" / "gpu_speed.py")]
# The kernel tests come first, in case time runs out. The tests that are left out need other packages or a network.
_FOLDERS = "cuda ops engine layers families hf tasks linear loading nn weights distributed"
TESTS = [f"tests/{name}" for name in _FOLDERS.split()]
TESTS += [f"--ignore-glob=*/test_{name}.py" for name in ("peft", "pipelines", "real_weights")]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    seconds: float
    flags: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    seconds: float
    output: str


def stages(rehearse: bool) -> list[list[Step]]:
    """Return the stages, most valuable first. A stage's steps run in parallel, so a timing has a stage to itself."""

    def timing(name: str, seconds: float) -> list[Step]:
        return [Step(name, [*SPEED, name, *["--rehearse"] * rehearse], seconds)]

    build = Step("build", [sys.executable, "-m", "inference", "build", "--device", "cuda"], 240 if rehearse else 120)
    machine = Step("machine", [sys.executable, "-m", "inference", "report"], 60)
    first = [[build, machine], timing("kernels", 45), timing("prompts", 45), timing("decode", 90)]
    last = [timing("thresholds", 90), timing("ops", 70), timing("stock", 120)]
    return [*first, timing("formats", 25), _checks(rehearse), *last]


def _checks(rehearse: bool) -> list[Step]:
    one_thread = (("OMP_NUM_THREADS", "1"),)
    # Every kernel variant, and whole models.
    sanitized = ["tests/cuda/test_verify.py", "tests/cuda/test_engine.py::test_models_without_graphs"]
    if rehearse:
        return [Step("tests", [*PYTEST, "-m", "emulated and not slow", *sanitized], 150, one_thread)]
    workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), 6)  # Each holds a CUDA context, and they share the GPU.
    checks = [Step("tests", [*PYTEST, "-m", "gpu and not slow", "-n", str(workers), *TESTS], 150, one_thread)]
    cuda_home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    sanitizer = shutil.which("compute-sanitizer") or str(Path(cuda_home, "bin", "compute-sanitizer"))
    edge_cases = ["tests/cuda/test_groupwise.py", "tests/cuda/test_kernels.py"]
    for tool, extra_tests in ("memcheck", edge_cases), ("racecheck", []), ("synccheck", []):
        # Our kernels are those in the namespace fi. Without torch's pool, each tensor has bounds of its own.
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=_ZN2fi", "--print-limit", "20"]
        command = [sanitizer, *options, *PYTEST, "-m", "gpu", *sanitized, *extra_tests]
        checks.append(Step(tool, command, 150, (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), *one_thread)))
    return checks


def run(step: Step, environment: dict[str, str], deadline: float) -> Result:
    start = time.monotonic()
    if start >= deadline:
        return Result(step.name, "not run: no time left", 0, "")
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        try:
            process = subprocess.Popen(
                step.command, cwd=ROOT, env=environment | dict(step.flags), stdout=log, stderr=log, process_group=0
            )
        except OSError as error:
            return Result(step.name, "did not start", 0, str(error))
        try:
            code = process.wait(min(step.seconds, deadline - start))
            status = "passed" if code == 0 else f"failed with status {code}"
        except subprocess.TimeoutExpired:
            status = "ran out of time"
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):  # pytest then prints its failures so far.
                os.killpg(process.pid, signal.SIGINT)
                process.wait(10)
        with suppress(ProcessLookupError):  # Its workers would disturb the timings.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.seek(0)
        return Result(step.name, status, time.monotonic() - start, log.read())


def report(results: list[Result]) -> str:
    summary = "".join(f"{result.name:<11} {result.seconds:4.0f} s  {result.status}\n" for result in results)
    return summary + "".join(f"\n===== {result.name} =====\n{result.output}" for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="wheels to import from, as `make gpu-wheels` saves")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.txt", metavar="FILE")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="run just these steps")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: emulated tests, tiny timings on the CPU")
    args = parser.parse_args()
    wheels = sorted(args.wheels.glob("*.whl")) if args.wheels else []
    if args.wheels and not wheels:
        parser.error(f"there are no wheels in {args.wheels}: run `make gpu-wheels` where there is a network")
    planned = stages(args.rehearse)
    names = [step.name for stage in planned for step in stage]
    if not set(args.only or ()) <= set(names):
        parser.error(f"--only takes some of: {', '.join(names)}")
    args.report.parent.mkdir(parents=True, exist_ok=True)

    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as site, ThreadPoolExecutor(len(names)) as pool:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        path = os.pathsep.join(filter(None, [str(ROOT), site, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        if not args.rehearse:  # The step `kernels` may waive a failed check, which must never reach the user's cache.
            environment["DS_KI_CACHE_DIR"] = str(ROOT / "build" / "gpu-cache")
        for stage in planned:
            chosen = [step for step in stage if step.name in (args.only or names)]
            for result in pool.map(lambda step: run(step, environment, deadline), chosen):
                print(f"{result.name}: {result.status}", *result.output.splitlines()[-20:], sep="\n    ", flush=True)
                results.append(result)
                args.report.write_text(report(results), encoding="utf-8")
    print(f"The whole report is in {args.report}")
    return int(any(result.status != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
