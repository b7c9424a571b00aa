"""Every task head, with the padded positions that its outputs and its loss read."""

import copy

import pytest
import torch
import transformers

from inference import init_inference

from .. import tiny
from .compare import assert_same, ids

HEADS = {
    "GPT2": "Model LMHeadModel DoubleHeadsModel ForSequenceClassification ForTokenClassification ForQuestionAnswering",
    "Llama": "Model ForCausalLM ForSequenceClassification ForTokenClassification ForQuestionAnswering",
    "Bert": "Model LMHeadModel ForMaskedLM ForPreTraining ForNextSentencePrediction ForSequenceClassification "
    "ForMultipleChoice ForTokenClassification ForQuestionAnswering",
}


class Task:
    def __init__(self, model_class):
        self.from_config = model_class._from_config


def targets(head, tokens):
    """Return the head's labels. Padded positions have labels too."""
    choice = torch.tensor([0, 1, 1])
    return {
        "Model": {},
        "DoubleHeadsModel": {"labels": tokens, "mc_labels": choice[1:2]},
        "ForPreTraining": {"labels": tokens, "next_sentence_label": choice},
        "ForNextSentencePrediction": {"labels": choice},
        "ForSequenceClassification": {"labels": choice},
        "ForMultipleChoice": {"labels": choice[1:2]},
        "ForTokenClassification": {"labels": tokens % 2},
        "ForQuestionAnswering": {"start_positions": choice, "end_positions": choice + 7},
    }.get(head, {"labels": tokens})


@pytest.mark.parametrize(("prefix", "head"), [(name, head) for name in HEADS for head in HEADS[name].split()])
def test_head_matches_stock(prefix, head, device):
    options = {"is_decoder": True} if prefix + head == "BertLMHeadModel" else {}
    stock, engine = tiny.pair(prefix.lower(), device, Task(getattr(transformers, prefix + head)), **options)
    batch = tiny.padded([2, 5, 9], "right")
    if head in ("DoubleHeadsModel", "ForMultipleChoice"):
        batch = {name: value[None] for name, value in batch.items()}
    real = None if head == "ForQuestionAnswering" else batch["attention_mask"].bool()
    assert_same(engine(**batch), stock(**batch), real)
    if labels := targets(head, batch["input_ids"]):
        assert_same(engine(**batch, **labels), stock(**batch, **labels))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_classifier_that_pools_a_padded_position_matches_stock(family, device):
    """BERT reads the first position; decoders look for a pad token that this batch does not use."""
    stock, engine = tiny.pair(family, device, transformers.AutoModelForSequenceClassification, pad_token_id=1)
    batch = tiny.padded([2, 5], "left" if family == "bert" else "right")
    assert_same(engine(**batch), stock(**batch))


def test_the_loss_of_a_left_padded_batch_matches_stock(device):
    """The last padding token predicts the first real token, and attends to no key."""
    stock, engine = tiny.pair("llama", device)
    for model in stock, engine:
        model.set_attn_implementation("sdpa")
    batch = tiny.padded([2, 5, 9], "left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same(engine(**batch), stock(**batch))


class Tempered(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        output.logits = -output.logits
        return output


def test_subclass_keeps_its_own_forward(device):
    stock = tiny.model("llama", Task(Tempered))
    engine = init_inference(copy.deepcopy(stock))
    batch, prompt = tiny.padded([2, 5], "right"), ids(1, 4)
    assert_same(engine(**batch), stock(**batch))
    assert torch.equal(*(model.generate(prompt, max_new_tokens=5) for model in (engine, stock)))
