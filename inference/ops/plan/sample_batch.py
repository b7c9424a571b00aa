"""The sampler's inputs and outputs for one step, held where its kernels can read and write them."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...runtime.abi import MAX_TOP_LOGPROBS, SAMPLE_SETTINGS
from ...runtime.transfer import Download, upload

Int32s = NDArray[np.int32]
_NO_TOKENS: Int32s = np.zeros(0, np.int32)


class LogitBias:
    """Values to add to some tokens' logits; minus infinity bans a token. They go to each device only once."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids = np.fromiter(biases.keys(), np.int64).clip(-1, np.iinfo(np.int32).max).astype(np.int32)
        self._values = np.fromiter(biases.values(), np.float32)
        self._on_devices: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def tensors(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the token ids and their values."""
        if device not in self._on_devices:
            self._on_devices[device] = _to_device(self._ids, device), _to_device(self._values, device)
        return self._on_devices[device]


class SampleSettings(NamedTuple):
    """How to choose a token from one row of logits. Kernels get it as the struct of this name in params/sample.h."""

    uniform: float = 0.0
    """The random draw, in [0, 1)."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    history: Int32s = _NO_TOKENS
    """The prompt and the generated tokens, for the penalties. It is empty if there are none."""
    prompt_length: int = 0
    bias: LogitBias | None = None
    banned_ids: Sequence[int] = ()
    mask: Int32s | None = None
    """A bit for each token, which is 1 if the token is allowed."""
    num_top_logprobs: int = -1
    """-1 turns logprobs off."""

    @property
    def processes_logits(self) -> bool:
        return bool(len(self.history) or self.bias or self.banned_ids) or self.mask is not None


class TokenLogprobs(NamedTuple):
    """Log probabilities under the model's own distribution, before any penalty, bias or temperature."""

    logprob: float
    """The chosen token's."""
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]
    """These two are arrays, since an answer that is not streamed may hold a million tokens until it is sent."""


class Sample(NamedTuple):
    token_id: int
    """-1 if the row had a NaN, or no finite maximum."""
    logprobs: TokenLogprobs | None = None


class OptionalKernels(NamedTuple):
    """Which of the sampler's optional kernels a batch needs."""

    processes_logits: bool = False
    has_logprobs: bool = False


