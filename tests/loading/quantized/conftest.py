from contextlib import contextmanager

import pytest

from inference.weights.joined import Joined
from inference.weights.lazy import LazyMatrix


@pytest.fixture
def streaming(monkeypatch):
    """Return a context in which the test fails if a lazy weight is dequantized whole."""

    @contextmanager
    def context():
        with monkeypatch.context() as patch:
            for lazy_type in LazyMatrix, Joined:
                patch.setattr(lazy_type, "materialize", lambda lazy: pytest.fail(f"dequantized all of {lazy.shape}"))
            yield

    return context
