"""`bench`: a model's speed and memory beside stock transformers and the limits of the hardware."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

import torch

from .. import terminal
from ..bench import ops
from ..bench.workloads import Workload
from . import settings

if TYPE_CHECKING:
    from ..bench.model import Timed

# Default lengths, in tokens.
_PROMPT_LEN, _PREFILL_LEN, _PASSAGE_LEN, _QUERY_LEN, _DECODE_LEN, _ANSWER_LEN = 32, 512, 128, 16, 64, 192
_SOURCE_LEN, _OUTPUT_LEN = 256, 48
_TASKS = ("drafts", "reuse")
_SPEED_COLUMNS = {
    "workload": ("Workload", ""),
    "ms": ("ms", ",.2f"),
    "tokens_per_s": ("Tokens/s", ",.1f"),
    "stock_tokens_per_s": ("Stock", ",.1f"),
    "speedup": ("Speed-up", ".2f"),
    "gb_per_s": ("GB/s", ",.1f"),
    "gflop_per_s": ("GFLOP/s", ",.0f"),
    "share_of_limit": ("Of limit", ".0%"),
}
_MEMORY_COLUMNS = {"model": ("Memory added, MB", ""), "loaded_mb": ("Loaded", ",.0f"), "peak_mb": ("Peak", ",.0f")}
_OPS_COLUMNS = {
    "op": ("op", ""),
    "dtype": ("dtype", ""),
    "ours_ms": ("ours", ".2f"),
    "out_ms": ("out=", ".2f"),
    "eager_ms": ("eager", ".2f"),
    "compiled_ms": ("compiled", ".2f"),
    "copy_ms": ("copy", ".2f"),
    "vs_eager": ("x eager", ".1f"),
    "vs_compiled": ("x compiled", ".1f"),
    "vs_copy": ("x copy", ".2f"),
}


def run(args: Namespace) -> int:
    if args.ops:
        if args.threads:
            torch.set_num_threads(args.threads)
        (terminal.print_json if args.json else _show_ops)(ops.measure_all())
        return 0
    if args.new_tokens == 1:
        raise ValueError("--new-tokens must be at least 2: decoding is timed from one token to the next")
    config = settings.resolve(args, args.dtype)

    from ..bench import tasks
    from ..bench.model import ModelBench
    from ..bench.random_model import random_llama
    from ..hf.checkpoint import MEASURED_KINDS, Checkpoint

    checkpoint = random_llama() if args.random_1b else Checkpoint(args.model, MEASURED_KINDS, args.gguf_file)
    settings.check_media(args, checkpoint.kind, required=False)
    if args.text and checkpoint.kind != "text-to-text":
        raise ValueError(
            f"--text needs a text-to-text model, and {checkpoint.name} is {settings.KINDS[checkpoint.kind]}"
        )
    fits_tasks = not args.random_1b and checkpoint.kind == "decoder" and checkpoint.positions >= tasks.MIN_POSITIONS
    supported_tasks = _TASKS if fits_tasks and getattr(checkpoint.tokenizer_if_any, "chat_template", None) else ()
    workloads = _choose_workloads(args, checkpoint, supported_tasks)
    report: dict[str, Any] = {"model": checkpoint.name}
    with torch.no_grad():
        if workloads:
            report = ModelBench(checkpoint, config, workloads, args.repeats, with_stock=not args.no_stock).measure()
        if task_names := [name for name in supported_tasks if name in (args.workloads or supported_tasks)]:
            report |= _measure_tasks(args, task_names, checkpoint.engine(config), checkpoint.tokenizer)
    if args.json:
        terminal.print_json(report)
        return 0
    if workloads:
        _show(report)
    if "drafts" in report:
        terminal.table(tasks.DRAFT_COLUMNS, report["drafts"])
    if "reuse" in report:
        terminal.say(tasks.describe_reuse(report["reuse"]))
    return 0


def _measure_tasks(args: Namespace, task_names: list[str], engine: Any, tokenizer: Any) -> dict[str, Any]:
    from ..bench import tasks
    from ..hf.generation.generate import Generate

    report: dict[str, Any] = {}
    if Generate.of(engine) is None:
        if args.workloads:
            raise ValueError(f"The {task_names[0]} workload needs a fused model, and this is {engine!r}")
        return report
    if "drafts" in task_names:
        report["drafts"] = tasks.drafts(engine, tokenizer, args.new_tokens or _ANSWER_LEN, (args.repeats + 1) // 2)
    if "reuse" in task_names:
        report["reuse"] = tasks.reuse(engine, tokenizer, args.repeats)
    return report


def _choose_workloads(args: Namespace, checkpoint: Any, supported_tasks: tuple[str, ...]) -> "list[Timed]":
    """Return the requested workloads other than `supported_tasks`.
    Default lengths shrink to fit the model's context."""
    positions = checkpoint.positions
    if checkpoint.kind not in ("decoder", "encoder"):
        supported = _call_workloads(args, checkpoint)
    elif checkpoint.is_encoder:
        length = args.length or min(_PASSAGE_LEN, positions)
        supported = [Workload("encode", args.batch, length), Workload("encode", 1, min(_QUERY_LEN, length))]
    else:
        prompt, new_tokens = min(_PROMPT_LEN, positions // 2), args.new_tokens or _DECODE_LEN
        supported = [
            Workload("decode", 1, prompt, new_tokens),
            Workload("sample", 1, prompt, new_tokens),
            Workload("batch", args.batch, prompt, new_tokens),
            Workload("prefill", 1, args.length or min(_PREFILL_LEN, positions), 1),
        ]
    names = dict.fromkeys([*(workload.name for workload in supported), *supported_tasks])
    if unsupported := [name for name in args.workloads or () if name not in names]:
        raise ValueError(f"The {unsupported[0]} workload does not suit this model; these do: {', '.join(names)}")
    return [workload for workload in dict.fromkeys(supported) if workload.name in (args.workloads or names)]


def _call_workloads(args: Namespace, checkpoint: Any) -> "list[Timed]":
    from ..bench.stacks import Call, random_request
    from ..evaluate import requests, texts

    config, length = checkpoint.skeleton.config, args.length or min(_SOURCE_LEN, checkpoint.positions)
    if args.audio:
        request = requests.from_audio(checkpoint, args.audio, 1)[0]
    elif args.images:
        request = requests.from_images(checkpoint, args.images[:1])[0]
    elif args.text:
        request = requests.from_passages(checkpoint, [" ".join(texts.passages(args.text))], length)[0]
    else:
        request = random_request(config, checkpoint.kind, length)
    if checkpoint.kind == "vision":
        return [Call("encode", request), Call("encode", request, args.batch)]
    new_tokens, beams = args.new_tokens or _OUTPUT_LEN, 5 if checkpoint.kind == "speech" else 4
    return [Call("greedy", request, 1, new_tokens), Call("beams", request, 1, new_tokens, beams)]


def _show(report: dict[str, Any]) -> None:
    beside = f", beside stock {report['stock_dtype']}" if "stock_dtype" in report else ""
    terminal.say(f"{report['model']} in {report['dtype']}{beside}; threads: {report['threads']}\n{report['engine']}")
    images = {"tokens_per_s": ("Images/s", ",.1f")} if report["kind"] == "vision" else {}
    terminal.table(_SPEED_COLUMNS | images, report["workloads"])
    unit = "When decoding, ms is from token to token" if report["kind"] == "decoder" else "Each is of a whole call"
    terminal.say(f"Medians of {report['repeats']}, without drafts or reuse. {unit}.")
    if limits := report["limits"]:
        terminal.say(f"Limits in this run: {limits['gb_per_s']:,.1f} GB/s read, {limits['gflop_per_s']:,.0f} GFLOP/s.")
    for row in report["workloads"]:
        if row["name"] == "decode" and "call_speedup" in row:
            terminal.say(f"The whole generate call, prompt included, is {row['call_speedup']:.2f} times stock's speed.")
    if "sampling_over_greedy" in report:
        terminal.say(f"Sampling (top-k 50, top-p 0.9) runs at {report['sampling_over_greedy']:.0%} of greedy's speed.")
    terminal.say(f"Loading and packing took {report['init_seconds']:.2f} s.")
    terminal.table(_MEMORY_COLUMNS, [{"model": name, **sizes} for name, sizes in report["memory"].items()])


def _show_ops(report: dict[str, Any]) -> None:
    terminal.say(
        f"Milliseconds on {report['device']} with {report['threads']} threads, the median of {ops.ROUNDS} calls."
    )
    terminal.say(f"Spans run in place on {list(ops.SPECTROGRAM)}, beside a copy of as many bytes as they mask.")
    terminal.say(f"The others run on {list(ops.SCORES)}; 'x copy' is their speed with out=, if they take it.")
    terminal.table(_OPS_COLUMNS, report["rows"])
    for error in dict.fromkeys(row["compile_error"] for row in report["rows"] if "compile_error" in row):
        terminal.say(f"torch.compile failed: {error}")
    terminal.say("spans: {masked_ratio:.1f} x the elements took {time_ratio:.1f} x the time".format(**report["spans"]))
