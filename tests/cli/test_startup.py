"""The garbage collector is paused only while a command imports its libraries."""

import gc
import sys
from types import ModuleType

import pytest

from inference.cli.startup import importing


@pytest.mark.parametrize("modules", [0, 200])
def test_the_collector_resumes_after_an_error_and_only_real_imports_are_frozen(modules, monkeypatch):
    freezes = []
    monkeypatch.setattr(gc, "freeze", lambda: freezes.append(gc.isenabled()))
    with pytest.raises(ImportError), importing():
        for index in range(modules):
            monkeypatch.setitem(sys.modules, f"imported_{index}", ModuleType("imported"))
        raise ImportError
    assert gc.isenabled() and freezes == [False] * bool(modules)
