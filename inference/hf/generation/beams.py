"""Beam search by transformers' rules. Beams share the cache of the tokens that they have in common."""

from typing import Any, NamedTuple

import torch

from ...engine.request import SamplingParams
from ...engine.sampler import NOT_FINITE
from ...engine.shared import SharedEngine
from ...ops.plan.sample_batch import Sample
from ...runtime.graph import between_captures
from .. import compat
from .params import StopRules
from .processors import TorchProcessors
from .prompts import Prompts
from .trace import Trace

_RULED_OUT = -1e9  # transformers adds this to a score. It shows in the results of a search that finds too few.
_RUN_LENGTH = 128


class _Hypothesis(NamedTuple):
    """A linked list of tokens, from the last one back."""

    before: "_Hypothesis | None"
    token: int
    beam: int
    """The row whose logits it came from."""


class _Search:
    """The scores are `[prompts, beams]`, and the lists of paths are flat."""

    def __init__(self, rows: int, new_tokens: int, config: Any) -> None:
        self._config, self._new_tokens, self.beams = config, new_tokens, config.num_beams
        ends = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
        self.width = self.beams * max(2, 1 + ends)
        """So many candidates are kept that enough go on, even if every beam offers every end token."""
        self.finished_scores = torch.full(
            (rows // self.beams, self.beams), _RULED_OUT, dtype=torch.float32, device="cpu"
        )
        self.scores = self.finished_scores.clone()
        self.scores[:, 0] = 0  # The beams begin alike, so only one may branch.
        self.paths: list[_Hypothesis | None] = [None] * rows
        self.finished: list[_Hypothesis | None] = [None] * rows
        self._is_finished = torch.zeros_like(self.scores, dtype=torch.bool)
        self._can_improve = torch.ones_like(self._is_finished[:, :1])

    def candidates(self, log_probs: torch.Tensor) -> tuple[torch.Tensor, list[_Hypothesis]]:
        """Return the best `width` continuations of each prompt's beams, or a sample of them."""
        totals = (log_probs + self.scores.view(-1, 1).to(log_probs.device)).view(len(self.scores), -1)
        if self._config.do_sample:
            with between_captures(totals.device):
                chosen = torch.multinomial(totals.softmax(-1), self.width)
            if compat.sorts_sampled_beams():
                chosen = chosen.gather(1, totals.gather(1, chosen).argsort(descending=True))
            scores = totals.gather(1, chosen)
        else:
            scores, chosen = fast_topk(totals, self.width)
        paths = []
        for place, index in enumerate(chosen.flatten().tolist()):
            beam, token = divmod(index, log_probs.shape[1])
            beam += place // self.width * self.beams
            paths.append(_Hypothesis(self.paths[beam], token, beam))
        return scores.cpu(), paths

    def advance(self, scores: torch.Tensor, paths: list[_Hypothesis], stops: torch.Tensor, length: int) -> bool:
        """Sort candidates of `length` new tokens into running and finished ones. Return whether to go on."""
        penalty, early = self._config.length_penalty, self._config.early_stopping
        self.scores, running = (scores + stops * _RULED_OUT).topk(self.beams)
        self.paths = _chosen(paths, self.width, running)

        ends = stops.clone()
        ends[:, self.beams :] = False
        full = self._is_finished.all(1, keepdim=True) & (early is True)
        final = scores / length**penalty + full * _RULED_OUT + ~self._can_improve * _RULED_OUT + ~ends * _RULED_OUT
        self.finished_scores, best = torch.cat([self.finished_scores, final], 1).topk(self.beams)
        self._is_finished = torch.cat([self._is_finished, ends], 1).gather(1, best)
        pool: list[_Hypothesis | None] = []
        for prompt in range(len(scores)):
            pool += self.finished[prompt * self.beams : (prompt + 1) * self.beams]
            pool += paths[prompt * self.width : (prompt + 1) * self.width]
        self.finished = _chosen(pool, self.beams + self.width, best)

        best_length = self._new_tokens if early == "never" and penalty > 0 else length
        worst = torch.where(self._is_finished, self.finished_scores.amin(1, keepdim=True), _RULED_OUT)
        self._can_improve &= (self.scores[:, :1] / best_length**penalty > worst).any(1, keepdim=True)
        return bool(self._can_improve.any() and not (early is True and self._is_finished.all()) and not stops.all())


def fast_topk(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `values.topk(count)`. On the CPU it looks only in the runs of values that have the largest maxima."""
    rows, size = values.shape
    if not values.is_cpu or size < 4 * _RUN_LENGTH * count:
        return values.topk(count)
    runs = values.unfold(1, _RUN_LENGTH, _RUN_LENGTH).amax(2).topk(count + 1, sorted=False).indices
    inside = (runs[:, :, None] * _RUN_LENGTH + torch.arange(_RUN_LENGTH, device="cpu")).flatten(1)
    places = torch.cat([inside, torch.arange(size - size % _RUN_LENGTH, size, device="cpu").expand(rows, -1)], 1)
    best, among = values.gather(1, places).topk(count + 1)
    if not (best[:, :-1] > best[:, 1:]).all():  # Ties must fall as they do for transformers.
        return values.topk(count)
    return best[:, :-1], places.gather(1, among[:, :-1])


def _chosen(paths: list[Any], width: int, places: torch.Tensor) -> list[Any]:
    return [paths[prompt * width + place] for prompt, row in enumerate(places.tolist()) for place in row]


def _steps(path: _Hypothesis | None) -> list[_Hypothesis]:
    steps = []
    while path is not None:
        steps.append(path)
        path = path.before
    return steps[::-1]


def _extended(ids: torch.Tensor, paths: list[Any]) -> torch.Tensor:
    beams, tokens = torch.tensor([(path.beam, path.token) for path in paths], device=ids.device).T
    return torch.cat([ids[beams], tokens[:, None]], 1)


def beam_search(
    engine: SharedEngine, prompts: Prompts, processors: Any, stop: StopRules, config: Any, trace: Trace | None = None
) -> Any:
    ids, search = prompts.ids.long(), _Search(len(prompts.ids), config.max_length - prompts.ids.shape[1], config)
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    process = TorchProcessors(processors)
    request = prompts.request(SamplingParams(prompts.max_new_tokens, return_logits=True), lockstep=True)
    first_beams: list[_Hypothesis] = []
    with engine.submit(request) as handle:
        for length in range(1, prompts.max_new_tokens + 1):
            logits = handle.next_logits().to(ids.device)
            log_probs = process(ids, logits.log_softmax(-1))
            all_scores = None if all_scores is None else (*all_scores, log_probs)
            all_logits = None if all_logits is None else (*all_logits, logits)
            scores, paths = search.candidates(log_probs)
            if scores.isnan().any():
                raise FloatingPointError(NOT_FINITE)
            last = length == prompts.max_new_tokens
            stops = torch.tensor([last or path.token in stop.token_ids for path in paths], device="cpu")
            if stop.criteria:
                stops |= stop.criteria(_extended(ids, paths), all_scores).cpu()
            goes_on = search.advance(scores, paths, stops.view_as(scores), length)
            running: list[Any] = search.paths
            handle.reorder([path.beam for path in running])
            if not goes_on:
                break
            ids = _extended(ids, running)
            first_beams.append(running[0])
            handle.append({seq: Sample(path.token) for seq, path in zip(request.sequences, running, strict=True)})
        prompts.fill_cache(handle, ids.shape[1], reordered=True)

    if trace is not None:
        trace.record(request, search.beams, lambda length: [step.token for step in _steps(first_beams[length - 1])])
    sequences, beam_indices = _results(search, prompts.ids.long(), config)
    if not config.return_dict_in_generate:
        return sequences
    finished_scores = search.finished_scores[:, : config.num_return_sequences].flatten().to(ids.device)
    fields = {"sequences": sequences, "sequences_scores": finished_scores if config.output_scores else None}
    fields |= {"scores": all_scores, "logits": all_logits, "beam_indices": beam_indices}
    return prompts.output("Beam", **fields)


def _results(search: _Search, ids: torch.Tensor, config: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the best sequences, padded, and the beam of each of their new tokens."""
    ends, padding = config._eos_token_tensor, config._pad_token_tensor
    filler = -1 if ends is None else int(padding or ends[0])  # Even a padding token of 0 gives way to the end token.
    rows = [row for row in range(len(ids)) if row % search.beams < config.num_return_sequences]
    paths = [_steps(search.finished[row]) for row in rows]
    longest = max(map(len, paths))
    padded = [[(step.token, step.beam) for step in path] + [(filler, -1)] * (longest - len(path)) for path in paths]
    tokens, beams = torch.tensor(padded, dtype=torch.int64, device=ids.device).view(len(rows), longest, 2).unbind(2)
    return torch.cat([ids[rows], tokens], 1), beams.int()
