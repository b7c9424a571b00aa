"""Stock transformers, through `generate` and the forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation import BaseStreamer

from inference.bench import stacks

from ..catalog import MAX_OUTPUT_TOKENS, OUTPUT_TOKENS
from .base import Runner, Setting


class StepStreamer(BaseStreamer):
    """Reports each generated column. The first thing that `generate` streams is the prompt."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.on_step = on_step
        self.seen_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self.seen_prompt:
            self.on_step()
        self.seen_prompt = True

    def end(self) -> None:
        pass


class Stock(Runner):
    def __init__(self, setting: Setting) -> None:
        torch.set_num_threads(setting.threads)
        self.kind = setting.model.kind
        loader = getattr(transformers, setting.model.auto_class)
        model = loader.from_pretrained(setting.source, dtype="auto" if setting.model.is_random else "float32").eval()
        if setting.model.is_decoder:
            model.generation_config.eos_token_id = None
        self.description = f"transformers {transformers.__version__}, torch {torch.__version__}"
        self.model = self.convert(model, setting.format)

    def convert(self, model: Any, weight_format: str) -> Any:
        """Turn the fp32 model into what is timed."""
        if weight_format == "bf16":
            for parameter in model.parameters():  # as from_pretrained does, this leaves RoPE's frequencies in fp32
                parameter.data = parameter.data.bfloat16()
        return model

    def generate_options(self, ids: np.ndarray) -> dict[str, Any]:
        return {}

    @torch.no_grad()
    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> np.ndarray:
        prompt = torch.from_numpy(ids)
        tokens = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            streamer=StepStreamer(on_step),
            **self.generate_options(ids),
        )
        return tokens[:, ids.shape[1] :].numpy()

    @torch.no_grad()
    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self.model(torch.from_numpy(ids)).logits.float().numpy()

    @torch.no_grad()
    def encode(self, ids: np.ndarray) -> np.ndarray:
        return self.model(torch.from_numpy(ids)).last_hidden_state.float().numpy()

    @torch.no_grad()
    def generate_seq2seq(self, source: np.ndarray, beams: int, fixed_length: bool) -> list[int]:
        options = stacks.fixed_length_options(self.model, OUTPUT_TOKENS, beams)
        options |= {} if fixed_length else {"max_new_tokens": MAX_OUTPUT_TOKENS, "min_new_tokens": 0}
        tokens = self.model.generate(torch.from_numpy(source), **options)[0].tolist()
        start = 4 if source.ndim == 3 else 1  # Whisper's prompt has the language and the task.
        return [token for token in tokens[start:] if token != self.model.config.eos_token_id]


RUNNER = Stock
