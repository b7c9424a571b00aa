"""The torch path of attention on a GPU, which also handles heads too wide for the kernels. Sequences of similar length
are batched into one SDPA call, in the cache's dtype, or in fp32 for an int8 cache."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...batching.attention_schedule import sequence_starts
from ...batching.step import Integers, Step
from .heads import AttentionParams, Heads

_MAX_MASKED_QUERIES = 512  # A masked run is cut into pieces, which bounds the mask and skips hidden keys.
_MAX_KEYS_PER_CALL = 1 << 16  # Bounds the copy of the cache that one call gathers.
_MAX_EXPLICIT_KEYS = 1 << 12  # Where SDPA does not fit, a call also holds all its scores.


@dataclass(frozen=True)
class Group:
    """S runs of tokens, padded to Q queries and K keys by repeating their last ones, so no unwritten slot is read."""

    tokens: Tensor
    """`[S, Q]`: token indices in the step."""
    rows: Tensor
    """`[S, 1, 1]`: cache rows."""
    slots: Tensor
    """`[S, 1, K]`: cache slots."""
    causal: bool
    bounds: Tensor | None
    """`[3, S, 1, Q or 1, 1]`: each query's first key, last key and own slot, as indices into K. None for no mask."""
    unpadded: Tensor | None
    """The indices into `tokens.flatten()` that are not padding. None if there is no padding."""


def _groups(step: Step, rules: AttentionParams, device: torch.device) -> list[Group]:
    """Group the tokens that see at least one key into SDPA calls."""
    table = step.table
    first, last = rules.visible_keys(table, step.two_sided)
    buckets = defaultdict(list)
    for start, stop in pairwise([*sequence_starts(table), len(table)]):
        run = start + np.flatnonzero(last[start:stop] > first[start:stop])
        if not len(run):
            continue
        low, lengths = first[run[0]], last[run] - first[run]
        kind = "masked"
        if rules.is_plain and (first[run] == low).all():
            kind = "full" if (lengths == lengths[0]).all() else kind
            kind = "causal" if (lengths == np.arange(1, len(run) + 1)).all() else kind
        for piece in np.array_split(run, -(-len(run) // _MAX_MASKED_QUERIES) if kind == "masked" else 1):
            keys = int(last[piece].max() - first[piece].min())
            buckets[kind, (len(piece) - 1).bit_length(), (keys - 1).bit_length()].append(piece)
    result = []
    for (kind, _, bits), pieces in buckets.items():
        size = max((_MAX_KEYS_PER_CALL if rules.fits_sdpa else _MAX_EXPLICIT_KEYS) >> bits, 1)
        for offset in range(0, len(pieces), size):
            result.append(_group(step, rules, pieces[offset : offset + size], kind, device))
    return result


def _group(step: Step, rules: AttentionParams, pieces: list[Integers], kind: str, device: torch.device) -> Group:
    table, counts = step.table, np.array([len(piece) for piece in pieces])
    indices = np.arange(counts.max())
    tokens = np.stack([piece[np.minimum(indices, len(piece) - 1)] for piece in pieces])
    first, last = rules.visible_keys(table[tokens], step.two_sided)
    low, high = first.min(1, keepdims=True), last.max(1, keepdims=True)
    slots = np.minimum(low + np.arange((high - low).max()), high - 1)
    bounds = (np.stack([first, last, table["slot"][tokens]]) - low)[:, :, None, :, None]
    unmasked = kind == "causal" or (kind == "full" and np.ptp(high - low) == 0)

    def to_device(values: Integers) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=True)

    return Group(
        to_device(tokens),
        to_device(table["row"][tokens[:, 0]][:, None, None]),
        to_device(slots[:, None]),
        kind == "causal",
        None if unmasked else to_device(bounds[:, :, :, :1] if kind == "full" else bounds),
        to_device(np.flatnonzero(indices < counts[:, None])) if np.ptp(counts) else None,
    )


def attend(step: Step, layer: int, heads: Heads, qkv: Tensor, rules: AttentionParams, out: Tensor) -> None:
    key = "groups", heads, rules.mask_key
    if key not in step.derived:
        kv_heads = (torch.arange(heads.queries, device=qkv.device)[:, None] + heads.group_offset) // heads.group
        step.derived[key] = kv_heads, _groups(step, rules, qkv.device)
    kv_heads, groups = step.derived[key]
    queries, results = heads.queries_of(qkv), out[: step.count].zero_().unflatten(1, (-1, heads.size))
    for group in groups:
        cached = step.cache.read(layer, group.rows, group.slots, kv_heads[:1] if heads.kv == 1 else kv_heads)
        keys, values = (part.expand(-1, heads.queries, -1, -1) for part in cached)
        _attend_group(group, queries, keys, values, rules, results)


def _attend_group(
    group: Group, queries: Tensor, keys: Tensor, values: Tensor, rules: AttentionParams, out: Tensor
) -> None:
    """`queries` and `out` are fp32 `[tokens, heads, size]`; `keys` and `values` are `[S, heads, K, size]`."""
    mask = None
    if group.bounds is not None:
        mask = rules.mask(torch.arange(keys.shape[2], device=keys.device), *group.bounds)
        mask = mask if rules.is_plain else mask.to(keys.dtype)
    query = queries[group.tokens].to(keys.dtype).transpose(1, 2)
    if not rules.fits_sdpa:
        assert mask is not None and group.bounds is not None
        result = rules.attend_explicitly(query, keys, values, mask, group.bounds[2])
    else:
        result = _sdpa_without_cudnn(query, keys, values, mask, group.causal, rules.scale)
    tokens, result = group.tokens.flatten(), result.transpose(1, 2).flatten(0, 1)
    if group.unpadded is not None:
        tokens, result = tokens[group.unpadded], result[group.unpadded]
    out.index_copy_(0, tokens, result.float())


def _sdpa_without_cudnn(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """Run SDPA, but where torch would choose cuDNN, which plans anew for each shape and thread, use its next choice.

    `sdpa_kernel` would do the same by changing flags that all threads share.
    """
    inputs = query, keys, values
    if torch._fused_sdp_choice(*inputs, mask, is_causal=causal, scale=scale) == SDPBackend.CUDNN_ATTENTION.value:
        params = torch.backends.cuda.SDPAParams(*inputs, mask, 0.0, causal, False)
        # Flash attention takes no mask, and its heads need no padding, since cuDNN's are multiples of 8 too.
        if torch.backends.cuda.can_use_flash_attention(params):
            return torch.ops.aten._scaled_dot_product_flash_attention(*inputs, is_causal=causal, scale=scale)[0]
        if torch.backends.cuda.can_use_efficient_attention(params):
            bias = None if mask is None else _aligned_bias(mask, query)
            efficient = torch.ops.aten._scaled_dot_product_efficient_attention
            return efficient(*inputs, bias, compute_log_sumexp=False, is_causal=causal, scale=scale)[0]
    return F.scaled_dot_product_attention(*inputs, mask, is_causal=causal, scale=scale)


def _aligned_bias(mask: Tensor, query: Tensor) -> Tensor:
    """Convert `mask` for the memory-efficient kernel: additive, not broadcast, with strides that are multiples of 8."""
    keys = mask.shape[-1]
    bias = query.new_zeros(*mask.shape[:-1], keys + -keys % 8)[..., :keys]
    bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
    return bias.expand(*query.shape[:-1], keys)
