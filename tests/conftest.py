import ctypes
import os
import platform

import pytest
import torch
from hypothesis import HealthCheck, settings

from inference import env
from inference.build import cpu_recipe

from .cuda import emulator

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if os.environ.get("QEMU_CPU") == "cortex-a53":  # torch's BLAS needs Armv8.1 to use threads. Our kernels keep theirs.
    ctypes.CDLL("libnvpl_blas_lp64_gomp.so.0").nvpl_blas_set_num_threads(1)

ISAS = ["neon", "portable"] if platform.machine() == "aarch64" else [isa for isa in env.ISAS if isa != "neon"]
BACKENDS = [*ISAS, "torch", "emulated", *(["cuda"] if torch.cuda.is_available() else [])]
_MARKS = {"emulated": pytest.mark.emulated, "cuda": pytest.mark.gpu}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark every test whose `device` is a CUDA back end, so that -m can select it."""
    for item in items:
        name = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if name in _MARKS:
            item.add_marker(_MARKS[name])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def select_backend(name, monkeypatch):
    """Make ops that are built from now on run on the back end `name`, and return the device for their tensors."""
    monkeypatch.setenv("DS_KI_FALLBACK", str(name == "torch"))
    if name in env.ISAS:
        monkeypatch.setenv("DS_KI_CPU_ISA", name)
        if cpu_recipe.instruction_set(env.read()) != name:
            pytest.skip(f"this processor has no {name}")
    if name == "emulated":
        if emulator.missing():
            pytest.skip(emulator.missing())
        emulator.install(monkeypatch)
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device("cpu")


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Run the test once on every back end, and return the device for its tensors."""
    if request.param == "emulated" and request.node.get_closest_marker("large"):
        pytest.skip("too large for the CUDA emulator")
    return select_backend(request.param, monkeypatch)
