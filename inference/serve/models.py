"""The server's models and adapters, by the names that clients use."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .errors import RequestError
from .served import Served, Task
from .worker import Worker


class Model(NamedTuple):
    name: str
    served: Served
    adapter: str | None = None
    """The name of one of the served model's LoRA adapters."""


class Models(dict[str, Model]):
    """They have one worker, and one budget for their KV caches and the prefix cache."""

    def __init__(self, served: Sequence[Served]) -> None:
        super().__init__({one.name: Model(one.name, one) for one in served})
        self.update({name: Model(name, one, name) for one in served for name in one.adapter_names})
        self.served = served
        self.engines = [one.generator.engine for one in served if one.generator and one.generator.engine]
        for engine in self.engines[1:]:
            engine.share_memory_with(self.engines[0])
        ranks = max((one.ranks for one in served), key=lambda ranks: ranks.size)
        self.worker = Worker((service for one in served for service in one.services.values()), ranks)

    def named(self, name: str) -> Model:
        if name not in self:
            known = f"the model{'s' * (len(self) > 1)} {', '.join(map(repr, self))}"
            raise RequestError(404, f"This server has only {known}", "model", "model_not_found")
        return self[name]

    def choose(self, name: str | None, task: Task, route: str) -> Model:
        """Return the model of this name, or without a name the first that does the task."""
        candidates: Mapping[str, Model] = self if name is None else {name: self.named(name)}
        if model := next((model for model in candidates.values() if task in model.served.tasks), None):
            return model
        subject = f"{next(iter(candidates))} is not a" if len(candidates) == 1 else "This server has no"
        raise RequestError(400, f"{subject} model for {route}", "model")
