"""`serve`: models behind OpenAI's routes."""

import ipaddress
import logging
import socket
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .. import env, terminal
from ..config import InferenceConfig
from . import settings

if TYPE_CHECKING:
    from ..serve.models import Models

_LIBRARIES = "fastapi", "uvicorn", "greenlet", "prometheus_client", "python_multipart"


def run(args: Namespace) -> int:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise ValueError(f'serve needs {", ".join(missing)}: pip install "fused-inference[serve]"')
    api_key = env.api_key() if args.api_key is None else args.api_key
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("The API key is empty, or begins or ends with a space")
    names = _names(args)
    config, *_ = [settings.resolve(Namespace(**vars(args) | {"model": model}), args.dtype) for model in args.model]
    with _bind(args.host, args.port) if terminal.is_first_rank() else nullcontext() as listener:
        from ..serve.server import Server, on_signals, short_gil_pauses

        models = _load(args, names, config)
        if listener is None:
            with on_signals(lambda number, frame: None):  # A launcher signals every rank. The first says when to stop.
                models.worker.run()
            return 0
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(f"Anyone who can reach {host} can use this server: set --api-key", stacklevel=1)
        server = Server(models, listener, api_key, args.max_queue, args.shutdown_timeout, args.cors_origin)
        with short_gil_pauses(), on_signals(server.stop), _request_log():
            listener.listen()
            engines = "\n".join(repr(served.engine) for served in models.served)
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            terminal.say(f"{engines}\nServing {', '.join(models)} at {url}")
            server.run()
    return 0


def _names(args: Namespace) -> list[str]:
    """Return what clients call each `--model`."""
    names = args.name or args.model
    if len(names) != len(args.model):
        raise ValueError(f"--name is given {len(names)} times and --model {len(args.model)}: name every model or none")
    if args.gguf_file and len(args.model) > 1:
        raise ValueError("--gguf-file needs a single --model: with several, give the path of each .gguf file")
    all_names = [*names, *(name for name, _ in args.adapter)]
    if repeated := next((name for name in all_names if all_names.count(name) > 1), None):
        raise ValueError(f"Two models or adapters are called {repeated!r}")
    return names


def _load(args: Namespace, names: list[str], config: InferenceConfig) -> "Models":
    """Open every model and adapter before reading the weights of any, so that a mistake is reported at once."""
    from ..hf.checkpoint import SPEECH_KINDS, TEXT_KINDS, Checkpoint
    from ..serve.generator import open_adapter
    from ..serve.models import Models
    from ..serve.served import Served

    checkpoints = [Checkpoint(model, (*TEXT_KINDS, *SPEECH_KINDS), args.gguf_file) for model in args.model]
    decoders = [index for index, checkpoint in enumerate(checkpoints) if checkpoint.generates]
    adapters: list[dict[str, str]] = [{} for _ in checkpoints]
    for name, folder in args.adapter:
        base = open_adapter(folder).base.name
        matches = [index for index in decoders if Path(checkpoints[index].name).resolve() == Path(base).resolve()]
        if len(candidates := matches or decoders) != 1:  # A lone decoder may be a packed or renamed copy of the base.
            raise ValueError(f"The adapter {folder} needs one --model that generates text and is its base, {base}")
        adapters[candidates[0]][name] = folder
    served = [Served(*parts, args.truncate) for parts in zip(checkpoints, names, adapters, strict=True)]
    if config.draft_model is not None and not decoders:
        raise ValueError("--draft-model needs a --model that generates text")
    for one in served:
        one.load(config if one.generator else config.model_copy(update={"draft_model": None}))
    return Models(served)


@contextmanager
def _request_log() -> Iterator[None]:
    log, handler = logging.getLogger("inference.serve"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def _bind(host: str, port: int) -> socket.socket:
    """Bind the server's socket. Call this before loading the model, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if the protocol is given.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"Cannot listen on {host} port {port}: {error.strerror}") from None
    return listener
