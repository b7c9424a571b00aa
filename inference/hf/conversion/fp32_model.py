"""A copy of the stock model that computes in fp32, for calibration and for the self-check.

Its matrices are handles that widen a few rows at a time. So no fp32 copy of a matrix is held, and a streamed
checkpoint stays in its files.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels

from ...ops.plan.linear import Gemm, LinearOp, torch_linear
from ...ops.plan.projection import Projection
from ...runtime.target import Target
from ...weights.entries import Entry
from ...weights.formats import BLOCK, FP32, pad_inputs
from ...weights.layout import row_chunks
from ...weights.packed import PackedWeight
from ...weights.precision import Precision
from ...weights.source import Stacked
from .. import traits
from ..patching.parameter import PackedParameter, Values
from ..patching.products import Operand, Rows
from . import clone_model, layers
from .casting import Casting
from .handles import PackedPart, make_handles
from .source import module_at, read_model

if TYPE_CHECKING:
    from .origin import Origin

_FP32 = torch.float32


@dataclass(frozen=True)
class Noise:
    """Random errors that imitate rounding. Each level is relative to the root mean square of 64 neighbouring values."""

    inputs: float
    """The level of the noise added to the input of every matrix product."""
    outputs: float
    """The level of the noise added to the output of every matrix product."""
    generator: torch.Generator

    def add(self, x: Tensor, level: float) -> Tensor:
        blocks = pad_inputs(x).unflatten(-1, (-1, BLOCK))
        errors = torch.randn(blocks.shape, generator=self.generator, dtype=_FP32, device="cpu").to(x.device)
        errors *= blocks.square().mean(-1, keepdim=True).sqrt() * level
        return x + errors.flatten(-2)[..., : x.shape[-1]]


@dataclass
class Hooks:
    """Callbacks for each matrix product. They do not refer to the model, so that no cycle keeps the weights alive."""

    observer: Callable[[Tensor, Tensor], None] | None = None
    """Called with the original parameter and the input."""
    product: Callable[[Tensor, int, Tensor, Tensor | None], Tensor | None] | None = None
    """Called with the original parameter, the expert's index, the input and the bias. It may return the result."""
    noise: Noise | None = None
    advance: Callable[[int], object] | None = None
    """Called with the count of weights, for the progress bar."""


class Fp32Model:
    def __init__(self, origin: "Origin", packed: Sequence[PackedPart] = ()) -> None:
        """Copy the origin's model. The weights of the `packed` parts are dequantized, and the copy is then on their
        device. All other weights are those of the origin's model."""
        self._origin, model, packed = origin, origin.model, packed or origin.packed_parts()
        self.device, self.hooks = packed[0].target.device if packed else traits.device(model), Hooks()
        shared = {weight: values for part in packed for weight, values in self._dequantized(part)}
        for weight, entry in (layers.table_entries(model, 0) | layers.linear_entries(model, 0)).items():
            if weight not in shared:
                shared[weight] = self._stock_handle(weight, entry)
        self.originals = {handle: weight for weight, handle in shared.items() if isinstance(handle, PackedParameter)}
        """For each handle in the copy, the parameter of the origin's model that it stands for."""

        # Gemma rounds its embedding scale to the dtype of the table.
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
        scales = (buffer for table in tables for buffer in table.buffers() if buffer.is_floating_point())
        shared |= {scale: _widen(scale.to(origin.dtype), self.device) for scale in scales}
        precision = packed[0].store.precision if packed else Precision(FP32, origin.dtype)
        casting = Casting(model, origin.dtype, precision, self.device)

        def widen(name: str, tensor: Tensor) -> Tensor:
            return _widen(casting.copy(name, tensor) if isinstance(tensor, nn.Parameter) else tensor, self.device)

        self.module = clone_model.copy(model, shared, widen).eval()
        _use_torch_kernels(self.module)
        paths = {module: path for path, module in model.named_modules()}
        for part in packed:
            for entry in (entry for entry in part.entries if entry.ref.convolution):
                layer = self.module.get_submodule(paths[module_at(part.model, entry.ref.paths[0])])
                columns = part.store.matrices[entry.name].parts.get("columns")
                layer.register_forward_pre_hook(partial(_add_channel_noise, self.hooks, columns))

    @contextmanager
    def running(self, label: str) -> Iterator[None]:
        """Wrap one forward pass of `module` in this. While a checkpoint loads, it shows a progress bar."""
        total = sum(handle.numel() for handle in self.originals)
        with self._origin.progress_bar(label, total) as self.hooks.advance, self.quietly():
            yield

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Like `running`, but with no progress bar."""
        with clone_model.running(self.device), _without_slow_path_advice():
            yield

    def _dequantized(self, part: PackedPart) -> Iterator[tuple[Tensor, Tensor]]:
        store = replace(part.store, precision=replace(part.store.precision, widened=True))
        for weight, handle in make_handles(part.model, part.entries, store, part.target, _WideningOp).items():
            if handle.operand is None:
                yield weight, nn.Parameter(handle.unpack(), requires_grad=False)
            else:
                matrices = enumerate(map(_from_packed, handle.operand.matrices))
                experts = [_HookedRows(rows, weight, index, self.hooks) for index, rows in matrices]
                handle.operand = handle.operand._replace(matrices=experts)
                yield weight, handle

    def _stock_handle(self, weight: Tensor, entry: Entry) -> PackedParameter:
        # The closures below must not refer to `self`, or a cycle would keep the weights alive.
        read, release, device = self._origin.read, self._origin.release_pages, self.device
        transposed = entry.ref.transposed
        matrix = read_model(self._origin.model, [entry], read).matrices[entry.name]
        outputs = weight.shape[-1 if transposed else -2]

        def look_up(rows: Tensor) -> Tensor:
            values = _widen(read(weight.detach()[rows.to(weight.device)]), device)
            release()
            return values

        experts = []
        for index, start in enumerate(range(0, matrix.shape[0], outputs)):
            expert = Stacked([(matrix, range(start, start + outputs))])
            rows = _FloatingRows(expert.__getitem__, look_up, *expert.shape, device)
            experts.append(_HookedRows(rows, weight, index, self.hooks))
        handle = PackedParameter(Values(lambda: _widen(read(weight.detach()), device)), weight.shape, _FP32, device)
        handle.operand = Operand(experts, _FP32, weight.dim() == 3, transposed)
        return handle


@contextmanager
def _without_slow_path_advice() -> Iterator[None]:
    """transformers says once that its torch convolution is slow, which would seem to be about the converted model."""
    logger = hub_kernels.logger
    logger.warning_once = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(logger).pop("warning_once", None)


def _add_channel_noise(hooks: Hooks, scales: Tensor | None, layer: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    """Imitate the rounding of a packed convolution's input. A weight norm, which is called with none, is left out."""
    if hooks.noise is None or not args:
        return None
    x = args[0].movedim(1, -1)
    factors = 1 if scales is None else scales[: x.shape[-1]]
    return (hooks.noise.add(x * factors, hooks.noise.inputs) / factors).movedim(-1, 1)


