import pytest
import torch
from hypothesis import HealthCheck, settings

from inference import env
from inference.runtime import cpu_recipe

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

BACKENDS = [*env.ISAS, "torch"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def select_backend(name, monkeypatch):
    """Makes the ops built from here on run on `name`, and returns the device for their tensors."""
    monkeypatch.setenv("DS_KI_FALLBACK", str(name == "torch"))
    if name in env.ISAS:
        monkeypatch.setenv("DS_KI_CPU_ISA", name)
        if cpu_recipe.instruction_set(env.read()) != name:
            pytest.skip(f"this processor has no {name}")
    return torch.device("cpu")


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Runs the test once on every back end. Its value is where the test must put its tensors."""
    return select_backend(request.param, monkeypatch)
