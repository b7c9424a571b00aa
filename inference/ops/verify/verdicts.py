"""Runs the probes of ops that have no verdict yet, keeps the verdicts in the build cache, and refuses bad kernels."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from pydantic import TypeAdapter

from ...runtime import backend
from ...runtime.target import Target
from ..layer_norm import LayerNormOp, RMSNormOp
from . import attention, audio, latent_attention, layer_input, products, recurrent, rows
from .probe import Probe

PROBES: dict[str, Callable[[], Iterator[Probe]]] = {
    "attention": attention.attentions,
    "embedding": lambda: chain(products.embeddings(), layer_input.layer_inputs()),
    "conv": lambda: chain(recurrent.convolutions(), audio.convolutions()),
    "scan": recurrent.scans,
    "latent_attention": latent_attention.probes,
    "layer_norm": partial(rows.norms, LayerNormOp),
    "linear": products.products,
    "mask": rows.masks,
    "moe": products.routings,
    "residual": rows.residuals,
    "rms_norm": partial(rows.norms, RMSNormOp),
    "rope": attention.ropes,
    "sample": rows.samplers,
    "softmax": rows.softmaxes,
}
"""By the op's name in DS_KI_FALLBACK. Collectives have no CUDA kernel."""

Verdicts = dict[str, list[str]]
"""For each op that has been checked, the probes that disagreed."""

_FILE = TypeAdapter(Verdicts)
_lock = threading.Lock()
_this_thread = threading.local()


class KernelError(RuntimeError):
    """A kernel is not to be trusted on this GPU."""


def require(target: Target) -> None:
    """Return once all the kernels that the flags allow are known to agree with torch on the target's GPU."""
    kernels = target.kernels()
    if target.device in kernels.trusted or hasattr(_this_thread, "probes"):
        return
    wanted, path = [op for op in PROBES if not target.on_torch(op)], verdicts_file(target)
    with _lock:
        verdicts = _read(path)
        if missing := [op for op in wanted if op not in verdicts]:
            print(
                "fused-inference: checking the CUDA kernels on this GPU (first use only)", file=sys.stderr, flush=True
            )
            # A new thread is free of the caller's autocast, default device, tracing and half-recorded plan.
            with ThreadPoolExecutor(1, initializer=partial(setattr, _this_thread, "probes", True)) as thread:
                for op in missing:
                    verdicts[op] = thread.submit(_disagreeing, op, target).result()
                    _write(path, verdicts)
    if bad := [op for op in wanted if verdicts[op]]:
        names = [name for op in bad for name in verdicts[op]]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        raise KernelError(
            f"These CUDA kernels disagree with torch on {backend.describe(target.device)}: {listed}."
            f" {_remedy(target, bad)} Deleting {path} repeats the check."
        )
    kernels.trusted.add(target.device)


def verdicts_file(target: Target) -> Path:
    """Return the file for this library and GPU. A library's name covers its sources and compilers."""
    library, gpu = Path(target.kernels().module.__file__ or ""), backend.describe(target.device)
    digest = hashlib.sha256(f"{gpu} {target.flags.cuda_overlap}".encode()).hexdigest()[:12]
    return target.flags.cache_dir.absolute() / f"{library.stem}.checked-{digest}.json"


def _disagreeing(op: str, target: Target) -> list[str]:
    """Return the probes that disagree. An exception is no verdict: the caller's earlier work may have caused it."""
    found = []
    for probe in PROBES[op]():
        try:
            if probe.error(target) > 1:
                found.append(str(probe))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise KernelError(f"The CUDA kernel {probe} failed its check: {error}. {_remedy(target, [op])}") from error
    return found


def _remedy(target: Target, ops: list[str]) -> str:
    return f"Set DS_KI_FALLBACK={','.join(sorted({*ops, *target.flags.fallback}))} to run those ops on torch."


def _read(path: Path) -> Verdicts:
    try:
        return _FILE.validate_json(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _write(path: Path, verdicts: Verdicts) -> None:
    with suppress(OSError):  # With a read-only cache, each process checks for itself.
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(_FILE.dump_json(verdicts, indent=1))
        draft.replace(path)
