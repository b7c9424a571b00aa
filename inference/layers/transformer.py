"""Embeddings, blocks, the last norm and the LM head."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from ..config import Architecture
from ..ops.plan.embedding import EmbeddingOp
from ..ops.plan.linear import LinearOp
from ..runtime.step import POSITION, TYPE, CacheView, DenseMask, Table, extremes
from .arena import Arena
from .attention import AttentionWeights
from .block import Block, LoneNorm
from .mlp import MlpWeights
from .positions import Frequencies, plain_frequencies, turns
from .storage import Affine, Storage


@dataclass(frozen=True)
class TransformerWeights:
    words: torch.Tensor
    blocks: Iterable[tuple[AttentionWeights, MlpWeights]]
    positions: torch.Tensor | None = None
    types: torch.Tensor | None = None
    embedding_norm: Affine | None = None
    final_norm: Affine | None = None
    project_in: Affine | None = None
    """From the width of the word embeddings to the blocks', where they differ; `project_out` goes back."""
    project_out: Affine | None = None
    head: Affine | None = None
    """Tied if its weight is `words` itself."""
    frequencies: Frequencies | None = None


class Transformer(nn.Module):
    def __init__(self, storage: Storage, weights: TransformerWeights) -> None:
        super().__init__()
        self.storage, self.config = storage, storage.config
        if storage.ranks.size > 1:
            settings = self.config.model_dump_json(include={*Architecture.model_fields, "dtype"})
            sample = weights.words.detach()[-1].float().numpy(force=True)  # Tells checkpoints and seeds apart.
            storage.ranks.agree("model and dtype", settings, sample.tobytes())
        self.final_norm = LoneNorm(storage, weights.final_norm)
        head, before_head = weights.head, self.final_norm.norm if weights.project_out is None else None
        self.head = None if head is None else storage.matrix(head, conditioned=True, after=before_head)
        tied = self.head if head and head.weight is weights.words else None
        self.words = tied or storage.matrix(Affine(weights.words), conditioned=True)
        self.positions, self.types = storage.vector(weights.positions), storage.vector(weights.types)
        self.project_in = None if weights.project_in is None else storage.matrix(weights.project_in)
        self.project_out = None if weights.project_out is None else storage.matrix(weights.project_out)
        self.embedding_norm = LoneNorm(storage, weights.embedding_norm)
        self.blocks = [Block(storage, *halves, layer) for layer, halves in enumerate(weights.blocks)]
        self.embedding, self.linear = EmbeddingOp(self.config), LinearOp(self.config)
        if not self.blocks:
            raise ValueError("The model has no layers")
        self.cache_shape = self.blocks[0].attention.cache_shape
        self._frequencies = None
        if self.config.rotary_dim > 0:
            self._frequencies = weights.frequencies or plain_frequencies(self.config)

    def new_arena(self, capacity: int) -> Arena:
        heads, inner = self.blocks[0].attention.heads, self.blocks[0].mlp.up.outputs
        return Arena(capacity, self.storage, heads, len(self.blocks), inner, self.words.inputs)

    def check_ids(self, ids: Table) -> None:
        _check_range("input_ids", ids, self.words.outputs, "tokens in its vocabulary")

    def check_tables(self, table: Table) -> None:
        if self.positions is not None:
            _check_range("A position", table[:, POSITION], len(self.positions), "positions (max_position_embeddings)")
        if self.types is not None:
            _check_range("token_type_ids", table[:, TYPE], len(self.types), "token types")

    def load(self, arena: Arena, table: Table, cache: CacheView, length: int, dense: DenseMask | None = None) -> None:
        """Sets the arena's step. `length` is one past the largest position of the whole pass."""
        if self.storage.ranks.size > 1:
            self.storage.ranks.agree("input", table.tobytes(), length, dense is None or dense.probabilities is None)
        arena.step.load(table, cache, self._frequencies and turns(self._frequencies, table[:, POSITION], length), dense)

    def forward(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None = None) -> None:
        """From the step's ids, or embeddings in `arena.outer`, to `arena.outer`. `observe` sees each block's input."""
        self._reach_last_block(arena, observe)
        self.finish(arena)

    def fill(self, arena: Arena) -> None:
        """All that a prompt needs: its cache, and the last block's input in `arena.hidden`. Only the token that
        ends it goes on to `finish`, which spares the others most of a block."""
        self._reach_last_block(arena, None)
        self.blocks[-1].attention.project(arena, arena.hidden)

    def finish(self, arena: Arena) -> None:
        """From the last block's input to `arena.outer`."""
        self.blocks[-1](arena)
        self.final_norm(arena.step, arena.hidden)
        if self.project_out is not None:
            self.linear(arena.hidden, self.project_out, arena.outer, step=arena.step)

    def _reach_last_block(self, arena: Arena, observe: Callable[[torch.Tensor], None] | None) -> None:
        step, scale = arena.step, self.config.embedding_scale
        if self.project_in is None:
            self.embedding(step, arena.hidden, self.words, self.positions, self.types, scale)
        else:
            self.embedding(step, arena.outer, self.words, scale=scale)
            self.linear(arena.outer, self.project_in, arena.hidden, step=step)
            self.embedding(step, arena.hidden, None, self.positions, self.types)
        self.embedding_norm(step, arena.hidden)
        for block in self.blocks:
            if observe is not None:
                observe(arena.hidden)
            if block is not self.blocks[-1]:
                block(arena)


def _check_range(name: str, values: Table, count: int, what: str) -> None:
    least, greatest = extremes(values)
    if least < 0 or greatest >= count:
        wrong = least if least < 0 else greatest
        raise ValueError(f"{name} is out of range: {wrong} was given, and the model has {count} {what}")
