from contextlib import ExitStack
from functools import cache

import pytest

from .launcher import Launcher


@pytest.fixture(scope="package")
def ranks():
    """`ranks(n)` is a group of n processes, started once for all the tests that leave it in order."""
    with ExitStack() as stack:
        yield cache(lambda size: stack.enter_context(Launcher(size)))
