"""Checkpoints and packed folders of models that keep their stock forward."""

import pytest
import torch
import transformers

from inference import UnsupportedModel, from_pretrained

from ..hf.compare import assert_same
from .compare import TOKENS, converted, model, packed_names

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps its stock forward")


@pytest.mark.parametrize(("kind", "dtype"), [("glm4_moe", "int8"), ("openai-gpt", "bf16"), ("mamba", "fp32")])
def test_a_checkpoint_and_a_packed_folder_give_the_same_engine(kind, dtype, device, tmp_path):
    stock = model(kind)
    stock.save_pretrained(tmp_path / "stock")
    engine = converted(stock, dtype=dtype)
    engine.save_packed(tmp_path / "packed")
    for opened in from_pretrained(tmp_path / "stock", dtype=dtype), from_pretrained(tmp_path / "packed"):
        assert repr(opened) == repr(engine) and packed_names(opened) == packed_names(engine)
        assert torch.equal(opened(TOKENS).logits, engine(TOKENS).logits)
    for name in "stock", "packed":
        with pytest.raises(UnsupportedModel, match=kind):
            from_pretrained(tmp_path / name, allow_linear=False)


@pytest.mark.parametrize("tied", [False, True])
def test_a_folder_keeps_whether_the_head_is_tied_whatever_the_config_says(tied, tmp_path):
    stock = model("umt5", transformers.AutoModelForSeq2SeqLM, num_decoder_layers=1, decoder_start_token_id=0)
    if not tied:
        stock.lm_head.weight = torch.nn.Parameter(torch.randn_like(stock.shared.weight), False)
    converted(stock).save_packed(tmp_path)
    opened = from_pretrained(tmp_path, self_check=False)
    assert (opened.lm_head.weight is opened.shared.weight) == tied
    assert_same(*(network(TOKENS, labels=TOKENS).logits for network in (opened, stock)))


def test_layers_tied_by_hand_are_not_saved(tmp_path):
    stock = model("glm4")
    stock.model.layers[1].mlp.down_proj.weight = stock.model.layers[0].mlp.down_proj.weight
    with pytest.raises(ValueError, match=r"differs from its config.*layers\.1\.mlp\.down_proj"):
        converted(stock).save_packed(tmp_path / "packed")


def test_a_speech_model_with_a_weight_norm_is_saved_and_reopened(tmp_path):
    stock, sound = model("wavlm", transformers.AutoModel, conv_dim=[32] * 7), torch.randn(1, 2000)
    converted(stock).save_packed(tmp_path)
    assert_same(from_pretrained(tmp_path)(sound)[0], stock(sound)[0])


@pytest.mark.real_thresholds
def test_reopening_in_another_dtype_packs_the_layers_that_suit_it(tmp_path):
    stock = model("glm4", num_hidden_layers=1)
    converted(stock, "no linear layer").save_packed(tmp_path)
    assert packed_names(from_pretrained(tmp_path, dtype="int8")) == packed_names(converted(stock, dtype="int8"))
