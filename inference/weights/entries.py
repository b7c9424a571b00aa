"""Every weight that a spec needs: its name in the store, its shape, and the part of it that one rank keeps.

Packed folders hold these names, so they must not change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..distributed.ranks import Ranks
from ..spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec, Ref

EMBEDDING, HEAD = "embedding", "head"


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    """What errors call it."""
    kind: Literal["linear", "embedding", "table", "norm"]
    """A table, of positions or token types, is small and stays in fp32."""
    ref: Ref
    shape: tuple[int | None, ...]
    """Of the whole weight. None is any size."""
    norm: NormSpec | None = None
    gated: bool = False
    rows: tuple[range, ...] | None = None
    """This rank's, if the matrix is split by its outputs."""
    columns: range | None = None
    """This rank's, if it is split by its inputs. The first rank alone then has the bias."""

    @property
    def is_matrix(self) -> bool:
        return self.kind in ("linear", "embedding")

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None


def sublayer_name(layer: int, op: AttentionSpec | MlpSpec) -> str:
    return f"layers.{layer}.{op.name}"


def share(count: int, ranks: Ranks) -> range:
    """This rank's part of `range(count)`. Parts differ in size by one at most."""
    return range(count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size)


def share_heads(attention: AttentionSpec, ranks: Ranks) -> tuple[range, range]:
    """This rank's query heads, and the KV heads that they read. Ranks that share a KV head each keep a copy."""
    if ranks.size > attention.heads:
        raise ValueError(f"mp_size={ranks.size} is more than a layer's {attention.heads} attention heads")
    group, queries = attention.heads // attention.kv_heads, share(attention.heads, ranks)
    return queries, range(queries[0] // group, queries[-1] // group + 1)


def model_entries(spec: ModelSpec, ranks: Ranks | None = None) -> list[Entry]:
    """By default for a single rank."""
    return list(_model_entries(spec, ranks or Ranks()))


def _model_entries(spec: ModelSpec, ranks: Ranks) -> Iterator[Entry]:
    stack, embedding, width = spec.stack, spec.stack.embedding, spec.stack.hidden_size
    outer = None if embedding.project else width
    yield Entry(EMBEDDING, "token embedding", "embedding", Ref((embedding.tokens,)), (None, outer))
    if spec.head is not None:
        yield Entry(HEAD, "LM head", "linear", spec.head, (None, outer))
    for name, path in ("positions", embedding.positions), ("types", embedding.types):
        if path is not None:
            yield Entry(name, "embedding", "table", Ref((path,)), (None, width))
    if embedding.project is not None:
        yield Entry("project_in", "input projection", "linear", embedding.project, (width, None))
    if stack.project_out is not None:
        yield Entry("project_out", "output projection", "linear", stack.project_out, (None, width))
    yield from _norm("embedding_norm", embedding.norm, width)
    yield from _norm("final_norm", stack.final_norm, width)
    for index, layer in enumerate(stack.layers):
        for sublayer in layer:
            op, name = sublayer.op, sublayer_name(index, sublayer.op)
            yield from _norm(f"{name}.pre_norm", sublayer.pre_norm, width)
            yield from _norm(f"{name}.post_norm", sublayer.post_norm, width)
            if isinstance(op, AttentionSpec):
                yield from attention_entries(name, op, width, ranks)
            else:
                yield from _mlp_entries(name, op, width, ranks)


def attention_entries(name: str, op: AttentionSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    size, rows, columns = op.head_size, None, None
    if ranks.size > 1:
        queries, kv = share_heads(op, ranks)
        runs = (0, queries), (op.heads, kv), (op.heads + op.kv_heads, kv)
        rows = tuple(range((base + heads.start) * size, (base + heads.stop) * size) for base, heads in runs)
        columns = rows[0]
    yield Entry(f"{name}.qkv", "QKV", "linear", op.qkv, ((op.heads + 2 * op.kv_heads) * size, width), rows=rows)
    yield Entry(f"{name}.out", "attention output", "linear", op.out, (width, op.heads * size), columns=columns)
    for part, norm in zip(("query_norm", "key_norm"), op.qk_norms or (), strict=False):
        yield from _norm(f"{name}.{part}", norm, size)


def _mlp_entries(name: str, op: MlpSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    inner, rows, columns = op.intermediate_size, None, None
    bases = (0, inner) if op.gated else (0,)
    if ranks.size > 1:
        columns = share(inner, ranks)
        rows = tuple(range(base + columns.start, base + columns.stop) for base in bases)
    yield Entry(f"{name}.up", "MLP input", "linear", op.up, (inner * len(bases), width), gated=op.gated, rows=rows)
    yield Entry(f"{name}.down", "MLP output", "linear", op.down, (width, inner), columns=columns)


def _norm(name: str, norm: NormSpec | None, width: int) -> Iterator[Entry]:
    if norm is not None:
        yield Entry(name, "norm", "norm", Ref((norm.path,)), (width,), norm=norm)
