"""The weights of an MLP and of a mixture of experts, split by their inner width."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...distributed.ranks import Ranks
from ...spec import (
    MlpSpec,
    MoeSpec,
)
from ..layout import PANEL
from .entry import Entry, norm_entries


def mlp_entries(name: str, op: MlpSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    inner, rows, columns = op.intermediate_size, None, None
    bases = (0, inner) if op.gated else (0,)
    if ranks.size > 1:
        columns = ranks.shard_range(inner)
        rows = tuple(range(base + columns.start, base + columns.stop) for base in bases)
    yield Entry(f"{name}.up", "MLP input", "linear", op.up, (inner * len(bases), width), gated=op.gated, rows=rows)
    down = Entry(f"{name}.down", "MLP output", "linear", op.down, (width, inner), columns=columns)
    yield replace(down, overflows_fp16=op.overflows_fp16)


def moe_entries(name: str, op: MoeSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    yield Entry(f"{name}.router", "router", "router", op.router, (op.experts + op.has_shared_gate, width))
    expert_width = width if op.latent is None else op.latent.size
    yield from (replace(entry, name=f"{name}.{entry.name}") for entry in expert_entries(op, expert_width, ranks))
    if op.biases is not None:
        up_rows = op.expert.intermediate_size * (1 + op.expert.gated)
        for part, ref, rows in zip(("up", "down"), op.biases, (up_rows, expert_width), strict=True):
            yield Entry(f"{name}.{part}_bias", "experts' bias", "vector", ref, (op.experts, rows))
    if op.shared is not None:
        yield from mlp_entries(f"{name}.shared", op.shared, width, ranks)
    if op.sigmoid is not None and op.sigmoid.selection_bias is not None:
        yield Entry(f"{name}.selection_bias", "router's bias", "vector", op.sigmoid.selection_bias, (op.experts,))
    if op.expert_scales is not None:
        yield Entry(f"{name}.expert_scales", "experts' scale", "vector", op.expert_scales, (op.experts,))
    if op.norms is not None:
        for part in "before_router", "before_experts", "after_experts", "after_shared":
            yield from norm_entries(f"{name}.{part}", getattr(op.norms, part), width)
    if (latent := op.latent) is not None:
        yield Entry(f"{name}.latent_in", "latent input", "linear", latent.project_in, (latent.size, width))
        # Each rank projects its own part of the experts' sum, so it needs every column, and only one adds the bias.
        out = Entry(f"{name}.latent_out", "latent output", "linear", latent.project_out, (width, latent.size))
        yield replace(out, columns=range(latent.size) if ranks.size > 1 else None)


def expert_entries(op: MoeSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    """List "up" and "down". The experts' matrices are the outputs of one, so that packing and saving need know nothing
    of them. Each has whole panels. Gated, all the experts' gate rows come first."""
    inner, halves = op.expert.intermediate_size, 1 + op.expert.gated
    half_offset, step = (1, halves) if op.interleaved else (inner, 1)
    starts = [expert * halves * inner + half * half_offset for half in range(halves) for expert in range(op.experts)]
    up = replace(op.expert.up, order=_in_whole_panels(starts, range(0, inner * step, step)))
    down = replace(op.expert.down, order=_in_whole_panels(range(0, op.experts * width, width), range(width)))
    stride, rows, columns = inner + -inner % PANEL, None, None
    if ranks.size > 1:
        columns = ranks.shard_range(inner)
        rows = _in_whole_panels(range(0, len(starts) * stride, stride), columns)
    shapes = (len(starts) * stride, width), (op.experts * (width + -width % PANEL), inner)
    yield Entry("up", "experts' input", "experts", up, shapes[0], gated=op.expert.gated, rows=rows)
    yield Entry("down", "experts' output", "experts", down, shapes[1], columns=columns)


def _in_whole_panels(starts: Iterable[int], rows: range) -> tuple[range, ...]:
    """Return `rows` counted from each start, padded to whole panels by repeating the first of them."""
    if not rows:
        raise ValueError("mp_size is more than an expert's inner width")
    again, rest = divmod(-len(rows) % PANEL, len(rows))
    runs = [run for run in (*[rows] * (1 + again), rows[:rest]) if run]
    return tuple(range(start + run[0], start + run[-1] + 1, run.step) for start in starts for run in runs)
