import pytest

from inference import families
from inference.hf.conversion import layers

from ..hf.conftest import device  # noqa: F401


@pytest.fixture(autouse=True)
def tiny_matrices_are_packed(request, monkeypatch):
    """Pack even tiny matrices. By default they are left to torch, and the tests would compare stock with stock."""
    if not request.node.get_closest_marker("real_thresholds"):
        monkeypatch.setattr(layers, "min_elements_to_pack", lambda *args: 0)


@pytest.fixture
def unknown_wrapper(monkeypatch):
    """These stand for the models whose wrapper cannot be fused. Gemma 3 gives its language model a dict of masks."""
    for kind in "llava", "gemma3":
        monkeypatch.delitem(families.FAMILIES, kind)
    monkeypatch.setattr(families.multimodal, "is_multimodal", lambda config: False)
