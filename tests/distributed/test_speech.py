"""Speech encoders, with their heads and the conformer's channels split over the ranks."""

import pytest
import torch

from inference import init_inference

from .. import tiny
from ..cases import cases
from ..families.backends import TOLERANCE
from ..speech import models


def sharded(rank, device, name, size):
    with torch.no_grad():
        engine = init_inference(models.model(name), device=device, mp_size=size)
        return engine(**models.inputs(engine.module)).logits


@pytest.mark.parametrize(("name", "size"), cases(models.MAIN, [2, 3], quick=lambda *case: case == ("parakeet", 3)))
def test_sharded_outputs_match_stock(name, size, ranks):
    stock = models.model(name)
    expected = stock(**models.inputs(stock)).logits
    for logits in ranks(size).run(sharded, name, size):
        assert tiny.relative_error(logits, expected) < TOLERANCE["fp32"]
