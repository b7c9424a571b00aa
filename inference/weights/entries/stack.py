"""The weights of a whole stack."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from ...distributed.ranks import Ranks
from ...spec import (
    AttentionSpec,
    ConformerConvSpec,
    CrossAttentionSpec,
    LatentAttentionSpec,
    Layer,
    LayerInputMlpSpec,
    LayerInputsSpec,
    ModelSpec,
    MoeSpec,
    Ref,
    ScanSpec,
    ShortConvSpec,
    Sublayer,
)
from .attention import attention_entries, cross_attention_entries
from .audio import conformer_conv_entries, frontend_entries
from .entry import EMBEDDING, HEAD, Entry, norm_entries
from .latent_attention import latent_attention_entries
from .mlp import mlp_entries, moe_entries
from .recurrent import conv_entries, scan_entries

LAYER_TABLE = "layer_inputs.table"


def is_mapped(name: str) -> bool:
    """Tell whether a tensor of a store or of a packed folder belongs to a "mapped" entry."""
    return name.endswith(f"{LAYER_TABLE}.weight")


def sublayer_names(index: int, layer: Layer) -> list[str]:
    """Return the prefix of each sublayer's weights. A layer's second MLP, for example, is "layers.0.mlp_2"."""
    counts: Counter[str] = Counter()
    names = []
    for kind in (sublayer.op.name for sublayer in layer):
        counts[kind] += 1
        names.append(f"layers.{index}.{kind}" + (f"_{counts[kind]}" if counts[kind] > 1 else ""))
    return names


def model_entries(spec: ModelSpec, ranks: Ranks | None = None) -> list[Entry]:
    """List the weights of a spec, by default for a single rank."""
    return list(_model_entries(spec, ranks or Ranks()))


def _model_entries(spec: ModelSpec, ranks: Ranks) -> Iterator[Entry]:
    stack, embedding, width = spec.stack, spec.stack.embedding, spec.stack.hidden_size
    outer, summed = embedding.width or (None if embedding.project else width), embedding.width or width
    of_tokens = partial(Entry, shape=(None, outer), mean_centered=True, by_vocabulary=ranks.size > 1)
    if embedding.tokens is not None:
        yield of_tokens(EMBEDDING, "token embedding", "embedding", Ref((embedding.tokens,)))
    if embedding.frontend is not None:
        yield from frontend_entries(embedding.frontend, width)
    if spec.head is not None:
        yield of_tokens(HEAD, "LM head", "linear", spec.head)
    for name, path in ("positions", embedding.positions), ("types", embedding.types):
        if path is not None:
            yield Entry(name, "embedding", "table", Ref((path,)), (None, summed))
    if embedding.project is not None:
        yield Entry("project_in", "input projection", "linear", embedding.project, (width, outer))
    if stack.project_out is not None:
        yield Entry("project_out", "output projection", "linear", stack.project_out, (None, width))
    yield from norm_entries("embedding_norm", embedding.norm, summed)
    yield from norm_entries("final_norm", stack.final_norm, width)
    if stack.layer_inputs is not None:
        yield from _layer_input_entries(stack.layer_inputs, len(stack.layers), width)
    for index, layer in enumerate(stack.layers):
        for name, sublayer in zip(sublayer_names(index, layer), layer, strict=True):
            yield from _sublayer_entries(name, sublayer, width, ranks)


def _layer_input_entries(spec: LayerInputsSpec, layers: int, width: int) -> Iterator[Entry]:
    yield Entry("layer_inputs.project", "per-layer projection", "linear", spec.project, (layers * spec.width, width))
    yield from norm_entries("layer_inputs.norm", spec.norm, spec.width)
    if spec.table is not None:
        yield Entry(LAYER_TABLE, "per-layer embedding", "mapped", Ref((spec.table,)), (None, layers * spec.width))


def _sublayer_entries(name: str, sublayer: Sublayer, width: int, ranks: Ranks) -> Iterator[Entry]:
    for part in "pre_norm", "out_norm", "post_norm":
        yield from norm_entries(f"{name}.{part}", getattr(sublayer, part), width)
    if sublayer.output_scale is not None:
        yield Entry(f"{name}.output_scale", "layer scalar", "vector", sublayer.output_scale, (1,))
    if isinstance(op := sublayer.op, LatentAttentionSpec):
        yield from latent_attention_entries(name, op, width, ranks)
    elif isinstance(op, AttentionSpec):
        yield from attention_entries(name, op, width, ranks)
    elif isinstance(op, CrossAttentionSpec):
        yield from cross_attention_entries(name, op, width, ranks)
    elif isinstance(op, ShortConvSpec):
        yield from conv_entries(name, op, width, ranks)
    elif isinstance(op, ConformerConvSpec):
        yield from conformer_conv_entries(name, op, width, ranks)
    elif isinstance(op, LayerInputMlpSpec):
        yield from mlp_entries(name, op.mlp, width, Ranks())
    elif isinstance(op, ScanSpec):
        yield from scan_entries(name, op, width, ranks)
    elif isinstance(op, MoeSpec):
        yield from moe_entries(name, op, width, ranks)
    else:
        yield from mlp_entries(name, op, width, ranks)
