"""The workloads of `bench` for decoders and text encoders, and the minimum work that each one takes."""

from dataclasses import dataclass
from typing import Any

import torch

from . import speed, timer


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    length: int
    new_tokens: int = 0
    """0 for an encoder's pass, 1 for prefill, more for decoding."""

    @property
    def decodes(self) -> bool:
        return self.new_tokens > 1

    @property
    def screened(self) -> bool:
        return self.new_tokens > 0 and self.rows <= 2 and self.name != "sample"

    @property
    def tokens(self) -> int:
        """The number of tokens in one forward pass, whose duration is the first value that `time` returns."""
        return self.rows if self.decodes else self.rows * self.length

    @property
    def label(self) -> str:
        return f"{self.name} {self.rows} x {self.length}" + (f" + {self.new_tokens}" if self.decodes else "")

    def time(self, model: Any) -> tuple[float, float]:
        """Return the seconds of one forward pass (one step, when decoding) and of the whole call."""
        shape, generator = (self.rows, self.length), torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.get_text_config().vocab_size, shape, generator=generator).to(model.device)
        if self.new_tokens:
            sampling = {"do_sample": True, "top_k": 50, "top_p": 0.9} if self.name == "sample" else {}
            result = speed.timed_generate(model, ids, self.new_tokens, **sampling)
            return result.step or result.total, result.total
        mask = torch.ones_like(ids)
        # Reading a value waits for the device.
        elapsed = timer.seconds(lambda: model.base_model(input_ids=ids, attention_mask=mask)[0][0, 0, 0].item())
        return elapsed, elapsed

    def flops(self, skeleton: Any) -> float:
        """Return the FLOPs of one pass: the blocks' matrices, attention, and the LM head on each row's last token."""
        config, head = skeleton.config.get_text_config(), skeleton.get_output_embeddings()
        matrices = sum(
            weight.numel() * share
            for weight, share in speed.streamed_parameters(skeleton.base_model)
            if weight.dim() > 1
        )
        if self.decodes:
            keys = self.length + self.new_tokens / 2
        else:
            keys = self.length / 2 if self.new_tokens else self.length
        attention = 2 * config.num_hidden_layers * config.hidden_size * keys
        return 2 * (self.tokens * (matrices + attention) + (self.rows * head.weight.numel() if self.new_tokens else 0))

    def min_seconds(self, engine: Any, bytes_per_s: float, flops_per_s: float) -> float:
        """Return the roofline time of one pass: that of reading the weights, or of the arithmetic if that is longer."""
        flops = self.flops(engine.module) / engine.inference_config.mp_size
        return max(speed.streamed_bytes(engine, self.screened) / bytes_per_s, flops / flops_per_s)
