"""Asks a small chat model one question: stock, then wrapped in the same dtype, then in int8."""

import argparse
import sys

import torch

from inference import init_inference, terminal
from inference.bench import speed
from inference.cli import generate, guarded
from inference.cli.arguments import DEFAULT_PROMPT, Parser, count
from inference.cli.prompting import Prompter
from inference.hf.checkpoint import Checkpoint
from inference.records import checked

COLUMNS = {
    "model": ("", ""),
    "rate": ("Tokens/s", ".1f"),
    "speedup": ("Speed-up", ".1f"),
    "bandwidth": ("GB/s", ".1f"),
    "text": ("Text", ""),
}


def demo(args: argparse.Namespace) -> int:
    checkpoint = Checkpoint(args.model)
    tokenizer = checkpoint.tokenizer
    prompt = checked(args.prompt, "--prompt", "a byte of another encoding")
    prompter, messages = Prompter(checkpoint), [{"role": "user", "content": prompt}]
    inputs = prompter.chat(messages) if prompter.has_text_template else prompter.raw(prompt, [])
    terminal.say(f"{args.model}; threads: {torch.get_num_threads()}\n> {args.prompt}")
    rows, stock = [], None
    for name, dtype in {"stock fp32": None, "wrapped fp32": "fp32", "wrapped int8": "int8"}.items():
        model = checkpoint.load(torch.float32)
        if dtype is not None:
            model = init_inference(model, dtype=dtype, **speed.TIMING_CONFIG)
        terminal.say(f"\n--- {name}" + (f": {model!r}" if dtype else ""))
        result = generate.stream(model, tokenizer, inputs, args.max_new_tokens, echo=False)
        stock = stock or result
        if result.step is None or stock.step is None:
            raise ValueError("The answer is one token long, which is too short to time")
        text = "the same" if torch.equal(result.tokens, stock.tokens) else "differs"
        rates = {"rate": 1 / result.step, "bandwidth": speed.streamed_bytes(model) / result.step / 1e9}
        rows.append({"model": name, **rates, "speedup": stock.step / result.step, "text": dtype and text})
    terminal.table(COLUMNS, rows)
    return 0


def main(argv: list[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="ID")
    parser.add_argument("--prompt", default=DEFAULT_PROMPT, metavar="TEXT")
    parser.add_argument("--max-new-tokens", type=count, default=64, metavar="N")
    args = parser.parse_args(argv)
    return guarded(lambda: demo(args))


if __name__ == "__main__":
    sys.exit(main())
