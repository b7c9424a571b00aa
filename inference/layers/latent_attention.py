"""Multi-head latent attention, as multi-query attention on the compressed cache between two products for each head."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from ..cache.layout import ModelStates
from ..ops.plan.latent_attention import LatentHeadsOp, RegroupHeadsOp
from ..ops.plan.moe import Experts, GroupedLinearOp, Routing
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import LatentAttentionSpec, RopeSpec
from ..weights.layout import PANEL
from ..weights.packed import PackedWeight, Packer
from ..weights.quantized import INT8
from ..weights.store import WeightStore
from .arena import Arena, Buffer
from .attention import Attention


class LatentAttention(Attention):
    """The products for each head run as a mixture of experts would if every token chose every expert."""

    def __init__(
        self,
        spec: LatentAttentionSpec,
        name: str,
        layer: int,
        states: ModelStates,
        store: WeightStore,
        target: Target,
        ropes: Sequence[RopeSpec],
    ) -> None:
        super().__init__(spec, name, layer, states, store, target, ropes)
        if spec.rope is None or ropes[spec.rope].dim != spec.rotary_size:
            raise ValueError(f"Latent attention needs a rotary embedding of {spec.rotary_size} channels")
        # transformers caches rotated pairs as two halves, so they are put in that order before the rotation.
        self._interleaved, self.rotary = self.rotary.interleaved, replace(self.rotary, interleaved=False)
        self._rotary_size, heads = spec.rotary_size, self.heads.queries

        self._latent_norm = Norm.stored(f"{name}.latent_norm", spec.latent_norm, store)
        self.low_rank, self.queries = store.matrices.get(f"{name}.low_rank"), store.matrices[f"{name}.queries"]
        self._low_rank_norm = (
            None if spec.low_rank is None else Norm.stored(f"{name}.low_rank_norm", spec.low_rank.norm, store)
        )
        expand = store.matrices[f"{name}.expand"]
        self.to_latent = Experts(_transposed_keys(expand, spec, heads, target), heads, spec.latent_size, self.linear)
        self.to_values = Experts(expand, heads, spec.value_size, self.linear)
        self.grouped_linear, self.regroup = GroupedLinearOp(target), RegroupHeadsOp(target)
        self.latent_heads = LatentHeadsOp(target)

        # Buffers of one name share their memory, and each is dead by the time that the next of its name is written.
        # "qkv" holds in turn the low-rank queries, their unrotated parts, attention's input and the values by head;
        # "context" the queries, attention's result and the values by token.
        self._compressed, self._low_rank = ("compressed", spec.head_size), ("qkv", self.queries.inputs)
        self._queries, self._unrotated = ("context", self.queries.outputs), ("qkv", heads * spec.unrotated_size)
        self._latents, self._routing = (
            ("latents", heads * spec.latent_size),
            ("routing", Routing.row_size(heads, heads)),
        )
        self._values_by_head, self._values = ("qkv", heads * spec.value_size), ("context", heads * spec.value_size)
        self.scratch += [self._compressed, self._low_rank, self._queries, self._unrotated]
        self.scratch += [self._latents, self._routing, self._values_by_head, self._values]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        step, compressed, queries, qkv = arena.step, arena[self._compressed], arena[self._queries], arena[self._qkv]
        self.linear(x, self.qkv, compressed, step=step, norm=norm)
        if self.low_rank is not None:
            self.linear(x, self.low_rank, arena[self._low_rank], step=step, norm=norm)
            x, norm = arena[self._low_rank], self._low_rank_norm
        self.linear(x, self.queries, queries, step=step, norm=norm)
        absorbed = self._multiply_heads(arena, queries, 0, self.to_latent, self._unrotated, self._latents)
        self.latent_heads(step, queries, absorbed, compressed, self._latent_norm, self._interleaved, qkv)
        self.rope_and_cache(step, self.cache_index, self.heads, qkv, self.rotary)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        context, first = self._attend(arena, arena.step, arena[self._qkv]), self._rotary_size
        values = self._multiply_heads(arena, context, first, self.to_values, self._latents, self._values_by_head)
        self.regroup.merge(arena.step, values, arena[self._values])
        self.out(arena.step, arena[self._values], residual, out)

    def _multiply_heads(
        self, arena: Arena, x: torch.Tensor, first_channel: int, matrices: Experts, inputs: Buffer, outputs: Buffer
    ) -> torch.Tensor:
        """Multiply each head of `x`, from `first_channel` on, by its own matrix. The results are sorted by head."""
        routing = Routing.within(arena[self._routing], matrices.count, matrices.count)
        by_head, result = arena[inputs].view(-1, matrices.weight.inputs), arena[outputs].view(-1, matrices.outputs)
        self.regroup.split(arena.step, x, first_channel, by_head, routing.offsets)
        self.grouped_linear(by_head, matrices, routing, result, from_tokens=False)
        return result


def _transposed_keys(expand: PackedWeight, spec: LatentAttentionSpec, heads: int, target: Target) -> PackedWeight:
    """Pack the transpose of each head's key rows of `expand`, which takes that head's query to the latent's space.

    Quantized weights are rounded a second time here, so they get 8 bits even if `expand` has 4."""
    rows = torch.arange(expand.outputs, device=target.device).view(heads, -1)[:, spec.value_size :]
    keys = expand.gather(rows[:, : spec.unrotated_size].flatten()).view(heads, spec.unrotated_size, spec.latent_size)
    in_whole_panels = F.pad(keys, (0, -spec.latent_size % PANEL)).mT.flatten(0, 1).contiguous()
    return Packer.for_target(target).pack(in_whole_panels, INT8 if expand.format.quantized else expand.format.selected)
