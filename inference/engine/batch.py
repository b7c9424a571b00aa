"""`ScheduledBatch`: the tokens of one step, and running them through the model."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..batching.encoder_keys import EncoderKeys
from ..batching.features import Features
from ..batching.step import Integers
from ..cache.manager import CacheManager
from ..cache.recurrent import StateLinks
from ..ops.plan.sample_batch import PendingSamples, Sample, SampleSettings
from ..runtime.abi import TOKEN, Table
from .bucket import Bucket
from .request import Request, Sequence
from .runner import Runner
from .sampler import sample_settings

_UNSAMPLED = SampleSettings()
_PLACEHOLDER_ID = 0


class Decode(NamedTuple):
    """Runs a sequence's last token and its draft, and gives a sample or logits after each."""

    request: Request
    sequence: Sequence
    draft: list[int]


class Prefill(NamedTuple):
    """Runs a sequence's uncached tokens before `stop`, only to cache them."""

    request: Request
    sequence: Sequence
    stop: int


class ScheduledBatch:
    """Preparing and running it changes no sequence's tokens or cached length, so it can be dropped at any point.

    Its token table has the rows that need logits first, so that the end of the model runs on those alone. Recomputed
    decode tokens follow, and then prefill tokens."""

    def __init__(self, decodes: list[Decode], previous: "ScheduledBatch | None" = None) -> None:
        """A batch with a `previous` step is launched behind it, on tokens that the host has not seen yet."""
        self.decodes, self._previous = decodes, previous
        self.prefills: list[Prefill] = []
        self.samples: list[Sample] = []
        """After `wait`, one for each decode row."""
        self.logits: list[torch.Tensor] = []
        """Likewise, if any sequence has `return_logits`."""
        self.hidden_states: list[tuple[Sequence, int, torch.Tensor]] = []
        """After `run`, what `keep_hidden_states` asked for: a sequence, its first token's index, and the states."""
        self._kept_rows: list[tuple[Sequence, int, slice]] = []
        self._pending: PendingSamples | None = None

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)

    @property
    def requests(self) -> dict[Sequence, Request]:
        """The request of each sequence in the step."""
        return {sequence: request for request, sequence, _ in (*self.decodes, *self.prefills)}

    @property
    def num_prefill_tokens(self) -> int:
        return sum(prefill.stop - prefill.sequence.num_computed for prefill in self.prefills)

    def prepare(self, runner: Runner, cache_manager: CacheManager) -> None:
        """Read all that `run` needs from the sequences, which other threads may then end."""
        cache_rows = {sequence: row for row, sequence in enumerate(self.requests)}
        self._token_rows = token_rows = self._build_table(cache_rows)
        self._place_media(token_rows)
        self._settings = [row for decode in self.decodes for row in self._sample_settings(decode, runner)]
        self._needs_logits = any(decode.sequence.params.return_logits for decode in self.decodes)
        self._allocate(cache_manager, token_rows, runner.model.stack.is_recurrent)
        self._view = cache_manager.view([sequence.cache for sequence in cache_rows])
        self._adapters = [sequence.prompt.adapter for sequence in cache_rows]
        self._long_rope = next(iter(cache_rows)).long_rope
        inputs = [sequence.prompt.encoder_input for sequence in cache_rows if sequence.prompt.encoder_input]
        self._encoder = (EncoderKeys.of(inputs), self._table) if inputs else None

    def keep_hidden_states(self, part: Decode | Prefill, first_token: int = 0) -> None:
        """After `prepare`, ask for the last hidden states of a part's tokens, from the index `first_token` on."""
        sequence, rows = part.sequence, self._token_rows[part.sequence]
        if isinstance(part, Decode):
            start, rows = len(sequence.tokens) - (self._previous is None), rows[-1 - len(part.draft) :]
        else:
            start, rows = sequence.num_computed, rows[: part.stop - sequence.num_computed]
        if rows := rows[max(first_token - start, 0) :]:
            self._kept_rows.append((sequence, max(first_token, start), slice(rows[0], rows[-1] + 1)))

    def _build_table(self, cache_rows: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Fill the token table. Return each sequence's rows in it, in the order of its tokens."""
        records: list[tuple[int, ...]] = []
        token_rows: dict[Sequence, list[int]] = {}
        for _, sequence, draft in self.decodes:
            token_rows[sequence] = list(range(len(records), len(records) + 1 + len(draft)))
            first_slot = len(sequence.tokens) - (self._previous is None)
            for slot, token_id in enumerate([sequence.tokens[-1], *draft], first_slot):
                records.append(
                    (token_id, 0, sequence.prompt.position_offset + slot, cache_rows[sequence], slot, 0, slot + 1)
                )
        self._table, self._num_decode_tokens = np.array(records, TOKEN), len(records)
        if not self.prefills:
            return token_rows
        parts, count = [self._table], len(records)
        for _, sequence, stop in sorted(self.prefills, key=lambda prefill: not _recomputes_decodes(prefill.sequence)):
            parts.append(part := _chunk_table(sequence, cache_rows[sequence], stop))
            token_rows[sequence] = [*range(count, count + len(part)), *token_rows.get(sequence, ())]
            count += len(part)
            self._num_decode_tokens += len(part) * _recomputes_decodes(sequence)
        self._table = np.concatenate(parts, dtype=TOKEN)
        return token_rows

    def _place_media(self, token_rows: dict[Sequence, list[int]]) -> None:
        """Find the step's tokens that belong to images or sounds, and give them their features and key ranges."""
        table = self._table
        self._features: list[tuple[torch.Tensor, Features]] = []
        self._windowed_last: Integers | None = None
        for sequence, rows in token_rows.items():
            media = sequence.prompt.media
            if not media or sequence.num_computed >= media[-1].stop:
                continue
            first_slot = int(table["slot"][rows[0]])
            for span in media:
                start, stop = max(span.start, first_slot), min(span.stop, first_slot + len(rows))
                if start >= stop:
                    continue
                span_rows = np.array(rows[start - first_slot : stop - first_slot])
                table["id"][span_rows] = -1
                self._features.append(
                    (torch.from_numpy(span_rows), span.features[start - span.start : stop - span.start])
                )
                if span.bidirectional == "all":
                    table["last"][span_rows] = span.stop
                elif span.bidirectional == "windowed":
                    if self._windowed_last is None:
                        self._windowed_last = np.zeros(len(table), np.int64)
                    self._windowed_last[span_rows] = span.stop

    def _sample_settings(self, decode: Decode, runner: Runner) -> list[SampleSettings]:
        """Return the settings of a decode's rows. If its token mask raises, only its own request fails."""
        request, sequence, draft = decode
        lookaheads = [[_PLACEHOLDER_ID]] if self._previous else [draft[:count] for count in range(1 + len(draft))]
        if not sequence.params.return_logits:
            try:
                return [sample_settings(sequence, runner.model.logits_size, lookahead) for lookahead in lookaheads]
            except Exception as error:
                request.error = error
        return [_UNSAMPLED] * len(lookaheads)

    def _allocate(self, cache_manager: CacheManager, token_rows: dict[Sequence, list[int]], recurrent: bool) -> None:
        self._links = StateLinks(len(self._table)) if recurrent else None
        prefill_stops = {prefill.sequence: prefill.stop for prefill in self.prefills}
        for sequence, rows in token_rows.items():
            start = sequence.num_computed + (self._previous is not None)
            # A prefill is committed whole. A decode is committed token by token, as far as its draft is accepted.
            commit_lengths = range(prefill_stops.get(sequence, start + 1), start + len(rows) + 1)
            state_in, states_out = cache_manager.allocate(sequence.cache, start, commit_lengths)
            if self._links is not None:
                self._links.add_sequence(rows, state_in, {at - start: state for at, state in states_out.items()})

    def run(self, runner: Runner, between_layers: Callable[[], None] | None = None) -> None:
        """Run the step, or on a GPU queue it. `between_layers` may abandon a prefill by raising."""
        num_rows, sampler = len(self._settings), runner.sampler
        with runner.bucket(len(self._table)) as bucket:
            started = time.perf_counter()
            self._load(runner, bucket)
            if not self.prefills:
                bucket.decode(sampler)
            else:
                bucket.prefill(between_layers)
                self._finish_prefill(runner, bucket)
            self.hidden_states = [(seq, start, bucket.outputs[rows].clone()) for seq, start, rows in self._kept_rows]
            if not num_rows:
                return runner.synchronize()  # The pages may next be used on another stream.
            if self._needs_logits:
                self.logits = list(sampler.logits[:num_rows].clone())
            if runner.launches_ahead:
                self._pending = sampler.download()
                return
            self.samples = sampler.results()
            if not self.prefills:
                runner.draft_costs.record(num_rows, time.perf_counter() - started)

    def _finish_prefill(self, runner: Runner, bucket: Bucket) -> None:
        """Run the end of the model on the rows that need logits, or on all if a prompt's hidden states are kept. That
        happens about once for a request, so it has no recorded plan."""
        num_rows = len(self._settings)
        if finishes_all := any(rows.stop > num_rows for _, _, rows in self._kept_rows):
            runner.model.finish(bucket.arena)
        if not num_rows:
            return
        for step in bucket.arena.steps:
            step.narrow(num_rows)
        if finishes_all:
            runner.sampler.record(bucket.outputs, bucket.arena.step)
        else:
            bucket.finish(runner.sampler)

    def _load(self, runner: Runner, bucket: Bucket) -> None:
        runner.model.load(
            bucket.arena,
            self._table,
            self._view,
            sys.maxsize if self._long_rope else 0,
            decoded=self._num_decode_tokens,
            encoder=self._encoder,
            links=self._links,
            adapters=(self._adapters, self._table["row"]),
        )
        if self._windowed_last is not None:
            table = self._table.copy()
            table["last"] = np.maximum(table["last"], self._windowed_last)
            bucket.arena.own_windowed_step().load(table, self._view, decoded=self._num_decode_tokens)
        for rows, features in self._features:
            runner.model.load_features(bucket.arena, rows, features)
        if self._settings:
            runner.sampler.load(self._settings, self._needs_logits)
            runner.decode_steps += 1
        if self._previous is not None:
            assert self._previous._pending is not None
            # The ids must outlive the copies below, but the chain of earlier steps must not.
            self._input_ids, self._previous = self._previous._pending.token_ids.on_device, None
            bucket.arena.step.column("id").copy_(self._input_ids)
            runner.sampler.batch.set_last_tokens(self._input_ids)

    def wait(self) -> None:
        """Wait for a step that `run` only queued."""
        if self._pending is not None:
            self.samples = self._pending.wait()


def _recomputes_decodes(sequence: Sequence) -> bool:
    return sequence.num_computed >= sequence.prefill_length


def _chunk_table(sequence: Sequence, cache_row: int, stop: int) -> Table:
    start = sequence.num_computed
    table, slots = np.zeros(stop - start, TOKEN), np.arange(start, stop)
    table["id"], table["position"] = sequence.tokens[start:stop], slots + sequence.prompt.first_position
    table["row"], table["slot"], table["last"] = cache_row, slots, slots + 1
    for span in sequence.prompt.media:
        table["position"][max(span.stop - start, 0) :] += span.position_shift
    return table
