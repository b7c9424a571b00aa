"""One rank's packed weights, by name, and filling the store from a source one tensor at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from ..distributed.ranks import Ranks
from ..runtime.target import Target
from ..spec import NormSpec
from ..system import budget
from . import regrouping
from .entries import HEAD, Entry, is_mapped
from .formats import FP16, FP32, FP32_AS_BF16, WeightFormat
from .groupwise import GROUPWISE, VARIANTS
from .layout import Matrix
from .packed import PackedWeight, Packer
from .precision import BY_DTYPE, Precision
from .quantized import INT4, INT8, SPLIT_INT8
from .source import Stacked, TensorSource, take_runs

T = TypeVar("T")


@dataclass
class WeightStore:
    precision: Precision
    ranks: Ranks
    matrices: dict[str, PackedWeight] = field(default_factory=dict)
    """This rank's shards. Entries that share a weight, such as a tied head and its embedding, are one object."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Norms, biases and small tables: unsharded and in fp32, but rounded to the model's dtype as saving would. A
    mapped table keeps the source's dtype and memory."""
    vocabularies: dict[str, int] = field(default_factory=dict)
    """The total number of rows over all ranks, for each matrix that is sharded by vocabulary."""
    parent: "WeightStore | None" = None
    """The parent store, if this one was made by `part`."""

    def part(self, prefix: str) -> "WeightStore":
        """Return a store of the weights whose names start with `prefix`, with the prefix removed."""
        if not prefix:
            return self
        named = (
            _with_prefix(prefix, self.matrices),
            _with_prefix(prefix, self.tensors),
            _with_prefix(prefix, self.vocabularies),
        )
        return WeightStore(self.precision, self.ranks, *named, self)

    def vocabulary(self, name: str) -> int:
        """Return the vocabulary size of a token embedding or an LM head, or 0 if there is none."""
        return self.vocabularies.get(name) or (self.matrices[name].outputs if name in self.matrices else 0)

    @property
    def nbytes(self) -> int:
        """The size of the weights that the kernels read. A matrix's bias is counted once, with the matrix, and a mapped
        table not at all."""
        matrices = {id(weight): weight.nbytes for weight in self.matrices.values()}
        others = (name for name in self.tensors if name.rpartition(".")[0] not in self.matrices and not is_mapped(name))
        return sum(matrices.values()) + sum(self.tensors[name].nbytes for name in others)

    @property
    def narrowed(self) -> bool:
        """Whether an fp32 matrix is stored as bf16, because that changes none of its values."""
        return self.precision.weights == FP32 and any(
            matrix.format == FP32_AS_BF16 for matrix in self.matrices.values()
        )

    def gain_and_shift(self, name: str, norm: NormSpec) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = self.tensors.get(f"{name}.weight"), self.tensors.get(f"{name}.bias")
        return weight + 1 if weight is not None and norm.zero_centered else weight, bias


def _with_prefix(prefix: str, named: dict[str, T]) -> dict[str, T]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def check_shapes(entries: Sequence[Entry], source: TensorSource) -> None:
    """Check the source's shapes against the entries. Kernels trust the spec's sizes, so every source is checked."""
    for entry in entries:
        weight = source.matrices[entry.name] if entry.is_matrix else source.tensors.get(f"{entry.name}.weight")
        if weight is not None:
            _check_shape(entry, "weight", weight.shape, entry.shape)
        if (bias := source.tensors.get(f"{entry.name}.bias")) is not None:
            _check_shape(entry, "bias", bias.shape, (entry.shape if weight is None else weight.shape)[:1])


def _check_shape(entry: Entry, part: str, found: tuple[int, ...], wanted: tuple[int | None, ...]) -> None:
    if len(found) != len(wanted) or any(size not in (None, actual) for size, actual in zip(wanted, found, strict=True)):
        sizes = ", ".join("any" if size is None else str(size) for size in wanted)
        raise ValueError(
            f"The {entry.label} {part} has shape {list(found)}, but the config needs [{sizes}] ({entry.name})"
        )


