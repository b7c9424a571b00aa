import pytest
import torch

from .. import tiny


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_padded_batch_matches_stock(family, device):
    stock, engine = tiny.pair(family, device)
    batch = tiny.padded([2, 5, 9], "right", device)
    real = batch["attention_mask"].bool()
    logits = engine(**batch).logits
    assert logits.isfinite().all()
    assert tiny.relative_error(logits[real], stock(**batch).logits[real]) < 1e-5


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_left_padded_generation_matches_stock(family, options, device):
    stock, engine = tiny.pair(family, device)
    request = tiny.padded([2, 5, 9], "left", device) | options | {"max_new_tokens": 12}
    assert torch.equal(engine.generate(**request), stock.generate(**request))
