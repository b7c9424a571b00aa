"""Recurrent state: one fixed-size buffer that holds a sequence's state for all recurrent layers.

A state is written once, by the step that makes it. Forks, snapshots and drafts therefore share or drop states, and
never copy them.
"""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..runtime.abi import STATE_LINK
from ..system import huge_pages

_MIN_POOLED_BYTES = 1 << 20


class RecurrentState:
    def __init__(self, memory: torch.Tensor) -> None:
        """`memory` is flat, contiguous and fp32."""
        self.memory, self.address, self.nbytes = memory, memory.data_ptr(), memory.nbytes

    @classmethod
    def empty(cls, size: int, device: torch.device) -> "RecurrentState":
        with torch.inference_mode(False):  # Any caller's thread may run the step that writes it.
            return cls(huge_pages.empty((size,), torch.float32, device))


class StatePool:
    """Reuses the host memory of states that nothing holds any more. Every decode step writes a new state, and for a
    large one the page faults of a fresh allocation would take longer than the writing."""

    def __init__(self) -> None:
        self._lent: list[tuple[weakref.ref[RecurrentState], torch.Tensor]] = []

    def __len__(self) -> int:
        return len(self._lent)

    def take(self, size: int, device: torch.device) -> RecurrentState:
        for index, (holder, memory) in enumerate(self._lent):
            if holder() is None and len(memory) == size:
                state = RecurrentState(memory)
                self._lent[index] = weakref.ref(state), memory
                return state
        state = RecurrentState.empty(size, device)
        if device.type == "cpu" and state.nbytes >= _MIN_POOLED_BYTES:  # Otherwise the allocator reuses it.
            self._lent.append((weakref.ref(state), state.memory))
        return state

    def trim(self, num_spare: int = 0) -> None:
        """Free all but `num_spare` of the unused buffers. With none to spare, also forget those in use."""
        spare = [(holder, memory) for holder, memory in self._lent if holder() is None]
        in_use = [(holder, memory) for holder, memory in self._lent if holder() is not None]
        self._lent = spare[:num_spare] + in_use if num_spare else []


class StateLinks:
    """Tells recurrent ops how a step's tokens follow each other, and which states they read and write.

    `table` is for the kernels (`StateLink` in params/step.h). The rest is for the torch path. The two dicts are by
    token, and also keep the states alive."""

    def __init__(self, num_tokens: int) -> None:
        self.table = np.zeros(num_tokens, STATE_LINK)
        self.sequences: list[Sequence[int]] = []
        self.inputs: dict[int, RecurrentState] = {}
        self.outputs: dict[int, RecurrentState] = {}

    def add_sequence(
        self, tokens: Sequence[int], initial: RecurrentState | None, outputs: Mapping[int, RecurrentState]
    ) -> None:
        """Link one sequence. `tokens` are its indices in the step, in the sequence's own order. It starts from
        `initial`, or from zeros. `outputs[n]` receives the state after the first n of these tokens."""
        self.table["previous"][tokens] = [-1, *tokens[:-1]]
        self.table["next"][tokens] = [*tokens[1:], -1]
        self.sequences.append(tokens)
        if initial is not None:
            self.inputs[tokens[0]] = initial
            self.table["state_in"][tokens[0]] = initial.address
        for count, state in outputs.items():
            self.outputs[tokens[count - 1]] = state
            self.table["state_out"][tokens[count - 1]] = state.address
