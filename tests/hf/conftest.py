import pytest

from ..conftest import select_backend


@pytest.fixture(params=["native", "torch"])
def device(request, monkeypatch):
    """Run on the default instruction set and on torch. The transformers integration is the same for every set."""
    return select_backend(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def no_silent_detour(recwarn):
    """Fail on an unexpected fallback to the stock forward, since the test would compare stock with stock."""
    yield
    assert not [str(warning.message) for warning in recwarn if "stock forward" in str(warning.message)]
