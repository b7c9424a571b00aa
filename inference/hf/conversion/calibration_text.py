"""The text for thorough calibration, which the model writes itself."""

import warnings

import torch
from torch import Tensor

from ...engine.core import EngineCore
from ...engine.request import Prompt, Request, SamplingParams, Sequence
from ...engine.runner import Runner
from . import calibration_inputs
from .origin import Origin

_ROWS, _LENGTH = 64, 256
_LARGE_MODEL = 10**9  # With more parameters, a model writes half as many rows, to bound the time.
_PROSE = (
    "Chapter 7\n\nShe had not meant to stay, but",
    '"You knew," he said. "All this time, you',
    "I was nineteen the summer that my brother",
    "The rain had stopped by the time they reached the",
    "he looked at her for a long moment , and then",
    "It was nearly midnight when the phone rang.",
    "The Battle of",
    "Early life and career\n\nBorn in 1921 in",
    "The album was released in",
    "Geography and climate\n\nThe island",
    "Officials said on Tuesday that",
    "In the second half of the season, the team",
    "Abstract. We study the",
    "The species is found in",
    "Honestly, I wasn't sure about this at first, but",
    "Die Stadt liegt am",
)
_CODE = (
    "import os\nimport sys\n\n\ndef",
    "class Connection:\n    def __init__(self,",
    "        if self._closed:\n            raise",
    "    def _parse(self, text, start):\n",
    '    """\n    result = []\n    for',
    "            try:\n                value =",
    "import numpy as np\n\n",
    "def test_",
    "#include <stdio.h>\n\nstatic int",
    "export async function",
    "package main\n\nimport (",
    "public final class",
)
_QUESTIONS = (
    "Explain how vaccines work, step by step.",
    "Write a Python function that merges overlapping intervals, with tests.",
    "A train covers 180 km in 2.5 hours. How long does it take for 450 km? Show your work.",
    "Draft a friendly email that asks my landlord to fix the heating.",
)


def write(origin: Origin, runner: Runner) -> Tensor:
    """Sample `[rows, length]` token ids from `runner`, which runs the origin's model."""
    model, config = origin.model, origin.model.config.get_text_config()
    # The stock forward reads the text too, and GPT-J's and OPT's end at the config's length.
    length = min(_LENGTH, runner.model.positions_left(0))
    if 0 < (getattr(config, "max_position_embeddings", None) or 0) < length:
        length = config.max_position_embeddings
    ends = getattr(model.generation_config, "eos_token_id", None) or getattr(config, "eos_token_id", None) or ()
    # Left to end its text, an instruction-tuned model would soon turn every row into a chat.
    banned = frozenset(end for end in ([ends] if isinstance(ends, int) else ends) if end < config.vocab_size)
    openings, sequences = _openings(origin), []
    for row in range(_ROWS // 2 if model.num_parameters() > _LARGE_MODEL else _ROWS):
        ids = openings[row % len(openings)][: length - 1]
        count = length - len(ids)
        params = SamplingParams(count, min_new_tokens=count, stop_token_ids=banned, temperature=1.0, top_p=0.95)
        sequences.append(Sequence(Prompt(ids), params, seed=row))
    core = EngineCore(runner)
    core.add(request := Request(sequences, runner.model.internal_cache_layout, use_prefix_cache=False))
    total = sum(sequence.params.max_new_tokens for sequence in sequences)
    with origin.progress_bar("Writing calibration text", total) as advance:
        while not request.finished:
            core.step()
            if request.error is not None:
                raise request.error
            advance(len(request.take_outputs()))
    return torch.tensor([sequence.tokens for sequence in sequences], device="cpu")


def _openings(origin: Origin) -> list[list[int]]:
    """Return the starts of prose, code and chats. Without a tokenizer, return pairs of random tokens."""
    model = origin.model
    if (tokenizer := origin.tokenizer_if_any()) is not None:
        openings = [tokenizer(text).input_ids for text in (*_PROSE, *_CODE)]
        for question in _QUESTIONS:
            chat = [{"role": "user", "content": question}]
            if tokenizer.chat_template is None:
                openings.append(tokenizer(f"Question: {question}\nAnswer:").input_ids)
            else:
                openings.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
        if all(ids and max(ids) < model.config.get_text_config().vocab_size for ids in openings):
            return openings
    if model.name_or_path:  # A model that was built in memory is not expected to have one.
        warnings.warn(
            f"{model.name_or_path} has no usable tokenizer, so its calibration text starts from random tokens",
            stacklevel=1,
        )
    return calibration_inputs.tokens(model, _ROWS)[:, :2].tolist()
