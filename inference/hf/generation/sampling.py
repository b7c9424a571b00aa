"""Greedy decoding and sampling, as a caller of `generate` sees them: a column of tokens at a time.

The caller's streamer, criteria and processors run on its own thread. Only processors make the scheduler wait for them.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...engine.callers import Callers
from ...engine.sequence import NOT_FINITE, Drafter, Request, Rules
from ...system import budget
from .prompts import Prompts
from .rules import Choice, Stop

Wait = Callable[[Callable[[], bool]], None]


def sample(
    callers: Callers,
    prompts: Prompts,
    processors: Any,
    stop: Stop,
    config: Any,
    streamer: Any,
    drafter: Callable[[], Drafter | None],
) -> Any:
    choice, (rows, start) = Choice(processors, config), prompts.ids.shape
    padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    # Finished rows go on with padding where the caller sees their logits or their cache, as in transformers' loop.
    from_logits = choice.needs_logits or (prompts.cache is not None and rows > 1 and bool(stop.tokens))
    ends = frozenset() if from_logits else stop.tokens
    rules = Rules(prompts.new_tokens, choice.sampling, choice.banned_until - start, ends, from_logits)
    watched = from_logits or streamer is not None or bool(stop.others)
    if from_logits:
        check_logits(prompts)
    # Ranks must take the same steps, though only one may have a streamer.
    request = prompts.request(rules, watched or prompts.runner.ranks.size > 1, drafter)
    if streamer is not None:
        streamer.put(prompts.ids.cpu())
    with callers.running(request) as wait:
        if watched:
            sequences = _follow(request, wait, prompts, choice, stop, padding, streamer)
        else:
            wait(lambda: request.done)
            for sequence in request.sequences:
                prompts.check_whole(sequence)
            most = max(each.made for each in request.sequences)
            new = [each.tokens[each.prompt_length :] + [padding] * (most - each.made) for each in request.sequences]
            sequences = torch.cat([prompts.ids.long(), torch.tensor(new, device=prompts.ids.device)], 1)
        prompts.fill_cache(request, sequences.shape[1] - 1)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    return prompts.output("", sequences=sequences, scores=choice.scores, logits=choice.logits)


def check_logits(prompts: Prompts) -> None:
    rows, vocabulary = len(prompts.ids), prompts.runner.head.logits.shape[1]
    budget.require(8 * rows * vocabulary, prompts.runner.device, f"{rows:,} x {vocabulary:,} logits")


def next_logits(request: Request, wait: Wait) -> torch.Tensor:
    """A new fp32 `[rows, vocabulary]`."""
    wait(lambda: all(each.logits for each in reversed(request.sequences)))
    return torch.stack([each.logits[0] for each in request.sequences])


def _follow(
    request: Request, wait: Wait, prompts: Prompts, choice: Choice, stop: Stop, padding: int, streamer: Any
) -> torch.Tensor:
    rows, history = request.sequences, _History(prompts.ids)
    rules, done = rows[0].rules, [False] * len(rows)
    for index in range(prompts.new_tokens):
        if rules.from_logits:
            scores = choice.process(history.tensor(), next_logits(request, wait))
            column = prompts.runner.head.draw(scores, [each.record() for each in rows])
        else:
            wait(lambda: all(each.made > index or each.done for each in reversed(rows)))  # noqa: B023
            for sequence, over in zip(rows, done, strict=True):
                if sequence.made <= index and not (over and stop.tokens):
                    prompts.check_whole(sequence)
            column = [each.tokens[each.prompt_length + index] if each.made > index else padding for each in rows]
        if stop.tokens:  # Without an end token, transformers lets stopped rows run on.
            column = [padding if over else token for token, over in zip(column, done, strict=True)]
        if any(token < 0 and not over for token, over in zip(column, done, strict=True)):
            raise FloatingPointError(NOT_FINITE)
        history.append(column)
        if streamer is not None:
            streamer.put(torch.tensor(column, device="cpu"))
        stopped = stop.others(history.tensor(), choice.scores).tolist() if stop.others else done
        done = [over or now or token in stop.tokens for over, now, token in zip(done, stopped, column, strict=True)]
        if all(done) or index + 1 == prompts.new_tokens:
            break
        for sequence, token, over in zip(rows, column, done, strict=True):
            if rules.from_logits:
                sequence.append(token)
            elif over and stop.tokens:
                sequence.done = True
    return history.tensor()


class _History:
    """The prompts and the tokens so far."""

    def __init__(self, prompts: torch.Tensor) -> None:
        self._joined = prompts.long()
        self._columns: list[list[int]] = []

    def append(self, column: list[int]) -> None:
        self._columns.append(column)

    def tensor(self) -> torch.Tensor:
        if self._columns:
            new = torch.tensor(self._columns, device=self._joined.device).T
            self._joined, self._columns = torch.cat([self._joined, new], 1), []
        return self._joined
