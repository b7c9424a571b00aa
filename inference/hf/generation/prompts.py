"""Between `generate`'s padded batch and cache, and the scheduler's sequences and pages."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...batching.packing import Batch, Inputs
from ...cache import paged as pages
from ...engine.runner import Runner
from ...engine.sequence import Drafter, Request, Rules, Sequence
from ...families.family import Family
from ...ops.plan.sample import random_bits
from ...runtime.graph import draw_seed
from .. import compat
from ..patching import cache
from ..patching.conventions import may_switch_frequencies, pack_for
from .rules import NeedsStockLoop
from .sources import Sources


class Prompts:
    """Making one checks the input, and changes nothing."""

    def __init__(
        self,
        runner: Runner,
        family: Family,
        ids: torch.Tensor,
        inputs: dict[str, Any],
        config: Any,
        kv_cache: Any,
        max_length: int,
    ) -> None:
        self.runner, self.ids, self.cache = runner, ids, kv_cache
        self._sources = Sources(runner, family, len(ids), inputs, config) if family.stack.reads_encoder else None
        self._past = 0 if kv_cache is None else kv_cache.get_seq_length()
        batch = _batch(runner, family, ids, inputs, config, self._past)
        if may_switch_frequencies(family, batch, max_length - self._past):
            raise NeedsStockLoop("longrope's change of frequencies")
        table = batch.table[batch.table["slot"] >= batch.table["first"]]
        last = table[table["slot"] == ids.shape[1] - 1]
        shifts = last["position"] - last["slot"]
        if (table["position"] - table["slot"] != shifts[table["row"]]).any():
            raise NeedsStockLoop("position_ids that do not count up")
        runner.model.check_tables(table)
        self._padding: list[int] = last["first"].tolist()
        self._first_positions: list[int] = (shifts + last["first"]).tolist()
        self.new_tokens = max(max_length - ids.shape[1], 1)

    def request(self, rules: Rules, together: bool, drafter: Callable[[], Drafter | None] = lambda: None) -> Request:
        """A sequence for each row. Their random numbers follow from one that torch's generator gives."""
        runner, layout = self.runner, self.runner.layout(seen=self.cache is not None)
        seed = draw_seed(runner.device) if rules.sampling.temperature else 0
        sequences = [
            Sequence(tokens[padding:], rules, random_bits(seed, row), self._first_positions[row], drafter())
            for row, (tokens, padding) in enumerate(zip(self.ids.tolist(), self._padding, strict=True))
        ]
        if self._sources is not None:
            self._sources.attach(sequences, layout)
        for sequence in sequences:
            end = sequence.first_position + len(sequence.tokens)
            sequence.long_rope = runner.model.is_long(end)
            # Other callers' steps run it ahead of its criteria, which may yet stop it in time. See `check_whole`.
            if not rules.from_logits and (room := runner.model.position_limit - end + 1) < rules.new_tokens:
                sequence.rules = replace(rules, new_tokens=room)
        if self._past:
            view = runner.grow(cache.adopt(self.cache, len(runner.model.blocks)), len(sequences), self._past)
            for row, (sequence, padding) in enumerate(zip(sequences, self._padding, strict=True)):
                if slots := range(padding, self._past):
                    sequence.pages, sequence.cached = pages.from_dense(layout, view, row, slots), len(slots)
            runner.synchronize()
        return Request(sequences, layout, together or self.cache is not None, keeps_pages=self.cache is not None)

    def check_whole(self, sequence: Sequence) -> None:
        """Raises if it ended only because the model has no further position."""
        if sequence.made < self.new_tokens and sequence.tokens[-1] not in sequence.rules.ends:
            self.runner.model.check_token(sequence.tokens[-1], sequence.first_position + len(sequence.tokens) - 1)

    def fill_cache(self, request: Request, length: int, reordered: bool = False) -> None:
        """Brings the caller's cache, if there is one, up to `length` slots."""
        if self.cache is None:
            return
        if self._sources is not None:
            self._sources.fill_cache(self.cache, request.sequences)
        buffers = cache.adopt(cache.own_part(self.cache), len(self.runner.model.blocks))
        start = 0 if reordered else self._past
        view = self.runner.grow(buffers, len(request.sequences), length)
        for row, (sequence, padding) in enumerate(zip(request.sequences, self._padding, strict=True)):
            if padding > self._past:  # A later pass with a dense mask reads these slots, and 0 * NaN is NaN.
                view.clear(slice(row, row + 1), slice(self._past, padding))
            if slots := range(max(start, padding), length):
                pages.to_dense(sequence.pages, view, row, padding, slots)
        buffers.commit(view, length)
        self.runner.synchronize()

    def output(self, kind: str, **fields: Any) -> Any:
        """transformers' output class for this kind of model, and of search: "" or "Beam"."""
        model = "DecoderOnly" if self._sources is None else "EncoderDecoder"
        return compat.model_output(f"Generate{kind}{model}Output", self.cache, **fields)


def _batch(runner: Runner, family: Family, ids: torch.Tensor, inputs: dict[str, Any], config: Any, past: int) -> Batch:
    """The tokens after the `past` cached ones."""
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
    if others := {name for name, value in inputs.items() if value is not None} - {"logits_to_keep", "use_cache"}:
        raise NeedsStockLoop(", ".join(sorted(others)))
    if ids.dim() != 2 or not ids.numel():
        raise NeedsStockLoop(f"input_ids of shape {list(ids.shape)}")
    rows, length = ids.shape
    covered = compat.mask_length(mask, config)
    if past and (past >= length or covered != length):
        raise NeedsStockLoop("input_ids that do not begin with the cached tokens")
    if covered not in (None, length):
        raise ValueError(f"attention_mask has shape {[rows, covered]}, but input_ids has {[rows, length]}")
    if positions is not None:
        positions = positions[..., past - length :]
    runner.check_ids(ids[:, past:])
    batch = pack_for(family, Inputs(rows, length - past, ids[:, past:], mask, positions, past=past), runner.device)
    if batch.dense is not None or (mask is not None and not mask[:, -1].all()):
        raise NeedsStockLoop("right padding or a mask with holes")
    return batch
