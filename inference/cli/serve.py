"""`serve`: a model behind OpenAI's routes."""

import ipaddress
import socket
import warnings
from argparse import Namespace
from contextlib import nullcontext
from importlib.util import find_spec

from .. import env, terminal
from . import settings


def run(args: Namespace) -> int:
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise ValueError('serve needs FastAPI and uvicorn: pip install "fused-inference[serve]"')
    api_key = env.api_key() if args.api_key is None else args.api_key
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("The API key is empty, or begins or ends with a space")
    (args.model,), (args.name,) = args.model, args.name or [None]
    config = settings.resolve(args, args.dtype)
    with _bind(args.host, args.port) if terminal.is_first_rank() else nullcontext() as listener:
        from ..hf.checkpoint import Checkpoint
        from ..serve.served import Served
        from ..serve.server import Server, on_signals, short_gil_pauses

        served = Served(Checkpoint(args.model, gguf_file=args.gguf_file), config, args.name or args.model)
        if listener is None:
            with on_signals(lambda number, frame: None):  # A launcher signals every rank. The first says when to stop.
                served.worker.run()
            return 0
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(f"Anyone who can reach {host} can use this server: set --api-key", stacklevel=1)
        server = Server(served, listener, api_key, args.max_queue, args.shutdown_timeout)
        with short_gil_pauses(), on_signals(server.stop):
            listener.listen()
            terminal.say(
                f"{served.engine!r}\nServing {served.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            )
            server.run()
    return 0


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
