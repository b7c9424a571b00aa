"""`transcribe`: turns sound files into text or subtitles."""

import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from ..bulk.job import Input
from ..bulk.journal import FAILED
from ..records import Record, checked
from . import bulk, settings
from .arguments import TRANSCRIPT_SUFFIXES

_FORMATS = {".txt": "text", ".srt": "srt", ".vtt": "vtt"}


def run(args: Namespace) -> int:
    if bool(args.files) == (args.input is not None):
        raise ValueError("Give either sound files, or --input with a file that lists them")
    suffix = args.output.suffix.lower() if args.output else ""
    args.format = args.format or ("verbose_json" if args.words else _FORMATS.get(suffix, "json" if suffix else "text"))
    if suffix not in ("", *bulk.TABLE_SUFFIXES, TRANSCRIPT_SUFFIXES[args.format]) and suffix in (*_FORMATS, ".json"):
        raise ValueError(f"{args.output} is not a name for the format {args.format}")
    if args.words and args.format != "verbose_json":
        raise ValueError("--words needs --format verbose_json")
    if args.prompt is not None:
        checked(args.prompt, "--prompt", "a byte of another encoding")
    if args.output is not None:
        return _transcribe(args, args.output)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "transcript" + TRANSCRIPT_SUFFIXES[args.format].replace(".json", ".jsonl"))
        status = _transcribe(args, output)
        with output.open(encoding="utf-8") as lines:
            for line in lines:
                print(line, end="")
    return status


def _transcribe(args: Namespace, output: Path) -> int:
    config = settings.resolve(args, args.dtype)
    if args.input is None:
        records = [Record(number, {"path": name}, name) for number, name in enumerate(args.files, 1)]
        source, folder = Input("The command line", records, unit="file"), Path()
    else:
        source, folder = bulk.read_input(args), args.input.parent
    source = replace(source, state_of=lambda name: _size_and_time(folder / name))
    job = bulk.open_job(source, output, config, (*bulk.TABLE_SUFFIXES, *_FORMATS, ".json", ""))
    if job.rows > 1 and output.suffix.lower() in (".srt", ".vtt", ".json"):
        raise ValueError(
            f"A {output.suffix} file holds one transcript: for several, give --output a folder or a .jsonl"
        )

    from ..bulk.transcription import Transcription
    from ..hf.checkpoint import SPEECH_KINDS, Checkpoint

    checkpoint = Checkpoint(args.model, SPEECH_KINDS, args.gguf_file)
    file_suffix = None if output.suffix else TRANSCRIPT_SUFFIXES[args.format]
    options = {"language": args.language, "prompt": args.prompt, "words": args.words}
    task = Transcription(checkpoint, config, folder, args.format, file_suffix, **options)
    if args.output is None:
        return int(FAILED in job.run(task, {}, bulk.report))
    return bulk.run(args, job, task, checkpoint, config)


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
