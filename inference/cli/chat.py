"""`chat`: a conversation in the terminal. Each turn reuses the KV cache of the earlier turns."""

import importlib
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .. import terminal
from ..distributed.ranks import Ranks
from . import settings
from .generate import sampling_options, turn
from .startup import importing


def run(args: Namespace) -> int:
    config = settings.resolve(args, args.dtype)
    system_turns = [] if args.system is None else [turn("system", args.system, "--system")]

    with importing():
        from ..hf.chat_messages import with_images
        from ..hf.checkpoint import Checkpoint
        from ..hf.detokenize import Vocabulary
        from .printer import Printer
        from .prompting import Prompter

    checkpoint = Checkpoint(args.model, gguf_file=args.gguf_file)
    prompter = Prompter(checkpoint)
    first_images = prompter.read_images(args.image)
    if checkpoint.is_encoder or not prompter.has_template(bool(first_images)):
        raise ValueError(f"{args.model} has no chat template: choose an instruction-tuned model, or use generate")
    vocabulary = Vocabulary(checkpoint.tokenizer)
    checkpoint.check_request(config, 1, 1)
    engine = checkpoint.engine(config)
    ranks = Ranks() if engine._runner is None else engine._runner.ranks
    options = sampling_options(args)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    if sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # Importing it gives `input` line editing.
        terminal.say(f"{engine!r}\nCtrl-C cuts an answer short, /clear starts again and Ctrl-D leaves.")
        if prompter.takes_images:
            terminal.say("/image FILE adds an image to your next message.")

    turns, images = system_turns, first_images
    while (line := ranks.compute_on_rank0(_read)) is not None:
        if line == "/clear":
            turns, images = system_turns, first_images
            continue
        try:
            if line.startswith("/image ") and prompter.takes_images:
                images = images + prompter.read_images([Path(line.removeprefix("/image ").strip()).expanduser()])
                continue
            with_question = [*turns, with_images(turn("user", line, "The message"), images)]
            inputs = prompter.chat(with_question)
            if (tokens_left := checkpoint.positions - inputs["input_ids"].shape[1]) < 1:
                raise ValueError(f"The conversation exceeds the model's {checkpoint.positions:,} tokens: /clear it")
        except (OSError, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            terminal.say(str(error))
            continue
        printer = Printer(engine, checkpoint.tokenizer, vocabulary)
        _answer(engine, printer, inputs, max_new_tokens=min(args.max_new_tokens, tokens_left), **options)
        turns, images = [*with_question, {"role": "assistant", "content": printer.text}], []
    return 0


def _read() -> str | None:
    """Return the next line that is not blank, or None at the end of the input."""
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip():
                return line
    return None


def _answer(model: Any, printer: Any, inputs: dict[str, torch.Tensor], **options: Any) -> None:
    """Generate an answer into the printer. Ctrl-C ends the answer, and not the command."""
    inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: printer.interrupt())
    try:
        model.generate(
            **{name: tensor.to(model.device) for name, tensor in inputs.items()},
            streamer=printer,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            **printer.options(),
            **options,
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)
