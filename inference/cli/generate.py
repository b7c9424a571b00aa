"""`generate`: streams text and then prints the speed, or answers every prompt of a file."""

import fcntl
import io
import json
import sys
import termios
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from .. import terminal
from ..bench import speed
from ..distributed.ranks import Ranks
from ..records import checked
from . import bulk, settings
from .arguments import DEFAULT_PROMPT
from .startup import importing

IMAGE_PROMPT = "Describe what you see."
_MAX_PIPED_CHARACTERS = 1 << 22
_MAX_SCHEMA_BYTES = 1 << 22


def run(args: Namespace) -> int:
    if args.prompt is not None and not args.prompt.strip():
        raise ValueError("--prompt is empty")
    if (args.input is None) != (args.output is None):
        raise ValueError("--input and --output go together")
    if args.input is not None and (args.prompt is not None or args.image):
        raise ValueError("--input holds the prompts, which are text: it takes no --prompt or --image")
    schema = None if args.response_format is None else _read_schema(args.response_format)
    config = settings.resolve(args, args.dtype)
    job = None if args.input is None else bulk.open_job(bulk.read_input(args), args.output, config)

    with importing():
        from ..hf.chat_messages import with_images
        from ..hf.checkpoint import Checkpoint
        from .prompting import Prompter

    checkpoint = Checkpoint(args.model, gguf_file=args.gguf_file)
    if checkpoint.is_encoder:
        raise ValueError(f"{args.model} is an encoder, which writes no text: embed, accuracy and bench take it")
    prompter = Prompter(checkpoint)
    images = prompter.read_images(args.image)
    chat = prompter.has_template(bool(images)) and not args.raw
    system = [] if args.system is None else [turn("system", args.system, "--system")]
    if system and not chat:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    options = sampling_options(args)
    if schema is not None:
        options |= {"response_format": schema, "tokenizer": checkpoint.tokenizer}

    def encode(text: str) -> dict[str, torch.Tensor]:
        question = with_images({"role": "user", "content": text}, images)
        return prompter.chat([*system, question]) if chat else prompter.raw(text, images)

    if job is not None:
        from ..bulk.generation import Generation

        task = Generation(checkpoint, config, encode, chat, args.seed, max_new_tokens=args.max_new_tokens, **options)
        return bulk.run(args, job, task, checkpoint, config, response_format=schema)

    inputs = None
    if terminal.is_first_rank():  # The ranks share one standard input, so only the first reads it.
        inputs = encode(_prompt(args.prompt, IMAGE_PROMPT if images else DEFAULT_PROMPT))
        checkpoint.check_request(config, 1, inputs["input_ids"].shape[1] + args.max_new_tokens - 1)
    engine = checkpoint.engine(config)
    ranks = Ranks() if engine._runner is None else engine._runner.ranks
    inputs = ranks.compute_on_rank0(lambda: inputs)
    assert inputs is not None
    if args.seed is not None:
        torch.manual_seed(args.seed)
    result = stream(engine, checkpoint.tokenizer, inputs, args.max_new_tokens, not chat, **options)

    summary = (
        f"\n{inputs['input_ids'].shape[1]} prompt tokens in {1000 * result.first:.0f} ms, {result.tokens.numel()} new"
    )
    if result.step is not None:
        tokens_per_step = (result.tokens.numel() - 1) / max(result.passes, 1)
        rate = speed.streamed_bytes(engine) / (result.step * tokens_per_step) / 1e9
        summary += f" at {1 / result.step:.1f} tokens/s, {rate:.1f} GB/s of weights"
        summary += " on each rank" if config.mp_size > 1 else ""
        summary += f", {tokens_per_step:.2f} tokens a step" if tokens_per_step > 1 else ""
    terminal.say(f"{summary}\n{engine!r}")
    return 0


def _read_schema(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_SCHEMA_BYTES + 1)
    if len(data) > _MAX_SCHEMA_BYTES:
        raise ValueError(f"{path} has more than {_MAX_SCHEMA_BYTES:,} bytes")
    try:
        schema = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must hold a JSON schema, which is an object")
    return schema


def _prompt(option: str | None, default: str) -> str:
    """Return `--prompt`, or else what is piped in, or else the default question."""
    if option is not None:
        if _has_piped_input():  # It is left unread, since a shell's `while read` loop shares it with its commands.
            warnings.warn("The piped input is not read, because --prompt is given", stacklevel=1)
        return checked(option, "--prompt", "a byte of another encoding")
    if sys.stdin is None or sys.stdin.isatty() or not sys.stdin.readable():
        return default
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    text = sys.stdin.read(_MAX_PIPED_CHARACTERS + 1)
    if not text:  # Services and CI jobs have an empty standard input.
        warnings.warn(f"Standard input is empty, so the prompt is {default!r}", stacklevel=1)
        return default
    if len(text) > _MAX_PIPED_CHARACTERS:
        raise ValueError(f"The piped prompt has more than {_MAX_PIPED_CHARACTERS:,} characters")
    if "\0" in text:
        raise ValueError("The piped prompt is not UTF-8 text: it holds NUL bytes")
    if not text.strip():
        raise ValueError("The piped prompt is blank")
    return checked(text.rstrip("\n"), "The piped prompt", "a byte of another encoding")


def _has_piped_input() -> bool:
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except (AttributeError, OSError):  # There is no standard input, or it is not a file or a pipe.
        return False


def sampling_options(args: Namespace) -> dict[str, Any]:
    """Return the sampling arguments of `generate`. Decoding is greedy unless an option asks for sampling."""
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    sampling = {name: value for name, value in sampling.items() if value is not None and args.temperature != 0}
    penalty = {} if args.repetition_penalty is None else {"repetition_penalty": args.repetition_penalty}
    return {"do_sample": bool(sampling), **sampling, **penalty}


def turn(role: str, text: str, name: str) -> dict[str, str]:
    return {"role": role, "content": checked(text, name, "a byte of another encoding")}


def stream(
    model: Any, tokenizer: Any, /, inputs: dict[str, torch.Tensor], new_tokens: int, echo: bool, **options: Any
) -> speed.Generation:
    """Print the continuation as it is generated, after the prompt if `echo`, and return its timing."""
    from ..hf.detokenize import Vocabulary
    from .printer import Printer

    ids, media = inputs["input_ids"], {name: x.to(model.device) for name, x in inputs.items() if name != "input_ids"}
    printer = Printer(model, tokenizer, Vocabulary(tokenizer), ids[0].tolist() if echo else ())
    options |= printer.options()
    speed.timed_generate(model, ids[:, -1:], 2, **options)  # Warm up, so that one-time costs are not timed.
    if echo and terminal.is_first_rank():
        print(tokenizer.decode(ids[0], skip_special_tokens=True), end="", flush=True)
    return speed.timed_generate(model, ids, new_tokens, printer, **media, **options)
