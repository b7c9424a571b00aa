import mmap
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from inference.system import resident


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "_KEPT_BYTES", 1 << 16)
    values = torch.randn(1 << 18)
    save_file({"weight": values}, tmp_path / "weights")
    return values, torch.nn.Parameter(load_file(tmp_path / "weights")["weight"], requires_grad=False)


def resident_bytes(path):
    smaps = Path("/proc/self/smaps").read_text(errors="replace")
    return sum(1024 * int(size) for size in re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", smaps))


def test_pages_that_were_read_are_given_back_and_keep_their_values(mapped, tmp_path):
    values, weight = mapped
    pages = resident.MappedPages([weight])
    assert torch.equal(weight, values) and resident_bytes(tmp_path / "weights") >= values.nbytes
    pages.reading(values.nbytes)
    assert resident_bytes(tmp_path / "weights") <= 2 * mmap.PAGESIZE
    assert torch.equal(weight, values)


def test_values_that_exist_only_in_memory_are_left_alone(mapped):
    values, edited = mapped
    edited[100_000] = values[100_000] = 7
    anonymous = torch.nn.Parameter(values.clone())
    resident.MappedPages([edited, anonymous]).release()
    assert torch.equal(edited, values) and torch.equal(anonymous, values)


def test_a_system_that_does_not_report_writes_is_not_trusted(mapped, monkeypatch):
    values, edited = mapped
    edited[100_000] = values[100_000] = 7
    monkeypatch.setattr(resident, "_WRITTEN", re.compile("never"))
    resident.MappedPages([edited]).release()
    assert torch.equal(edited, values)
