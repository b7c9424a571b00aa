"""The weights of the recurrent ops, split by channels or heads."""

from collections.abc import Iterator

from ...distributed.ranks import Ranks
from ...spec import (
    ShortConvSpec,
)
from .entry import Entry


def conv_entries(name: str, op: ShortConvSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    channels, rows, columns = op.channels, None, None
    if ranks.size > 1:
        columns = ranks.shard_range(channels)
        rows = tuple(range(base + columns.start, base + columns.stop) for base in range(0, 3 * channels, channels))
    yield Entry(f"{name}.project", "convolution input", "linear", op.project, (3 * channels, width), rows=rows)
    yield Entry(f"{name}.filters", "convolution", "filters", op.filters, (channels, 1, op.taps))
    yield Entry(f"{name}.out", "convolution output", "linear", op.out, (width, channels), columns=columns)
