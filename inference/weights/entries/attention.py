"""The weights of self-attention and cross-attention, split by heads."""

from collections.abc import Iterator

from ...distributed.ranks import Ranks
from ...spec import (
    AttentionSpec,
    CrossAttentionSpec,
    Ref,
    SinusoidalPositions,
)
from .entry import Entry, head_rows, norm_entries

POSITION_TABLE = "relative_positions"
"""The embeddings of disentangled attention. All layers of a stack list them under this name, so they are kept once."""


def share_heads(attention: AttentionSpec | CrossAttentionSpec, ranks: Ranks) -> tuple[range, range]:
    """Return this rank's query heads, and the KV heads that they read. Ranks that share a KV head each keep a copy."""
    if ranks.size > attention.heads:
        raise ValueError(f"mp_size={ranks.size} is more than a layer's {attention.heads} attention heads")
    group, queries = attention.heads // attention.kv_heads, ranks.shard_range(attention.heads)
    return queries, range(queries[0] // group, queries[-1] // group + 1)


def attention_entries(name: str, op: AttentionSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    size, rows, columns = op.head_size, None, None
    has_kv = op.kv_source is None
    kv_parts = (1 if op.values_from_keys else 2) * has_kv
    gate_start = (op.heads + kv_parts * op.kv_heads) * size
    if ranks.size > 1:
        queries, kv = share_heads(op, ranks)
        rows = head_rows(size, (0, queries), (op.heads, kv), (op.heads + op.kv_heads, kv))[: 1 + kv_parts]
        columns = rows[0]
        if op.output_gate is not None:
            rows += (range(gate_start + queries.start * op.gate_size, gate_start + queries.stop * op.gate_size),)
    outputs = gate_start + op.heads * op.gate_size
    yield Entry(f"{name}.qkv", "QKV", "linear", op.qkv, (outputs, width), rows=rows)
    yield Entry(f"{name}.out", "attention output", "linear", op.out, (width, op.heads * size), columns=columns)
    if (norm := op.qk_norm) is not None:
        one_gain = norm.scope == "head"
        yield from norm_entries(f"{name}.query_norm", norm.queries, size if one_gain else op.heads * size)
        yield from norm_entries(
            f"{name}.key_norm", norm.keys if has_kv else None, size if one_gain else op.kv_heads * size
        )
    if op.sinks is not None:
        yield Entry(f"{name}.sinks", "attention sinks", "vector", op.sinks, (op.heads,))
    if isinstance(positions := op.disentangled, SinusoidalPositions):
        shape, own = (op.heads * size, width), rows and rows[:1]
        yield Entry(f"{name}.positions", "position projection", "linear", positions.projection, shape, rows=own)
        for part in "content_bias", "position_bias":
            yield Entry(f"{name}.{part}", "attention bias", "filters", getattr(positions, part), (op.heads, size))
    elif positions is not None:
        yield Entry(POSITION_TABLE, "relative positions", "table", Ref((positions.path,)), (None, width))
        yield from norm_entries(f"{POSITION_TABLE}_norm", positions.norm, width)
        if positions.projection is not None:
            shape, own = (2 * op.heads * size, width), rows and rows[:2]
            yield Entry(f"{name}.positions", "position projection", "linear", positions.projection, shape, rows=own)
    if op.relative_bias is not None:
        yield Entry(f"{name}.relative_bias", "relative bias", "table", Ref((op.relative_bias.path,)), (None, op.heads))


def cross_attention_entries(name: str, op: CrossAttentionSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    size, inner, rows, kv_rows = op.head_size, op.heads * op.head_size, None, None
    if ranks.size > 1:
        queries, kv = share_heads(op, ranks)
        rows, kv_rows = head_rows(size, (0, queries)), head_rows(size, (0, kv), (op.kv_heads, kv))
    columns = rows[0] if rows else None
    yield Entry(f"{name}.query", "cross-attention query", "linear", op.query, (inner, width), rows=rows)
    yield Entry(f"{name}.kv", "cross-attention KV", "linear", op.kv, (2 * op.kv_heads * size, width), rows=kv_rows)
    yield Entry(f"{name}.out", "cross-attention output", "linear", op.out, (width, inner), columns=columns)
