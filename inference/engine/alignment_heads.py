"""The weights of a few heads of cross-attention, for a sequence that has been generated. The attention kernel forms no
weights, so one pass over the tokens finds these heads' queries, and torch multiplies them by the cached keys."""

from collections.abc import Sequence

import numpy as np
import torch

from ..batching.encoder_keys import EncoderKeys
from ..layers.attention import CrossAttention
from ..runtime.abi import TOKEN
from .request import Prompt
from .runner import Runner


def attention_weights(
    runner: Runner, prompt: Prompt, new_tokens: list[int], heads: Sequence[Sequence[int]]
) -> torch.Tensor:
    """Return fp32 `[heads, new tokens, encoder positions]`. Each of `heads` is a layer and a head in it."""
    model, encoded, tokens = runner.model, prompt.encoder_input, prompt.token_ids + new_tokens
    assert encoded is not None
    ops = [sublayer.op for sublayer in model.sublayers if isinstance(sublayer.op, CrossAttention)]
    table, slots = np.zeros(len(tokens), TOKEN), np.arange(len(tokens))
    table["id"], table["position"], table["slot"] = tokens, slots + prompt.first_position, slots
    table["last"] = slots + 1
    weights = torch.zeros(len(heads), len(new_tokens), encoded.length, dtype=torch.float32, device=runner.device)
    finished_layers = iter(range(-1, len(ops)))

    with runner.bucket(len(table)) as bucket:

        def after_layer(hidden: torch.Tensor) -> None:
            layer = next(finished_layers)
            op = ops[layer]
            wanted = {index: head for index, (at, head) in enumerate(heads) if at == layer and head in op.own_heads}
            if not wanted:
                return
            queries = bucket.arena[op._queries][len(prompt.token_ids) : len(tokens)].unflatten(1, (-1, op.heads.size))
            keys = encoded.view.read(op.cache_index, slice(1), slice(encoded.length))[0][0]
            for index, head in wanted.items():
                own = head - op.own_heads.start
                torch.softmax(queries[:, own] * op.rules.scale @ keys[own].float().T, -1, out=weights[index])

        length, encoder = prompt.first_position + len(tokens), (EncoderKeys.of([encoded]), table)
        adapters = [prompt.adapter], table["row"]
        model.load(bucket.arena, table, bucket.arena.scratch_cache, length, encoder=encoder, adapters=adapters)
        model(bucket.arena, after_layer)
        runner.ranks.all_reduce(weights)
    return weights
