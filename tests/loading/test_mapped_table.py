"""Gemma 4's per-layer table stays in its file, and only the rows of the tokens at hand are read."""

import math
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inference import from_pretrained, init_inference
from inference.weights import file
from inference.weights.entries import LAYER_TABLE

from .. import tiny
from ..cases import cases
from .compare import assert_identical

SHAPE = 5003, 32
OPTIONS = {"vocab_size_per_layer_input": SHAPE[0]}


def table_of(engine):
    return engine._runner.model.store.tensors[f"{LAYER_TABLE}.weight"]


def file_behind(tensor):
    """Return the file that is mapped at the tensor's address, if there is one."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *fields = line.split(maxsplit=5)
        if tensor.data_ptr() in range(*(int(address, 16) for address in addresses.split("-"))):
            return Path(fields[4]) if len(fields) == 5 else None


class RefuseWholeTable(TorchDispatchMode):
    """Fails if torch computes a tensor with as many values as the table."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for value in tree_leaves(result):
            is_whole = type(value) is torch.Tensor and not value.is_meta and value.numel() == math.prod(SHAPE)
            assert not is_whole or value.data_ptr() in [getattr(arg, "data_ptr", int)() for arg in args], func
        return result


@pytest.mark.parametrize(
    ("dtype",), cases([None, "fp32", "fp16", "int8", "int4"], quick=lambda dtype: dtype in ("fp32", "int4"))
)
def test_the_table_stays_in_a_checkpoint_and_in_a_packed_folder(dtype, tmp_path, monkeypatch):
    tiny.model("gemma4_text", **OPTIONS).bfloat16().save_pretrained(tmp_path / "stock")
    engine = from_pretrained(tmp_path / "stock", dtype=dtype)
    assert file_behind(table_of(engine)) == tmp_path / "stock/model.safetensors"

    monkeypatch.setattr(file, "_CHUNK_BYTES", 1 << 16)
    sizes, as_bytes = [], file._bytes
    monkeypatch.setattr(file, "_bytes", lambda values: sizes.append(values.numel()) or as_bytes(values))
    engine.save_packed(tmp_path / "packed")
    reopened = from_pretrained(tmp_path / "packed")
    assert max(sizes) < math.prod(SHAPE)  # It was neither written nor hashed in one piece.
    assert file_behind(table_of(reopened)) == tmp_path / "packed/packed.safetensors"
    assert torch.equal(table_of(reopened), table_of(engine))
    assert_identical(reopened, engine)


def test_calibration_the_self_check_and_lookups_never_widen_the_table():
    model = tiny.model("gemma4_text", **OPTIONS).bfloat16()
    address = model.model.embed_tokens_per_layer.weight.data_ptr()
    with RefuseWholeTable():
        engine = init_inference(model, dtype="int4")
        engine.model.embed_tokens_per_layer(torch.tensor([[3, 4]]))
    assert table_of(engine).data_ptr() == address


def test_a_table_with_more_digits_than_the_model_is_rounded_like_any_weight():
    model = tiny.model("gemma4_text")
    expected = model.model.embed_tokens_per_layer.weight.bfloat16()
    assert torch.equal(table_of(init_inference(model, dtype="bf16")), expected)