def check_memory(
    entries: Sequence[Entry], source: TensorSource, precision: Precision, ranks: Ranks, target: Target
) -> None:
    matrices = _distinct_matrices(entries, source)
    size = sum(_min_packed_bytes(entry, source.matrices[entry.name], precision, ranks) for entry in matrices)
    size += sum(
        table.nbytes for name, table in source.tensors.items() if is_mapped(name) and table.device != target.device
    )
    budget.require(size, target.device, "The packed weights", "a narrower dtype")


def pack(
    entries: Sequence[Entry],
    source: TensorSource,
    precision: Precision,
    ranks: Ranks,
    target: Target,
    progress: Callable[[Sequence[Entry]], Iterable[Entry]] = iter,
) -> WeightStore:
    check_shapes(entries, source)
    store, packer = WeightStore(precision, ranks), Packer.for_target(target)
    for entry, name in ((entry, f"{entry.name}.{part}") for entry in entries for part in ("weight", "bias")):
        if name in source.tensors:
            store.tensors[name] = _stored_tensor(entry, source.tensors[name].detach(), precision.dtype, target.device)

    store.vocabularies = {entry.name: source.matrices[entry.name].shape[0] for entry in entries if entry.by_vocabulary}
    entries = [_shard_vocabulary(entry, store) if entry.by_vocabulary else entry for entry in entries]
    owners = matrix_owners(entries, source)
    for entry in progress(_distinct_matrices(entries, source)):
        input_sizes = source.input_sizes.get(entry.name)
        if input_sizes is None and entry.name == HEAD:
            input_sizes = _head_input_sizes(entries, store)
        weight = _pack_matrix(entry, source.matrices[entry.name], precision, packer, input_sizes)
        bias = None if entry.columns is not None and ranks.rank else store.tensors.get(f"{entry.name}.bias")
        store.matrices[entry.name] = weight.with_bias(None if bias is None else take_runs(bias, entry.rows))
    store.matrices |= {name: store.matrices[owner] for name, owner in owners.items()}
    return store


