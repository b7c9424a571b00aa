"""OpenAI-compatible servers on the loopback address: ours, and llama.cpp's. The clients share their cores."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from .. import soak
from ..records import Setup
from .base import Adapter, check_count

_HOST, _MAX_CLIENTS = "127.0.0.1", 8


class _Server(Adapter):
    def start(self, *command: Any, **environ: str) -> None:
        self._port = _free_port()
        arguments = [*map(str, command), "--host", _HOST, "--port", str(self._port)]
        self._client = httpx.Client(base_url=f"http://{_HOST}:{self._port}", trust_env=False, timeout=600)
        self._process = subprocess.Popen(arguments, env=os.environ | environ)
        while self._process.poll() is None:
            with suppress(httpx.TransportError):
                if self._client.get("/health").is_success:
                    return
            time.sleep(0.2)
        raise subprocess.CalledProcessError(self._process.returncode, arguments)

    def close(self) -> None:
        self._client.close()
        self._process.terminate()
        self._process.wait()

    def chat(self, questions: list[str], new_tokens: int, fields: dict[str, Any]) -> None:
        """Stream a greedy answer to each question, all at once."""
        fields = fields | {"max_tokens": new_tokens, "temperature": 0, **self.setup.config.get("fields", {})}
        with ThreadPoolExecutor(len(questions)) as pool:
            for count in pool.map(partial(soak.ask, self._client, **fields), questions):
                check_count(count or 0, new_tokens)


class LlamaServer(_Server):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = {"--model": setup.folder / "model.gguf", "--threads": setup.threads}
        options |= {"--parallel": _MAX_CLIENTS, "--ctx-size": 256 * _MAX_CLIENTS}
        program = Path(os.environ["LLAMA_CPP_LIB_PATH"], "llama-server")
        self.start(program, "--log-disable", *(word for option in options.items() for word in option))


class Engine(_Server):
    """The config holds our config keys, and these: `also`, more models to serve; `ranks`, to shard the model."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config, launcher, environ = dict(setup.config), [sys.executable], {}
        models = [f"--model={name}" for name in (setup.checkpoint, *config.pop("also", ()))]
        if ranks := config.pop("ranks", 0):
            launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            launcher += [f"--master-addr={_HOST}", f"--master-port={_free_port()}"]
            environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # Loopback.
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            print(json.dumps({"dtype": setup.format, **config}), file=file, flush=True)
            self.start(*launcher, "-m", "inference", "serve", *models, "--config", file.name, **environ)

    def embed_each(self, texts: list[str]) -> None:
        # httpx would add a third of a millisecond of its own to each request.
        with closing(http.client.HTTPConnection(_HOST, self._port)) as connection:
            for text in texts:
                body = json.dumps({"input": text, "encoding_format": "base64"})  # As OpenAI's client asks.
                connection.request("POST", "/v1/embeddings", body.encode(), {"Content-Type": "application/json"})
                check_count(len(json.load(connection.getresponse())["data"]), 1)

    def transcribe(self, path: Path, words: bool) -> str:
        fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"} if words else {}
        request: dict[str, Any] = {"data": {"language": "en", **fields}, "files": {"file": path.read_bytes()}}
        return self._client.post("/v1/audio/transcriptions", **request).raise_for_status().json()["text"]

    def soak(self, seeds: range) -> float:
        return soak.resident_megabytes_after(self._client, seeds)


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as free:
        return free.getsockname()[1]
