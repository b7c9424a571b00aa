"""`calibrate="thorough"`: rounds a decoder's matrices again, one after another, with error feedback on real text.

The stock forward runs twice on each batch of the text: on the original weights, and on those rounded so far. All these
passes pause at the first product with a matrix that is not rounded yet. Its inputs in the second kind give its Hessian,
and it is aimed at the outputs of the first kind, so that it also makes up for the errors of the matrices before it.
The passes then go on to the next matrix. Nothing here knows a family's layers.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...spec import MoeSpec, StackSpec
from ...system import resident
from ...weights.entries import Entry, sublayer_names
from ...weights.error_feedback import Statistics, round_rows
from ...weights.layout import Matrix
from ...weights.packed import PackedWeight, Packer
from ...weights.quantized import INT4, INT8
from ...weights.source import Stacked, TensorSource, take_runs
from ...weights.store import WeightStore, pack
from ..patching.products import Rows
from . import clone_model
from .calibration import prefer_sdpa, smoothed_sizes
from .fp32_model import Fp32Model
from .handles import PackedPart, make_handles
from .origin import Origin
from .pausing import Pausable, pause
from .quantizing import weights_of
from .source import module_at

_BATCH_TOKENS = 1024
_MAX_TOKEN_NORM = 3.0  # Relative to the median.


class _Product(NamedTuple):
    """Where a pass is paused."""

    entry: str
    x: Tensor
    """The `[tokens, inputs]` input."""
    residual: Tensor | None
    """The residual stream in units of this product's output, if that is added straight to it."""


@dataclass
class _Stream:
    """One set of weights, and the passes that run on it."""

    products: dict[Tensor, Rows] = field(default_factory=dict)
    """What multiplies by each parameter, in place of the stock weight."""
    passes: list[Pausable] = field(default_factory=list)


