"""The weights of latent attention, split by heads. Every rank computes the whole latent and the low-rank queries."""

from collections.abc import Iterator
from dataclasses import replace

from ...distributed.ranks import Ranks
from ...spec import LatentAttentionSpec, Ref
from ..layout import PANEL
from .attention import share_heads
from .entry import Entry, head_rows, norm_entries


def latent_attention_entries(name: str, op: LatentAttentionSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    own = share_heads(op, ranks)[0]

    def by_heads(part: str, label: str, ref: Ref, size: int, inputs: int) -> Entry:
        rows = head_rows(size, (0, own)) if ranks.size > 1 else None
        return Entry(f"{name}.{part}", label, "linear", ref, (op.heads * size, inputs), rows=rows)

    yield Entry(f"{name}.qkv", "latent projection", "linear", op.qkv, (op.head_size, width))
    yield from norm_entries(f"{name}.latent_norm", op.latent_norm, op.latent_size)
    if (low_rank := op.low_rank) is not None:
        yield Entry(f"{name}.low_rank", "low-rank query", "linear", low_rank.project, (low_rank.size, width))
        yield from norm_entries(f"{name}.low_rank_norm", low_rank.norm, low_rank.size)
    query_inputs = width if low_rank is None else low_rank.size
    yield by_heads("queries", "query", op.queries, op.unrotated_size + op.rotary_size, query_inputs)

    size, runs = op.unrotated_size + op.value_size, _values_first(op)
    order = tuple(range(head * size + run.start, head * size + run.stop) for head in range(op.heads) for run in runs)
    yield by_heads("expand", "latent expansion", replace(op.expand, order=order), sum(map(len, runs)), op.latent_size)

    columns = head_rows(op.value_size, (0, own))[0] if ranks.size > 1 else None
    yield Entry(f"{name}.out", "attention output", "linear", op.out, (width, op.heads * op.value_size), columns=columns)


def _values_first(op: LatentAttentionSpec) -> list[range]:
    """Return the order of one head's rows of `expand`: its value, its key, and then copies of one row, up to a whole
    panel. The grouped product can then take each head's value rows where they lie."""
    size = op.unrotated_size + op.value_size
    return [range(op.unrotated_size, size), range(op.unrotated_size), *[range(1)] * (-size % PANEL)]
