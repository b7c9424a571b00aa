"""A sharded model leaves its checkpoint's multi-token prediction head out."""

import pytest
import torch

from inference import from_pretrained

from ..engine.mtp_checkpoints import checkpoint
from ..families.backends import MAIN

PROMPT = [[5, 6, 7]]


def sharded_answer(rank, device, folder):
    engine = from_pretrained(folder, mp_size=2, device=device)
    return repr(engine), engine.generate(torch.tensor(PROMPT, device=device), max_new_tokens=8).tolist()


@pytest.mark.slow
def test_a_checkpoint_with_a_head_opens_on_two_ranks(ranks, tmp_path):
    stock, _ = checkpoint(tmp_path)
    for description, tokens in ranks(2).run(sharded_answer, tmp_path, backend=MAIN[0]):
        assert "MTP" not in description
        assert tokens == stock.generate(torch.tensor(PROMPT), max_new_tokens=8).tolist()
