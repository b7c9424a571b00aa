"""`generate`: streams greedy text, then prints the speed."""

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

    from ..hf.checkpoint import Checkpoint

    checkpoint = Checkpoint(args.model)
    if checkpoint.is_encoder:
        raise ValueError(f"{args.model} is an encoder, which writes no text: accuracy and bench take it")
    chat = bool(checkpoint.tokenizer.chat_template) and not args.raw
    ids = encode(checkpoint.tokenizer, args.prompt, chat)
    checkpoint.check_request(config, 1, ids.shape[1] + args.max_new_tokens - 1)
    engine = checkpoint.engine(config)
    result = stream(engine, checkpoint.tokenizer, ids, args.max_new_tokens, echo=not chat)

    summary = f"\n{ids.shape[1]} prompt tokens in {1000 * result.first:.0f} ms, {result.tokens.numel()} new"
    if result.step is not None:
        rate = speed.streamed_bytes(engine) / result.step / 1e9
        summary += f" at {1 / result.step:.1f} tokens/s, {rate:.1f} GB/s of weights"
        summary += " on each rank" if config.mp_size > 1 else ""
    terminal.say(f"{summary}\n{engine!r}")
    return 0


def encode(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
    """The prompt's tokens, `[1, length]`; as a user's turn if `chat`."""
    texts.checked(prompt, "--prompt", "a byte of another encoding")
    if chat:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt").input_ids


def stream(model: Any, tokenizer: Any, ids: torch.Tensor, new_tokens: int, echo: bool) -> speed.Generation:
    """Prints the continuation as it comes; after the prompt if `echo`."""
    from transformers import TextStreamer

    options = {"tokenizer": tokenizer} if model.generation_config.stop_strings else {}
    speed.timed_generate(model, ids[:, :1], 2, **options)  # What happens only once is no part of the speed.
    streamer = TextStreamer(tokenizer, skip_prompt=not echo, skip_special_tokens=True)
    return speed.timed_generate(model, ids, new_tokens, streamer if terminal.is_first_rank() else None, **options)
