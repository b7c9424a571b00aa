"""A multi-token prediction head, as a one-layer transformer with a second input. spec/mtp.py has its formula."""

import torch

from ..spec import ModelSpec
from ..spec.mtp import mtp_stack
from ..weights.entries import HEAD
from ..weights.entries.mtp import MTP, MTP_INPUTS
from .arena import Arena
from .sublayer import stored_norm
from .transformer import Observer, Transformer


class MtpHead(Transformer):
    def __init__(self, model: Transformer) -> None:
        """Build the head whose weights are in the store of `model`."""
        stack, store = mtp_stack(model.stack), model.store.part(MTP)
        assert stack is not None
        store.matrices[HEAD] = model.store.matrices[HEAD]
        super().__init__(ModelSpec(stack, model.spec.head, model.spec.logits), store, model.target)
        self._tokens, self._token_scale = model.embed_tokens, model.stack.embedding.scale
        self._norms = [stored_norm(f"{name}_input.norm", stack.final_norm, store) for name in MTP_INPUTS]
        self._projections = [store.matrices[f"{name}_input.project"] for name in MTP_INPUTS]

    @staticmethod
    def is_in(model: Transformer) -> bool:
        return any(name.startswith(MTP) for name in model.store.matrices)

    def hidden_inputs(self, arena: Arena) -> torch.Tensor:
        """Return the buffer for the hidden state from which each of the step's tokens was chosen."""
        return arena.branch

    def prefill(self, arena: Arena, observe: Observer | None = None) -> None:
        """The projection runs in two halves, so each norm is a prologue and nothing has to be concatenated."""
        step, (token_norm, hidden_norm), (token_half, hidden_half) = arena.step, self._norms, self._projections
        self.embedding(step, arena.hidden, self._tokens, scale=self._token_scale)
        self.linear(arena.hidden, token_half, arena.middle, step=step, norm=token_norm)
        self.linear(
            self.hidden_inputs(arena), hidden_half, arena.hidden, step=step, norm=hidden_norm, residual=arena.middle
        )
        super().prefill(arena, observe)
