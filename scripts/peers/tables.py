"""Formats the results as Markdown."""

import textwrap
from collections.abc import Callable, Iterable
from statistics import median

from .catalog import ACCURACY, DECODE_STEPS, ENGINES, FORMATS, MODELS, OUTPUT_TOKENS, Model, workloads_of
from .results import Cell, Record, Results

_ERROR_HEADINGS = {"decoder": "Mean KL, top-1", "text-to-text": "Token errors", "speech": "Token errors"}


def figure(record: Record | None) -> str:
    if record is None:
        return ""
    if record["status"] != "ok":
        return record["detail"] if record["status"] == "timeout" else record["status"]
    if "kl" in record:
        return f"{record['kl']:.4f}, {record['top1']:.1%}"
    if "cosine" in record:
        return f"{record['cosine']:.5f}"
    if "token_errors" in record:
        return f"{record['token_errors']:.1%}"
    values, middle = record["value"], median(record["value"])
    decimals = (middle < 100) + (middle < 10)
    return f"{middle:,.{decimals}f} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(text.replace("|", "\\|") for text in line) + " |" for line in lines)


def models_in(results: Results) -> list[Model]:
    return [model for model in MODELS.values() if any(cell.model == model.name for cell in results.records)]


def ratio_table(results: Results, formats: Iterable[str], text: Callable[[Cell], str | None]) -> str:
    """Return a table with a row for each model and workload that has a `text` in one of our formats."""
    rows = []
    for model in models_in(results):
        for workload in workloads_of(model):
            texts = [text(Cell("ours", model.name, name, workload.name)) for name in formats]
            if any(texts):
                rows.append([model.label, workload.label, *(entry or "" for entry in texts)])
    filled = [
        column for column in zip(["Model", "Workload", *formats], *rows, strict=True) if any(column[1:]) or not rows
    ]
    header, *rows = map(list, zip(*filled, strict=True))
    return table(header, rows)


def lead_table(results: Results) -> str:
    def text(ours: Cell) -> str | None:
        lead, rate, limit = results.lead(ours), results.rate(ours), results.rate(ours, "limit")
        return f"{lead:.2f} ({rate / limit:.0%})" if lead and rate and limit else None

    caption = (
        "Our speed over the fastest peer's with weights of the same size, and in brackets over the hardware's limit."
    )
    return f"{caption}\n\n{ratio_table(results, ENGINES['ours'].formats, text)}"


def stock_table(results: Results) -> str:
    """Return a table of our speed over that of stock transformers in fp32."""

    def text(ours: Cell) -> str | None:
        rate, stock = results.rate(ours), results.rate(ours._replace(engine="transformers", format="fp32"))
        return f"{rate / stock:.1f}x" if rate and stock else None

    return ratio_table(results, ("fp32", "bf16", "int8", "int4"), text)


def model_table(results: Results, model: Model) -> str:
    tasks, rows = [*model.workloads, *[ACCURACY] * (not model.is_random)], []
    for weight_format in FORMATS:
        for engine in ENGINES.values():
            cells = [Cell(engine.name, model.name, weight_format, task) for task in tasks]
            if records := [results.records[cell] for cell in cells if cell in results.records]:
                size = f"{megabytes:,.1f}" if (megabytes := records[0].get("megabytes")) else ""
                rows.append([weight_format, engine.label, size, *(speed_or_error(results, cell) for cell in cells)])
    speeds = [f"{workload.label.capitalize()} ({workload.unit})" for workload in workloads_of(model)]
    error = [_ERROR_HEADINGS.get(model.kind, "Lowest cosine")] * (not model.is_random)
    return table(["Format", "Engine", "MB", *speeds, *error], rows)


def speed_or_error(results: Results, cell: Cell) -> str:
    """Return the cell's figure, in bold where it is the fastest of its class."""
    text = figure(results.records.get(cell))
    if cell.task == ACCURACY or not results.is_measured(cell):
        return text
    fastest = max(results.rates(cell.model, FORMATS[cell.format], cell.task).values())
    return f"**{text}**" if results.rate(cell) == fastest else text


def settings_table(results: Results) -> str:
    """Return a table of each engine's version and settings, and of why any cell failed."""
    notes: dict[tuple[str, str], list[Cell]] = {}
    for cell, record in results.records.items():
        if record["status"] in ("ok", "failed"):
            notes.setdefault((cell.engine, record.get("description") or f"Failed: {record['detail']}"), []).append(cell)
    rows = []
    for (engine, note), cells in sorted(notes.items(), key=lambda item: list(ENGINES).index(item[0][0])):
        models = ", ".join(dict.fromkeys(MODELS[cell.model].label for cell in cells))
        formats = ", ".join(dict.fromkeys(cell.format for cell in cells))
        rows.append([ENGINES[engine].label, models, formats, f"`{note}`"])
    return table(["Engine", "Models", "Formats", "Version and settings"], rows)


def markdown(results: Results) -> str:
    rounds = sorted({len(record["value"]) for record in results.records.values() if "value" in record})
    kinds, conditions = {model.kind for model in models_in(results)}, results.conditions
    method = f"Each speed is the median of {' or '.join(map(str, rounds))} interleaved rounds, ± half of their range. "
    if kinds & {"decoder", "encoder"}:
        method += (
            f"Decode is {DECODE_STEPS} greedy steps after a 32-token prompt, whose time is left out; prefill is the "
            f"time to the first token. Errors are against fp32 transformers on {conditions['text']}: 4 x 256 tokens "
            "for a decoder, and 8 mean-pooled passages for an encoder. "
        )
    if kinds - {"decoder", "encoder"}:
        method += (
            f"An encoder-decoder is timed from 256 tokens, or the spectrogram of 30 s, to {OUTPUT_TOKENS} new tokens. "
            "Token errors are the edit distance of its greedy output from that of fp32 transformers, over that one's "
            f"length: for summaries of up to 32 passages of {conditions['text']}, or up to 16 minutes of speech. "
            "An image's cosine is that of its class token. Speech and images are from "
            f"{conditions.get('media') or 'espeak-ng and scikit-learn'}."
        )
    sections = [
        textwrap.fill(method, 120),
        f"### Against the fastest peer\n\n{lead_table(results)}",
        *(f"### {model.label}\n\n{model_table(results, model)}" for model in models_in(results)),
        f"### Engines\n\n{settings_table(results)}",
    ]
    return "\n\n".join(sections)
