"""`generate`: streams text, then prints the speed."""

from argparse import Namespace
from typing import Any

import torch

from .. import terminal
from ..bench import speed
from ..evaluate import texts
from . import settings


def run(args: Namespace) -> int:
    if not args.prompt.strip():
        raise ValueError("--prompt is empty")
    config = settings.resolve(args, args.dtype)

    from ..hf.checkpoint import Checkpoint, encode

    checkpoint = Checkpoint(args.model)
    if checkpoint.is_encoder:
        raise ValueError(f"{args.model} is an encoder, which writes no text: accuracy and bench take it")
    chat = bool(checkpoint.tokenizer.chat_template) and not args.raw
    prompt = texts.checked(args.prompt, "--prompt", "a byte of another encoding")
    system = [] if args.system is None else [turn("system", args.system, "--system")]
    if system and not chat:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    ids = encode(checkpoint.tokenizer, [*system, turn("user", prompt, "--prompt")] if chat else prompt)
    checkpoint.check_request(config, 1, ids.shape[1] + args.max_new_tokens - 1)
    engine = checkpoint.engine(config)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    result = stream(engine, checkpoint.tokenizer, ids, args.max_new_tokens, not chat, **sampling_options(args))

    summary = f"\n{ids.shape[1]} prompt tokens in {1000 * result.first:.0f} ms, {result.tokens.numel()} new"
    if result.step is not None:
        drafted = (result.tokens.numel() - 1) / max(result.passes, 1)
        rate = speed.streamed_bytes(engine) / (result.step * drafted) / 1e9
        summary += f" at {1 / result.step:.1f} tokens/s, {rate:.1f} GB/s of weights"
        summary += " on each rank" if config.mp_size > 1 else ""
        summary += f", {drafted:.2f} tokens a step" if drafted > 1 else ""
    terminal.say(f"{summary}\n{engine!r}")
    return 0


def sampling_options(args: Namespace) -> dict[str, Any]:
    """For `generate`. It is greedy unless an option asks for sampling."""
    given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in given.items() if value is not None and args.temperature != 0}
    penalty = {} if args.repetition_penalty is None else {"repetition_penalty": args.repetition_penalty}
    return {"do_sample": bool(given), **given, **penalty}


def turn(role: str, text: str, name: str) -> dict[str, str]:
    return {"role": role, "content": texts.checked(text, name, "a byte of another encoding")}


def stream(
    model: Any, tokenizer: Any, ids: torch.Tensor, new_tokens: int, echo: bool, **options: Any
) -> speed.Generation:
    """Prints the continuation as it comes; after the prompt if `echo`."""
    from transformers import TextStreamer

    options |= {"tokenizer": tokenizer} if model.generation_config.stop_strings else {}
    speed.timed_generate(model, ids[:, :1], 2, **options)  # What happens only once is no part of the speed.
    streamer = TextStreamer(tokenizer, skip_prompt=not echo, skip_special_tokens=True)
    return speed.timed_generate(model, ids, new_tokens, streamer if terminal.is_first_rank() else None, **options)
