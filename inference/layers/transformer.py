"""Embeddings, layers, the last norm and the LM head."""

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from ..batching.adapters import TokenAdapters, digests
from ..batching.encoder_keys import EncoderKeys
from ..batching.features import Features
from ..batching.step import DenseMask, Integers, check_range
from ..cache.layout import CacheLayout, ModelStates
from ..cache.recurrent import StateLinks
from ..cache.view import CacheView
from ..ops.plan.collectives import all_reduce
from ..ops.plan.embedding import EmbeddingOp
from ..ops.plan.linear import LinearOp
from ..ops.plan.padding import FillPaddingOp
from ..ops.plan.residual import ResidualOp
from ..ops.plan.sample import ScaleLogitsOp
from ..runtime.abi import TOKEN, Table
from ..runtime.target import Target
from ..spec import LayerInputMlpSpec, ModelSpec, PagedKV, Recurrent
from ..weights.entries import EMBEDDING, HEAD
from ..weights.source import take_runs
from ..weights.store import WeightStore
from .arena import Arena
from .attention import CrossAttention
from .frontend import AudioFrontend
from .layer_inputs import LayerInputs
from .positions import RotaryEmbedding
from .sublayer import Sublayer, norm_op

Observer = Callable[[torch.Tensor], None]
"""Is called with each layer's input, and with the last layer's output."""


