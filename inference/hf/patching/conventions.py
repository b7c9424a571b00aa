"""Packs a batch as its family's own forward reads it: default positions, packed sequences and built-in masks."""

from dataclasses import replace

import torch

from ...batching.packing import Batch, Inputs, pack_batch
from ...families.family import Family
from ...spec import StackSpec


def pack_for(family: Family, inputs: Inputs, device: torch.device) -> Batch:
    """Pack `inputs`, which are as the model's caller passed them, by the family's conventions."""
    stack = family.stack
    # Only the caller's own positions mark sequences, and a decoder made bidirectional ignores them.
    if inputs.restarts and (inputs.positions is None or not family.packed_sequences or inputs.causal != stack.causal):
        inputs = replace(inputs, restarts=False)
    if family.always_causal:
        inputs = replace(inputs, causal=True)

    batch = pack_batch(inputs, device)  # Checks the input, before the family's rule reads it.
    if family.positions is not None:
        mask = inputs.mask if inputs.mask is not None and inputs.mask.dim() == 2 else None
        inputs = replace(inputs, positions=family.positions(replace(inputs, mask=mask)))
        batch = pack_batch(inputs, device)
    if (switch := family.longrope_switch) is not None and batch.skips_padding:
        # The stock model picks its frequencies by the largest position, padding included.
        padded = pack_batch(replace(inputs, keep_padding=True), device)
        if batch.table["position"].max(initial=0) < switch <= padded.table["position"].max():
            batch = padded
    if family.always_causal and batch.dense is not None:
        batch = replace(batch, dense=replace(batch.dense, causal=True, windowed=True))
    if stack.embedding.zeroes_padding and batch.dense is not None and batch.key_mask is not None:
        # No range fits a mask with holes. Here the ranges only mark the padding, which does not see its own key.
        batch.table["first"], batch.table["last"] = 0, batch.key_mask.ravel() * batch.length
    return batch


def masks_by_layer_type(
    stack: StackSpec, masks: dict[str, torch.Tensor | None], past: int, length: int
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return the `mask` and `local_mask` of `Inputs` from 4-D masks, where None means causal with no window."""
    full, local = masks.get("full_attention"), masks.get("sliding_attention")
    min_window = min((attention.window for attention in stack.attentions if attention.window), default=past + length)
    if full is None and local is None and past + length <= min_window:
        return None, None
    causal = torch.ones(1, 1, length, past + length, dtype=torch.bool, device="cpu").tril_(past)
    return causal if full is None else full, causal if local is None else local


def may_switch_frequencies(family: Family, prompts: Batch, max_length: int) -> bool:
    """Tell whether longrope may switch frequencies during generation, when a family's own loop may rebuild the
    cache."""
    if (switch := family.longrope_switch) is None:
        return False
    last = prompts.table["position"][prompts.table["slot"] == prompts.past + prompts.length - 1]
    return bool(last.min() < switch <= last.max() + max_length - prompts.length)