def _stored_tensor(entry: Entry, values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if entry.kind == "mapped":
        # The kernel widens the rows that it reads. A table is copied only if the model's dtype has fewer digits.
        is_exact = values.is_floating_point() and torch.finfo(values.dtype).eps >= torch.finfo(dtype).eps
        return values.to(device, values.dtype if is_exact else dtype).contiguous()
    rounded = values.to(torch.float32 if entry.kind == "vector" else dtype)
    return rounded.to(device, torch.float32, copy=True).contiguous()


def _shard_vocabulary(entry: Entry, store: WeightStore) -> Entry:
    if (vocabulary := store.vocabularies[entry.name]) < store.ranks.size:
        raise ValueError(f"mp_size={store.ranks.size} is more than the {vocabulary} tokens of the {entry.label}")
    return replace(entry, rows=(store.ranks.shard_range(vocabulary),))


def matrix_owners(entries: Sequence[Entry], source: TensorSource) -> dict[str, str]:
    """Map each matrix to the name that it is packed under: the head's if it is tied, else its first name."""
    names = sorted((entry.name for entry in entries if entry.is_matrix), key=lambda name: name != HEAD)
    first: dict[int, str] = {}
    return {name: first.setdefault(id(source.matrices[name]), name) for name in names}


def format_of(entry: Entry, precision: Precision) -> WeightFormat:
    """Return the format for an entry. Embeddings and LM heads stay in 8 bits: in 4, an LM head alone would add as much
    error as all the blocks. So do convolutions, which have few weights and use each many times."""
    if entry.kind == "router":
        return FP32
    if entry.format is not None:
        return entry.format
    if entry.overflows_fp16 and precision.weights is FP16:
        return FP32
    if entry.ref.convolution and precision.weights is INT4:
        return INT8
    if not (precision.weights.quantized and entry.mean_centered):
        return precision.weights
    return SPLIT_INT8 if entry.name == HEAD else INT8


def is_allowed_format(entry: Entry, format: WeightFormat, precision: Precision) -> bool:
    """Return whether a stored matrix may have `format`. Which ones a quantized model keeps in more bits varies."""
    if format is SPLIT_INT8 and not entry.mean_centered:
        return False
    if precision.weights is GROUPWISE and entry.kind != "router":
        mixed = [GROUPWISE] * _can_be_mixed(entry)
        return format.selected in (*VARIANTS, *mixed, INT8, FP16, BY_DTYPE[precision.dtype])
    choices = [format_of(entry, precision).selected]
    if precision.weights.quantized and entry.kind != "router":
        choices += [BY_DTYPE[precision.dtype], INT8, INT8 if entry.mean_centered else precision.weights]
    return format.selected in choices


def _distinct_matrices(entries: Sequence[Entry], source: TensorSource) -> list[Entry]:
    owners = set(matrix_owners(entries, source).values())
    return [entry for entry in entries if entry.name in owners]


def _is_packed(matrix: Matrix, entry: Entry, precision: Precision) -> TypeGuard[PackedWeight]:
    """Return whether the source already has this rank's part in the wanted format."""
    wanted = format_of(entry, precision).selected
    return entry.is_whole and isinstance(matrix, PackedWeight) and wanted in (matrix.format.selected, GROUPWISE)


def _pieces(entry: Entry, matrix: Matrix, precision: Precision) -> list[regrouping.Piece]:
    shard = Stacked([(matrix, rows) for rows in entry.rows or [range(matrix.shape[0])]])
    return regrouping.choose_pieces(shard, entry.columns, BY_DTYPE[precision.dtype], _can_be_mixed(entry))


def _can_be_mixed(entry: Entry) -> bool:
    return entry.kind == "linear" and not entry.gated


def _min_packed_bytes(entry: Entry, matrix: Matrix, precision: Precision, ranks: Ranks) -> int:
    if _is_packed(matrix, entry, precision):
        return 0  # It stays in its file.
    (rows, inputs), format = matrix.shape, format_of(entry, precision)
    if format is GROUPWISE:
        inputs = len(entry.columns or range(inputs))
        pieces = _pieces(entry, matrix, precision)
        return sum(len(rows) * format.row_size(inputs) for runs, format in pieces for _, rows in runs)
    itemsize = min(format.dtype.itemsize, FP32_AS_BF16.dtype.itemsize)
    return rows * format.row_size(inputs) * itemsize // (1 if entry.is_whole else ranks.size)


def _pack_matrix(
    entry: Entry, matrix: Matrix, precision: Precision, packer: Packer, input_sizes: Tensor | None
) -> PackedWeight:
    if _is_packed(matrix, entry, precision):
        return packer.adopt(matrix)
    if (format := format_of(entry, precision)) is GROUPWISE:
        return regrouping.pack_pieces(_pieces(entry, matrix, precision), entry.columns, packer, entry.gated)
    columns = matrix.parts.get("columns") if isinstance(matrix, PackedWeight) and not entry.mean_centered else None
    if not entry.is_whole:
        matrix = Stacked([(matrix, rows) for rows in entry.rows or [range(matrix.shape[0])]], entry.columns)
    local_columns = None if entry.columns is None else [entry.columns]
    by_input = (None if vector is None else take_runs(vector, local_columns) for vector in (input_sizes, columns))
    return packer.pack(matrix, format, entry.gated, entry.mean_centered, *by_input)


def _head_input_sizes(entries: Sequence[Entry], store: WeightStore) -> Tensor | None:
    """Estimate the size of each input of the LM head from the norm right before it, if there is one."""
    norms = {entry.name: entry.norm for entry in entries}
    if (norm := norms.get("final_norm")) is None or "project_out" in norms:
        return None
    gain, shift = store.gain_and_shift("final_norm", norm)
    return gain if gain is None else gain.abs() if shift is None else gain.hypot(shift)
