"""Embeddings, blocks, the last norm and the LM head."""

from collections.abc import Callable

import torch
from torch import nn

from ..ops.plan.embedding import EmbeddingOp
from ..ops.plan.linear import LinearOp
from ..runtime.step import CacheView, DenseMask, Integers, Table, extremes
from ..runtime.target import Target
from ..spec import ModelSpec
from ..weights.entries import EMBEDDING, HEAD
from ..weights.store import WeightStore
from .arena import Arena
from .block import Block, norm_op
from .positions import RotaryEmbedding


class Transformer(nn.Module):
    """It packs nothing and owns no weight: it finds each in the store by name."""

    def __init__(self, spec: ModelSpec, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.spec, self.stack, self.store, self.target = spec, spec.stack, store, target
        self.embed_tokens, self.head = store.matrices[EMBEDDING], store.matrices.get(HEAD)
        self.positions, self.types = store.tensors.get("positions.weight"), store.tensors.get("types.weight")
        self.project_in, self.project_out = store.matrices.get("project_in"), store.matrices.get("project_out")
        self.embedding_norm = norm_op("embedding_norm", self.stack.embedding.norm, store, target)
        self.blocks = [Block(self.stack, layer, store, target) for layer in range(len(self.stack.layers))]
        self.final_norm = norm_op("final_norm", self.stack.final_norm, store, target)
        self.embedding, self.linear = EmbeddingOp(target), LinearOp(target)
        self.ropes = [RotaryEmbedding(rope) for rope in self.stack.ropes]
        self.cache_shapes = [block.attention.cache_shape for block in self.blocks]
        self._outer = None if self.project_in is None else ("outer", self.embed_tokens.inputs)

    def new_arena(self, capacity: int) -> Arena:
        buffers = [buffer for block in self.blocks for each in block.sublayers for buffer in each.op.scratch]
        buffers += [self._outer] if self._outer else []
        return Arena(capacity, self.stack.hidden_size, buffers, self.cache_shapes, [rope.dim for rope in self.ropes])

    def outer(self, arena: Arena) -> torch.Tensor:
        """The buffer of the token embeddings and of the output. It is `arena.hidden` unless they are projected."""
        return arena.hidden if self._outer is None else arena[self._outer]

    def check_ids(self, ids: Integers) -> None:
        _check_range("input_ids", ids, self.embed_tokens.outputs, "tokens in its vocabulary")

    def check_tables(self, table: Table) -> None:
        if self.positions is not None:
            _check_range("A position", table["position"], len(self.positions), "positions (max_position_embeddings)")
        if self.types is not None:
            _check_range("token_type_ids", table["type"], len(self.types), "token types")

    def load(self, arena: Arena, table: Table, cache: CacheView, length: int, dense: DenseMask | None = None) -> None:
        """Sets the arena's step. `length` is one past the largest position of the whole pass."""
        if self.store.ranks.size > 1:
            self.store.ranks.agree("input", table.tobytes(), length, dense is None or dense.probabilities is None)
        arena.step.load(table, cache, [rope.cos_sin(table["position"], length) for rope in self.ropes], dense)

    def forward(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None = None) -> None:
        """From the step's ids, or embeddings in the outer buffer, to that buffer. `observe` sees each block's input."""
        self._reach_last_block(arena, observe)
        self.finish(arena)

    def prefill(self, arena: Arena) -> None:
        """All that a prompt needs: its cache, and the last block's input in `arena.hidden`. Only the token that
        ends it goes on to `finish`, which spares the others most of a block."""
        self._reach_last_block(arena, None)
        self.blocks[-1].write_cache(arena)

    def finish(self, arena: Arena) -> None:
        """From the last block's input to the outer buffer."""
        self.blocks[-1](arena)
        if self.final_norm is not None:
            self.final_norm(arena.step, arena.hidden)
        if self.project_out is not None:
            self.linear(arena.hidden, self.project_out, self.outer(arena), step=arena.step)

    def _reach_last_block(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None) -> None:
        step, scale = arena.step, self.stack.embedding.scale
        if self.project_in is None:
            self.embedding(step, arena.hidden, self.embed_tokens, self.positions, self.types, scale)
        else:
            self.embedding(step, self.outer(arena), self.embed_tokens, scale=scale)
            self.linear(self.outer(arena), self.project_in, arena.hidden, step=step)
            self.embedding(step, arena.hidden, None, self.positions, self.types)
        if self.embedding_norm is not None:
            self.embedding_norm(step, arena.hidden)
        for block in self.blocks:
            if observe is not None:
                observe(arena.hidden)
            if block is not self.blocks[-1]:
                block(arena)


def _check_range(name: str, values: Integers, count: int, what: str) -> None:
    least, greatest = extremes(values)
    if least < 0 or greatest >= count:
        wrong = least if least < 0 else greatest
        raise ValueError(f"{name} is out of range: {wrong} was given, and the model has {count} {what}")
