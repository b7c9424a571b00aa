"""`chat`: a conversation in the terminal. Each turn reuses the KV cache of the earlier turns."""

import importlib
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

import torch

from .. import terminal
from ..distributed.ranks import Ranks
from . import settings
from .generate import sampling_options, turn


def run(args: Namespace) -> int:
    config = settings.resolve(args, args.dtype)
    system_turns = [] if args.system is None else [turn("system", args.system, "--system")]

    from ..hf.chat import ChatTemplate
    from ..hf.checkpoint import Checkpoint
    from ..hf.detokenize import Vocabulary
    from .printer import Printer

    checkpoint = Checkpoint(args.model, gguf_file=args.gguf_file)
    if checkpoint.is_encoder or not checkpoint.tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template: choose an instruction-tuned model, or use generate")
    template, vocabulary = ChatTemplate(checkpoint.tokenizer), Vocabulary(checkpoint.tokenizer)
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

    turns = system_turns
    while (line := ranks.compute_on_rank0(_read)) is not None:
        if line == "/clear":
            turns = system_turns
            continue
        try:
            with_question = [*turns, turn("user", line, "The message")]
            ids = template.encode(with_question)
            if (tokens_left := checkpoint.positions - len(ids)) < 1:
                raise ValueError(f"The conversation exceeds the model's {checkpoint.positions:,} tokens: /clear it")
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            terminal.say(str(error))
            continue
        printer = Printer(engine, checkpoint.tokenizer, vocabulary)
        _answer(engine, printer, ids, max_new_tokens=min(args.max_new_tokens, tokens_left), **options)
        turns = [*with_question, {"role": "assistant", "content": printer.text}]
    return 0


def _read() -> str | None:
    """Return the next line that is not blank, or None at the end of the input."""
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip():
                return line
    return None


def _answer(model: Any, printer: Any, prompt: list[int], **options: Any) -> None:
    """Generate an answer into the printer. Ctrl-C ends the answer, and not the command."""
    ids = torch.tensor([prompt], device=model.device)
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: printer.interrupt())
    try:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=printer,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            **printer.options(),
            **options,
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)
