"""The README's chart: a panel for each model and workload, a group of bars for each weight format."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .catalog import ACCURACY, ENGINES, FORMATS, Model, Workload, workloads_of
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
    for weight_format in FORMATS:
        cells = [Cell(name, model.name, weight_format, workload.name) for name in ENGINES]
        rates = {cell: rate for cell in cells if (rate := results.rate(cell))}
        if not rates:
            continue
        ticks[weight_format] = position + (len(rates) - 1) / 2
        for cell, rate in rates.items():
            height = rate * workload.batch * workload.length if workload.unit == "ms" else rate
            hatch = HATCH if is_inaccurate(results, cell) else None
            bar = axes.bar(position, height, 1, color=COLOURS[cell.engine], edgecolor="white", hatch=hatch)
            if cell.engine == "ours" and (lead := results.lead(model.name, weight_format, workload.name)):
                axes.bar_label(bar, [f"{lead[0]:.2f}x"], padding=2, color=COLOURS["ours"], fontweight="bold")
            position += 1
        position += 2
    axes.set_xticks(list(ticks.values()), list(ticks))
    axes.tick_params(axis="x", length=0)
    axes.set_title(f"{model.label}: {workload.label}", fontsize=11)
    axes.margins(x=0.06, y=0.14)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    models = models_in(results)
    figure = Figure(figsize=(11, 2.3 * len(models) + 1.2), layout="constrained")
    grid = figure.add_gridspec(len(models), 6)  # six columns divide among two panels or three
    for row, model in enumerate(models):
        workloads = workloads_of(model)
        span = 6 // len(workloads)
        for column, workload in enumerate(workloads):
            axes = figure.add_subplot(grid[row, column * span : (column + 1) * span])
            draw_panel(axes, results, model, workload)
            axes.set_ylabel("" if column else "tokens/s")
    shown = {cell.engine for cell in results.records if results.is_measured(cell)}
    handles = [Patch(color=COLOURS[name], label=engine.label) for name, engine in ENGINES.items() if name in shown]
    warning = f"inaccurate: top-1 < {MIN_TOP1:.0%} or cosine < {MIN_COSINE}"
    handles.append(Patch(facecolor="#555555", edgecolor="white", hatch=HATCH, label=warning))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(
        "Higher is faster. Red figures: our speed over the fastest peer's in the same weight format\n"
        f"{results.conditions['processor']}, {results.conditions['threads']} threads"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
