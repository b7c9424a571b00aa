"""Converts `generate`'s padded batch and its cache to the engine's prompts, and the results back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...batching.adapters import RowAdapters
from ...batching.packing import Batch, Inputs
from ...cache.layout import CacheLayout
from ...cache.state import CacheState
from ...engine.request import Drafter, Prompt, Request, SamplingParams, Sequence
from ...engine.runner import Runner
from ...engine.sampler import random_bits
from ...engine.shared import RequestHandle
from ...families.family import Family
from ...runtime.graph import draw_seed
from ...system import budget
from .. import compat
from ..patching import cache, multi_axis
from ..patching.conventions import may_switch_frequencies, pack_for
from ..patching.wrapper import find_media, text_arguments
from .encoder_inputs import EncoderInputs
from .media import Media
from .stock_loop import NeedsStockLoop


class Prompts:
    """The rows of one call of `generate`. The constructor checks the input, and changes nothing."""

    def __init__(
        self,
        model: Any,
        runner: Runner,
        family: Family,
        ids: torch.Tensor,
        inputs: dict[str, Any],
        config: Any,
        kv_cache: Any,
        max_length: int,
        adapters: RowAdapters,
    ) -> None:
        self.runner, self.ids, self.cache, self._adapters = runner, ids, kv_cache, adapters
        self._encoder = EncoderInputs(runner, family, len(ids), inputs, config) if family.stack.reads_encoder else None
        self._past = 0 if kv_cache is None else int(kv_cache.get_seq_length())
        _check_shapes(ids, inputs.get("attention_mask"), config, self._past)
        media, text_ids = None, ids
        if family.wrapper is not None and find_media(family.wrapper, inputs, ids[..., self._past :]):
            media = Media(model, runner, family, ids, inputs, kv_cache)
            text_ids, inputs = media.text_ids, media.text_inputs(inputs.get("attention_mask"))
        elif family.wrapper is not None:
            inputs = text_arguments(family.wrapper, inputs)
        batch = _batch(runner, family, text_ids, inputs, self._past)
        if may_switch_frequencies(family, batch, max_length - self._past):
            raise NeedsStockLoop("longrope's change of frequencies")
        table = batch.table[batch.table["slot"] >= batch.table["first"]]
        last = table[table["slot"] == ids.shape[1] - 1]
        shifts = last["position"] - last["slot"]
        if (table["position"] - table["slot"] != shifts[table["row"]]).any():
            raise NeedsStockLoop("position_ids that do not count up")
        runner.model.check_tables(table)
        self.padding: list[int] = last["first"].tolist()
        """The length of each row's left padding."""
        self._first_positions: list[int] = (shifts + last["first"]).tolist()
        self._media = [media.spans(row, padding) if media else () for row, padding in enumerate(self.padding)]
        if media is not None:
            runner.ranks.agree("input", repr([[(span.start, span.stop) for span in row] for row in self._media]))
        self.max_new_tokens = max(max_length - ids.shape[1], 1)

    def request(
        self, params: SamplingParams, lockstep: bool, new_drafter: Callable[[], Drafter | None] = lambda: None
    ) -> Request:
        """Make a sequence for each row. Their seeds follow from one number that torch's generator gives."""
        model, keep_cache = self.runner.model, self.cache is not None
        if params.return_logits:
            rows, vocabulary = len(self.ids), model.logits_size
            budget.require(8 * rows * vocabulary, self.runner.device, f"{rows:,} x {vocabulary:,} logits")
        layout = model.cache_layout if keep_cache else model.internal_cache_layout
        seed, sequences = draw_seed(self.runner.device) if params.temperature else 0, []
        for row, prompt in enumerate(self.for_engine(layout)):
            # The engine runs ahead of the criteria, which may yet stop a row in time. So reaching the model's last
            # position only ends the row, and `check_positions` raises later if its next token was wanted.
            available = model.position_limit - prompt.position_offset - len(prompt.token_ids) + 1
            is_cut = not params.return_logits and available < params.max_new_tokens
            row_params = replace(params, max_new_tokens=available) if is_cut else params
            sequences.append(Sequence(prompt, row_params, random_bits(seed, row), new_drafter()))
        return Request(
            sequences, layout, lockstep=lockstep or keep_cache, keep_cache=keep_cache, evict_windows=not keep_cache
        )

    def for_engine(self, layout: CacheLayout) -> list[Prompt]:
        """Return each row's prompt. Equal rows, such as beams, get the same object."""
        nothing = [None] * len(self.ids)
        encoder_inputs = nothing if self._encoder is None else self._encoder.encode(layout, self._adapters)
        pasts = self._read_cache(layout) if self._past else nothing
        distinct: dict[tuple[Any, ...], Prompt] = {}
        prompts = []
        for row, (tokens, padding) in enumerate(zip(self.ids.tolist(), self.padding, strict=True)):
            media, adapter, encoded = self._media[row], self._adapters[row], encoder_inputs[row]
            prompt = Prompt(
                tokens[padding:], self._first_positions[row], encoded, pasts[row], media=media, adapter=adapter
            )
            digests = tuple((span.start, span.digest) for span in media)
            key = (row,) if self._past else (encoded, digests, adapter, prompt.first_position, *prompt.token_ids)
            prompts.append(distinct.setdefault(key, prompt))
        return prompts

    def _read_cache(self, layout: CacheLayout) -> list[CacheState]:
        """Copy the caller's cache to pages."""
        dense, rows = cache.adopt(self.cache, self.runner.model), len(self.ids)
        view = self.runner.grow(dense, rows, self._past, layout.kv_shapes)
        recurrent = dense.recurrent.read(rows) if dense.recurrent else [None] * rows
        states = []
        for row, padding in enumerate(self.padding):
            slots = range(padding, self._past)
            states.append(CacheState(layout, len(slots), layout.paged.from_dense(view, row, slots), recurrent[row]))
        self.runner.synchronize()
        return states

    def check_positions(self, sequence: Sequence) -> None:
        """Raise if the sequence ended only because the model has no further position."""
        if sequence.finish_reason == "length" and sequence.num_generated < self.max_new_tokens:
            self.runner.model.check_token(sequence.tokens[-1], sequence.next_position - 1)

    def fill_cache(self, handle: RequestHandle, length: int, reordered: bool = False) -> None:
        """Bring the caller's cache, if there is one, up to `length` slots."""
        if self.cache is None:
            return
        states, layout = handle.cache_states(), handle.request.layout
        if self._encoder is not None:
            self._encoder.fill_cache(self.cache, handle.request)
        dense = cache.adopt(cache.own_part(self.cache), self.runner.model)
        start = 0 if reordered else self._past
        view = self.runner.grow(dense, len(states), length, layout.kv_shapes)
        for row, (state, padding) in enumerate(zip(states, self.padding, strict=True)):
            if padding > self._past:  # A later pass with a dense mask reads these slots, and 0 * NaN is NaN.
                view.clear(slice(row, row + 1), slice(self._past, padding))
            if slots := range(max(start, padding), length):
                layout.paged.to_dense(state.tables, view, row, padding, slots)
        dense.commit(view, length, [state.recurrent for state in states])
        self.runner.synchronize()

    def output(self, kind: str, **fields: Any) -> Any:
        """Return transformers' output object for this kind of model, and of search: "" or "Beam"."""
        model = "DecoderOnly" if self._encoder is None else "EncoderDecoder"
        return compat.model_output(f"Generate{kind}{model}Output", self.cache, **fields)


