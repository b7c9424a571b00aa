"""A sequence's paged cache takes what its architecture's formula says, at the sizes of real checkpoints."""

import pytest
import torch
import transformers

from inference import families
from inference.cache.layout import CacheLayout, ModelStates
from inference.cache.paged import pages_for
from inference.hf.skeleton import without_weights

TOKENS = 32_768
# For each architecture: its config, the vectors that it caches as (count, size), and its count of recurrent floats.
ARCHITECTURES = {
    "latent": ("deepseek_v3", {"num_hidden_layers": 4}, [(4 * TOKENS, 512 + 64)], 0),
    "grouped-query": ("llama", {"num_hidden_layers": 4, "num_key_value_heads": 8}, [(4 * TOKENS * 2 * 8, 128)], 0),
    "window": ("gemma2", {"num_hidden_layers": 4}, [(2 * TOKENS * 2 * 4, 256), (2 * 4096 * 2 * 4, 256)], 0),
    "shared KV": (
        "gemma4_text",
        {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "num_key_value_heads": 1},
        [(TOKENS * 2, 512), (5 * 512 * 2, 256)],
        0,
    ),
    "recurrent": (
        "qwen3_5_text",
        {"num_hidden_layers": 4},
        [(TOKENS * 2 * 4, 256)],
        3 * (4 * (16 + 16 + 32) * 128 + 32 * 128 * 128),
    ),
}


def layout_of(family, options, dtype):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = transformers.AutoConfig.for_model(family, **options)
    stack = families.describe(without_weights(transformers.MODEL_MAPPING[type(config)], config)).stack
    states = ModelStates(torch.device("meta"))
    for index, layer in enumerate(stack.layers):
        for sublayer in layer:
            if sublayer.op.state is not None:
                states.add(index, sublayer.op.state)
    return CacheLayout(states, dtype)


@pytest.mark.parametrize(("dtype", "scale_bytes"), [(torch.bfloat16, 0), (torch.int8, 4)], ids=["bf16", "int8"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_long_sequence_takes_exactly_its_formulas_bytes(name, dtype, scale_bytes):
    family, options, vectors, recurrent_floats = ARCHITECTURES[name]
    layout = layout_of(family, options, dtype)
    pages = {group: pages_for(TOKENS) - group.first_page_needed(TOKENS) for group in layout.paged.groups}
    taken = sum(count * group.page_bytes for group, count in pages.items()) + layout.recurrent_bytes
    assert taken == sum(count * (size * dtype.itemsize + scale_bytes) for count, size in vectors) + 4 * recurrent_floats
