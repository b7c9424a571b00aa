"""DeBERTa's relative positions, and its padding, which is masked as queries too."""

import pytest
import torch
import transformers

from .. import tiny
from ..hf.compare import assert_same
from .backends import on_main_backends, on_torch


@on_main_backends
def test_distances_past_the_last_bucket_and_the_padding_match_stock(device):
    stock, engine = tiny.pair("deberta-v2", device, transformers.AutoModel, max_relative_positions=20)
    batch = tiny.padded([3, 40, 17], "right", device)
    assert_same(engine(**batch, output_hidden_states=True), stock(**batch, output_hidden_states=True))


@on_torch
def test_attention_weights_under_a_mask_with_holes_match_stock(device):
    stock, engine = tiny.pair("deberta-v2", device, transformers.AutoModel)
    batch = tiny.padded([4, 9], "left", device) | {"output_attentions": True}
    batch["attention_mask"][1, 3:5] = 0
    assert_same(engine(**batch), stock(**batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("SequenceClassification", {"position_buckets": 256, "max_position_embeddings": 512}),
        ("TokenClassification", {"position_buckets": -1, "max_relative_positions": 5, "norm_rel_ebd": "none"}),
        ("QuestionAnswering", {"relative_attention": False, "norm_rel_ebd": "none", "pos_att_type": None}),
        ("MaskedLM", {"legacy": False}),
    ],
    ids=str,
)
def test_task_heads_and_other_options_match_stock(task, options):
    stock, engine = tiny.pair("deberta-v2", task=getattr(transformers, f"AutoModelFor{task}"), **options)
    batch = tiny.padded([3, stock.config.max_position_embeddings, 17], "right")
    assert engine.coverage == "fused"
    with torch.inference_mode():
        assert_same(engine(**batch), stock(**batch))
