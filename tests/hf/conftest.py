import pytest

from ..conftest import select_backend


@pytest.fixture(params=["native", "torch"])
def device(request, monkeypatch):
    """The seam is the same for every instruction set, so the default one stands for them all."""
    return select_backend(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def no_silent_detour(recwarn):
    """A test that did not expect the stock forward would be comparing stock with stock."""
    yield
    assert not [str(each.message) for each in recwarn if "stock forward" in str(each.message)]
