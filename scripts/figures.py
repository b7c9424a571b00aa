"""Measures the figures in the docs again, and writes them between the pages' `<!-- figures: NAME -->` marks.

What has been measured of this commit on this processor is kept in build/figures, so a second run goes on from there.
The machine should be idle.
"""

import argparse
import hashlib
import re
import subprocess
import sys
from pathlib import Path

import torch
from peers.run import processor

ROOT = Path(__file__).resolve().parent.parent
SOURCE_FOLDERS = ("inference", "csrc")


def _comparison(results: str, text: str, *models: str) -> list[list[str]]:
    run = ["compare_peers", "run", "--resume", f"--json={results}", f"--text={text}"]
    return [[*command, "--models", *models] for command in (["compare_peers", "setup"], run)]


_PEERS = _comparison("{peers}", "{lambada}", "gpt2", "smollm2", "1b", "bert", "minilm")
_CHARTS = ["--chart=docs/peers.png", "--tradeoff=docs/tradeoff.png"]
JOBS = {
    "peers": [*_PEERS, ["compare_peers", "report", "{peers}", *_CHARTS]],
    "stock": [*_PEERS, ["compare_peers", "report", "{peers}", "--stock"]],
    "tasks": [*_comparison("{tasks}", "{lambada}", "t5", "whisper", "vit"), ["compare_peers", "report", "{tasks}"]],
    "quantization": [["bench_accuracy", "quantization", "{lambada}"]],
    "formats": [["bench_accuracy", "formats", "{wikitext}"]],
    "loading": [["bench_loading"]],
    "ranks": [["bench_ranks", "--gloo"]],
    "fallback": [["bench_stock", "fallback"]],
    "experts": [["bench_coverage", "experts"]],
    "encoders": [["bench_coverage", "encoders"]],
    "threads": [["bench_scheduler", "threads", "--rounds=3", "--model=HuggingFaceTB/SmolLM2-135M-Instruct"]],
    "drafts": [["bench_scheduler", "drafts", "--rounds=3"]],
    "reuse": [["bench_scheduler", "reuse", "--rounds=3"]],
    "adapters": [["bench_adapters", "--rounds=3"]],
    "server": [["bench_server", "clients"]],
    "memory": [["bench_server", "memory"]],
    "schemas": [["bench_server", "schemas", "--rounds=2"]],
    "ops": [["bench_stock", "ops"]],
    "linear": [["bench_coverage", "linear"]],
    "hybrids": [["bench_coverage", "hybrids"]],
    "lambada": [["bench_accuracy", "lambada", "{lambada}"]],
}
"""The script commands that produce each block of figures. The last command prints the block's Markdown."""
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commit() -> str:
    """Return the last commit that changed the library's source."""
    if subprocess.check_output(["git", "status", "--porcelain", "--", *SOURCE_FOLDERS], cwd=ROOT):
        raise SystemExit("Commit the changes first: every figure names its commit")
    return subprocess.check_output(
        ["git", "log", "-1", "--format=%h", "--", *SOURCE_FOLDERS], cwd=ROOT, text=True
    ).strip()


def measure(name: str, paths: dict[str, Path]) -> str:
    commands = [
        [sys.executable, f"scripts/{script}.py", *(argument.format_map(paths) for argument in arguments)]
        for script, *arguments in JOBS[name]
    ]
    for command in commands[:-1]:
        subprocess.run(command, cwd=ROOT, check=True)
    return subprocess.check_output(commands[-1], cwd=ROOT, encoding="utf-8").strip()


def write(name: str, text: str) -> None:
    for page in pages():
        before = page.read_text(encoding="utf-8")
        after = BLOCK.sub(lambda block: f"{block[1]}{text}{block[3]}" if block[2] == name else block[0], before)
        page.write_text(after, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a folder with lambada_test.jsonl and wikitext2_test.txt")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    paths = {"lambada": args.texts.resolve() / "lambada_test.jsonl"}
    paths["wikitext"] = args.texts.resolve() / "wikitext2_test.txt"
    if missing := [path for path in paths.values() if not path.is_file()]:
        parser.error(f"there is no {missing[0]}")
    conditions = f"{processor()}, {torch.get_num_threads()} threads, commit {commit()}"
    cache_dir = ROOT / "build" / "figures" / hashlib.sha256(conditions.encode()).hexdigest()[:12]
    cache_dir.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        if not (cached := cache_dir / f"{name}.md").exists():
            print(f"Measuring {name}", flush=True)
            text = measure(name, paths | {job: cache_dir / f"{job}.json" for job in ("peers", "tasks")})
            cached.write_text(f"*{conditions}*\n\n{text}\n", encoding="utf-8")
        write(name, cached.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
