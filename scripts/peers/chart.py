"""The charts: each engine's speed by model, workload and format; and decoding speed against error."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .catalog import ACCURACY, ENGINES, FORMAT_CLASSES, Model, Workload, workloads_of
from .results import Cell, Results
from .tables import models_in

COLOURS = {
    "ours": "#d1352b",
    "llama.cpp": "#2f5d8a",
    "openvino": "#6fa3d0",
    "onnxruntime": "#4f9a8b",
    "ctranslate2": "#b2cf9e",
    "transformers": "#c4c4c4",
    "compile": "#858585",
}
MIN_TOP1 = 0.8
MIN_COSINE = 0.99
HATCH = "////"


def is_inaccurate(results: Results, cell: Cell) -> bool:
    record = results.records.get(cell._replace(task=ACCURACY), {})
    return record.get("top1", 1) < MIN_TOP1 or record.get("cosine", 1) < MIN_COSINE


def draw_panel(axes: Axes, results: Results, model: Model, workload: Workload) -> None:
    position, ticks = 0, {}
    for weight_format in FORMAT_CLASSES:
        rates = results.rates(model.name, weight_format, workload.name)
        if not rates:
            continue
        ticks[weight_format] = position + (len(rates) - 1) / 2
        for cell, rate in rates.items():
            height = rate * workload.batch * workload.length if workload.unit == "ms" else rate
            hatch = HATCH if is_inaccurate(results, cell) else None
            bar = axes.bar(position, height, 1, color=COLOURS[cell.engine], edgecolor="white", hatch=hatch)
            if cell.engine == "ours" and (lead := results.lead(cell)):
                axes.bar_label(bar, [f"{lead:.1f}x"], padding=2, fontsize=8, color=COLOURS["ours"], fontweight="bold")
            position += 1
        position += 2
    axes.set_xticks(list(ticks.values()), list(ticks))
    axes.tick_params(axis="x", length=0)
    axes.set_title(f"{model.label}: {workload.label}", fontsize=11)
    axes.margins(x=0.06, y=0.14)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    panels = [(model, workload) for model in models_in(results) for workload in workloads_of(model)]
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(12, 2.3 * rows + 1.2), layout="constrained")
    for index, (model, workload) in enumerate(panels):
        axes = figure.add_subplot(rows, 3, index + 1)
        draw_panel(axes, results, model, workload)
        axes.set_ylabel("" if index % 3 else "tokens/s")
    shown = {cell.engine for cell in results.records if results.is_measured(cell)}
    handles = [Patch(color=COLOURS[name], label=engine.label) for name, engine in ENGINES.items() if name in shown]
    warning = f"inaccurate: top-1 < {MIN_TOP1:.0%} or cosine < {MIN_COSINE}"
    handles.append(Patch(facecolor="#555555", edgecolor="white", hatch=HATCH, label=warning))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(
        "Higher is faster. Red figures: our speed over the fastest peer's with weights of the same size\n"
        f"{results.conditions['processor']}, {results.conditions['threads']} threads"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def draw_tradeoff(results: Results, path: Path) -> None:
    """Plot decode speed against KL divergence for the quantized formats. The others' errors are too small to matter."""
    models = [model for model in models_in(results) if model.is_decoder and not model.is_random]
    figure = Figure(figsize=(5.5 * len(models), 4.4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        rates = results.rates(model.name, "int8", "decode-1") | results.rates(model.name, "int4", "decode-1")
        errors = {cell: results.records.get(cell._replace(task=ACCURACY), {}).get("kl") for cell in rates}
        for index, (divergence, cell) in enumerate(sorted((kl, cell) for cell, kl in errors.items() if kl)):
            axes.plot(divergence, rates[cell], "o", color=COLOURS[cell.engine], markersize=8)
            label = f"{ENGINES[cell.engine].label} {cell.format}" if cell.format in FORMAT_CLASSES else cell.format
            offset = (0, 7) if index % 2 else (0, -13)  # Neighbours' labels go to opposite sides.
            axes.annotate(label, (divergence, rates[cell]), offset, textcoords="offset points", fontsize=8, ha="center")
        axes.set(xscale="log", xlabel="KL divergence from fp32 (less is better)", title=model.label)
        axes.set(ylabel="Decode at batch 1, tokens/s", ylim=(0, 1.1 * max(rates.values(), default=1)))
        axes.margins(x=0.25)
        axes.grid(alpha=0.3)
    figure.suptitle(f"{results.conditions['processor']}, {results.conditions['threads']} threads")
    figure.savefig(path, dpi=120)
