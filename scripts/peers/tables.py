"""The results as Markdown."""

from collections.abc import Iterable

from .catalog import ACCURACY, DECODE_STEPS, ENGINES, FORMATS, MODELS, Model, tasks_of, workloads_of
from .results import Cell, Record, Results

NEAR_LIMIT = 0.9  # this share of the hardware's limit meets any target


def figure(record: Record | None) -> str:
    if record is None:
        return "-"
    if record["status"] != "ok":
        return record["detail"] if record["status"] == "timeout" else record["status"]
    if "kl" in record:
        return f"{record['kl']:.4f}, {record['top1']:.1%}"
    if "cosine" in record:
        return f"{record['cosine']:.5f}"
    return f"{record['value']:,.0f}" if record["value"] >= 100 else f"{record['value']:.1f}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(text.replace("|", "\\|") for text in line) + " |" for line in lines)


def models_in(results: Results) -> list[Model]:
    return [model for model in MODELS.values() if any(cell.model == model.name for cell in results.records)]


def lead_table(results: Results) -> str:
    rows, met = [], []
    for model in models_in(results):
        for workload in workloads_of(model):
            row = [model.label, workload.label]
            for weight_format, target in zip(FORMATS, workload.targets, strict=True):
                ours = Cell("ours", model.name, weight_format, workload.name)
                lead, rate, limit = results.lead(*ours[1:]), results.rate(ours), results.rate(ours, "limit")
                if lead and rate and limit:
                    ratio, share = lead[0], rate / limit
                    met.append(ratio >= target or share >= NEAR_LIMIT)
                    text = f"{ratio:.2f} ({share:.0%})"
                    row.append(f"**{text}**" if met[-1] else text)
                else:
                    row.append("-")
                row.append(str(target))
            rows.append(row)
    header = ["Model", "Workload", *(title for name in FORMATS for title in (name, "Target"))]
    caption = (
        "Our speed over the fastest peer's in the same format, and in brackets over the hardware's limit. "
        f"Bold meets its target or reaches {NEAR_LIMIT:.0%} of the limit: {sum(met)} of {len(met)}."
    )
    return f"{caption}\n\n{table(header, rows)}"


def model_table(results: Results, model: Model) -> str:
    rows = []
    for weight_format in FORMATS:
        for engine in ENGINES.values():
            cells = [Cell(engine.name, model.name, weight_format, task) for task in tasks_of(model)]
            if any(cell in results.records for cell in cells):
                rows.append([weight_format, engine.label, *(speed_or_error(results, cell) for cell in cells)])
    speeds = [f"{workload.label.capitalize()} ({workload.unit})" for workload in workloads_of(model)]
    return table(["Format", "Engine", *speeds, "Mean KL, top-1" if model.is_decoder else "Lowest cosine"], rows)


def speed_or_error(results: Results, cell: Cell) -> str:
    """The cell's figure, in bold where it is the fastest of its format."""
    text = figure(results.records.get(cell))
    if cell.task == ACCURACY or not results.is_measured(cell):
        return text
    fastest = max(results.rate(cell._replace(engine=name)) or 0 for name in ENGINES)
    return f"**{text}**" if results.rate(cell) == fastest else text


def settings_table(results: Results) -> str:
    """How each engine described itself, and why any cell failed."""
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
    conditions = results.conditions
    rounds = {record["rounds"] for record in results.records.values() if "value" in record}
    sections = [
        (
            f"{conditions['processor']}, {conditions['threads']} threads, {conditions['date']}. "
            f"Each speed is the best run after a warm-up, over {' or '.join(map(str, sorted(rounds)))} "
            f"{'round' if rounds == {1} else 'rounds'}. "
            f"Decode is {DECODE_STEPS} greedy steps after a 32-token "
            "prompt, whose time is left out; prefill is the time to the first token. Errors are against fp32 "
            f"transformers on text from {conditions['text']}: 512 tokens for a decoder, and 8 mean-pooled passages "
            'for an encoder. "Over N s" did not finish in its time box, warm-up and compilation included; "not run" '
            "was not reached in the run's time budget."
        ),
        f"### Against the fastest peer\n\n{lead_table(results)}",
        *(f"### {model.label}\n\n{model_table(results, model)}" for model in models_in(results)),
        f"### Engines\n\n{settings_table(results)}",
    ]
    return "\n\n".join(sections)
