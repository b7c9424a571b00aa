"""Packs a LoRA adapter for a stack's matrices. params/lora.h describes the layout."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.adapters import Adapter, LoraMatrix
from ..runtime.abi import LORA_STRIP
from ..runtime.target import Target
from ..spec import AttentionSpec, ModelSpec
from .entries import Entry, model_entries
from .layout import PANEL
from .packed import PackedWeight
from .source import take_runs
from .store import WeightStore

# These are given to `LinearOp`, with a step, and are used in no other way.
_ADAPTABLE = re.compile(
    r"project_(in|out)|layer_inputs\.project|"
    r"layers\..*\.(qkv|out|query|kv|up|down|project|queries|low_rank|router|latent_in|latent_out)"
)


def matrix_key(weight: PackedWeight) -> int:
    """Identify a matrix by its codes, since a layer may have given it another bias."""
    return id(weight.data)


class Update(NamedTuple):
    """What LoRA adds to one module's output: `x A' B' * scaling`."""

    a: Tensor
    """`[rank, inputs]`"""
    b: Tensor
    """`[outputs, rank]`"""
    scaling: float


def in_strips(index: int, a: Tensor, b: Tensor, dtype: torch.dtype) -> LoraMatrix:
    """Lay out fp32 `a` and `b` for the kernels. The rows of `b` are in the packed matrix's stored order."""
    a = F.pad(a, (0, -a.shape[1] % LORA_STRIP, 0, -len(a) % LORA_STRIP))
    strips = F.pad(b, (0, len(a) - b.shape[1], 0, -len(b) % PANEL)).unflatten(0, (-1, LORA_STRIP))
    used = strips.numpy().any(1)
    first, stop, is_used = used.argmax(1), len(a) - used[:, ::-1].argmax(1), used.any(1)
    window = int((stop - first)[is_used].max(initial=1))
    window += -window % 4
    starts = np.minimum(first, len(a) - window)
    columns = torch.from_numpy(starts[:, None, None] + np.arange(window)).expand(-1, LORA_STRIP, -1)
    a, b = _by_input(a.unflatten(0, (-1, LORA_STRIP)), dtype), _by_input(strips.gather(2, columns), dtype)
    return LoraMatrix(
        index, a, b, torch.from_numpy(np.where(is_used, starts, -1).astype(np.int32)), len(used[0]), window
    )


def _by_input(strips: Tensor, dtype: torch.dtype) -> Tensor:
    """Reorder `[strips, 16, inputs]`, so that each 32-bit lane has one output's weights."""
    return strips.to(dtype).contiguous().view(torch.int32).mT.contiguous()


class AdapterPacker:
    """Knows where each linear module of a stack lies in the packed matrices, and packs updates of those modules."""

    def __init__(
        self,
        spec: ModelSpec,
        store: WeightStore,
        target: Target,
        outputs: Mapping[str, int],
        pieces: Mapping[str, Sequence[tuple[PackedWeight, range]]],
    ) -> None:
        """`outputs` has the output size of each of the stack's modules, under its path in the spec. `pieces` has the
        entries that a layer multiplies in several matrices, with each one's rows."""
        self._target, self._outputs = target, outputs
        # bf16 halves the reading, and rounds less than 8-bit activations do.
        is_coarse = store.precision.weights.quantized or store.precision.dtype == torch.bfloat16
        self._dtype = torch.bfloat16 if is_coarse else torch.float32
        by_matrix: dict[int, list[Entry]] = {}
        for entry in model_entries(spec, store.ranks):
            if entry.is_matrix:
                by_matrix.setdefault(matrix_key(store.matrices[entry.name]), []).append(entry)
        entries = [
            first
            for first, *others in by_matrix.values()
            if _is_adaptable(first, spec)
            and all(path in outputs for path in first.ref.paths)
            and all(other.ref == first.ref for other in others)  # Modules that share a weight need not share updates.
        ]
        self._matrices = [(entry, store.matrices[entry.name]) for entry in entries if entry.name not in pieces]
        self._matrices += [
            (replace(entry, rows=(rows,)), piece) for entry in entries for piece, rows in pieces.get(entry.name, ())
        ]
        self.paths = frozenset(path for entry in entries for path in entry.ref.paths)
        """The modules that may have updates."""

    def pack(self, digest: str, updates: Mapping[str, Sequence[Update]]) -> Adapter:
        """Pack the updates of some of `paths`. Several updates of one module add up."""
        matrices = {}
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            for index, (entry, weight) in enumerate(self._matrices):
                if any(path in updates for path in entry.ref.paths):
                    a, b = self._stacked(entry, weight, updates)
                    on_torch = self._target.backend_of("linear") == "torch"
                    matrices[matrix_key(weight)] = (
                        LoraMatrix(index, a, b) if on_torch else in_strips(index, a, b, self._dtype)
                    )
            return Adapter(digest, matrices, len(self._matrices), self._dtype, self._target.device)

    def _stacked(
        self, entry: Entry, weight: PackedWeight, updates: Mapping[str, Sequence[Update]]
    ) -> tuple[Tensor, Tensor]:
        """Return A and the block-diagonal B of an entry's modules, for this rank's shard and in its stored order."""
        sizes = [self._outputs[path] for path in entry.ref.paths]
        for path, size in zip(entry.ref.paths, sizes, strict=True):
            for a, b, _ in updates.get(path, ()):
                if a.dim() != 2 or b.shape != (size, len(a)) or a.shape[1] != (entry.shape[1] or weight.inputs):
                    raise ValueError(f"LoRA matrices of shapes {list(a.shape)} and {list(b.shape)} do not fit {path}")
        parts = [
            (update, slice(stop - size, stop))
            for path, size, stop in zip(entry.ref.paths, sizes, accumulate(sizes), strict=True)
            for update in updates.get(path, ())
        ]
        a = torch.cat([update.a.to("cpu", torch.float32) for update, _ in parts])
        b, column = a.new_zeros(sum(sizes), len(a)), 0
        for update, rows in parts:
            b[rows, column : column + len(update.a)] = update.b.to("cpu", torch.float32) * update.scaling
            column += len(update.a)
        if entry.columns is not None:
            a = a[:, entry.columns.start : entry.columns.stop]
        b = take_runs(take_runs(b, entry.ref.order), entry.rows)
        return a, weight.layout.stored_order(b, slice(0, weight.layout.stored_rows))


def _is_adaptable(entry: Entry, spec: ModelSpec) -> bool:
    if entry.kind not in ("linear", "router") or entry.ref.convolution or not _ADAPTABLE.fullmatch(entry.name):
        return False
    # Disentangled attention may also project its position embeddings by QKV, once, when the model is built.
    positions = (op.disentangled for op in spec.stack.ops if isinstance(op, AttentionSpec))
    return not entry.name.endswith(".qkv") or all(table is None or table.projection is not None for table in positions)
