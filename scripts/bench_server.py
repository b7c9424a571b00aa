"""Times the server and structured output, and watches its memory under mixed requests, as Markdown for the docs.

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
import jsonschema
import torch
from bench_stock import interleaved
from huggingface_hub import snapshot_download
from peers.install import build_llama_cpp, fetch_llama_cpp
from peers.workspace import Workspace
from platformdirs import user_cache_path
from sample_schemas import COUNT, SCHEMAS, TEXT, WORD, Schema, array, record

from inference import terminal
from inference.bench import speed, tasks

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
CLIENTS, NEW_TOKENS, REQUESTS = 8, 128, 2000
WORKSPACE = Workspace(user_cache_path("fused-inference") / "peers")
TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees", "bridges", "maps"]
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LONG_SCHEMA = record(title=TEXT, facts=array(record(topic=WORD, fact=TEXT, importance=COUNT), 12, 12))
"""No answer under it ends within `NEW_TOKENS`."""
ANSWERS_PER_SCHEMA = 10


@contextmanager
def running(*command: Any) -> Iterator[httpx.Client]:
    """Start a server, wait until it is healthy, and yield a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            while not _is_healthy(client):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} ended with status {process.returncode}:\n{log.read()}")
                time.sleep(0.5)
            yield client
        finally:
            client.close()
            process.terminate()


def _is_healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


@contextmanager
def ours(*models: str, **config: Any) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps({"dtype": "int8", **config}))
        options = [f"--model={model}" for model in models]
        with running(sys.executable, "-m", "inference", "serve", *options, "--config", path) as server:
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


def json_format(schema: Schema) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def seconds_for(client: httpx.Client, **fields: Any) -> float:
    answer = partial(ask, client, max_tokens=NEW_TOKENS, temperature=0, **fields)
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
            servers = {"ours": partial(seconds_for, stack.enter_context(ours(model, **speed.TIMING_CONFIG)))}
            for name, program in programs.items():
                client = stack.enter_context(running(program, "--model", q8_0(model), *options))
                servers[name] = partial(seconds_for, client, cache_prompt=False)
            for kind, fields in ("plain", {"ignore_eos": True}), ("under a schema", json_format(LONG_SCHEMA)):
                runs: dict[str, Any] = {name: partial(run, **fields) for name, run in servers.items()}
                rates = {
                    name: CLIENTS * NEW_TOKENS / seconds for name, seconds in interleaved(runs, args.rounds).items()
                }
                cells = {name: f"{rates[name]:.0f} (ours is {rates['ours'] / rates[name]:.2f}x)" for name in programs}
                rows.append({"model": model.partition("/")[2], "kind": kind, "ours": rates["ours"], **cells})
    columns = {"model": ("Model", ""), "kind": ("Answers", ""), "ours": ("Ours, int8", ".0f")}
    print(terminal.markdown(columns | {name: (f"llama-server Q8_0, {name}", "s") for name in programs}, rows))


def sample(client: httpx.Client, seed: int, **fields: Any) -> tuple[str, int]:
    """Return a sampled answer and its number of tokens."""
    messages = [{"role": "user", "content": f"Describe something about {TOPICS[seed % len(TOPICS)]}, in JSON."}]
    body = {"messages": messages, "temperature": 1, "seed": seed} | fields
    answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def schema_speeds(client: httpx.Client, cases: list[Schema], num_clients: int, rounds: int) -> dict[str, float]:
    """Validate an answer under each schema. Return the tokens/s of those, and of free answers that are as long."""

    def constrained(seed: int) -> tuple[str, int]:
        return sample(client, seed, **json_format(cases[seed]))

    def free(seed: int) -> tuple[str, int]:
        return sample(client, seed, max_tokens=lengths[seed], ignore_eos=True)

    def seconds(function: Any) -> float:
        start = time.perf_counter()
        list(pool.map(function, range(len(cases))))
        return time.perf_counter() - start

    with ThreadPoolExecutor(num_clients) as pool:
        texts, lengths = zip(*pool.map(constrained, range(len(cases))), strict=True)
        for text, schema in zip(texts, cases, strict=True):
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        times = interleaved({"schema": partial(seconds, constrained), "free": partial(seconds, free)}, rounds)
    return {name: sum(lengths) / value for name, value in times.items()}