def _use_torch_kernels(model: nn.Module) -> None:
    """Replace FlashAttention and other libraries' expert kernels by eager code: they take neither fp32 nor handles."""
    for config in (module.config for module in model.modules() if isinstance(module, PreTrainedModel)):
        if "flash" in str(config._attn_implementation):
            config._attn_implementation_internal = "eager"
        if getattr(config, "_experts_implementation", None) in ("deepgemm", "sonicmoe"):
            config._experts_implementation_internal = "eager"


def _widen(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, _FP32 if tensor.is_floating_point() else None, copy=True)


class _HookedRows:
    """Runs the `hooks` around each product with `rows`, which belong to the parameter `weight`."""

    def __init__(self, rows: Rows, weight: Tensor, expert: int, hooks: Hooks) -> None:
        self._rows, self._weight, self._expert, self._hooks = rows, weight, expert, hooks
        self.inputs, self.outputs, self.device = rows.inputs, rows.outputs, rows.device

    def __call__(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, packed_bias: bool = False) -> Tensor:
        rows, hooks, x = self._rows, self._hooks, x.float()
        if hooks.advance is not None:
            hooks.advance(self.inputs * self.outputs)
        if hooks.observer is not None:
            hooks.observer(self._weight, x)
        if hooks.product is not None and (result := hooks.product(self._weight, self._expert, x, bias)) is not None:
            return result
        if (noise := hooks.noise) is None:
            return rows(x, _FP32, bias)
        # The kernels round a calibrated matrix's input after they have multiplied it by its column scales.
        scales = rows.weight.parts.get("columns", 1) if isinstance(rows, Projection) else 1
        return noise.add(rows(noise.add(x * scales, noise.inputs) / scales, _FP32, bias), noise.outputs)

    def gather(self, rows: Tensor) -> Tensor:
        return self._rows.gather(rows)


@dataclass
class _FloatingRows:
    """A matrix that is not quantized, with the interface of a `Projection`."""

    read: Callable[[slice], Tensor]
    look_up: Callable[[Tensor], Tensor]
    outputs: int
    inputs: int
    device: torch.device

    def __call__(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, packed_bias: bool = False) -> Tensor:
        result = _chunked_product(x, lambda rows: self.read(rows).to(self.device, _FP32).contiguous(), self.outputs)
        return result if bias is None else result.add_(bias)

    def gather(self, rows: Tensor) -> Tensor:
        return self.look_up(rows)


def _from_packed(projection: Any) -> Rows:
    """Return a packed matrix as `Rows`. Floating-point weights are multiplied as a checkpoint's are, so that a packed
    folder calibrates to the same bits."""
    if projection.weight.format.quantized:
        return projection

    def read(rows: slice) -> Tensor:
        return projection.gather(torch.arange(rows.start, rows.stop, device=projection.device))

    return _FloatingRows(read, projection.gather, projection.outputs, projection.inputs, projection.device)


class _WideningOp(LinearOp):
    """Multiplies by a packed matrix in torch, without rounding the activations."""

    def __init__(self, target: Target) -> None:
        super().__init__(replace(target, flags=target.flags.without_kernels()))

    def prepare(self, weight: PackedWeight) -> Gemm:
        def times_codes(x: Tensor) -> Tensor:
            return _chunked_product(x, lambda rows: weight.widened(rows, x.shape[1], _FP32), weight.layout.stored_rows)

        def product(rows: int, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
            result = weight.format.multiply(x.view(rows, weight.inputs), weight.parts, times_codes)
            out.view(rows, weight.outputs).copy_((result if bias is None else result + bias)[:, : weight.outputs])

        return product


def _chunked_product(x: Tensor, widen: Callable[[slice], Tensor], outputs: int) -> Tensor:
    """Multiply `x` by a matrix whose rows `widen` returns in fp32."""
    # Allocated first: if a small result were kept after each chunk, glibc could not reuse the chunks' memory.
    result = x.new_empty(*x.shape[:-1], outputs)
    for rows in row_chunks(outputs, x.shape[-1], x.device, threads=4):
        result[..., rows] = torch_linear(x, widen(rows))
    return result
