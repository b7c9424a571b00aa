"""Every weight that a spec needs: its name in the store, its shape, and the part of it that one rank keeps.

Packed folders hold these names, so they must not change.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ..distributed.ranks import Ranks
from ..spec import (
    AttentionSpec,
    CrossAttentionSpec,
    Layer,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NormSpec,
    Ref,
    ShortConvSpec,
    Sublayer,
)
from .formats import WeightFormat
from .layout import PANEL

EMBEDDING, HEAD = "embedding", "head"


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    """The name that error messages use."""
    kind: Literal["linear", "experts", "router", "embedding", "table", "norm", "filters"]
    """Norms, a convolution's filters, and tables such as that of positions are small and stay in fp32. So does a
    router: when two experts score nearly the same, rounding can change which one wins."""
    ref: Ref
    shape: tuple[int | None, ...]
    """The shape of the unsharded weight. None stands for any size."""
    norm: NormSpec | None = None
    gated: bool = False
    mean_centered: bool = False
    """The rows stand for tokens and have much in common, so quantization subtracts their mean."""
    format: WeightFormat | None = None
    """Overrides the format that the model's precision gives."""
    overflows_fp16: bool = False
    rows: tuple[range, ...] | None = None
    """This rank's rows, if the matrix is split by its outputs."""
    columns: range | None = None
    """This rank's columns, if the matrix is split by its inputs. The first rank alone then has the bias."""
    by_vocabulary: bool = False
    """The matrix is split by its outputs, whose count only the weight itself can tell."""

    @property
    def is_matrix(self) -> bool:
        return self.kind not in ("table", "norm", "filters")

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None and not self.by_vocabulary


def sublayer_names(index: int, layer: Layer) -> list[str]:
    """Return the prefix of each sublayer's weights. A layer's second MLP, for example, is "layers.0.mlp_2"."""
    counts: Counter[str] = Counter()
    names = []
    for kind in (sublayer.op.name for sublayer in layer):
        counts[kind] += 1
        names.append(f"layers.{index}.{kind}" + (f"_{counts[kind]}" if counts[kind] > 1 else ""))
    return names


