"""The weights of the recurrent ops, split by channels or heads."""

from collections.abc import Iterator
from dataclasses import replace

from ...distributed.ranks import Ranks
from ...spec import (
    ScanShape,
    ScanSpec,
    ShortConvSpec,
)
from .entry import Entry, norm_entries


def conv_entries(name: str, op: ShortConvSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    channels, rows, columns = op.channels, None, None
    if ranks.size > 1:
        columns = ranks.shard_range(channels)
        rows = tuple(range(base + columns.start, base + columns.stop) for base in range(0, 3 * channels, channels))
    yield Entry(f"{name}.project", "convolution input", "linear", op.project, (3 * channels, width), rows=rows)
    yield Entry(f"{name}.filters", "convolution", "filters", op.filters, (channels, 1, op.taps))
    yield Entry(f"{name}.out", "convolution output", "linear", op.out, (width, channels), columns=columns)


def share_scan(shape: ScanShape, ranks: Ranks) -> tuple[ScanShape, dict[str, range]]:
    """Return this rank's heads, and its rows of each part of the input projection. A group of heads stays together."""
    if ranks.size > shape.key_heads:
        what = "key heads of a gated delta layer" if shape.delta_rule else "groups (n_groups) of a Mamba-2 layer"
        raise ValueError(f"mp_size={ranks.size} is more than the {shape.key_heads} {what}, which cannot be split")
    groups, rows, start = ranks.shard_range(shape.key_heads), {}, 0
    for part, width in (shape.convolved_parts | shape.gate_parts).items():
        per_group = width // shape.key_heads
        rows[part], start = range(start + groups.start * per_group, start + groups.stop * per_group), start + width
    return replace(shape, heads=len(rows["time_steps"]), key_heads=len(groups)), rows


def scan_entries(name: str, op: ScanSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    shape, rows, columns = op.shape, None, None
    if ranks.size > 1:
        groups, per_group = ranks.shard_range(shape.key_heads), shape.inner_width // shape.key_heads
        rows = tuple(share_scan(shape, ranks)[1].values())
        columns = range(groups.start * per_group, groups.stop * per_group)
    yield Entry(f"{name}.project", "scan input", "linear", op.project, (shape.projected_width, width), rows=rows)
    yield Entry(f"{name}.filters", "convolution", "filters", op.filters, (shape.channels, 1, op.taps))
    for part in "log_decay_rates", "time_step_biases", "skips":
        if (ref := getattr(op, part)) is not None:
            yield Entry(f"{name}.{part}", "scan", "vector", ref, (shape.heads,))
    yield from norm_entries(f"{name}.norm", op.norm, shape.value_size if shape.delta_rule else shape.inner_width)
    yield Entry(f"{name}.out", "scan output", "linear", op.out, (width, shape.inner_width), columns=columns)
