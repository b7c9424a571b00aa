from contextlib import ExitStack
from functools import cache

import pytest

from .launcher import Launcher


@pytest.fixture(scope="package")
def ranks():
    """Yield a function that returns a group of n processes. Tests share each group, so they must leave it usable."""
    with ExitStack() as stack:
        yield cache(lambda size: stack.enter_context(Launcher(size)))
