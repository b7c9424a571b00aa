"""The collectives of the ranks that share a model, and the checks that keep them in lockstep."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT_FLAG = "DS_KI_RANK_TIMEOUT"
TIMEOUT_SECONDS = 300
_calling: ContextVar[tuple[Any, ...]] = ContextVar("calling", default=())
_FAILED = -1  # No digest is negative.
_ALONE = nullcontext()


class RankError(RuntimeError):
    """Another rank could not be reached. The group cannot be used again."""


class OutOfStep(ValueError):
    """Raised on every rank that is still in the call, at the same point. The next call starts afresh."""


@dataclass
class Ranks:
    """Ranks meet in `agree` before every pass and every other collective, and when a call ends. One that fails between
    two meetings goes to the next and says so. The others are then never left waiting in a collective of another size.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    device: torch.device | None = None
    timeout: timedelta = timedelta(seconds=TIMEOUT_SECONDS)
    _failure: str | None = None
    _process: int = field(default_factory=os.getpid)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def call(self) -> AbstractContextManager[None]:
        """Around a call that all ranks make. If it fails on one, it fails on all."""
        return _ALONE if self.size == 1 or self.group in _calling.get() else self._call()

    @contextmanager
    def _call(self) -> Iterator[None]:
        token = _calling.set((*_calling.get(), self.group))
        try:
            yield
        except OutOfStep:
            raise
        except BaseException:
            with suppress(RankError):
                self._gather(_FAILED)
            raise
        else:
            self.agree("work")
        finally:
            _calling.reset(token)

    def unbroken(self) -> AbstractContextManager[None]:
        """Around a pass, whose sums follow each other with no meeting between. Bad input fails on all ranks alike."""
        return _ALONE if self.size == 1 else self._unbroken()

    @contextmanager
    def _unbroken(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RankError):
            raise
        except BaseException as error:
            self._failure = f"Rank {self.rank} left the others in the middle of a pass ({error!r}). Restart all ranks."
            raise

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sums a contiguous tensor over the ranks, in place. Only in a pass, or straight after `agree`."""
        if self.size > 1:
            self._run(self.group.allreduce, tensor, dist.AllreduceOptions())

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives every rank the first rank's values."""
        if self.size > 1:
            self.agree("work", tensor.nbytes)
            self._run(self.group.broadcast, tensor, dist.BroadcastOptions())

    def share(self, value: Any) -> Any:
        """The first rank's object. It goes by pickle, as in torch's own `broadcast_object_list`."""
        if self.size == 1:
            return value
        data = bytearray(pickle.dumps(value))
        self.agree("work", "share")
        size = self._gather(len(data))[0]
        shared = torch.frombuffer(bytearray(size) if self.rank else data, dtype=torch.uint8).to(self.device)
        self._run(self.group.broadcast, shared, dist.BroadcastOptions())
        return pickle.loads(shared.numpy(force=True).tobytes()) if self.rank else value

    def least(self, number: int) -> int:
        """The smallest that any rank gives, for a choice that rests on something of its own, such as free memory."""
        if self.size == 1:
            return number
        self.agree("work", "least")
        return min(self._gather(number))

    def agree(self, what: str, *values: bytes | str | int) -> None:
        """Raises on every rank unless all give the same values. Ranks that differ would sum unrelated rows."""
        if self.size == 1:
            return
        digest = hashlib.blake2b(what.encode(), digest_size=7)
        for value in values:
            digest.update(value if isinstance(value, bytes) else f"{value};".encode())
        digests = self._gather(int.from_bytes(digest.digest()))
        if failed := [rank for rank, found in enumerate(digests) if found == _FAILED]:
            raise OutOfStep(f"The call failed on ranks {failed}, so every rank gave it up. Their errors say why.")
        if others := [rank for rank, found in enumerate(digests) if found != digests[0]]:
            raise OutOfStep(
                f"The ranks were not given the same {what}: ranks {others} differ from rank 0. "
                "Every rank must make the same calls, with the same arguments, in the same order."
            )

    def _gather(self, number: int) -> list[int]:
        everyone = torch.tensor([number * (rank == self.rank) for rank in range(self.size)], device=self.device)
        self.all_reduce(everyone)
        return everyone.tolist()

    def _run(self, collective: Callable[..., Any], tensor: torch.Tensor, options: Any) -> None:
        """Calls the group itself, since torch's functions take no time limit and gloo's own is half an hour."""
        if self._failure is not None:
            raise RankError(self._failure)
        if os.getpid() != self._process:
            raise RankError("A sharded model cannot run in a forked process, which lacks its rank's connections.")
        options.timeout = self.timeout
        try:
            collective([tensor], options).wait()
        except RuntimeError as error:
            self._failure = (
                f"Rank {self.rank} of {self.size} lost the others: one has died, or did not make the same call within "
                f"{self.timeout.total_seconds():g} s ({TIMEOUT_FLAG}). Restart all ranks. The cause: {error}"
            )
            raise RankError(self._failure) from error