def schemas(args: argparse.Namespace) -> None:
    rows = []
    for drafts in False, True:
        with ours(args.models[-1], speculate=drafts) as client:
            for num_clients, copies in (CLIENTS, ANSWERS_PER_SCHEMA), (1, 1):
                rates = schema_speeds(client, [*SCHEMAS.values()] * copies, num_clients, args.rounds)
                case = {"clients": num_clients, "drafts": "on" if drafts else "off", "valid": len(SCHEMAS) * copies}
                rows.append(case | rates | {"ratio": rates["schema"] / rates["free"]})
    columns = {"clients": ("Clients", ""), "drafts": ("Drafts", ""), "valid": ("Answers, all valid", "")}
    columns |= {"schema": ("Under a schema", ".0f"), "free": ("Free", ".0f"), "ratio": ("Ratio", ".2f")}
    print(terminal.markdown(columns, rows))


def encoder_request(client: httpx.Client, rng: random.Random, texts: list[str]) -> str:
    """Embed or rerank some texts, or leave before the answer comes. Return the kind of request."""
    leaves = rng.random() < 0.2
    inputs = [rng.choice(texts)[: rng.choice([20, 200, 5000])] for _ in range(200 if leaves else rng.randint(1, 8))]
    route, results = rng.choice([("embeddings", "data"), ("rerank", "results")])
    fields: dict[str, Any] = {"query": "Why?", "documents": inputs} if route == "rerank" else {"input": inputs}
    try:
        timeout = httpx.Timeout(600, read=0.1 if leaves else 600)
        response = client.post(f"/v1/{route}", json=fields | {"truncate": True}, timeout=timeout)
    except httpx.ReadTimeout:
        return "left"
    if len(response.raise_for_status().json()[results]) != len(inputs):
        raise SystemExit(f"A request to {route} lost some of its {len(inputs)} inputs")
    return route


def mixed_request(client: httpx.Client, seed: int) -> str:
    """Send a request of a random kind, and return the kind. Exit if it gets the wrong number of tokens."""
    rng, texts = random.Random(seed), [text for prompts in tasks.prompts().values() for text in prompts]
    if seed % 2:
        return encoder_request(client, rng, texts)
    text, count = f"{rng.choice(texts)[: rng.choice([0, 20, 60, 200])]} {seed}", rng.randint(1, 12)
    new_schema = json_format(LONG_SCHEMA | {"title": str(seed)})
    options: list[dict[str, Any]] = [{}, {"temperature": 0}, {"logprobs": True}, {"n": 2}, {"presence_penalty": 1}]
    fields = rng.choice([*options, new_schema]) | {"ignore_eos": True, "max_tokens": count}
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


def metric(client: httpx.Client, name: str) -> float:
    """Return the sum of a metric over its labels."""
    return sum(map(float, re.findall(rf"^{name}\b.* (\S+)$", client.get("/metrics").text, re.MULTILINE)))


def memory(args: argparse.Namespace) -> None:
    rows, kinds, part = [], Counter[str](), REQUESTS // 8
    with ours(args.models[0], EMBEDDER, RERANKER) as client, ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, part):
            kinds.update(pool.map(partial(mixed_request, client), range(start, start + part)))
            time.sleep(1)
            if (health := client.get("/health").json())["requests"] or health["jobs"]:
                raise SystemExit(f"The server is not idle: {health}")
            if (counted := metric(client, "fused_inference_requests_total")) != start + part:
                raise SystemExit(f"The server counted {counted:.0f} of {start + part} requests")
            resident = metric(client, "process_resident_memory_bytes") / 1e6
            cached = metric(client, "fused_inference_prefix_cache_bytes") / 1e6
            rows.append({"requests": start + part, "resident": resident, "cached": cached})
    print(
        f"Of {REQUESTS:,} requests from {CLIENTS} clients, {kinds['left']} disconnected, {kinds['refused']} were "
        "invalid and refused, and all the others got every result.\n"
    )
    columns = {"requests": ("After requests", ","), "resident": ("Resident MB", ",.0f")}
    print(terminal.markdown(columns | {"cached": ("Of which the prefix cache", ",.0f")}, rows))


if __name__ == "__main__":
    cases = {"clients": clients, "schemas": schemas, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--models", nargs="+", default=MODELS, help="memory takes the first, and schemas the last")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
