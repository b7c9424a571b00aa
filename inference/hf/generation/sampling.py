"""Greedy decoding and sampling, as a caller of `generate` sees them: one column of tokens after another.

The caller's streamer, criteria and processors run on its own thread. The engine runs ahead of the first two.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any

import torch

from ...engine.request import Drafter, SamplingParams
from ...engine.runner import DraftModel
from ...engine.sampler import NOT_FINITE
from ...engine.shared import RequestHandle, SharedEngine
from ...ops.plan.sample_batch import Sample
from .params import StopRules, split_processors
from .processors import sample_scores
from .prompts import Prompts
from .trace import Trace


def sample(
    engine: SharedEngine,
    prompts: Prompts,
    processors: Any,
    stop: StopRules,
    config: Any,
    streamer: Any,
    new_drafter: Callable[[], Drafter | None],
    assistant: DraftModel | None,
    trace: Trace | None = None,
) -> Any:
    call = _Sampling(prompts, processors, stop, config, streamer)
    watched = call.params.return_logits or streamer is not None or bool(stop.criteria)
    # Ranks must take the same steps, though only one may have a streamer.
    request = prompts.request(call.params, watched or prompts.runner.ranks.size > 1, new_drafter)
    for sequence in request.sequences:
        sequence.draft_model = assistant
    if streamer is not None:
        streamer.put(prompts.ids.cpu())
    with engine.submit(request) as handle:
        sequences = call.follow(handle) if watched else call.wait_for_all(handle)
        prompts.fill_cache(handle, sequences.shape[1] - 1)
    if trace is not None:
        trace.record(request)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    return prompts.output("", sequences=sequences, scores=call.scores, logits=call.logits)


class _Sampling:
    """One call's settings, and its results so far."""

    def __init__(self, prompts: Prompts, processors: Any, stop: StopRules, config: Any, streamer: Any) -> None:
        self._prompts, self._stop, self._streamer = prompts, stop, streamer
        self._padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._joined = prompts.ids.long()
        self._new_columns: list[list[int]] = []

        params = SamplingParams(
            prompts.max_new_tokens, temperature=float(bool(config.do_sample)), stop_token_ids=stop.token_ids
        )
        rows, prompt_length = prompts.ids.shape
        self.params, self._processors = split_processors(
            processors,
            params,
            prompt_length,
            prompts.padding,
            prompts.runner.model.logits_size,
            keep_in_torch=self.scores is not None,
        )
        # A cache that the caller gets must end where the tokens do, so the engine must not run ahead of a criterion.
        # And finished rows must go on with padding, as in transformers' loop.
        paces_cache = prompts.cache is not None and bool(stop.criteria or (rows > 1 and stop.token_ids))
        if self.params.return_logits or paces_cache or self.scores is not None or self.logits is not None:
            self.params = replace(self.params, return_logits=True, ignore_eos=True)

    def wait_for_all(self, handle: RequestHandle) -> torch.Tensor:
        """Sleep until every row has finished. Return the prompts and their padded continuations."""
        handle.wait_until_finished()
        for sequence in handle.request.sequences:
            self._prompts.check_positions(sequence)
        rows = [sequence.tokens[sequence.prompt_length :] for sequence in handle.request.sequences]
        self._new_columns = [list(column) for column in zip_longest(*rows, fillvalue=self._padding)]
        return self._ids()

    def follow(self, handle: RequestHandle) -> torch.Tensor:
        """Show each column to the streamer and the criteria. Return the prompts and their padded continuations."""
        sequences, stop = handle.request.sequences, self._stop
        done = [False] * len(sequences)
        columns = self._processed_columns(handle) if self.params.return_logits else _native_columns(handle)
        for index in range(self._prompts.max_new_tokens):
            column = []
            for sequence, token, is_done in zip(sequences, next(columns), done, strict=True):
                if is_done and stop.token_ids:  # Without a stop token, transformers lets stopped rows run on.
                    token = self._padding
                elif token is None:
                    self._prompts.check_positions(sequence)
                elif token < 0 and not is_done:
                    raise FloatingPointError(NOT_FINITE)
                column.append(self._padding if token is None else token)
            self._new_columns.append(column)
            if self._streamer is not None:
                self._streamer.put(torch.tensor(column, device="cpu"))
            stopped = stop.criteria(self._ids(), self.scores).tolist() if stop.criteria else done
            done = [
                before or now or token in stop.token_ids
                for before, now, token in zip(done, stopped, column, strict=True)
            ]
            if all(done) or index + 1 == self._prompts.max_new_tokens:
                break
            if self.params.return_logits:
                handle.append({sequence: Sample(token) for sequence, token in zip(sequences, column, strict=True)})
            elif stop.token_ids and (running := [seq for seq in compress(sequences, done) if not seq.finish_reason]):
                handle.abort(running)
        return self._ids()

    def _processed_columns(self, handle: RequestHandle) -> Iterator[list[int | None]]:
        """Yield the tokens that are sampled after the torch processors have run. The caller appends them."""
        while True:
            logits = handle.next_logits().to(self._joined.device)
            scores = self._processors(self._ids(), logits)
            self.logits = None if self.logits is None else (*self.logits, logits)
            self.scores = None if self.scores is None else (*self.scores, scores)
            samples = sample_scores(self._prompts.runner.sampler, scores, handle.request.sequences)
            yield [sample.token_id for sample in samples]

    def _ids(self) -> torch.Tensor:
        """Return the prompts and the tokens so far."""
        if self._new_columns:
            new = torch.tensor(self._new_columns, device=self._joined.device).T
            self._joined, self._new_columns = torch.cat([self._joined, new], 1), []
        return self._joined


def _native_columns(handle: RequestHandle) -> Iterator[list[int | None]]:
    """Yield each row's next token, or None for a row that has ended."""
    sequences = handle.request.sequences
    queues: list[deque[int]] = [deque() for _ in sequences]
    ended = [False] * len(sequences)
    while True:
        while not all(queue or ended[row] or sequences[row].aborted for row, queue in enumerate(queues)):
            for output in handle.next_outputs():
                queues[output.sequence_index].append(output.token_id)
                ended[output.sequence_index] = output.finish_reason is not None
        yield [queue.popleft() if queue else None for queue in queues]
