"""What `bench` times in an encoder-decoder or a vision model: whole calls."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import families
from ..hf.inputs import Request, image_shape, moved, spectrogram_shape
from ..spec import StackSpec


def random_request(config: Any, kind: str, length: int) -> Request:
    """One input. Its content has no bearing on the time."""
    generator = torch.Generator().manual_seed(0)
    if kind == "text-to-text":
        return {"input_ids": torch.randint(config.vocab_size, (1, length), generator=generator)}
    if kind == "speech" and (shape := spectrogram_shape(config)):
        return {"input_features": torch.randn(shape, generator=generator)}
    return {"pixel_values": torch.randn(image_shape(config), generator=generator)}


@dataclass(frozen=True)
class Call:
    """It has the interface of a `Workload`."""

    name: str
    request: Request = field(compare=False)
    rows: int = 1
    new_tokens: int = 0
    """0 for a vision model."""
    beams: int = 1

    @property
    def length(self) -> int:
        """Of the text."""
        return self.request["input_ids"].shape[1] if "input_ids" in self.request else 1

    @property
    def tokens(self) -> int:
        """Those that it makes, or its images."""
        return self.new_tokens or self.rows

    @property
    def label(self) -> str:
        if not self.new_tokens:
            return f"encode {self.rows} x {' x '.join(map(str, self.request['pixel_values'].shape[2:]))}"
        source = self.length if "input_ids" in self.request else "a window"
        return f"{self.name if self.beams == 1 else f'{self.beams} beams'}, {source} + {self.new_tokens}"

    def time(self, model: Any) -> tuple[float, float]:
        given = moved({name: x.expand(self.rows, *x.shape[1:]) for name, x in self.request.items()}, model)
        start = time.perf_counter()
        if self.new_tokens:
            model.generate(**given, **exactly(model, self.new_tokens, self.beams)).cpu()
        else:
            tree_leaves(getattr(model, "get_image_features", model)(**given))[0].flatten()[
                0
            ].item()  # It waits for a GPU.
        elapsed = time.perf_counter() - start
        return elapsed, elapsed

    def least_work(self, skeleton: Any) -> tuple[float, float, float]:
        """The arithmetic of the encoder, with its keys and values for the decoder; the arithmetic of all decode steps;
        and the weights that each of those reads. The stem is left out."""
        family, config = families.describe(skeleton.base_model), skeleton.config
        encoder, length = family.stacks[-1].stack, self.length
        if "input_features" in self.request:
            length = config.max_source_positions
        elif "pixel_values" in self.request:
            height, width = self.request["pixel_values"].shape[2:]
            patch = getattr(config, "vision_config", config).patch_size
            length = height // patch * (width // patch)
        encoding = 2 * self.rows * length * (_weights(encoder) + 2 * length * _head_channels(encoder))
        if not self.new_tokens:
            return encoding, 0, 0
        decoder = family.stack
        cross = 2 * decoder.hidden_size * _head_channels(decoder)  # Queries and outputs; and as many keys and values.
        weights = _weights(decoder) + cross + skeleton.get_output_embeddings().weight.numel()
        step = weights + 2 * (length + self.new_tokens / 2) * _head_channels(decoder)
        return encoding + 2 * length * cross, 2 * step * self.beams * self.new_tokens, weights

    def least_seconds(self, skeleton: Any, weight_size: float, bytes_per_s: float, flops_per_s: float) -> float:
        """The hardware's limit: the encoder at the peak arithmetic, and the steps at that or at the bandwidth."""
        encoding, decoding, weights = self.least_work(skeleton)
        return encoding / flops_per_s + max(
            decoding / flops_per_s, self.new_tokens * weights * weight_size / bytes_per_s
        )


def exactly(model: Any, new_tokens: int, beams: int) -> dict[str, Any]:
    """Options of `generate`. Whisper is told its language, and decodes its window once."""
    options: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    options |= {"num_beams": beams, "do_sample": False, "num_return_sequences": 1}
    if model.config.model_type == "whisper":
        options["force_unique_generate_call"] = True
        options |= {"language": "en"} if getattr(model.generation_config, "is_multilingual", False) else {}
    return options


def _head_channels(stack: StackSpec) -> int:
    return sum(each.heads * each.head_size for each in stack.attentions)


def _weights(stack: StackSpec) -> int:
    inner = sum((2 + each.gated) * each.intermediate_size for each in stack.mlps)
    return stack.hidden_size * (4 * _head_channels(stack) + inner)
