"""Encoder-decoders and vision models, with their heads split over the ranks."""

import pytest
import torch

from inference import from_pretrained, init_inference

from .. import tiny
from ..cases import cases
from ..families.backends import TOLERANCE
from ..tasks import models

QUICK = [("flan-t5", 2), ("marian", 2), ("whisper", 3), ("dinov2", 2), ("clip", 2)]


def answers(model):
    stock = getattr(model, "module", model)
    results = [models.answer(model(**models.inputs(stock)))]
    if stock.can_generate():
        results += [model.generate(**models.source(stock), max_new_tokens=6, num_beams=beams) for beams in (1, 3)]
        results += [model(**models.inputs(stock), output_attentions=True).cross_attentions[-1].clone()]
    return results


def sharded(rank, device, name, size):
    with torch.no_grad():
        return answers(init_inference(models.model(name), device=device, mp_size=size))


def opened(rank, device, folder):
    with torch.no_grad():
        return answers(from_pretrained(folder, device=device, mp_size=2))


@pytest.mark.parametrize(("name", "size"), cases(models.MAIN, [2, 3], quick=lambda *case: case in QUICK))
def test_sharded_outputs_match_stock(name, size, ranks):
    expected = answers(models.model(name))
    for results in ranks(size).run(sharded, name, size):
        assert max(map(tiny.relative_error, results, expected)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_a_packed_folder_matches_stock_on_two_ranks(dtype, ranks, tmp_path):
    stock = models.model("flan-t5")
    init_inference(models.model("flan-t5"), dtype=dtype, calibrate=False).save_packed(tmp_path)
    first, second = ranks(2).run(opened, tmp_path)
    assert tiny.relative_error(first[0], answers(stock)[0]) < TOLERANCE[dtype]
    assert all(map(torch.equal, first, second))
