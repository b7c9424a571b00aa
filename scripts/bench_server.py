"""Times the server beside llama-server, and watches its memory under mixed requests, as Markdown for docs/serving.md.

`clients` builds llama-server for this host, which needs CMake, and times one on PATH too. The GGUF converter needs
sentencepiece.
"""

import argparse
import json
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch
from bench_stock import interleaved
from huggingface_hub import snapshot_download
from peers.install import build_llama_cpp, fetch_llama_cpp
from peers.workspace import Workspace
from platformdirs import user_cache_path

from inference import terminal
from inference.bench import speed, tasks

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
CLIENTS, NEW_TOKENS, REQUESTS = 8, 128, 2000
WORKSPACE = Workspace(user_cache_path("fused-inference") / "peers")
TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees", "bridges", "maps"]


@contextmanager
def running(*command: Any) -> Iterator[tuple[httpx.Client, int]]:
    """Start a server, wait until it is healthy, and yield a client for it and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(client):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} ended with status {process.returncode}")
                time.sleep(0.5)
            yield client, process.pid
        finally:
            client.close()
            process.terminate()


def _is_healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


@contextmanager
def ours(model: str, **config: Any) -> Iterator[tuple[httpx.Client, int]]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps({"dtype": "int8", **config}))
        with running(sys.executable, "-m", "inference", "serve", "--model", model, "--config", path) as server:
            yield server


def q8_0(model: str) -> Path:
    if not (path := WORKSPACE.root / "server" / f"{model.replace('/', '--')}.gguf").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        converter = fetch_llama_cpp(WORKSPACE, sys.executable) / "convert_hf_to_gguf.py"
        options = ["--outtype", "q8_0", "--outfile", str(path.with_suffix(".part"))]
        subprocess.run([sys.executable, converter, source, *options], check=True, stdout=sys.stderr)
        path.with_suffix(".part").rename(path)
    return path


def ask(client: httpx.Client, text: str, leave_after: int | None = None, **fields: Any) -> int | None:
    """Stream an answer and return its number of tokens, or disconnect after `leave_after` events and return None."""
    body = {"messages": [{"role": "user", "content": text}], "stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/chat/completions", json=body | fields) as response:
        events = []
        for line in filter(None, response.raise_for_status().iter_lines()):
            events.append(line.removeprefix("data: "))
            if len(events) == leave_after:
                return None
    return json.loads(events[-2])["usage"]["completion_tokens"]


def seconds_for(client: httpx.Client, **fields: Any) -> float:
    answer = partial(ask, client, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, **fields)
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        token_counts = list(pool.map(answer, [f"Tell me about {topic}." for topic in TOPICS]))
    if token_counts != [NEW_TOKENS] * CLIENTS:
        raise SystemExit(f"The answers have {token_counts} tokens, not {NEW_TOKENS} each")
    return time.perf_counter() - start


def llama_servers() -> dict[str, str]:
    """Return the llama-server programs by column heading.
    A packaged one may be built for any x86-64, without AVX2, as conda-forge's is."""
    build = WORKSPACE.llama_source / "build-server"
    build_llama_cpp(fetch_llama_cpp(WORKSPACE, sys.executable), build, "llama-server", ("COMMON", "TOOLS", "SERVER"))
    programs = {"built for the host": str(build / "bin" / "llama-server"), "packaged": shutil.which("llama-server")}
    return {name: path for name, path in programs.items() if path}


def clients(args: argparse.Namespace) -> None:
    programs, rows = llama_servers(), []
    options = [
        "--parallel",
        CLIENTS,
        "--ctx-size",
        CLIENTS * 256,
        "--threads",
        torch.get_num_threads(),
        "--log-disable",
    ]
    for model in args.models:
        with ExitStack() as stack:
            runs: dict[str, Any] = {
                "ours": partial(seconds_for, stack.enter_context(ours(model, **speed.TIMING_CONFIG))[0])
            }
            for name, program in programs.items():
                client, _ = stack.enter_context(running(program, "--model", q8_0(model), *options))
                runs[name] = partial(seconds_for, client, cache_prompt=False)
            rates = {name: CLIENTS * NEW_TOKENS / seconds for name, seconds in interleaved(runs, args.rounds).items()}
        cells = {name: f"{rates[name]:.0f} (ours is {rates['ours'] / rates[name]:.2f}x)" for name in programs}
        rows.append({"model": model.partition("/")[2], "ours": rates["ours"], **cells})
    columns = {"model": ("Model", ""), "ours": ("Ours, int8", ".0f")}
    print(terminal.markdown(columns | {name: (f"llama-server Q8_0, {name}", "s") for name in programs}, rows))


def mixed_request(client: httpx.Client, seed: int) -> str:
    """Send a request of a random kind, and return the kind. Exit if it gets the wrong number of tokens."""
    rng, texts = random.Random(seed), [text for prompts in tasks.prompts().values() for text in prompts]
    text, count = f"{rng.choice(texts)[: rng.choice([0, 20, 60, 200])]} {seed}", rng.randint(1, 12)
    fields = rng.choice([{}, {"temperature": 0}, {"logprobs": True}, {"n": 2, "seed": 1}, {"presence_penalty": 1}])
    fields = fields | {"ignore_eos": True, "max_tokens": count}  # type: ignore[operator]
    if (kind := rng.choice(["streamed"] * 4 + ["whole"] * 3 + ["left"] * 2 + ["refused"])) == "left":
        num_generated = ask(client, text, rng.randint(1, 4), **fields | {"max_tokens": 500})
    elif kind == "streamed":
        num_generated = ask(client, text, **fields)
    else:
        body = {
            "messages": [{"role": "user", "content": text}],
            **fields,
            "n": 0 if kind == "refused" else fields.get("n"),
        }
        response = client.post("/v1/chat/completions", json=body)
        num_generated = None if response.status_code == 400 else response.json()["usage"]["completion_tokens"]
    if num_generated != (None if kind in ("left", "refused") else count * fields.get("n", 1)):
        raise SystemExit(f"Request {seed} ({kind}) got {num_generated} tokens")
    return kind


def memory(args: argparse.Namespace) -> None:
    sizes, kinds, part = [], Counter[str](), REQUESTS // 4
    with ours(args.models[0]) as (client, pid), ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, part):
            kinds.update(pool.map(partial(mixed_request, client), range(start, start + part)))
            time.sleep(1)
            if (health := client.get("/health").json())["requests"] or health["jobs"]:
                raise SystemExit(f"The server is not idle: {health}")
            sizes += re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    print(
        f"Of {REQUESTS:,} requests from {CLIENTS} clients, {kinds['left']} disconnected, {kinds['refused']} were "
        f"invalid and refused, and all the others got every token. After each {part}, the server was idle and held "
        f"{', '.join(f'{int(size) * 1024 / 1e6:,.0f}' for size in sizes)} MB."
    )


if __name__ == "__main__":
    cases = {"clients": clients, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--models", nargs="+", default=MODELS, help="memory takes the first")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
