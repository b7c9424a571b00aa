"""Mixtures of experts whose sum over the ranks is more than one all-reduce at the end."""

import pytest

from ..families.variants import CHANGED, OTHERS
from .test_sharding import check_against_stock


@pytest.mark.parametrize("name", ["gemma4-experts", "nemotron_h-latent-experts"])
def test_branch_norms_and_latent_projections_match_stock_on_two_ranks(name, ranks):
    family, options = OTHERS[name]
    check_against_stock(ranks(2), family, CHANGED[family] | options)


@pytest.mark.slow
def test_experts_biases_match_stock_in_uneven_shards(ranks):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    check_against_stock(ranks(3), "gpt_oss", CHANGED["gpt_oss"] | heads)
