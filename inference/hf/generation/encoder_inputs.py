"""What an encoder-decoder's `generate` has encoded, and its keys and values, which all beams of an input share."""

from typing import Any

import torch

from ...batching.adapters import RowAdapters
from ...batching.encoder_keys import EncodedInput
from ...cache.layout import CacheLayout
from ...engine import cross_attention
from ...engine.request import Request
from ...engine.runner import Runner
from ...families.family import Family
from ..patching import cache, encoder_states
from .stock_loop import NeedsStockLoop

# transformers leaves these among the decoder's inputs, but only the encoder reads them.
_ENCODER_ARGUMENTS = ("input_ids", "inputs_embeds", "input_features")


class EncoderInputs:
    def __init__(self, runner: Runner, family: Family, rows: int, inputs: dict[str, Any], config: Any) -> None:
        """Take the encoder's part out of `inputs`, and leave the decoder's under the names that a decoder has."""
        states = encoder_states.checked(runner, inputs.pop("encoder_outputs")[0], rows)
        mask = inputs.pop("attention_mask", None)
        if mask is None or "encoder_attention_mask" in family.ignores:
            mask = torch.ones(states.shape[:2], dtype=torch.bool, device="cpu")
        visible = encoder_states.visible(runner, mask, states)
        for name in _ENCODER_ARGUMENTS:
            inputs.pop(name, None)
        if inputs.get("position_ids") is not None:
            raise NeedsStockLoop("position_ids")
        inputs |= {name: inputs.pop(f"decoder_{name}", None) for name in ("attention_mask", "position_ids")}
        if family.generates_past_padding and inputs["position_ids"] is None and inputs["attention_mask"] is not None:
            inputs["position_ids"] = (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
        self._runner, self._copies = runner, max(config.num_beams, config.num_return_sequences)
        self._states, self._mask = states[:: self._copies], mask.expand(rows, -1)[:: self._copies] != 0
        if visible.dense is not None or not self._mask.any(1).all():
            raise NeedsStockLoop("an encoder's mask with holes, or with no token")
        self._first: list[int] = visible.table["first"].tolist()

    def encode(self, layout: CacheLayout, adapters: RowAdapters) -> list[EncodedInput]:
        """Return the keys and values for each of the decoder's rows."""
        inputs = cross_attention.write_paged(self._runner, self._states, self._mask, layout, adapters[:: self._copies])
        return [encoded for encoded in inputs for _ in range(self._copies)]

    def fill_cache(self, kv_cache: Any, request: Request) -> None:
        layout, length = request.layout, self._states.shape[1]
        dense = cache.adopt_cross(kv_cache, len(layout.encoder_shapes))
        view = self._runner.grow(dense, len(request.sequences), length, layout.encoder_shapes)
        for row, (sequence, first) in enumerate(zip(request.sequences, self._first, strict=True)):
            encoded = sequence.prompt.encoder_input
            assert encoded is not None
            if encoded.length < length:
                view.clear(slice(row, row + 1), slice(None))
            layout.paged_encoder.to_dense(encoded.tables, view, row, first, range(first, first + encoded.length))
        encoder_states.commit(kv_cache, view, length)
