"""Sends a server requests of every kind, some of which disconnect or are invalid, and checks that none is lost."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx

from .schemas import LONG_SCHEMA, json_format

_CLIENTS = 8
_TEXT = "The ferry leaves the harbour at dawn, and crosses the strait in about two hours. " * 70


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


def resident_megabytes_after(client: httpx.Client, seeds: range) -> float:
    """Send one request for each seed to a server with a decoder, an embedder and a reranker. Return its memory."""
    before = _metric(client, "fused_inference_requests_total")
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(partial(_request, client), seeds))
    time.sleep(1)
    if (health := client.get("/health").json())["requests"] or health["jobs"]:
        raise RuntimeError(f"The server is not idle: {health}")
    if (counted := _metric(client, "fused_inference_requests_total") - before) != len(seeds):
        raise RuntimeError(f"The server counted {counted:.0f} of {len(seeds)} requests")
    return _metric(client, "process_resident_memory_bytes") / 1e6


def _request(client: httpx.Client, seed: int) -> None:
    (_encoder_request if seed % 2 else _chat_request)(client, random.Random(seed), seed)


def _encoder_request(client: httpx.Client, rng: random.Random, seed: int) -> None:
    leaves = rng.random() < 0.2
    inputs = [_TEXT[: rng.choice([20, 200, 5000])] for _ in range(200 if leaves else rng.randint(1, 8))]
    route, results = rng.choice([("embeddings", "data"), ("rerank", "results")])
    fields: dict[str, Any] = {"query": "Why?", "documents": inputs} if route == "rerank" else {"input": inputs}
    try:
        timeout = httpx.Timeout(600, read=0.1 if leaves else 600)
        response = client.post(f"/v1/{route}", json=fields | {"truncate": True}, timeout=timeout)
    except httpx.ReadTimeout:
        return
    if len(response.raise_for_status().json()[results]) != len(inputs):
        raise RuntimeError(f"Request {seed} to {route} lost some of its {len(inputs)} inputs")


def _chat_request(client: httpx.Client, rng: random.Random, seed: int) -> None:
    text, count = f"{_TEXT[: rng.choice([0, 20, 60, 200])]} {seed}", rng.randint(1, 12)
    new_schema = json_format(LONG_SCHEMA | {"title": str(seed)})
    options: list[dict[str, Any]] = [{}, {"temperature": 0}, {"logprobs": True}, {"n": 2}, {"presence_penalty": 1}]
    fields = rng.choice([*options, new_schema]) | {"ignore_eos": True, "max_tokens": count}
    if (kind := rng.choice(["streamed"] * 4 + ["whole"] * 3 + ["left"] * 2 + ["refused"])) == "left":
        num_generated = ask(client, text, rng.randint(1, 4), **fields | {"max_tokens": 500})
    elif kind == "streamed":
        num_generated = ask(client, text, **fields)
    else:
        body = {"messages": [{"role": "user", "content": text}], **fields, **({"n": 0} if kind == "refused" else {})}
        response = client.post("/v1/chat/completions", json=body)
        num_generated = None if response.status_code == 400 else response.json()["usage"]["completion_tokens"]
    if num_generated != (None if kind in ("left", "refused") else count * fields.get("n", 1)):
        raise RuntimeError(f"Request {seed} ({kind}) got {num_generated} tokens")


def _metric(client: httpx.Client, name: str) -> float:
    """Return the sum of a metric over its labels."""
    return sum(map(float, re.findall(rf"^{name}\b.* (\S+)$", client.get("/metrics").text, re.MULTILINE)))
