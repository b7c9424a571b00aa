"""Embeddings, blocks, the last norm and the LM head."""

import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ..batching.encoder_keys import EncoderKeys
from ..batching.step import DenseMask, Integers, check_range
from ..cache.view import CacheView
from ..ops.plan.collectives import all_reduce
from ..ops.plan.embedding import EmbeddingOp
from ..ops.plan.linear import LinearOp
from ..ops.plan.sample import ScaleLogitsOp
from ..runtime.abi import TOKEN, Table
from ..runtime.target import Target
from ..spec import ModelSpec
from ..weights.entries import EMBEDDING, HEAD
from ..weights.source import take_runs
from ..weights.store import WeightStore
from .arena import Arena
from .block import Block, norm_op
from .positions import RotaryEmbedding


class Transformer(nn.Module):
    """It packs nothing and owns no weight: it finds each in the store by name."""

    def __init__(
        self, spec: ModelSpec, store: WeightStore, target: Target, logits_bias: torch.Tensor | None = None
    ) -> None:
        """`logits_bias` is what the model adds to the result of its head, in fp32."""
        super().__init__()
        self.spec, self.stack, self.store, self.target = spec, spec.stack, store, target
        self.embed_tokens, self.head = store.matrices.get(EMBEDDING), store.matrices.get(HEAD)
        self.vocabulary, self.logits_size = store.vocabulary(EMBEDDING), store.vocabulary(HEAD)
        self.biased_head = self.head
        if self.head is not None and logits_bias is not None:
            self.biased_head = self.head.with_bias(take_runs(logits_bias, [store.ranks.shard_range(self.logits_size)]))
        self.positions, self.types = store.tensors.get("positions.weight"), store.tensors.get("types.weight")
        self.project_in, self.project_out = store.matrices.get("project_in"), store.matrices.get("project_out")
        self.embedding_norm = norm_op("embedding_norm", self.stack.embedding.norm, store, target)
        self.blocks = [Block(self.stack, layer, store, target) for layer in range(len(self.stack.layers))]
        self.final_norm = norm_op("final_norm", self.stack.final_norm, store, target)
        self.embedding, self.linear = EmbeddingOp(target), LinearOp(target)
        self.scale_logits = ScaleLogitsOp(target)
        self.ropes = [RotaryEmbedding(rope) for rope in self.stack.ropes]
        self._long_after = min((rope.long_after or sys.maxsize for rope in self.stack.ropes), default=sys.maxsize)
        self.input_size = self.stack.hidden_size if self.embed_tokens is None else self.embed_tokens.inputs
        self.position_limit = sys.maxsize if self.positions is None else len(self.positions)
        self.cache_shapes = [block.attention.cache_shape for block in self.blocks]
        self.unseen_cache_shapes = [
            replace(each, dtype=store.precision.internal_cache_dtype) for each in self.cache_shapes
        ]
        self.output_size = self.stack.hidden_size if self.project_out is None else self.project_out.outputs
        self._inputs, self._outputs = ("outer", self.input_size), ("outer", self.output_size)
        self.buffers_needed = [
            buffer for block in self.blocks for each in block.sublayers for buffer in each.op.scratch
        ]
        self.buffers_needed += [self._inputs] * bool(self.project_in) + [self._outputs] * bool(self.project_out)

    def new_arena(self, capacity: int) -> Arena:
        stack, rotary_dims = self.stack, [rope.dim for rope in self.ropes]
        return Arena(
            capacity, stack.hidden_size, self.buffers_needed, self.cache_shapes, rotary_dims, stack.reads_encoder
        )

    def inputs(self, arena: Arena) -> torch.Tensor:
        """The buffer of the token embeddings."""
        return arena.hidden if self.project_in is None else arena[self._inputs]

    def outputs(self, arena: Arena) -> torch.Tensor:
        """The buffer of the last hidden states."""
        return arena.hidden if self.project_out is None else arena[self._outputs]

    def check_ids(self, ids: Integers) -> None:
        check_range("input_ids", ids, self.vocabulary, "tokens in its vocabulary")

    def check_tables(self, table: Table) -> None:
        if self.positions is not None:
            check_range("A position", table["position"], len(self.positions), "positions (max_position_embeddings)")
        if self.types is not None:
            check_range("token_type_ids", table["type"], len(self.types), "token types")

    def check_token(self, token: int, position: int) -> None:
        """Both checks for one token. It runs at every step, when numpy is not in the processor's caches."""
        if not 0 <= token < self.vocabulary or position >= self.position_limit:
            table = np.array([(token, 0, position, 0, 0, 0, 0)], TOKEN)
            self.check_ids(table["id"])
            self.check_tables(table)

    def is_long(self, length: int) -> bool:
        """Whether a pass over so many positions has longrope's second set of frequencies."""
        return length > self._long_after

    def room_after(self, length: int) -> int:
        """How many more positions exist, and have the same frequencies."""
        return min(self.position_limit, sys.maxsize if self.is_long(length) else self._long_after) - length

    def load(
        self,
        arena: Arena,
        table: Table,
        cache: CacheView,
        length: int,
        dense: DenseMask | None = None,
        causal: bool = True,
        decoded: int = -1,
        encoder: tuple[EncoderKeys, Table] | None = None,
    ) -> None:
        """Sets the arena's steps. `length` is one past the largest position of the whole pass. `encoder` has the
        tokens again, in the cache rows by which it knows them."""
        if self.store.ranks.size > 1:
            self.store.ranks.agree("input", table.tobytes(), length, dense is None or dense.probabilities is None)
        cos_sin = [rope.cos_sin(table["position"], length) for rope in self.ropes]
        arena.step.load(table, cache, cos_sin, dense, not causal, decoded)
        if arena.cross_step is not None and encoder is not None:
            keys, tokens = encoder
            arena.cross_step.load(keys.table(tokens), keys.view, dense=keys.dense, decoded=decoded)

    def write_encoder_keys(self, arena: Arena) -> None:
        """From an encoder's output in `arena.hidden` to every layer's keys and values, in the step's cache."""
        for block in self.blocks:
            if block.cross_attention is not None:
                block.cross_attention.write_cache(arena)

    def forward(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None = None) -> None:
        """From the step's ids, or embeddings in `inputs`, to `outputs`. `observe` sees each block's input, and
        the last one's output."""
        self._reach_last_block(arena, observe)
        self.finish(arena, observe)

    def prefill(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None = None) -> None:
        """All that a prompt needs: its cache, and the last block's input in `arena.hidden`. Only decoded tokens
        go on to `finish`, which spares the others most of a block."""
        self._reach_last_block(arena, observe)
        self.blocks[-1].write_cache(arena)

    def finish(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None = None) -> None:
        """From the last block's input to `outputs`."""
        self.blocks[-1](arena)
        if observe is not None:
            observe(arena.hidden)
        if self.final_norm is not None:
            self.final_norm(arena.step, arena.hidden)
        if self.project_out is not None:
            self.linear(arena.hidden, self.project_out, self.outputs(arena), step=arena.step)

    def _embed(self, arena: Arena) -> None:
        step, spec, summed = arena.step, self.stack.embedding, self.inputs(arena)
        ranks, projects_first = self.store.ranks, self.project_in is not None and not spec.width
        tables = (None, None) if projects_first or ranks.rank else (self.positions, self.types)
        self.embedding(step, summed, self.embed_tokens, *tables, spec.scale, ranks.shard_range(self.vocabulary).start)
        all_reduce(ranks, step, summed)
        if projects_first:
            self.linear(summed, self.project_in, arena.hidden, step=step)
            summed = arena.hidden
            self.embedding(step, summed, None, self.positions, self.types)
        if self.embedding_norm is not None:
            self.embedding_norm(step, summed)
        if summed is not arena.hidden:
            self.linear(summed, self.project_in, arena.hidden, step=step)

    def _reach_last_block(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None) -> None:
        if self.embed_tokens is not None:
            self._embed(arena)
        for block in self.blocks:
            if observe is not None:
                observe(arena.hidden)
            if block is not self.blocks[-1]:
                block(arena)
