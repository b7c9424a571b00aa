"""Every command loads a checkpoint as the class that `from_pretrained` gives, or says why it cannot."""

import pytest
import torch
import transformers

from inference import InferenceConfig, from_pretrained
from inference.hf.checkpoint import ALL_KINDS, Checkpoint
from tests import tiny
from tests.cli import saved
from tests.multimodal import models as multimodal
from tests.multimodal.models import quick

SMALL = ("--samples", 2, "--length", 16)
POOLED = '[{"type": "sentence_transformers.models.Pooling"}]'


@pytest.mark.parametrize(
    ("family", "saved_as", "is_embedder", "loaded_as", "kind"),
    [
        ("llama", None, False, "LlamaForCausalLM", "decoder"),
        ("llama", "LLaMAForCausalLM", False, "LlamaForCausalLM", "decoder"),
        ("mistral", "MistralModel", False, "MistralModel", "encoder"),
        ("mistral", "MistralForCausalLM", True, "MistralModel", "encoder"),
        ("gpt2", "GPT2LMHeadModel", True, "GPT2LMHeadModel", "decoder"),
        ("qwen3", "Qwen3ForSequenceClassification", False, "Qwen3ForSequenceClassification", "encoder"),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration", False, "Qwen3_5ForConditionalGeneration", "decoder"),
        ("gemma3", "Gemma3Model", False, "Gemma3Model", "encoder"),
        ("bert", None, False, "BertModel", "encoder"),
        ("bert", "BertForPreTraining", True, "BertModel", "encoder"),
        ("t5", "T5ForConditionalGeneration", False, "T5ForConditionalGeneration", "text-to-text"),
        ("t5", "T5ForConditionalGeneration", True, "T5EncoderModel", "encoder"),
        ("t5", "T5Model", False, "T5Model", "other"),
    ],
)
def test_a_checkpoint_resolves_to_the_right_class_and_kind(family, saved_as, is_embedder, loaded_as, kind, tmp_path):
    transformers.AutoConfig.for_model(family, architectures=saved_as and [saved_as]).save_pretrained(tmp_path)
    if is_embedder:
        (tmp_path / "modules.json").write_text(POOLED)
    checkpoint = Checkpoint(str(tmp_path), ALL_KINDS)
    assert (type(checkpoint.skeleton).__name__, checkpoint.kind) == (loaded_as, kind)


@pytest.mark.parametrize("task", [transformers.AutoModel, transformers.AutoModelForSequenceClassification])
def test_a_decoder_without_an_lm_head_is_measured_as_an_encoder(task, cli, tmp_path):
    folder = saved.save(tmp_path, "qwen3", task, num_labels=1, pad_token_id=None)
    report = cli("accuracy", "--model", folder, "--samples", 3, "--backends", "native", "--json").json()
    assert report["passed"] and type(from_pretrained(folder).module).__name__ in report["results"][-1]["engine"]
    assert cli("bench", "--model", folder, "--repeats", 1, "--no-stock", "--json").json()["kind"] == "encoder"


@quick(["gemma4", "qwen3_5"], "qwen3_5")
def test_the_commands_take_a_vision_language_model_and_its_packed_folder(kind, cli, tmp_path):
    stock, folder = multimodal.model(kind), tmp_path / "model"
    stock.save_pretrained(folder)
    saved.tokenizer().save_pretrained(folder)
    ids = saved.tokenizer()("Hi", return_tensors="pt").input_ids
    expected = saved.tokenizer().decode(stock.generate(ids, max_new_tokens=6)[0], skip_special_tokens=True)

    assert cli("pack", "--model", folder, "--out", tmp_path / "packed").status == 0
    for model in folder, tmp_path / "packed":
        assert expected in cli("generate", "--model", model, "--prompt", "Hi", "--max-new-tokens", 6).out
    assert cli("accuracy", "--model", model, *SMALL, "--backends", "native").status == 0
    assert cli("bench", "--model", model, "--new-tokens", 2, "--repeats", 1, "--workloads", "decode").status == 0


def test_accuracy_scores_the_engine_that_from_pretrained_gives(cli, tmp_path):
    tiny.model("llama").bfloat16().save_pretrained(tmp_path)
    saved.tokenizer().save_pretrained(tmp_path)
    engine, scored = (
        from_pretrained(tmp_path, dtype="int8"),
        Checkpoint(str(tmp_path)).engine(InferenceConfig(dtype="int8")),
    )
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(scored(ids).logits, engine(ids).logits)
    report = cli("accuracy", "--model", tmp_path, *SMALL, "--dtype", "int8", "--backends", "native", "--json").json()
    assert report["results"][-1]["engine"] == repr(engine)