def share_heads(attention: AttentionSpec | CrossAttentionSpec, ranks: Ranks) -> tuple[range, range]:
    """Return this rank's query heads, and the KV heads that they read. Ranks that share a KV head each keep a copy."""
    if ranks.size > attention.heads:
        raise ValueError(f"mp_size={ranks.size} is more than a layer's {attention.heads} attention heads")
    group, queries = attention.heads // attention.kv_heads, ranks.shard_range(attention.heads)
    return queries, range(queries[0] // group, queries[-1] // group + 1)


def model_entries(spec: ModelSpec, ranks: Ranks | None = None) -> list[Entry]:
    """List the weights of a spec, by default for a single rank."""
    return list(_model_entries(spec, ranks or Ranks()))


def _model_entries(spec: ModelSpec, ranks: Ranks) -> Iterator[Entry]:
    stack, embedding, width = spec.stack, spec.stack.embedding, spec.stack.hidden_size
    outer, summed = embedding.width or (None if embedding.project else width), embedding.width or width
    of_tokens = partial(Entry, shape=(None, outer), mean_centered=True, by_vocabulary=ranks.size > 1)
    if embedding.tokens is not None:
        yield of_tokens(EMBEDDING, "token embedding", "embedding", Ref((embedding.tokens,)))
    if spec.head is not None:
        yield of_tokens(HEAD, "LM head", "linear", spec.head)
    for name, path in ("positions", embedding.positions), ("types", embedding.types):
        if path is not None:
            yield Entry(name, "embedding", "table", Ref((path,)), (None, summed))
    if embedding.project is not None:
        yield Entry("project_in", "input projection", "linear", embedding.project, (width, outer))
    if stack.project_out is not None:
        yield Entry("project_out", "output projection", "linear", stack.project_out, (None, width))
    yield from _norm("embedding_norm", embedding.norm, summed)
    yield from _norm("final_norm", stack.final_norm, width)
    for index, layer in enumerate(stack.layers):
        for name, sublayer in zip(sublayer_names(index, layer), layer, strict=True):
            yield from _sublayer_entries(name, sublayer, width, ranks)


def _sublayer_entries(name: str, sublayer: Sublayer, width: int, ranks: Ranks) -> Iterator[Entry]:
    for part in "pre_norm", "out_norm", "post_norm":
        yield from _norm(f"{name}.{part}", getattr(sublayer, part), width)
    if isinstance(op := sublayer.op, AttentionSpec):
        yield from attention_entries(name, op, width, ranks)
    elif isinstance(op, CrossAttentionSpec):
        yield from _cross_attention_entries(name, op, width, ranks)
    elif isinstance(op, ShortConvSpec):
        yield from _conv_entries(name, op, width, ranks)
    elif isinstance(op, MoeSpec):
        yield from _moe_entries(name, op, width, ranks)
    else:
        yield from _mlp_entries(name, op, width, ranks)


def attention_entries(name: str, op: AttentionSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    size, rows, columns = op.head_size, None, None
    has_kv = op.kv_source is None
    if ranks.size > 1:
        queries, kv = share_heads(op, ranks)
        rows = _head_rows(size, (0, queries), (op.heads, kv), (op.heads + op.kv_heads, kv))[: 3 if has_kv else 1]
        columns = rows[0]
    outputs = (op.heads + 2 * op.kv_heads * has_kv) * size
    yield Entry(f"{name}.qkv", "QKV", "linear", op.qkv, (outputs, width), rows=rows)
    yield Entry(f"{name}.out", "attention output", "linear", op.out, (width, op.heads * size), columns=columns)
    if (norm := op.qk_norm) is not None:
        one_gain = norm.scope == "head"
        yield from _norm(f"{name}.query_norm", norm.queries, size if one_gain else op.heads * size)
        yield from _norm(f"{name}.key_norm", norm.keys if has_kv else None, size if one_gain else op.kv_heads * size)
    if op.relative_bias is not None:
        yield Entry(f"{name}.relative_bias", "relative bias", "table", Ref((op.relative_bias.path,)), (None, op.heads))


def _cross_attention_entries(name: str, op: CrossAttentionSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    size, inner, rows, kv_rows = op.head_size, op.heads * op.head_size, None, None
    if ranks.size > 1:
        queries, kv = share_heads(op, ranks)
        rows, kv_rows = _head_rows(size, (0, queries)), _head_rows(size, (0, kv), (op.kv_heads, kv))
    columns = rows[0] if rows else None
    yield Entry(f"{name}.query", "cross-attention query", "linear", op.query, (inner, width), rows=rows)
    yield Entry(f"{name}.kv", "cross-attention KV", "linear", op.kv, (2 * op.kv_heads * size, width), rows=kv_rows)
    yield Entry(f"{name}.out", "cross-attention output", "linear", op.out, (width, inner), columns=columns)


def _conv_entries(name: str, op: ShortConvSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    channels, rows, columns = op.channels, None, None
    if ranks.size > 1:
        columns = ranks.shard_range(channels)
        rows = tuple(range(base + columns.start, base + columns.stop) for base in range(0, 3 * channels, channels))
    yield Entry(f"{name}.project", "convolution input", "linear", op.project, (3 * channels, width), rows=rows)
    yield Entry(f"{name}.filters", "convolution", "filters", op.filters, (channels, 1, op.taps))
    yield Entry(f"{name}.out", "convolution output", "linear", op.out, (width, channels), columns=columns)


def _head_rows(size: int, *runs: tuple[int, range]) -> tuple[range, ...]:
    """Each run has the count of heads before its part of a matrix, and this rank's heads within that part."""
    return tuple(range((base + heads.start) * size, (base + heads.stop) * size) for base, heads in runs)


def _mlp_entries(name: str, op: MlpSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    inner, rows, columns = op.intermediate_size, None, None
    bases = (0, inner) if op.gated else (0,)
    if ranks.size > 1:
        columns = ranks.shard_range(inner)
        rows = tuple(range(base + columns.start, base + columns.stop) for base in bases)
    yield Entry(f"{name}.up", "MLP input", "linear", op.up, (inner * len(bases), width), gated=op.gated, rows=rows)
    down = Entry(f"{name}.down", "MLP output", "linear", op.down, (width, inner), columns=columns)
    yield replace(down, overflows_fp16=op.overflows_fp16)


def _moe_entries(name: str, op: MoeSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    """The experts' matrices are the outputs of one, so that packing and saving need know nothing of them. Each has
    whole panels. Gated, all the experts' gate rows come first."""
    yield Entry(f"{name}.router", "router", "router", op.router, (op.experts + (op.shared is not None), width))
    inner, halves = op.expert.intermediate_size, range(1 + op.expert.gated)
    starts = [(expert * len(halves) + half) * inner for half in halves for expert in range(op.experts)]
    up = replace(op.expert.up, order=_in_whole_panels(starts, range(inner)))
    down = replace(op.expert.down, order=_in_whole_panels(range(0, op.experts * width, width), range(width)))
    stride, rows, columns = inner + -inner % PANEL, None, None
    if ranks.size > 1:
        columns = ranks.shard_range(inner)
        rows = _in_whole_panels(range(0, len(starts) * stride, stride), columns)
    shapes = (len(starts) * stride, width), (op.experts * (width + -width % PANEL), inner)
    yield Entry(f"{name}.up", "experts' input", "experts", up, shapes[0], gated=op.expert.gated, rows=rows)
    yield Entry(f"{name}.down", "experts' output", "experts", down, shapes[1], columns=columns)
    if op.shared is not None:
        yield from _mlp_entries(f"{name}.shared", op.shared, width, ranks)


def _in_whole_panels(starts: Iterable[int], rows: range) -> tuple[range, ...]:
    """Return `rows` counted from each start, padded to whole panels by repeating the first of them."""
    if not rows:
        raise ValueError("mp_size is more than an expert's inner width")
    again, rest = divmod(-len(rows) % PANEL, len(rows))
    runs = [run for run in (*[rows] * (1 + again), rows[:rest]) if run]
    return tuple(range(start + run.start, start + run.stop) for start in starts for run in runs)


def _norm(name: str, norm: NormSpec | None, width: int) -> Iterator[Entry]:
    if norm is not None:
        yield Entry(name, "norm", "norm", norm.ref, (width,), norm=norm)
