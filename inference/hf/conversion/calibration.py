"""Measures how large each input of each matrix is, so that quantizing can spend its precision on the large ones.

A copy of the stock model runs in fp32, with handles in place of its matrices. They read their weights a piece at a
time, so a streamed checkpoint stays in its files.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...config import Batches
from ...weights.entries import Entry
from ...weights.layout import Matrix
from ..patching.parameter import PackedParameter, Values
from ..patching.products import Operand
from . import layers, piecewise, twins
from .source import module_at, read_model

if TYPE_CHECKING:
    from .origin import Origin

_ROWS, _LENGTH = 8, 64
_ENOUGH = 256  # Tokens. A few words alone can give a worse result than no calibration.
_COMMON = 100  # The first so many ids are about equally likely.
_UNSEEN = 0.5  # Of the median square, added to each: a short text misses the inputs that are rarely large.


class _AtTheHead(Exception):
    """Nothing after the LM head's input is wanted."""


class Calibration:
    def __init__(self, origin: "Origin", batches: Batches | None) -> None:
        """With no `batches`, or very small ones, it also makes up its own."""
        self._origin, self._model = origin, origin.model
        self._squares: dict[Tensor, tuple[Tensor, int]] = {}
        """For each parameter, the sum of each input's squares, and the count of rows."""
        self._real: Tensor | None = None
        tables = [module.weight for module in self._model.modules() if isinstance(module, nn.Embedding)]
        entries = layers.linear_entries(self._model, 0)
        handles: dict[Tensor, Tensor] = {each: self._handle(each, entry) for each, entry in entries.items()}
        handles |= {each: each for each in tables if each not in handles}
        twin = twins.copy(self._model, handles, _in_fp32).eval()
        for module in twin.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda module, args, rows: rows.float())
        for index, inputs in enumerate(batches.inputs if batches else ()):
            try:
                self._run(twin, inputs)
            except MemoryError:
                raise
            except Exception as error:
                name = type(self._model).__name__
                raise ValueError(f"{name} does not take batch {index} of calibrate: {error!r}") from error
        if max((count for _, count in self._squares.values()), default=0) < _ENOUGH:
            self._run_our_own(twin)

    def input_sizes(self, model: Any, entries: Sequence[Entry]) -> dict[str, Tensor]:
        """For those entries of `model`, which may be one inside the calibrated one, that finite inputs reached."""
        sizes = {}
        for entry in (each for each in entries if each.is_matrix):
            found = self._squares.get(getattr(module_at(model, entry.ref.paths[0]), entry.ref.parameter))
            if found is not None and found[0].isfinite().all():
                squares = found[0] / found[1]
                sizes[entry.name] = (squares + squares.median() * _UNSEEN).sqrt().float()
        return sizes

    def _run_our_own(self, twin: Any) -> None:
        given = dict(self._squares)
        for inputs in _made_up(self._model):
            with suppress(Exception):  # Each model refuses an input in its own way.
                return self._run(twin, inputs)
            self._squares = dict(given)
        if given:
            return
        warnings.warn(
            f"{type(self._model).__name__} takes none of the inputs that we can make up, so it is quantized without "
            "calibration, and less accurately. Pass a few batches of its inputs as calibrate, or calibrate=False.",
            stacklevel=2,
        )

    def _run(self, twin: Any, inputs: dict[str, Any]) -> None:
        given = {name: _moved(value, self._model.device) for name, value in inputs.items()}
        mask = given.get("attention_mask")
        self._real = mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None
        with twins.running(twin.device), suppress(_AtTheHead):
            twin(**twins.without_cache(twin) | given)

    def _handle(self, weight: nn.Parameter, entry: Entry) -> PackedParameter:
        matrix, outputs = read_model(self._model, [entry], self._origin.read).matrices[entry.name], weight.shape[-2]
        outputs = weight.shape[-1] if entry.ref.transposed else outputs
        is_head = weight is getattr(self._model.get_output_embeddings(), "weight", None)
        note = partial(self._note, weight, is_head)
        starts = range(0, matrix.shape[0], outputs)
        parts = [_Measuring(matrix, range(start, start + outputs), weight, note) for start in starts]
        handle = PackedParameter(Values(lambda: weight.detach().float()), weight.shape, torch.float32, weight.device)
        handle.operand = Operand(parts, torch.float32, weight.dim() == 3, entry.ref.transposed)
        return handle

    def _note(self, weight: Tensor, is_head: bool, x: Tensor) -> None:
        """Each sequence's first token counts like any other. Its huge activations are what most needs protecting."""
        rows = x.reshape(-1, x.shape[-1])
        if self._real is not None and weight.dim() == 2 and len(rows) == self._real.numel():
            rows = rows[self._real.flatten()]
        squares, count = self._squares.get(weight, (0, 0))
        self._squares[weight] = rows.square().sum(0).double() + squares, count + len(rows)
        if is_head:
            raise _AtTheHead


class _Measuring:
    """Some rows of a stock matrix, with the interface of a `Projection`."""

    def __init__(self, matrix: Matrix, rows: range, weight: Tensor, note: Any) -> None:
        self._matrix, self._rows, self._weight, self._note = matrix, rows, weight, note
        self.inputs, self.outputs, self.device = matrix.shape[1], len(rows), weight.device

    def __call__(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, own_bias: bool = False) -> Tensor:
        self._note(x := x.float())
        return piecewise.linear(x, self._matrix.__getitem__, self._rows, bias)

    def gather(self, rows: Tensor) -> Tensor:
        return self._weight.detach()[rows].float()


def _made_up(model: Any) -> Iterator[dict[str, Tensor]]:
    ids = _tokens(model.config.get_text_config())
    for probe in twins.probes(model):
        if names := [name for name in probe if name.endswith("input_ids")]:
            yield probe | dict.fromkeys(names, ids if "input_ids" in probe else ids[:1])
        yield probe


def _tokens(config: Any) -> Tensor:
    """No tokenizer is at hand, but real text does little better than seeded ids with the frequencies of words.

    The special tokens matter: their activations are the largest. Half of the rows go without, as some callers' do.
    """
    vocabulary = getattr(config, "vocab_size", None) or 4
    length = max(min(_LENGTH, (getattr(config, "max_position_embeddings", None) or _LENGTH + 2) - 2), 2)
    uniform = torch.rand(_ROWS, length, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float64)
    ids = (_COMMON * (vocabulary / _COMMON + 1) ** uniform - _COMMON).long().clamp(max=vocabulary - 1)
    for place, names, in_bert in (0, ("cls", "bos"), 101), (-1, ("sep", "eos"), 102):
        known = [getattr(config, f"{name}_token_id", None) for name in names]
        token = next((each for each in known if isinstance(each, int)), in_bert)  # BERT's configs name neither.
        if 0 <= token < vocabulary:
            ids[::2, place] = token
    return ids


def _in_fp32(name: str, tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else None, copy=True)


def _moved(value: Any, device: torch.device) -> Any:
    """Lists and arrays of numbers become tensors, as a tokenizer would have made them."""
    if isinstance(value, list) or hasattr(value, "__array__"):
        value = value if isinstance(value, Tensor) else torch.atleast_2d(torch.as_tensor(value))
        return value.to(device, torch.float32 if value.is_floating_point() else None)
    return value
