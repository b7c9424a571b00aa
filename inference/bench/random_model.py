"""A model with Llama-3.2-1B's shape and random weights: too large for any processor cache, and no download."""

from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from ..config import InferenceConfig
from ..hf.checkpoint import Checkpoint
from ..hf.conversion.origin import Origin
from ..hf.loading.pretrained import Pretrained

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# The values are repeated to fill a matrix, as drawing a billion is slow. The count is a prime, so that rows differ.
_NUM_RANDOM_VALUES = 1_000_003


def random_llama() -> Checkpoint:
    return Checkpoint(_RandomLlama())


class _RandomLlama(Pretrained):
    def __init__(self) -> None:
        config = transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True, dtype=torch.bfloat16)
        super().__init__("random-1b", config, torch.bfloat16)

    def origin(self, requested: InferenceConfig) -> Origin:
        floating = requested.dtype if requested.dtype is not None and requested.dtype.is_floating_point else None
        return Origin(self.stock_model(floating))

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        return build(self.config, dtype or self.dtype)


def build(config: Any, dtype: torch.dtype) -> Any:
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    values = 0.02 * torch.randn(_NUM_RANDOM_VALUES, generator=torch.Generator().manual_seed(0))
    for parameter in model.requires_grad_(False).parameters():
        for part in parameter.view(-1).split(_NUM_RANDOM_VALUES):
            part.copy_(values[: len(part)] + (parameter.dim() == 1))  # The only vectors are the norms' gains.
    return model.eval()