def _check_shapes(ids: torch.Tensor, mask: torch.Tensor | None, config: Any, past: int) -> None:
    if ids.dim() != 2 or not ids.numel():
        raise NeedsStockLoop(f"input_ids of shape {list(ids.shape)}")
    rows, length = ids.shape
    covered = compat.mask_length(mask, config)
    if past and (past >= length or covered != length):
        raise NeedsStockLoop("input_ids that do not begin with the cached tokens")
    if covered not in (None, length):
        raise ValueError(f"attention_mask has shape {[rows, covered]}, but input_ids has {[rows, length]}")


def _batch(runner: Runner, family: Family, ids: torch.Tensor, inputs: dict[str, Any], past: int) -> Batch:
    """Check and pack the tokens after the `past` cached ones."""
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
    if others := {name for name, value in inputs.items() if value is not None} - {"logits_to_keep", "use_cache"}:
        raise NeedsStockLoop(", ".join(sorted(others)))
    rows, length = ids.shape
    if positions is not None:
        positions = positions[..., past - length :]
    if multi_axis.has_axes(family, positions):
        if reason := multi_axis.fallback_reason(positions):
            raise NeedsStockLoop(reason)
        if multi_axis.axes_differ(positions).any():
            raise NeedsStockLoop("position_ids whose rotary axes differ, in a prompt with no image")
        positions = positions[-1]
    runner.check_ids(ids[:, past:])
    batch = pack_for(family, Inputs(rows, length - past, ids[:, past:], mask, positions, past=past), runner.device)
    if batch.dense is not None or (mask is not None and not mask[:, -1].all()):
        raise NeedsStockLoop("right padding or a mask with holes")
    return batch
