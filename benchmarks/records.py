"""What a benchmark case is made of. The other engines' environment imports this module too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["decoder", "encoder", "vision", "text-to-text", "speech", "ctc", "multimodal"]


@dataclass(frozen=True)
class Model:
    label: str
    hub_id: str
    kind: Kind = "decoder"
    shape: Mapping[str, Any] | None = None
    """The config of a model with random weights, which takes only its token ids from `hub_id`."""


@dataclass(frozen=True)
class Contender:
    """One way to do a workload, and one column of a table."""

    label: str
    adapter: str
    """The class that drives the engine, as `module.Class` under `benchmarks.adapters`."""
    format: str = "int8"
    config: Mapping[str, Any] = field(default_factory=dict)
    """How the model is loaded."""
    method: str | None = None
    """The adapter's method, where it is not the workload's own. {} stands for the name of that one."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for that method."""


@dataclass(frozen=True)
class Workload:
    """A call of an adapter's method, and one row of a table. The call is timed, unless it has a `score`."""

    label: str
    unit: str
    """A time ("s" or "ms"), a rate (which ends in "/s"), or for a score its name."""
    method: str
    arguments: Callable[[Any], tuple[Any, ...]] = lambda inputs: ()
    """Makes the method's arguments from a model's `Inputs`."""
    amount: float = 1
    """How many tokens, texts or calls the measured time is for."""
    rounds: int = 3
    warm_up: bool = True
    """False for work so long that a first call's extra costs do not matter."""
    score: Callable[..., float] | None = None
    """Turns the method's result into the figure. With a `reference`, it also takes the result of that contender."""
    reference: Contender | None = None


@dataclass(frozen=True)
class Case:
    """Workloads on one model. The first contender is compared with each of the others."""

    model: Model
    setting: str
    contenders: Sequence[Contender]
    workloads: Sequence[Workload]


@dataclass(frozen=True)
class Setup:
    """All that an adapter needs to export or load a model."""

    model: Model
    adapter: str
    format: str
    config: Mapping[str, Any]
    checkpoint: str
    """The id or folder that transformers loads."""
    folder: Path
    """Where the engine's own copy of the model is, if it needs one."""
    threads: int
