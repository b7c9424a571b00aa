"""Where error enters: the hidden states after each layer against the reference's."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import terminal

Results = Sequence[Mapping[str, Any]]
_DECADES, _MARKS_PER_DECADE = 8, 5


def hidden_states(model: Any, tokens: list[int]) -> list[torch.Tensor]:
    """The embeddings, then each layer's output, as `[tokens, width]`."""
    result = model.base_model(input_ids=torch.tensor([tokens], device=model.device), output_hidden_states=True)
    return [state[0].float().cpu() for state in result.hidden_states]


def compare(states: list[torch.Tensor], reference: list[torch.Tensor]) -> list[float]:
    """Relative error, taken token by token: a decoder's first token is so large that it would hide the others."""
    return [
        ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-30)).mean().item()
        for ours, theirs in zip(states, reference, strict=True)
    ]


def entry(errors: Sequence[float]) -> int:
    """The index of the first state whose error rises by at least half of the largest rise, or is not finite."""
    rises = [after - before for before, after in zip([0.0, *errors], errors, strict=False)]
    broken = [index for index, rise in enumerate(rises) if not math.isfinite(rise)]
    return broken[0] if broken else next(index for index, rise in enumerate(rises) if rise >= max(rises) / 2)


def show(results: Results) -> None:
    columns = {"after": ("After", ""), "error": ("Relative error", ".2e"), "bar": ("1e-8 to 1, log scale", "")}
    for result in results:
        if errors := result.get("layers"):
            names = ["embeddings", *(f"layer {index}" for index in range(len(errors) - 1))]
            rows = [{"after": n, "error": e, "bar": _bar(e)} for n, e in zip(names, errors, strict=True)]
            where = f"error enters at {names[entry(errors)]}" if any(errors) else "no error"
            terminal.say(f"{result['backend']} {result['dtype']}: {where}")
            terminal.table(columns, rows)


def _bar(error: float) -> str:
    decades = _DECADES + math.log10(max(error, 10.0**-_DECADES)) if error < 1 else _DECADES
    return "#" * round(decades * _MARKS_PER_DECADE)


def plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        if errors := result.get("layers"):
            axes.plot(range(len(errors)), errors, marker="o", label=f"{result['backend']} {result['dtype']}")
    axes.set_yscale("log", nonpositive="mask")
    axes.set(xlabel="Layers passed", ylabel="Relative error against stock fp32")
    axes.set_title(title, parse_math=False)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
