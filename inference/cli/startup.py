"""Shortens a command's start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100


@contextmanager
def importing() -> Iterator[None]:
    """Wrap the first import of torch or transformers. The garbage collector would visit their million objects again and
    again, which takes a fifth of the time and frees next to nothing, so it is paused and then ignores them."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
        if was_enabled:
            gc.enable()
