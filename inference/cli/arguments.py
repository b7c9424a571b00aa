"""Parses the command line. Nothing heavy is imported, so that --help and usage errors appear at once."""

import argparse
import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__

BACKENDS = ("stock", "native", "fallback")
WORKLOADS = ("decode", "sample", "batch", "prefill", "drafts", "reuse", "encode", "greedy", "beams")
TRANSCRIPT_SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json", "verbose_json": ".json"}
DEFAULT_PROMPT = "Why is the sky blue?"
_MODEL_HELP = "a Hugging Face model id, a folder written by save_pretrained, a packed folder, or a .gguf file"
_DTYPES_HELP = "fp32, fp16, bf16, int8 or int4"


class _Store(argparse.Action):
    """Stores an option's value. argparse's own action silently drops all but the last of a repeated option."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self.dest in parser.seen_options:
            earlier = getattr(namespace, self.dest)
            if self.nargs in ("+", "*"):
                values = earlier + values
            elif values != earlier:
                raise argparse.ArgumentError(self, "it takes one value, and was given more than once")
        parser.seen_options.add(self.dest)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.register("action", None, _Store)
        self.seen_options: set[str] = set()

    def parse_known_args(self, *args: Any, **options: Any) -> Any:
        self.seen_options = set()
        return super().parse_known_args(*args, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def threshold(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return float(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above 0")
    return float(text)


def _int_below(limit: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) >= limit:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {limit - 1}")
        return int(text)

    return number


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding, such as cp1252 or utf-16") from None
    return name


def _named_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=FOLDER")
    return name, folder


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="fused-inference", description="Run Hugging Face models faster from PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_options in [
        ("generate", "stream text from a model, or answer every prompt of a file", _add_generate_options),
        ("chat", "hold a conversation with a model", _add_chat_options),
        ("embed", "write the embedding of every text of a file", _add_embed_options),
        ("transcribe", "turn sound files into text or subtitles", _add_transcribe_options),
        ("serve", "serve models over HTTP, with OpenAI's routes", _add_serve_options),
        ("accuracy", "compare our answers with those of stock transformers in fp32", _add_accuracy_options),
        ("bench", "time a model beside stock transformers and the hardware's limits", _add_bench_options),
        ("pack", "write a model as a packed folder, which opens at once", _add_pack_options),
        ("build", "compile the kernels ahead of their first use", _add_build_options),
        ("report", "show versions, compilers, processor features, GPUs and the build cache", _add_json_option),
    ]:
        add_options(commands.add_parser(name, help=summary, description=summary))
    return parser.parse_args(argv)


def _add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, not tables")


def _add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gguf-file", metavar="NAME", help="which GGUF file of --model's repository or folder to open")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a JSON config; the other options override it")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        choices=["thorough"],
        help="measure activations before quantizing (default); 'thorough' adds error feedback, and takes minutes",
    )
    parser.add_argument("--no-calibrate", dest="calibrate", action="store_const", const=False, help="quantize at once")
    parser.add_argument("--keep-precision", nargs="+", metavar="GLOB", help="modules that are not to be quantized")
    parser.add_argument("--kv-dtype", help="the cache's format: fp32, fp16, bf16 or int8 (default: auto)")
    parser.add_argument("--device", help="a torch device such as cuda (default: cpu)")
    parser.add_argument("--threads", type=count, metavar="N", help="CPU threads (default: torch's choice)")


def _add_generate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="ID", help=_MODEL_HELP)
    add("--prompt", metavar="TEXT", help=f"default: the text that is piped in, or else {DEFAULT_PROMPT!r}")
    add("--max-new-tokens", type=count, default=64, metavar="N", help="default: %(default)s")
    add("--raw", action="store_true", help="continue the prompt as it is, without the model's chat template")
    add("--response-format", type=Path, metavar="FILE", help="a JSON schema that the answer must follow")
    _add_file_options(parser, "prompt", required=False)
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    _add_sampling_options(parser)
    _add_engine_options(parser)


def _add_file_options(parser: argparse.ArgumentParser, column: str, required: bool, outputs: str = "") -> None:
    add = parser.add_argument
    add("--input", type=Path, required=required, metavar="FILE", help=f"a {column} a row: .jsonl, .csv, .tsv or text")
    add("--output", type=Path, required=required, metavar="FILE", help=f"a new .jsonl, .csv or .tsv file{outputs}")
    add("--column", default=column, metavar="NAME", help="the column or key of --input to read (default: %(default)s)")
    add("--encoding", type=_encoding, default="utf-8", metavar="NAME", help="of --input (default: %(default)s)")


def _add_embed_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="ID", help=_MODEL_HELP)
    _add_file_options(parser, "text", required=True)
    add("--truncate", action="store_true", help="cut a text that is too long for the model, which otherwise fails")
    add("--dimensions", type=count, metavar="N", help="keep only the first N values of each vector")
    add("--prompt-name", metavar="NAME", help="one of the model's saved prompts, such as query")
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    _add_engine_options(parser)


def _add_transcribe_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="sound files: WAV, MP3, M4A, Ogg, FLAC and others")
    add("--model", required=True, metavar="ID", help=_MODEL_HELP)
    _add_file_options(parser, "path", required=False, outputs=", or .txt, .srt, .vtt, .json, or a new folder")
    add("--format", type=str.lower, choices=TRANSCRIPT_SUFFIXES, help="default: by the name of --output, or else text")
    add("--language", metavar="CODE", help="such as en (default: Whisper detects it)")
    add("--prompt", metavar="TEXT", help="text that Whisper takes to have come before, such as the spelling of names")
    add("--words", action="store_true", help="add the time of each word to verbose_json")
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    _add_engine_options(parser)


def _add_sampling_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system prompt")
    add("--image", action="append", type=Path, default=[], metavar="FILE", help="an image to ask about; repeatable")
    add("--temperature", type=threshold, metavar="X", help="this or any of the next three samples (default: greedy)")
    add("--top-k", type=_int_below(1 << 31), metavar="N", help="sample among the N likeliest tokens; 0 for all")
    add("--top-p", type=share, metavar="X", help="sample among the likeliest tokens that make up this probability")
    add("--min-p", type=share, metavar="X", help="sample among tokens at least X times as likely as the best")
    add("--repetition-penalty", type=positive, metavar="X", help="above 1, it discourages tokens that have occurred")
    add("--seed", type=_int_below(1 << 64), metavar="N", help="makes sampling repeatable")
    _add_draft_option(parser)


def _add_draft_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--draft-model", metavar="ID", help="a small model with the same tokenizer, to decode faster")


def _add_chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="ID", help=_MODEL_HELP)
    add("--max-new-tokens", type=count, default=1024, metavar="N", help="of each answer (default: %(default)s)")
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    _add_sampling_options(parser)
    _add_engine_options(parser)


def _add_serve_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, action="append", metavar="ID", help=f"{_MODEL_HELP}; repeatable")
    add("--name", action="append", metavar="TEXT", help="what clients call each --model, in order (default: its ID)")
    add(
        "--adapter",
        action="append",
        default=[],
        type=_named_folder,
        metavar="NAME=FOLDER",
        help="a LoRA adapter of one of the models, which clients call NAME; repeatable",
    )
    add("--truncate", action="store_true", help="truncate long inputs to embed, rerank or classify, by default")
    add("--cors-origin", action="append", default=[], metavar="ORIGIN", help="a web page's origin to allow; repeatable")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=_int_below(1 << 16), default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send as a bearer token (default: DS_KI_API_KEY)")
    add("--max-queue", type=count, default=256, metavar="N", help="requests running or waiting (default: %(default)s)")
    add(
        "--shutdown-timeout",
        type=threshold,
        default=20,
        metavar="SECONDS",
        help="how long requests may run on after SIGTERM or Ctrl-C (default: %(default)s)",
    )
    _add_draft_option(parser)
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    _add_engine_options(parser)


def _add_media_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--audio", nargs="+", type=Path, metavar="FILE", help="for a speech model: WAV, FLAC, Ogg or MP3"
    )
    parser.add_argument("--images", nargs="+", type=Path, metavar="FILE", help="for a vision model")


def _add_accuracy_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="ID", help=_MODEL_HELP)
    add("--original", metavar="ID", help="score --model against the model that it was made from, and --dtype of that")
    add("--dtype", nargs="+", help=f"one or more of {_DTYPES_HELP} (default: fp32, or a quantized model's own)")
    add("--backends", nargs="+", type=str.lower, choices=BACKENDS, help="what to score (default: all three)")
    add("--text", type=Path, metavar="FILE", help="text or JSON lines to compare on (default: a built-in text)")
    _add_media_options(parser)
    add("--samples", type=count, metavar="N", help="windows, passages or images (default: by the kind of model)")
    add("--length", type=count, metavar="N", help="tokens in each (default: 256, or as many as the model takes)")
    add("--lambada", type=Path, metavar="FILE", help="also score the last word of each passage of these JSON lines")
    add("--limit", type=count, metavar="N", help="score only the first N passages of --lambada")
    add("--max-kl", type=threshold, metavar="X", help="fail above this mean KL divergence (default: by dtype)")
    add("--min-cosine", type=threshold, metavar="X", help="fail below this pooled cosine (default: by dtype)")
    add("--max-score-error", type=threshold, metavar="X", help="the same for a reranker's scores, in their deviations")
    add("--max-wer", type=threshold, metavar="X", help="also fail above this word error rate, such as 0.02")
    add("--layers", action="store_true", help="show the error that each layer adds, and what to keep unquantized")
    add("--plot", type=Path, metavar="FILE", help="also draw --layers into a .png, .svg or .pdf (needs matplotlib)")
    _add_engine_options(parser)
    _add_json_option(parser)


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True).add_argument
    subject("--model", metavar="ID", help=_MODEL_HELP)
    subject("--random-1b", action="store_true", help="random weights in the shape of Llama-3.2-1B; no download")
    subject("--ops", action="store_true", help="time the standalone ops, not a model")
    add = parser.add_argument
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    add("--workloads", nargs="+", type=str.lower, choices=WORKLOADS, help="default: all that suit the model")
    add("--no-stock", action="store_true", help="do not time stock transformers")
    add("--batch", type=count, default=8, metavar="N", help="rows of batch decode and encoding (default: 8)")
    add("--length", type=count, metavar="N", help="tokens of prefill (default: 512), or of each encoded row (128)")
    add("--new-tokens", type=count, metavar="N", help="tokens to decode (default: 64), or of a drafted answer (192)")
    add("--text", type=Path, metavar="FILE", help="for a text-to-text model (default: random tokens)")
    _add_media_options(parser)
    add("--repeats", type=count, default=5, metavar="N", help="timed runs, of which the median counts (default: 5)")
    _add_engine_options(parser)
    _add_json_option(parser)


def _add_pack_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="ID", help=_MODEL_HELP)
    add("--dtype", help=f"{_DTYPES_HELP} (default: the model's own)")
    add("--out", required=True, type=Path, metavar="FOLDER", help="a new folder, or a packed one to replace")
    _add_engine_options(parser)


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.add_argument("--all-variants", action="store_true", help="for every processor of this architecture")