class Transformer(nn.Module):
    """One stack, as its spec describes it. It owns no weight, but finds each in the store by name."""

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
        frontend = self.stack.embedding.frontend
        self.frontend = None if frontend is None else AudioFrontend(frontend, store, target)
        self.states = ModelStates(target.device)
        writers = (index for index, op in enumerate(self.stack.ops) if isinstance(op.state, PagedKV | Recurrent))
        self._last_state_writer = max(writers, default=0)
        early_layers = sum(isinstance(op, LayerInputMlpSpec) for op in self.stack.ops[: self._last_state_writer])
        self.layer_inputs = LayerInputs(self.stack, early_layers, store, target) if self.stack.layer_inputs else None
        self.sublayers = [
            Sublayer(self.stack, layer, index, self.states, store, target, self.layer_inputs)
            for layer, sublayers in enumerate(self.stack.layers)
            for index in range(len(sublayers))
        ]
        layers = (layer for layer, sublayers in enumerate(self.stack.layers) for _ in sublayers)
        self._layer_of = dict(zip(self.sublayers, layers, strict=True))
        self.final_norm = norm_op("final_norm", self.stack.final_norm, store, target)
        self.embedding, self.linear, self.residual = EmbeddingOp(target), LinearOp(target), ResidualOp(target)
        self.scale_logits, self.fill_padding = ScaleLogitsOp(target), FillPaddingOp(target)
        self.ropes = [RotaryEmbedding(rope) for rope in self.stack.ropes]
        self._long_after = min((rope.long_after or sys.maxsize for rope in self.stack.ropes), default=sys.maxsize)
        self.input_size = self.stack.hidden_size if self.embed_tokens is None else self.embed_tokens.inputs
        self.position_limit = sys.maxsize if self.positions is None else len(self.positions)
        self.cache_layout = CacheLayout(self.states, store.precision.cache)
        """The layout of a cache that a caller may read."""
        self.internal_cache_layout = self.cache_layout
        """The layout of a cache that only the scheduler holds, which may have a narrower dtype."""
        if store.precision.internal_cache_dtype != store.precision.cache:
            self.internal_cache_layout = CacheLayout(self.states, store.precision.internal_cache_dtype)
        self.output_size = self.stack.hidden_size if self.project_out is None else self.project_out.outputs
        self._inputs, self._outputs = ("outer", self.input_size), ("outer", self.output_size)
        self.buffers_needed = [buffer for sublayer in self.sublayers for buffer in sublayer.op.scratch]
        self.buffers_needed += [self._inputs] * bool(self.project_in) + [self._outputs] * bool(self.project_out)

    def new_arena(self, capacity: int) -> Arena:
        rotary_dims = [rope.dim for rope in self.ropes]
        return Arena(capacity, self.stack.hidden_size, self.buffers_needed, self.cache_layout, rotary_dims)

    def inputs(self, arena: Arena) -> torch.Tensor:
        """Return the buffer of the token embeddings."""
        return arena.hidden if self.project_in is None else arena[self._inputs]

    def outputs(self, arena: Arena) -> torch.Tensor:
        """Return the buffer of the last hidden states."""
        return arena.hidden if self.project_out is None else arena[self._outputs]

    def check_ids(self, ids: Integers) -> None:
        check_range("input_ids", ids, self.vocabulary, "tokens in its vocabulary")

    def check_tables(self, table: Table) -> None:
        if self.positions is not None:
            check_range("A position", table["position"], self.position_limit, "positions (max_position_embeddings)")
        if self.types is not None:
            check_range("token_type_ids", table["type"], self.types.shape[0], "token types")

    def check_token(self, token: int, position: int) -> None:
        """Check one token's id and position. This runs at every step, so it avoids numpy, which is slow when cold."""
        if not 0 <= token < self.vocabulary or position >= self.position_limit:
            table = np.array([(token, 0, position, 0, 0, 0, 0)], TOKEN)
            self.check_ids(table["id"])
            self.check_tables(table)

    def uses_long_rope(self, length: int) -> bool:
        """Tell whether a pass over so many positions has longrope's second set of frequencies."""
        return length > self._long_after

    def positions_left(self, length: int) -> int:
        """Return how many more positions the model has, before it ends or longrope changes its frequencies."""
        return min(self.position_limit, sys.maxsize if self.uses_long_rope(length) else self._long_after) - length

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
        links: StateLinks | None = None,
        adapters: TokenAdapters | None = None,
    ) -> None:
        """Set the arena's steps. `length` is one past the largest position of the whole pass. `encoder` has the
        encoder's keys, and the same tokens with the row numbers that those keys go by."""
        if self.store.ranks.size > 1:
            plain = dense is None or dense.probabilities is None
            self.store.ranks.agree("input", table.tobytes(), length, plain, digests(adapters[0] if adapters else ()))
        cos_sin = [rope.cos_sin(table["position"], length) for rope in self.ropes]
        arena.step.load(table, cache, cos_sin, dense, not causal, decoded, links)
        arena.step.adapters.load(adapters)
        if arena.cross_step is not None and encoder is not None:
            keys, tokens = encoder
            arena.cross_step.load(keys.table(tokens), keys.view, dense=keys.dense, decoded=decoded)
            arena.cross_step.adapters.load(adapters)

    def load_features(self, arena: Arena, rows: slice | torch.Tensor, features: Features) -> None:
        """After `load`, give some of the step's tokens their features."""

        def write(buffer: torch.Tensor, values: torch.Tensor) -> None:
            buffer[rows] = values if isinstance(rows, slice) else values.to(buffer)  # Only a slice converts.

        if features.embeddings is not None:
            write(self.inputs(arena), features.embeddings)
        if features.layer_inputs is not None:
            assert self.layer_inputs is not None
            write(arena[self.layer_inputs.given], features.layer_inputs)
        if features.deepstack is not None:
            write(arena.deepstack_of(features.deepstack.shape[1]).transpose(0, 1), features.deepstack)
        if features.cos_sin is not None:
            arena.step.set_rotation(rows, features.cos_sin)

    def write_encoder_keys(self, arena: Arena) -> None:
        """Project an encoder's output in `arena.hidden` to every layer's keys and values, in `arena.cross_step`."""
        for sublayer in self.sublayers:
            if isinstance(sublayer.op, CrossAttention):
                sublayer.op.write_cache(arena)

    def forward(self, arena: Arena, observe: Observer | None = None) -> None:
        """Run the step's ids, or the embeddings in `inputs`, through the stack, and leave the result in `outputs`."""
        self.prefill(arena, observe)
        self.finish(arena, observe)

    def prefill(self, arena: Arena, observe: Observer | None = None) -> None:
        """Run the stack until every state has been written, which is all that a prompt's tokens need."""
        if self.embed_tokens is not None:
            self._embed(arena)
        if self.layer_inputs is not None:
            self.layer_inputs.project_early(arena)
        *earlier, last = self.sublayers[: self._last_state_writer + 1]
        for sublayer in earlier:
            self._begin(sublayer, arena, observe)
            sublayer.end(arena)
        self._begin(last, arena, observe)

    def finish(self, arena: Arena, observe: Observer | None = None) -> None:
        """Run the rest of the stack after `prefill`, on the tokens that the step still has."""
        first, *later = self.sublayers[self._last_state_writer :]
        first.end(arena)
        if self.layer_inputs is not None:
            self.layer_inputs.project_late(arena)
        for sublayer in later:
            self._begin(sublayer, arena, observe)
            sublayer.end(arena)
        self._before_layer(len(self.stack.layers), arena, observe)
        if self.final_norm is not None:
            self.final_norm(arena.step, arena.hidden)
        if self.project_out is not None:
            self.linear(arena.hidden, self.project_out, self.outputs(arena), step=arena.step)

    def _begin(self, sublayer: Sublayer, arena: Arena, observe: Observer | None) -> None:
        if sublayer.begins_layer:
            self._before_layer(self._layer_of[sublayer], arena, observe)
        sublayer.begin(arena)

    def _before_layer(self, layer: int, arena: Arena, observe: Observer | None) -> None:
        if observe is not None:
            observe(arena.hidden)
        if arena.deepstack is not None and 0 < layer <= len(arena.deepstack):
            self.residual(arena.step, arena.deepstack[layer - 1], arena.hidden, arena.hidden, None, 1.0)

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
        if spec.zeroes_padding:
            self.fill_padding(step, summed)
        if summed is not arena.hidden:
            self.linear(summed, self.project_in, arena.hidden, step=step)
