import pytest
import torch

from ..conftest import select_backend
from . import emulator

_GPU = [pytest.param("gpu", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []
once = pytest.mark.parametrize("cuda", [pytest.param("shuffled", marks=pytest.mark.emulated), *_GPU], indirect=True)
"""Runs a test that takes `cuda` in only one emulated thread order, and on a GPU if there is one."""


@pytest.fixture(params=[*(pytest.param(order, marks=pytest.mark.emulated) for order in emulator.ORDERS), *_GPU])
def cuda(request, monkeypatch):
    """Like `device`, but only for the CUDA kernels: emulated in each thread order, and on a GPU if there is one."""
    if request.param == "gpu":
        yield select_backend("cuda", monkeypatch)
        return
    device = select_backend("emulated", monkeypatch)
    with emulator.schedule(request.param):
        yield device


@pytest.fixture
def emulated(monkeypatch):
    return select_backend("emulated", monkeypatch)
