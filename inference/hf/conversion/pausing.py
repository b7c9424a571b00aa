"""Runs a function that can be paused from deep inside, as a generator cannot be. It has a thread for its stack, but
never runs at the same time as its caller."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any, cast


class _Closed(BaseException):
    """Unwinds a paused function."""


class Pausable(Thread):
    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.paused_at: Any = None
        """What the function gave to `pause`. It is None before the start and after the end."""
        self._function, self._error = function, cast(BaseException | None, None)
        self._may_go_on, self._stopped = SimpleQueue[bool](), SimpleQueue[None]()
        self.start()

    def resume(self) -> None:
        """Run the function until it next pauses or returns. Its exception is raised here."""
        self.paused_at = None
        self._may_go_on.put(True)
        self._stopped.get()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """End the function at its pause, or if it is running, as after Ctrl-C, at its next one."""
        self._may_go_on.put(False)
        self.join()

    def run(self) -> None:
        try:
            if self._may_go_on.get():
                self._function()
        except _Closed:
            pass
        except BaseException as error:
            self._error = error
        finally:
            del self._function
            self._stopped.put(None)


def pause(value: Any) -> None:
    """Inside a `Pausable`, leave `value` in its `paused_at`, and wait until it is resumed."""
    thread = cast(Pausable, current_thread())
    thread.paused_at = value
    thread._stopped.put(None)
    if not thread._may_go_on.get():
        raise _Closed
