"""The workloads of `bench` for encoder-decoder and vision models, which are timed as whole calls."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import families
from ..hf.inputs import Request, image_shape, moved, spectrogram_shape
from ..spec import StackSpec
from . import speed, timer


def random_request(config: Any, kind: str, length: int) -> Request:
    """Return one random input for the model. Its content does not affect the time."""
    generator = torch.Generator().manual_seed(0)
    if kind == "text-to-text":
        return {"input_ids": torch.randint(config.vocab_size, (1, length), generator=generator)}
    if kind == "speech" and (shape := spectrogram_shape(config)):
        return {"input_features": torch.randn(shape, generator=generator)}
    return {"pixel_values": torch.randn(image_shape(config), generator=generator)}


@dataclass(frozen=True)
class Call:
    """One timed call of an encoder-decoder or a vision model, with the same interface as `Workload`."""

    name: str
    request: Request = field(compare=False)
    rows: int = 1
    new_tokens: int = 0
    """0 for a vision model."""
    beams: int = 1

    @property
    def length(self) -> int:
        """The number of input text tokens, or 1 if the input is audio or an image."""
        return self.request["input_ids"].shape[1] if "input_ids" in self.request else 1

    @property
    def tokens(self) -> int:
        """The number of tokens generated, or for a vision model the number of images."""
        return self.new_tokens or self.rows

    @property
    def label(self) -> str:
        if not self.new_tokens:
            return f"encode {self.rows} x {' x '.join(map(str, self.request['pixel_values'].shape[2:]))}"
        source = self.length if "input_ids" in self.request else "a window"
        return f"{self.name if self.beams == 1 else f'{self.beams} beams'}, {source} + {self.new_tokens}"

    def time(self, model: Any) -> tuple[float, float]:
        inputs = moved({name: x.expand(self.rows, *x.shape[1:]) for name, x in self.request.items()}, model)
        start = timer.now()
        if self.new_tokens:
            model.generate(**inputs, **fixed_length_options(model, self.new_tokens, self.beams)).cpu()
        else:
            # Reading a value waits for the device.
            tree_leaves(getattr(model, "get_image_features", model)(**inputs))[0].flatten()[0].item()
        elapsed = timer.now() - start
        return elapsed, elapsed

    def min_work(self, skeleton: Any) -> tuple[float, float, float]:
        """Return the encoder's FLOPs (with the cross-attention keys and values), the FLOPs of all decode steps, and the
        number of weights that each step reads. The input stem is not counted."""
        family, config = families.describe(skeleton.base_model), skeleton.config
        encoder, length = family.stacks[-1].stack, self.length
        if "input_features" in self.request:
            length = config.max_source_positions
        elif "pixel_values" in self.request:
            height, width = self.request["pixel_values"].shape[2:]
            patch = getattr(config, "vision_config", config).patch_size
            length = height // patch * (width // patch)
        encoding = 2 * self.rows * length * (_num_weights(encoder) + 2 * length * _attention_width(encoder))
        if not self.new_tokens:
            return encoding, 0, 0
        decoder = family.stack
        cross = 2 * decoder.hidden_size * _attention_width(decoder)  # Queries and outputs; and as many keys and values.
        weights = _num_weights(decoder) + cross + skeleton.get_output_embeddings().weight.numel()
        step = weights + 2 * (length + self.new_tokens / 2) * _attention_width(decoder)
        return encoding + 2 * length * cross, 2 * step * self.beams * self.new_tokens, weights

    def min_seconds(self, engine: Any, bytes_per_s: float, flops_per_s: float) -> float | None:
        """Return the roofline time: the encoder is compute-bound, and decoding is compute- or memory-bound.
        It is None for a model that is not fused, whose layers are unknown."""
        if (weight_size := speed.weight_size(engine)) is None:
            return None
        encoding, decoding, weights = self.min_work(engine.module)
        reading = self.new_tokens * weights * weight_size / bytes_per_s
        return (encoding / flops_per_s + max(decoding / flops_per_s, reading)) / engine.inference_config.mp_size


def fixed_length_options(model: Any, new_tokens: int, beams: int) -> dict[str, Any]:
    """Return options that make `generate` produce exactly `new_tokens`.
    Whisper is told its language, and decodes its window once."""
    options: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    options |= {"num_beams": beams, "do_sample": False, "num_return_sequences": 1}
    if model.config.model_type == "whisper":
        options["force_unique_generate_call"] = True
        options |= {"language": "en"} if getattr(model.generation_config, "is_multilingual", False) else {}
    return options


def _attention_width(stack: StackSpec) -> int:
    return sum(attention.heads * attention.head_size for attention in stack.attentions)


def _num_weights(stack: StackSpec) -> int:
    inner = sum((2 + mlp.gated) * mlp.intermediate_size for mlp in stack.mlps)
    return stack.hidden_size * (4 * _attention_width(stack) + inner)
