"""Whole models that keep a checkpoint's codes."""

import pickle

import pytest
import torch

from inference import from_pretrained

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends
from .every_variant import EveryVariant

TOKENS = torch.tensor([[5, 17, 3, 29, 11, 8]])


@on_main_backends
def test_every_format_follows_the_dequantized_model(device):
    checkpoint = EveryVariant()
    stock, engine = checkpoint.stock_model(), checkpoint.engine(device=device)
    assert tiny.relative_error(engine(TOKENS.to(device)).logits.cpu(), stock(TOKENS).logits) < TOLERANCE["int8"]
    torch.testing.assert_close(engine.module.state_dict(), stock.state_dict(), check_device=False)


def test_a_pickle_and_a_packed_folder_keep_the_formats_and_the_results(tmp_path):
    engine = EveryVariant().engine()
    engine.save_packed(tmp_path / "first")
    from_pretrained(tmp_path / "first").save_packed(tmp_path / "second")
    assert "\n  q4_g32 as q4_g32: embedding" in repr(engine)
    assert ", float as fp32, " in repr(engine)
    for copy in pickle.loads(pickle.dumps(engine)), from_pretrained(tmp_path / "second"):
        assert sorted(repr(copy).split()) == sorted(repr(engine).split())
        assert torch.equal(copy(TOKENS).logits, engine(TOKENS).logits)


def test_an_unquantized_fp16_matrix_stays_in_16_bits(tmp_path):
    checkpoint = EveryVariant()
    checkpoint.state["lm_head.weight"] = torch.randn(32, 64).half().float()
    checkpoint.engine().save_packed(tmp_path)
    assert "float as fp16: head" in repr(from_pretrained(tmp_path))


def test_keep_precision_cannot_restore_a_quantized_matrix():
    with pytest.raises(ValueError, match="keep_precision cannot restore"):
        EveryVariant().engine(keep_precision="*.down_proj")
