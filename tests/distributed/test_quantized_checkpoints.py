"""A quantized checkpoint is split over ranks."""

import pytest
from safetensors.torch import load_file

from inference import from_pretrained

from .. import tiny
from ..families.backends import MAIN
from ..loading.quantized.checkpoints import FIXTURES, INPUT_IDS
from ..loading.quantized.test_engines import ROUNDED_ACTIVATIONS


def sharded_logits(rank, device, folder):
    return from_pretrained(folder, mp_size=2, device=device)(INPUT_IDS.to(device)).logits.cpu()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autogptq_desc_act", "autoawq_phi3", "gptqmodel_experts", "gptqmodel_v2_dynamic"])
def test_two_ranks_give_the_dequantized_models_logits(name, ranks):
    expected = load_file(FIXTURES / name / "expected.safetensors")["logits"]
    for logits in ranks(2).run(sharded_logits, FIXTURES / name, backend=MAIN[0]):
        assert tiny.relative_error(logits, expected) < ROUNDED_ACTIVATIONS