class Refinement:
    """Replaces a part's quantized matrices by better ones. The embedding and the LM head stay as they are."""

    def __init__(self, origin: Origin, part: PackedPart, source: TensorSource, stack: StackSpec) -> None:
        """`part` has the weights of `source`, rounded without feedback."""
        self._origin, self._part, self._source = origin, part, source
        self._packer = Packer.for_target(part.target)
        self._kernels = part.target.kernels() if part.target.backend_of("linear") == "cpu" else None
        self._pending = {
            entry.name: entry
            for entry in part.entries
            if entry.is_matrix and not entry.mean_centered and part.store.matrices[entry.name].format.quantized
        }
        self._names = {
            weight: name for name, entry in self._pending.items() for weight in weights_of(part.model, entry)
        }
        self._original, self._rounded, self._local = _Stream(), _Stream(), threading.local()
        self._expert_inputs: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._stack = stack

    def run(self, ids: Tensor) -> None:
        """Replace the matrices in the store, given `[rows, length]` token ids."""
        stock = Fp32Model(self._origin)
        prefer_sdpa(stock.module)
        stock.hooks.product = self._multiply
        for path, name, scale in _residual_writers(self._stack):
            module_at(stock.module, path).register_forward_pre_hook(partial(self._keep_residual, name, scale))
        total = sum(math.prod(self._source.matrices[name].shape) for name in self._pending)
        with ExitStack() as scope:
            scope.enter_context(stock.quietly())
            advance = scope.enter_context(self._origin.progress_bar("Rounding with error feedback", total))
            for batch in ids.to(stock.device).split(max(_BATCH_TOKENS // ids.shape[1], 1)):
                for stream in self._original, self._rounded:
                    stream.passes.append(Pausable(partial(self._forward, stock.module.base_model, batch, stream)))
                    scope.callback(stream.passes[-1].close)
            while self._step(advance):
                resident.trim_heap()

    def _step(self, advance: Callable[[int], object]) -> bool:
        """Run all passes to their next pause, and round what they have reached. Return whether they go on."""
        for stream in self._original, self._rounded:
            for forward in stream.passes:
                forward.resume()
        self._original.products.clear()
        done = [self._round_experts(name) for name in list(self._expert_inputs)]
        if paused := self._rounded.passes[0].paused_at is not None:
            done.append(self._round_matrix())
        advance(sum(math.prod(weight.shape) for weight in done))
        return paused

    def _forward(self, model: Any, ids: Tensor, stream: _Stream) -> None:
        self._local.stream, self._local.residuals = stream, {}
        with torch.no_grad():
            model(input_ids=ids, **clone_model.without_cache(model))

    def _keep_residual(self, name: str, scale: float, module: Any, args: tuple[Tensor, ...]) -> None:
        self._local.residuals = {name: args[0].flatten(0, -2) if scale == 1 else args[0].flatten(0, -2) / scale}

    def _multiply(self, weight: Tensor, expert: int, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """Compute a product of a pass, or return None to leave it to the stock weight."""
        stream, name = self._local.stream, self._names.get(weight, "")
        if name in self._pending:
            rows = x.reshape(-1, x.shape[-1])
            if weight.dim() == 2:
                pause(_Product(name, rows, self._local.residuals.get(name)))
            elif stream is self._rounded:  # Each pass has other experts, so they cannot all pause at one.
                self._expert_inputs[name][expert].append(rows.clone())
        if (product := stream.products.get(weight)) is None:
            return None
        bias = None if bias is None else bias.to(product.device)
        return product(x.to(product.device), torch.float32, bias).to(x.device)

    def _round_matrix(self) -> PackedWeight:
        """Round the matrix at which all passes are paused, and give each stream its product."""
        _, _, store, target = self._part
        entry = self._pending.pop(self._rounded.passes[0].paused_at.entry)
        matrix = self._source.matrices[entry.name]
        values = matrix[0 : matrix.shape[0]].to(target.device, torch.float32)
        sums = self._statistics(values)
        sizes = smoothed_sizes(sums.hessian.diagonal() / sums.tokens)
        packed = self._balanced(entry, values, sizes)
        rows = torch.arange(len(values), device=target.device)
        self._replace(entry, packed, round_rows(packed, rows, values, sums, sizes, self._kernels))
        self._rounded.products |= self._products(entry, store)
        if packed.format is INT4:  # Beside int4's error, int8 is as good as the original, and it is faster.
            source = TensorSource({entry.name: values}, self._source.tensors, {entry.name: sizes})
            in_int8 = pack([replace(entry, format=INT8)], source, store.precision, store.ranks, target)
            self._original.products = self._products(entry, in_int8)
        return packed

    def _statistics(self, values: Tensor) -> Statistics:
        """Measure the inputs of the matrix `values`, and how far its outputs would be from the original model's."""
        originals, roundeds = ([run.paused_at for run in stream.passes] for stream in (self._original, self._rounded))
        (outputs, inputs), device = values.shape, values.device
        multiplies_last = outputs > inputs and originals[0].residual is None  # The cheaper order of the two products.
        sums = Statistics(values.new_zeros(inputs, inputs))
        correlation = values.new_zeros(inputs if multiplies_last else outputs, inputs)
        weights = _token_weights([original.x for original in originals])
        for original, rounded, weight in zip(originals, roundeds, weights, strict=True):
            x, missing = (rounded.x * weight).to(device), (original.x - rounded.x).to(device)
            missing = missing if multiplies_last else missing @ values.T
            if original.residual is not None:
                missing += (original.residual - rounded.residual).to(device)
            sums.add(x)
            correlation.addmm_(missing.mul_(weight.to(device)).T, x)
        sums.correlation = values @ correlation if multiplies_last else correlation
        return sums

    def _round_experts(self, name: str) -> PackedWeight:
        """Round each expert on the tokens that it was given. Both streams have run on the unrounded experts."""
        model, _, _, target = self._part
        entry, matrix, inputs = self._pending.pop(name), self._source.matrices[name], self._expert_inputs.pop(name)
        pieces = [x for expert in inputs.values() for x in expert]
        for x, weight in zip(pieces, _token_weights(pieces), strict=True):
            x *= weight
        squares = torch.stack([x.square().sum(0) for x in pieces]).sum(0).to(target.device)
        sizes = smoothed_sizes(squares / sum(map(len, pieces)))
        packed = self._balanced(entry, matrix, sizes)
        parameters = weights_of(model, entry)
        experts = _expert_of_each_row(entry, parameters).to(target.device)
        codes = packed.data.new_empty(len(experts), packed.format.row_size(packed.inputs))
        for expert in range(len(parameters[0])):
            rows = (experts == expert).nonzero()[:, 0]
            values = Stacked([(matrix, run) for run in _runs(rows)])[0 : len(rows)].to(target.device, torch.float32)
            sums = Statistics(values.new_zeros(packed.inputs, packed.inputs))
            for x in inputs[expert]:
                sums.add(x.to(target.device))
            codes[rows] = round_rows(packed, rows, values, sums, sizes, self._kernels)
        self._replace(entry, packed, codes)
        return packed

    def _balanced(self, entry: Entry, matrix: Matrix, input_sizes: Tensor) -> PackedWeight:
        """Pack `matrix` without feedback, for its column and row scales. Feedback protects the large inputs too, so
        int4 is balanced half as far as usual. int8 is not, because much of its error is that of the activations."""
        format = self._part.store.matrices[entry.name].format
        return self._packer.pack(matrix, format, entry.gated, False, input_sizes ** (0.5 if format is INT4 else 1))

    def _replace(self, entry: Entry, packed: PackedWeight, codes: Tensor) -> None:
        matrices, layout = self._part.store.matrices, packed.layout
        for rows in packed.chunks():
            layout.write(packed.data, packed.format, rows, layout.stored_order(codes, rows))
        matrices[entry.name] = replace(packed, bias=matrices[entry.name].bias)

    def _products(self, entry: Entry, store: WeightStore) -> dict[Tensor, Rows]:
        handles = make_handles(self._part.model, [entry], store, self._part.target)
        return {weight: handle.operand.matrices[0] for weight, handle in handles.items() if handle.operand is not None}


def _residual_writers(stack: StackSpec) -> Iterator[tuple[str, str, float]]:
    """For each matrix whose output is added straight to the residual stream, yield the path of the norm that has that
    stream as its input, the entry's name, and the factor on the output."""
    for index, layer in enumerate(stack.layers):
        for name, sublayer in zip(sublayer_names(index, layer), layer, strict=True):
            indirect = sublayer.out_norm or sublayer.reads_block_input or sublayer.norms_residual
            if sublayer.pre_norm is not None and not indirect and not isinstance(sublayer.op, MoeSpec):
                last = "down" if sublayer.op.name == "mlp" else "out"
                yield sublayer.pre_norm.ref.paths[0], f"{name}.{last}", sublayer.scale


def _token_weights(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a `[tokens, 1]` factor for each of the inputs. A first token's activations can be a thousand times the
    others', and would leave those no say."""
    norms = torch.cat([x.norm(dim=1, keepdim=True) for x in inputs])
    weights = (_MAX_TOKEN_NORM * norms.median() / norms).nan_to_num_(1).clamp_(max=1)
    return weights.split([len(x) for x in inputs])


def _expert_of_each_row(entry: Entry, parameters: Sequence[Tensor]) -> Tensor:
    axis = 2 if entry.ref.transposed else 1
    stacked = [torch.arange(len(weight), device="cpu").repeat_interleave(weight.shape[axis]) for weight in parameters]
    return take_runs(torch.cat(stacked), entry.ref.order)


def _runs(rows: Tensor) -> list[range]:
    """Split sorted row indices into runs of consecutive ones."""
    starts = (rows.diff() != 1).nonzero()[:, 0] + 1
    return [range(int(run[0]), int(run[-1]) + 1) for run in rows.tensor_split(starts.cpu())]
