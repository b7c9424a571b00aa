"""Runs `python -m inference accuracy` over several models, dtypes and back ends, and prints Markdown.

Decoders are scored on 4 windows of 256 tokens, encoders on 200 passages. Any other option is passed on to the command.
"""

import argparse
import sys
from typing import Any

from inference import terminal
from inference.cli import accuracy, guarded
from inference.cli.arguments import Parser, parse

MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
]


def markdown(report: dict[str, Any]) -> str:
    return (
        f"### {report['model']}\n\nOn {report['sample']}.\n\n{terminal.markdown(accuracy.COLUMNS, report['results'])}\n"
    )


def matrix(requests: list[argparse.Namespace]) -> int:
    reports = []
    for request in requests:
        reports.append(accuracy.measure(request))
        if not request.json:
            terminal.say(markdown(reports[-1]))
    if requests[0].json:
        terminal.print_json(reports)
    return 0 if all(report["passed"] for report in reports) else 1


def main(argv: list[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="ID")
    parser.add_argument("--dtype", nargs="+", default=["fp32", "fp16", "bf16", "int8", "int4"])
    parser.add_argument("--text", metavar="FILE", help="text or JSON lines (default: the built-in text)")
    args, extra_options = parser.parse_known_args(argv)
    options = ["--dtype", *args.dtype, *([f"--text={args.text}"] if args.text else []), *extra_options]
    requests = [parse(["accuracy", f"--model={model}", *options]) for model in args.models]
    return guarded(lambda: matrix(requests))


if __name__ == "__main__":
    sys.exit(main())
