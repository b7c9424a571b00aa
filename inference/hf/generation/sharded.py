"""Keeps the ranks of a sharded model on the same tokens through `generate`, whichever loop runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only

from ...distributed.ranks import Ranks
from ...engine.runner import Runner
from ..patching.replacement import Replacement

# These read nothing but the tokens, and transformers looks for them by class.
_FROM_TOKENS = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria, transformers.StopStringCriteria)


class FirstRanksScores(transformers.LogitsProcessor):
    """Each rank caps and processes the logits itself, and different processors may round them differently."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        shared = scores.clone(memory_format=torch.contiguous_format)
        self._ranks.broadcast(shared)
        return shared


class _AnyRanksStop(transformers.StoppingCriteria):
    """A clock or a caller's flag may stop one rank a step before another."""

    def __init__(self, ranks: Ranks, criteria: list[Any]) -> None:
        self._ranks, self._criteria = ranks, transformers.StoppingCriteriaList(criteria)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        votes = self._criteria(input_ids, scores, **kwargs).to(self._ranks.device, torch.float32)
        self._ranks.agree("work", len(votes))
        self._ranks.all_reduce(votes)
        return votes.to(input_ids.device) > 0


class ShardedGenerate(Replacement):
    collective = True

    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__(module, runner, "generate")
        self.inner = vars(module).get("generate")

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:
            self.__signature__.bind(*args, **kwargs)  # Raises Python's own error.
            args, kwargs = args[:1], dict(zip(list(self.__signature__.parameters)[1:], args[1:], strict=False)) | kwargs
        ranks = self.runner.ranks
        config = kwargs.get("generation_config") or self.module.generation_config
        plain = sorted((name, value) for name, value in kwargs.items() if _is_plain(value))
        # Not as JSON: the config that an assistant model is given holds tensors.
        fields = tree_map_only(torch.Tensor, torch.Tensor.tolist, config.to_dict())

        kwargs["logits_processor"] = transformers.LogitsProcessorList(
            [*(kwargs.get("logits_processor") or ()), FirstRanksScores(ranks)]
        )
        criteria = kwargs.get("stopping_criteria") or ()
        local = [criterion for criterion in criteria if type(criterion) not in _FROM_TOKENS]
        if (seconds := kwargs.get("max_time", config.max_time or self.module.generation_config.max_time)) is not None:
            local.append(transformers.MaxTimeCriteria(seconds))
            kwargs["max_time"] = None
        count = torch.tensor([len(local)], dtype=torch.float32, device=ranks.device)
        ranks.agree("arguments to generate", repr(plain), repr(sorted(fields.items())))
        ranks.all_reduce(count)
        if count.item():
            shared = [criterion for criterion in criteria if type(criterion) in _FROM_TOKENS]
            kwargs["stopping_criteria"] = transformers.StoppingCriteriaList([*shared, _AnyRanksStop(ranks, local)])
        with _first_ranks_generator(ranks, self.runner.device):
            return (self.inner or self.stock)(*args, **kwargs)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, int | float | str)


@contextmanager
def _first_ranks_generator(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """The other ranks draw from a copy of the first one's generator, and then get their own back."""
    on_host = device.type == "cpu"
    source: Any = torch if on_host else torch.get_device_module(device)
    where = () if on_host else (device,)
    own = source.get_rng_state(*where)
    first = own.to(device, copy=True)
    ranks.broadcast(first)
    source.set_rng_state(first.cpu(), *where)
    try:
        yield
    finally:
        if ranks.rank:
            source.set_rng_state(own, *where)
