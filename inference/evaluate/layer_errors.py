"""Locates error by layer: each layer's hidden states against the reference's, and the error that its matrices add."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from .. import terminal

Results = Sequence[Mapping[str, Any]]
_BAR_WIDTH = 30


def hidden_states(model: Any, tokens: list[int]) -> list[torch.Tensor]:
    """Return the embeddings and then each layer's output, each `[tokens, width]`."""
    result = model.base_model(input_ids=torch.tensor([tokens], device=model.device), output_hidden_states=True)
    return [state[0].float().cpu() for state in result.hidden_states]


def compare(states: list[torch.Tensor], reference: list[torch.Tensor]) -> list[float]:
    """Return each state's mean relative error per token.
    A decoder's first token has so large a norm that it would hide the others in a norm over all tokens."""
    return [
        ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-30)).mean().item()
        for ours, theirs in zip(states, reference, strict=True)
    ]


def first_large_rise(errors: Sequence[float]) -> int:
    """Return the index of the first non-finite error, or else of the first rise of at least half the largest rise."""
    rises = [after - before for before, after in zip([0.0, *errors], errors, strict=False)]
    broken = [index for index, rise in enumerate(rises) if not math.isfinite(rise)]
    return broken[0] if broken else next(index for index, rise in enumerate(rises) if rise >= max(rises) / 2)


def by_layer(module_errors: Mapping[str, float], layers: int) -> list[float]:
    """Sum the errors for the embeddings, each layer and the head. A module's layer is the first number in its name."""
    sums, index = [0.0] * (layers + 2), 0
    for name, error in module_errors.items():
        number = next((int(part) for part in name.split(".") if part.isdecimal()), layers)
        index = number + 1 if number < layers else -1 if index else 0
        sums[index] += error
    return sums


def label(result: Mapping[str, Any]) -> str:
    """Name a row of the results. Beside an original's rows, the model's own say so."""
    return f"{result['backend']} {result['dtype']}" + (" (--model)" if result.get("weights") == "model" else "")


def show(results: Results) -> None:
    columns = {"layer": ("Layer", ""), "error": ("State's error", ".2e"), "added": ("Adds", ".2e")}
    columns |= {"share": ("Share", ".1%"), "bar": ("", "")}
    for result in (result for result in results if result.get("layers")):
        errors = result["layers"]
        names = ["embeddings", *(f"layer {index}" for index in range(len(errors) - 1)), "head"]
        rows = [{"layer": name, "error": error} for name, error in zip_longest(names, errors)]
        added = by_layer(result.get("module_errors", {}), len(errors) - 1)
        where = f"error enters at {names[first_large_rise(errors)]}" if any(errors) else "no error"
        if 0 < sum(added) < math.inf:
            for row, layer_error in zip(rows, added, strict=True):
                row |= {
                    "added": layer_error,
                    "share": layer_error / sum(added),
                    "bar": "#" * round(_BAR_WIDTH * layer_error / max(added)),
                }
            if not result.get("failure") or _matrices_explain_error(result, sum(added)):
                worst = max(rows, key=lambda row: row["added"])
                where = f"the most error enters at {worst['layer']}, {worst['share']:.0%}"
        terminal.say(f"{label(result)}: {where}")
        terminal.table(columns, rows)
        if advice := result.get("suggestion"):
            gain = f"{advice['more_bytes'] / 1e6:,.1f} MB more, about {advice['error_left']:.0%} of the error is left"
            terminal.say(f"For {gain} with:\nkeep_precision={json.dumps(advice['keep_precision'])}")


def _matrices_explain_error(result: Mapping[str, Any], added: float) -> bool:
    """Return whether the matrices add over a tenth of the error. If not, look elsewhere, as in attention or a norm."""
    return added > (result["kl"] if "kl" in result else 1 - result["cosine"]) / 10


def plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 7), layout="constrained")
    axes, lower = figure.subplots(2, sharex=True)
    for result in results:
        if errors := result.get("layers"):
            axes.plot(range(len(errors)), errors, marker="o", label=label(result))
            lower.plot(by_layer(result.get("module_errors", {}), len(errors) - 1), marker="o")
    axes.set_yscale("log", nonpositive="mask")
    axes.set(ylabel="Relative error against stock fp32")
    lower.set_yscale("log", nonpositive="mask")
    lower.set(xlabel="Layers passed; the last is the head", ylabel="Error that the layer adds")
    lower.grid(alpha=0.3)
    axes.set_title(title, parse_math=False)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
