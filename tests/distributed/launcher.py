"""Real processes on loopback, set up as a launcher would, that run one function after another."""

import multiprocessing
import os
import pickle
import socket
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from transformers.models.auto.configuration_auto import model_type_to_module_name

from .. import tiny
from ..conftest import select_backend
from ..families.backends import MAIN

# Importing takes many seconds, so the ranks are forked from one process that has done it.
_CONTEXT = multiprocessing.get_context("forkserver")
_FAMILIES = [model_type_to_module_name(family) for family in tiny.CONFIGS]
_FAMILIES += ["t5", "mt5", "bart", "mbart", "marian", "whisper", "vit", "dinov2", "clip", "siglip"]
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES]
_CONTEXT.set_forkserver_preload(
    [__name__, *_MODELS, "sklearn.metrics"]
)  # Assisted generation loads the last, if present.
_TIMEOUT_SECONDS = 600


class Launcher:
    def __init__(self, size, **variables):
        self.size = size
        # Left to itself the store listens on every interface. As under torchrun, the launcher holds it.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, timeout=timedelta(seconds=60), master_listen_fd=listener.detach()
        )
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size, "DS_KI_RANK_TIMEOUT": 90}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), **variables}
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, shared | {"RANK": rank, "LOCAL_RANK": rank}))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(10)
            process.kill()

    def run(self, function, *arguments, backend=MAIN[0]):
        """Return the result of `function(rank, device, *arguments)` on each rank, or None where the process ended."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, arguments, backend)))
        replies = [_reply(pipe) for pipe in self._pipes]
        failures = [f"Rank {rank}: {failure}" for rank, (_, failure) in enumerate(replies) if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in replies]


def _reply(pipe):
    if not pipe.poll(_TIMEOUT_SECONDS):
        return None, "hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None, None


def _serve(pipe, variables):
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    while True:
        try:
            function, arguments, backend = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            with pytest.MonkeyPatch.context() as patch:
                reply = function(variables["RANK"], select_backend(backend, patch), *arguments), None
        except BaseException:
            reply = None, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))
