"""Threads that parse, tokenize and serialize, so that the event loop never waits for a large request."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_executor = ThreadPoolExecutor(4, "requests")


async def in_executor(function: Callable[..., T], *arguments: Any, unless: bool = False) -> T:
    """Call `function` on a thread, `unless` it has so little to do that the hand-over would take longer."""
    if unless:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_executor, function, *arguments)
