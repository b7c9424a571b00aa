"""Packs a batch as its family's own forward reads it: default positions, packed sequences and built-in masks."""

from dataclasses import replace
from typing import Any

import torch

from ...families.family import ModelMap, Tokens
from ...runtime.batch import Batch, pack
from ...runtime.step import POSITION


def pack_for(layout: ModelMap, shape: tuple[int, int], device: torch.device, **given: Any) -> Batch:
    """Takes the arguments of `pack`, as the caller of the model gave them."""
    architecture, causal, past = layout.architecture, given.get("causal", True), given.get("past", 0)
    # Only the caller's own positions mark sequences, and a decoder made bidirectional ignores them.
    if given.get("positions") is None or not layout.packs or causal != architecture.triangular_masking:
        given["restarts"] = False
    if layout.always_causal:
        given["causal"] = True
    elif architecture.local_attention and not causal:
        raise ValueError("is_causal=False is not supported in a model with a sliding_window")

    batch = pack(shape, device, **given)  # Checks the input, before the family's rule reads it.
    if layout.place is not None:
        mask = given.get("mask")
        mask = mask if mask is not None and mask.dim() == 2 else None
        given["positions"] = layout.place(Tokens(shape[1], past, given.get("ids"), mask, given.get("positions")))
        batch = pack(shape, device, **given)
    if (switch := layout.frequencies_switch) is not None and batch.skips_padding:
        # The stock model picks its frequencies by the largest position, padding included.
        given["keep_padding"] = True
        padded = pack(shape, device, **given)
        if batch.table[:, POSITION].max(initial=0) < switch <= padded.table[:, POSITION].max():
            batch = padded
    if layout.always_causal and batch.dense is not None:
        batch = replace(batch, dense=replace(batch.dense, causal=True, windowed=True))
    return batch


def may_switch_frequencies(layout: ModelMap, prompts: Batch, max_length: int) -> bool:
    """Whether longrope may change its frequencies on the way, where a family's own loop may rebuild the cache."""
    if (switch := layout.frequencies_switch) is None:
        return False
    last = prompts.table[prompts.places(prompts.table).numpy() % prompts.length == prompts.length - 1, POSITION]
    return bool(last.min() < switch <= last.max() + max_length - prompts.length)
