import pytest


@pytest.fixture(autouse=True)
def no_silent_detour(recwarn):
    """Fail on a fallback to the stock forward."""
    yield
    messages = [str(warning.message) for warning in recwarn]
    assert not [message for message in messages if "stock forward" in message]
