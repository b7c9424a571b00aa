"""What an encoder-decoder's `generate` has encoded, and its keys and values, which all beams of an input share."""

from typing import Any

import torch

from ...cache import paged as pages
from ...engine import encoder_keys
from ...engine.runner import Runner
from ...engine.sequence import Sequence
from ...families.family import Family
from ..patching import cache, encoder_states
from .rules import NeedsStockLoop

# transformers leaves these among the decoder's inputs, but only the encoder reads them.
_ENCODERS_OWN = ("input_ids", "inputs_embeds", "input_features")


class Sources:
    def __init__(self, runner: Runner, family: Family, rows: int, inputs: dict[str, Any], config: Any) -> None:
        """Takes the encoder's part out of `inputs`, and leaves the decoder's under the names that a decoder has."""
        states = encoder_states.checked(runner, inputs.pop("encoder_outputs")[0], rows)
        mask = inputs.pop("attention_mask", None)
        if mask is None or "encoder_attention_mask" in family.ignores:
            mask = torch.ones(states.shape[:2], dtype=torch.bool, device="cpu")
        seen = encoder_states.visible(runner, mask, states)
        for name in _ENCODERS_OWN:
            inputs.pop(name, None)
        if inputs.get("position_ids") is not None:
            raise NeedsStockLoop("position_ids")
        inputs |= {name: inputs.pop(f"decoder_{name}", None) for name in ("attention_mask", "position_ids")}
        if family.generates_past_padding and inputs["position_ids"] is None and inputs["attention_mask"] is not None:
            inputs["position_ids"] = (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
        self._runner, self._copies = runner, max(config.num_beams, config.num_return_sequences)
        self._states, self._real = states[:: self._copies], mask.expand(rows, -1)[:: self._copies] != 0
        if seen.dense is not None or not self._real.any(1).all():
            raise NeedsStockLoop("an encoder's mask with holes, or with no token")
        self._first: list[int] = seen.table["first"].tolist()

    def attach(self, sequences: list[Sequence], layout: pages.PageLayout) -> None:
        encoded = encoder_keys.in_pages(self._runner, self._states, self._real, layout)
        for row, sequence in enumerate(sequences):
            sequence.encoded = encoded[row // self._copies]

    def fill_cache(self, kv_cache: Any, sequences: list[Sequence]) -> None:
        layers, length = len(self._runner.model.blocks), self._states.shape[1]
        buffers = cache.adopt(kv_cache.cross_attention_cache, layers)
        view = self._runner.grow(buffers, len(sequences), length)
        for row, (sequence, first) in enumerate(zip(sequences, self._first, strict=True)):
            assert sequence.encoded is not None
            if sequence.encoded.length < length:
                view.clear(slice(row, row + 1), slice(None))
            pages.to_dense(sequence.encoded.pages, view, row, first, range(first, first + sequence.encoded.length))
        encoder_states.commit(kv_cache, view, length)
