import pytest


@pytest.fixture(autouse=True)
def no_silent_detour(recwarn):
    """Fail on a fallback to the stock forward, except that of Qwen's text model for a prompt with an image."""
    yield
    messages = [str(warning.message) for warning in recwarn]
    assert not [message for message in messages if "stock forward" in message and "rotary axes differ" not in message]
