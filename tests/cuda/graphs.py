"""A stand-in for CUDA graphs. A replay repeats the captured launches and torch ops on the same memory, and runs none of
the Python between them. So whatever a plan read on the host is frozen, as in a real graph."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from inference.distributed import groups
from inference.distributed.link import GroupLink
from inference.runtime import backend, graph


class Recorded(TorchDispatchMode):
    """A captured graph. Capture runs the torch ops, to get their results' shapes, but no kernels or collectives."""

    def __init__(self):
        super().__init__()
        self.nodes, self.replays = [], 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        if not op.is_view:  # Memory that is only allocated keeps what it holds, and is kept alive here.
            fresh = "empty" in op.__name__
            self.nodes.append(lambda: fresh or result.copy_(op(*args, **(kwargs or {}))))
        return result

    def replay(self):
        self.replays += 1
        for node in self.nodes:
            node()


def install(monkeypatch):
    launch, collective = backend.Backend.launch, GroupLink._run

    def deferred(function):
        def call(*args):
            mode = _get_current_dispatch_mode()
            return mode.nodes.append(partial(function, *args)) if isinstance(mode, Recorded) else function(*args)

        return call

    def capture(plan, device):
        with torch.inference_mode(False), torch.no_grad(), Recorded() as recorded:
            plan()
        return recorded

    monkeypatch.setattr(backend.Backend, "launch", deferred(launch))
    monkeypatch.setattr(GroupLink, "_run", deferred(collective))
    monkeypatch.setattr(groups, "_is_nccl", lambda group, device: True)
    monkeypatch.setattr(graph, "_new_stream_and_pool", lambda device: ())
    monkeypatch.setattr(graph, "_capture", capture)
