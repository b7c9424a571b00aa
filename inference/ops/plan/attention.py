"""Self-attention and cross-attention over the keys and values that `RopeAndCacheOp` has written to the KV cache."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...batching.attention_schedule import SPLIT_TILES, sequence_starts
from ...batching.step import Step
from ...runtime import backend
from ...runtime.abi import Table
from ...runtime.plan import scratch, submit_python
from ...weights.precision import Precision
from . import sdpa
from .base import PlanOp, check_rows
from .heads import AttentionParams, Heads, PositionVectors

_MAX_CUDA_HEAD_SIZE = 256  # A warp's 32 lanes hold 8 channels each.
_MAX_CUDA_DISENTANGLED_HEAD_SIZE = 64  # Wider tiles have no registers to spare.


class AttentionOp(PlanOp):
    name = "attention"

    def forward(
        self,
        step: Step,
        layer: int | None,
        heads: Heads,
        qkv: torch.Tensor,
        precision: Precision,
        rules: AttentionParams,
        out: torch.Tensor,
    ) -> None:
        """Let each token attend to its range of keys. A token with an empty range gets zeros.

        The CPU kernel also runs with no `layer` of the cache: slot t is then the key and the value in row t of `qkv`.
        """
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, self._input_width(heads)))
        check_rows(qkv.device, len(qkv), out=(out, heads.queries * heads.size))
        backend_name, dtype = self._backend(qkv.device), torch.float32 if layer is None else step.cache.dtype
        max_cuda_size = _MAX_CUDA_HEAD_SIZE if rules.positions is None else _MAX_CUDA_DISENTANGLED_HEAD_SIZE
        if backend_name == "torch" or (backend_name == "cuda" and heads.size > max_cuda_size):
            assert layer is not None
            attend = sdpa.attend if backend.kind(qkv.device) == "cuda" else _attend

            def run() -> None:
                attend(step, layer, heads, qkv, rules, out)
                heads.apply_gate(qkv[: step.count], out[: step.count])

            submit_python(run)
            return
        fields = heads.kernel_fields(step, layer, qkv) | rules.kernel_fields()
        fields |= {"group": heads.group, "group_offset": heads.group_offset, "gate_size": heads.gate_size, "out": out}
        if backend_name == "cpu":
            self._launch("attention", dtype, qkv.device, **fields, exact=precision.exact_attention)
            return
        if rules.positions is not None:
            fields["positions"] = _position_products(step, heads, qkv, rules.positions)

        def launch(kernel: str, max_pieces: int, max_split: int, floats_per_head: int) -> None:
            """Launch `kernel` on up to `max_pieces` pieces. The first `max_split` may write partial results."""
            partials = scratch(max_split * heads.queries * floats_per_head, torch.float32, qkv.device)
            workspace = {"partials": partials, "arrivals": scratch(max_split * heads.queries, torch.int32, qkv.device)}
            self._launch(kernel, dtype, qkv.device, **fields, pieces=step.pieces, most_pieces=max_pieces, **workspace)

        assert step.cut is not None
        launch("attention", step.cut.max_singles, step.cut.split_singles, heads.size + 2)
        if step.cut.max_tiles and not step.only_decodes:
            width = max(1 << (heads.size - 1).bit_length(), 64)
            # The size follows the layout of the partial results in the kernel's `join`.
            launch("attention_tiles", step.cut.max_tiles, SPLIT_TILES, 64 * (width + 8))

    @staticmethod
    def _input_width(heads: Heads) -> int:
        return heads.qkv_width


class QueryOnlyAttentionOp(AttentionOp):
    """Attention over keys and values that an encoder or an earlier layer has written. The input holds only queries
    and gates. Any number of sequences may share one cache row."""

    @staticmethod
    def _input_width(heads: Heads) -> int:
        return heads.queries * heads.size + heads.gates_width


def _position_products(step: Step, heads: Heads, qkv: torch.Tensor, positions: PositionVectors) -> torch.Tensor:
    """Have cuBLAS multiply the step's queries by the position keys, and its keys by the position queries. Return the
    buffer of the results, `[2 * heads, rows, buckets]`."""
    vectors = positions.values.flatten(0, 1)
    content = qkv[:, : 2 * heads.queries * heads.size].unflatten(1, (-1, heads.size)).transpose(0, 1)
    products = scratch(len(qkv) * vectors.shape[:2].numel(), torch.float32, qkv.device).view(len(vectors), len(qkv), -1)

    def run() -> None:
        torch.bmm(content[:, : step.rounded_count], vectors.mT, out=products[:, : step.rounded_count])

    submit_python(run, capturable=True)
    return products


class _SdpaBatch(NamedTuple):
    """Sequences in adjacent cache rows whose tokens see the same slots, and so share one SDPA call."""

    tokens: slice
    rows: slice
    keys: slice
    mask: torch.Tensor | None
    slots: torch.Tensor | None
    """Beside a mask, each query's own slot, counted from the first of `keys`."""


def _sdpa_batches(step: Step, rules: AttentionParams, device: torch.device) -> Iterator[_SdpaBatch]:
    def batch_key(indexed: tuple[int, Table]) -> tuple[int | bytes, ...]:
        index, tokens = indexed
        return tokens["row"][0] - index, *(tokens[name].tobytes() for name in ("slot", "first", "last"))

    table = step.table
    sequences = np.split(table, sequence_starts(table)[1:]) if len(table) else []
    start = 0
    for _, group in groupby(enumerate(sequences), batch_key):
        sequence, *others = (tokens for _, tokens in group)
        first, last = rules.visible_keys(sequence, step.two_sided)
        low = int(first.min())
        high = max(int(last.max()), low)
        mask = slots = None
        if not rules.is_plain or first.max() > low or last.min() < high:
            bounds = torch.from_numpy(np.stack([first, last, sequence["slot"]])[:, None, None, :, None] - low)
            bounds = bounds.to(device)
            mask, slots = rules.mask(torch.arange(high - low, device=device), *bounds), bounds[2]
        row, rows = int(sequence["row"][0]), 1 + len(others)
        stop = start + rows * len(sequence)
        yield _SdpaBatch(slice(start, stop), slice(row, row + rows), slice(low, high), mask, slots)
        start = stop


def _attend(step: Step, layer: int, heads: Heads, qkv: torch.Tensor, rules: AttentionParams, out: torch.Tensor) -> None:
    """Run attention with torch's SDPA, without reading any unwritten cache slot."""
    key = "runs", heads, rules.mask_key
    if key not in step.derived:
        step.derived[key] = list(_sdpa_batches(step, rules, qkv.device))
    complete_groups = heads.group_offset == 0 and heads.queries == heads.kv * heads.group
    for batch in step.derived[key]:
        if batch.keys.start == batch.keys.stop:
            out[batch.tokens] = 0
            continue
        keys, values = (part.float() for part in step.cache.read(layer, batch.rows, batch.keys))
        if not rules.fits_sdpa or not complete_groups:
            keys, values = heads.per_query(keys), heads.per_query(values)
        shape = (len(keys), -1, heads.queries, heads.size)
        queries = qkv[batch.tokens, : heads.queries * heads.size].view(shape).transpose(1, 2)
        if not rules.fits_sdpa:
            assert batch.mask is not None and batch.slots is not None
            result = rules.attend_explicitly(queries, keys, values, batch.mask, batch.slots)
        else:
            result = F.scaled_dot_product_attention(
                queries, keys, values, batch.mask, scale=rules.scale, enable_gqa=True
            )
        out[batch.tokens].view(shape).copy_(result.transpose(1, 2))