class SampleBatch:
    """Room for `capacity` rows. Its buffers never move, so recorded kernel launches can hold their addresses."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.settings = torch.zeros(capacity, SAMPLE_SETTINGS.itemsize, dtype=torch.uint8, device=device)
        self.token_ids = torch.zeros(capacity, dtype=torch.int64, device=device)
        self.logprobs = torch.zeros(capacity, 1 + MAX_TOP_LOGPROBS, dtype=torch.float32, device=device)
        self.top_ids = torch.zeros(capacity, MAX_TOP_LOGPROBS, dtype=torch.int32, device=device)
        # In host memory, numpy reads and writes these two much faster than torch does.
        self._settings_view = self.settings.numpy().view(SAMPLE_SETTINGS)[:, 0] if self.settings.is_cpu else None
        self._token_ids_view = self.token_ids.numpy() if self.token_ids.is_cpu else None
        self.rows: list[SampleSettings] = []
        self.optional_kernels = OptionalKernels()
        self._lists = torch.zeros(0, dtype=torch.int32, device=device)
        """Each row's history, banned ids and mask, end to end, so that one copy takes them to the device."""
        self._starts: list[int] = []

    def load(self, rows: list[SampleSettings]) -> None:
        if len(rows) == len(self.rows) and all(map(is_, rows, self.rows)):  # As in most greedy steps.
            return
        self.rows = []  # Until the buffers match them again, in case of Ctrl-C.
        self.optional_kernels = OptionalKernels(
            any(row.processes_logits for row in rows), any(row.num_top_logprobs >= 0 for row in rows)
        )
        self._starts = [0] * len(rows)
        if self.optional_kernels.processes_logits:
            lists = [(row.history, row.banned_ids, () if row.mask is None else row.mask) for row in rows]
            self._starts = [*accumulate((sum(map(len, parts)) for parts in lists[:-1]), initial=0)]
            joined = np.concatenate([_NO_TOKENS, *(part for parts in lists for part in parts if len(part))])
            self._lists = _to_device(joined.astype(np.int32, copy=False), self.device)
        structs = [self._pack_row(row, start) for row, start in zip(rows, self._starts, strict=True)]
        if self._settings_view is not None:
            self._settings_view[: len(rows)] = structs
        else:
            on_host = np.array(structs, SAMPLE_SETTINGS).view(np.uint8).reshape(len(rows), -1)
            upload(torch.from_numpy(on_host), self.settings[: len(rows)])
        self.rows = rows

    def _pack_row(self, row: SampleSettings, start: int) -> tuple[Any, ...]:
        """Return the fields of the row's C struct. Its history, banned ids and mask begin at `_lists[start]`."""
        history_ptr = self._lists.data_ptr() + start * _NO_TOKENS.itemsize
        banned_ptr = history_ptr + row.history.nbytes
        mask_ptr = 0 if row.mask is None else banned_ptr + len(row.banned_ids) * _NO_TOKENS.itemsize
        bias_ids_ptr = bias_values_ptr = bias_count = 0
        if row.bias is not None:
            ids, values = row.bias.tensors(self.device)
            bias_ids_ptr, bias_values_ptr, bias_count = ids.data_ptr(), values.data_ptr(), len(ids)
        return (
            *(row.uniform, row.temperature, row.top_k, row.top_p, row.min_p),
            *(row.repetition_penalty, row.presence_penalty, row.frequency_penalty),
            *(history_ptr, len(row.history), row.prompt_length),
            *(bias_ids_ptr, bias_values_ptr, bias_count),
            *(banned_ptr, len(row.banned_ids), mask_ptr, row.num_top_logprobs),
        )

    def history(self, row: int) -> torch.Tensor:
        """Return a row's history, as the kernels read it."""
        return self._lists[self._starts[row] : self._starts[row] + len(self.rows[row].history)]

    def set_last_tokens(self, token_ids: torch.Tensor) -> None:
        """Overwrite the placeholder that ends each history with the previous step's sample, still on the device."""
        ends = [(row, self._starts[row] + len(self.rows[row].history) - 1) for row in range(len(self.rows))]
        if with_history := [(row, end) for row, end in ends if len(self.rows[row].history)]:
            rows, indices = _to_device(np.array(with_history), self.device).unbind(1)
            self._lists.index_copy_(0, indices, token_ids.index_select(0, rows).int())

    def results(self) -> list[Sample]:
        """Wait for the sampler, and return its result for each row."""
        if self._token_ids_view is not None and not self.optional_kernels.has_logprobs:
            return list(map(Sample, self._token_ids_view[: len(self.rows)].tolist()))
        return self.download().wait()

    def download(self) -> "PendingSamples":
        """Start copying the results to the host. The batch may then be loaded again."""
        return PendingSamples(self)


class PendingSamples:
    def __init__(self, batch: SampleBatch) -> None:
        self._rows, count = batch.rows, len(batch.rows)
        self.token_ids = Download(batch.token_ids[:count])
        self._logprobs = [
            Download(part[:count]) for part in (batch.logprobs, batch.top_ids) if batch.optional_kernels.has_logprobs
        ]

    def wait(self) -> list[Sample]:
        token_ids = self.token_ids.wait()
        if not self._logprobs:
            return list(map(Sample, token_ids))
        columns = self._rows, token_ids, *(download.wait() for download in self._logprobs)
        return [_sample(*fields) for fields in zip(*columns, strict=True)]


def _sample(row: SampleSettings, token_id: int, logprobs: list[float], top_ids: list[int]) -> Sample:
    if (count := row.num_top_logprobs) < 0:
        return Sample(token_id)
    return Sample(
        token_id, TokenLogprobs(logprobs[0], array("i", top_ids[:count]), array("f", logprobs[1 : 1 + count]))
    )


def _to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    on_host = torch.from_numpy(values)
    return on_host if device.type == "cpu" else upload(on_host, torch.empty_like(on_host, device=device))
