"""Packs a batch as its family's own forward reads it: default positions, packed sequences and built-in masks."""

from dataclasses import replace

import torch

from ...batching.packing import Batch, Inputs, pack_batch
from ...families.family import Family
from ...spec import StackSpec


def pack_for(family: Family, inputs: Inputs, device: torch.device) -> Batch:
    """`inputs` are as the caller of the model gave them."""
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
    return batch


def masks_by_layer_type(
    stack: StackSpec, masks: dict[str, torch.Tensor | None], past: int, length: int
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The `mask` and `local_mask` of `Inputs`, from 4-D masks among which None is causal and has no window."""
    full, local = masks.get("full_attention"), masks.get("sliding_attention")
    reach = min((each.window for each in stack.attentions if each.window), default=past + length)
    if full is None and local is None and past + length <= reach:
        return None, None
    causal = torch.ones(1, 1, length, past + length, dtype=torch.bool, device="cpu").tril_(past)
    return causal if full is None else full, causal if local is None else local


def may_switch_frequencies(family: Family, prompts: Batch, max_length: int) -> bool:
    """Whether longrope may change its frequencies on the way, where a family's own loop may rebuild the cache."""
    if (switch := family.longrope_switch) is None:
        return False
    last = prompts.table["position"][prompts.table["slot"] == prompts.past + prompts.length - 1]
    return bool(last.min() < switch <= last.max() + max_length - prompts.length)
