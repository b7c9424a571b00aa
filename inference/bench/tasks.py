"""Measures the gain of speculative decoding (drafts) and prefix caching (reuse) on real prompts.
Every other timing turns them off."""

import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import terminal
from ..hf.chat import ChatTemplate
from . import speed, timer

SHARED_TOKENS, NEW_TOKENS = 1500, 20
MIN_POSITIONS = 2048
"""The context length that a model needs for these workloads."""
DRAFT_COLUMNS = {
    "task": ("Task", ""),
    "plain_tokens_per_s": ("Tokens/s", ".1f"),
    "tokens_per_s": ("With drafts", ".1f"),
    "tokens_per_step": ("Tokens a step", ".2f"),
    "speedup": ("Speed-up", ".2f"),
    "call_speedup": ("With the prompt", ".2f"),
    "text": ("Text", ""),
}


def prompts() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("tasks.toml").read_text(encoding="utf-8"))


def drafts(engine: Any, tokenizer: Any, new_tokens: int, repeats: int) -> list[dict[str, Any]]:
    """Time greedy answers without speculative decoding and then with it. Each prompt's median run counts."""
    runner, config = engine._runner, engine._runner.config
    template = ChatTemplate(tokenizer)

    def answer(prompt: str, speculate: bool) -> speed.Generation:
        runner.config = config.model_copy(update={"speculate": speculate, "prefix_cache_mb": 0})
        ids = torch.tensor([template.encode([{"role": "user", "content": prompt}])])
        return speed.timed_generate(engine, ids, new_tokens, min_new_tokens=2, tokenizer=tokenizer)

    rows = []
    try:
        answer(prompts()["code edit"][0], True)  # Records the plans of every size.
        for task, texts in terminal.progress(list(prompts().items()), "drafts"):
            runs = {(text, on): partial(answer, text, on) for text in texts for on in (False, True)}
            results = timer.interleave(runs, repeats, warm_up=False)
            plain, drafted = ([_median_run(results[text, on]) for text in texts] for on in (False, True))
            rows.append({"task": task, **_compare(plain, drafted)})
    finally:
        runner.config = config
    return rows


def _median_run(runs: list[speed.Generation]) -> speed.Generation:
    return sorted(runs, key=lambda run: run.total)[len(runs) // 2]


def _compare(plain: list[speed.Generation], drafted: list[speed.Generation]) -> dict[str, Any]:
    def later_tokens(runs: list[speed.Generation]) -> int:
        return sum(run.tokens.numel() - 1 for run in runs)

    def rate(runs: list[speed.Generation]) -> float:
        return later_tokens(runs) / sum(run.total - run.first for run in runs)

    same = all(torch.equal(one.tokens, other.tokens) for one, other in zip(plain, drafted, strict=True))
    return {
        "plain_tokens_per_s": rate(plain),
        "tokens_per_s": rate(drafted),
        "tokens_per_step": later_tokens(drafted) / max(sum(run.passes for run in drafted), 1),
        "speedup": rate(drafted) / rate(plain),
        "call_speedup": sum(run.total for run in plain) / sum(run.total for run in drafted),
        "text": "the same" if same else "differs",
    }


def reuse(engine: Any, tokenizer: Any, repeats: int) -> dict[str, float]:
    """Return the time to the first token for an uncached prompt, and for one where only the last tokens are new."""
    text = tokenizer("\n\n".join(prompt for texts in prompts().values() for prompt in texts) * 3).input_ids

    def first_token(ending: int) -> float:
        ids = torch.tensor([text[:SHARED_TOKENS] + text[ending * NEW_TOKENS :][:NEW_TOKENS]])
        return 1000 * speed.timed_generate(engine, ids, 1, tokenizer=tokenizer).first

    def uncached() -> float:
        engine._runner.prefix_cache.clear()
        return first_token(1)

    runs = {"fresh_ms": uncached, "reused_ms": lambda: first_token(2)}
    times = timer.medians(timer.interleave(runs, repeats, progress=partial(terminal.progress, label="reuse")))
    return times | {"speedup": times["fresh_ms"] / times["reused_ms"]}


def describe_reuse(result: dict[str, float]) -> str:
    return (
        f"With {SHARED_TOKENS:,} tokens seen before and {NEW_TOKENS} new ones, the first token takes "
        f"{result['reused_ms']:,.0f} ms instead of {result['fresh_ms']:,.0f}: {result['speedup']:.0f} times sooner."
    )
