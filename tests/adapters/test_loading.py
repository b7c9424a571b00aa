"""`from_pretrained` and the commands open an adapter's folder, over every kind of base model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inference import UnsupportedModel, from_pretrained, load_tokenizer
from inference.weights.packed import MixedWeight

from .. import tiny
from ..cli import saved
from ..cli.conftest import cli
from ..gguf.conftest import files
from ..gguf.test_models import stock as dequantized
from ..hf.compare import assert_same
from ..serve import running
from .models import BASE, CONFIGS, adapted, check_generate, lora

__all__ = ["cli", "files"]

IDS = tiny.padded([7, 7], "left")["input_ids"]


def save_adapter(folder, base, task=transformers.AutoModelForCausalLM, base_options=None, **options):
    """Save an adapter of the checkpoint `base`, and return PEFT's model."""
    model = adapted(task.from_pretrained(base, **base_options or {}), {"default": CONFIGS["all"] | options})
    model.save_pretrained(folder)
    return model


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved.save(tmp_path_factory.mktemp("base"), "llama")


def test_an_adapters_folder_gives_its_base_model_with_the_adapter(base, tmp_path):
    stock, engine = save_adapter(tmp_path, base), from_pretrained(tmp_path)
    assert engine.coverage == "fused" and type(engine.module) is transformers.LlamaForCausalLM
    assert_same(engine(IDS).logits, stock(IDS).logits)
    check_generate(engine, stock, input_ids=IDS, adapter_names=[BASE, "default"])
    engine.disable_adapters()
    assert_same(engine(IDS).logits, stock(IDS, adapter_names=[BASE] * 2).logits)
    assert load_tokenizer(tmp_path).get_vocab() == saved.tokenizer().get_vocab()
    with pytest.raises(ValueError, match="cannot hold an adapter: save the base model"):
        engine.save_packed(tmp_path / "packed")


def test_the_base_may_be_a_packed_folder(base, tmp_path):
    stock = save_adapter(tmp_path / "adapter", base)
    from_pretrained(base).save_packed(tmp_path / "packed")
    edit_config(tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "packed"))
    check_generate(from_pretrained(tmp_path / "adapter"), stock, input_ids=IDS)


def test_the_base_may_be_a_gguf_file_of_mixed_types(files, tmp_path):
    stock = adapted(dequantized(path := files / "llama-k-quants-quantized.gguf"), {"default": CONFIGS["all"]})
    stock.save_pretrained(tmp_path)
    edit_config(tmp_path, base_model_name_or_path=str(path))
    engine, request = from_pretrained(tmp_path), {"input_ids": IDS, "adapter_names": ["default", BASE]}
    assert any(isinstance(matrix, MixedWeight) for matrix in engine._runner.model.store.matrices.values())
    expected = stock(**request).logits
    assert tiny.relative_error(engine(**request).logits, expected) < 0.02
    assert tiny.relative_error(stock(IDS).logits, expected) > 0.2


def test_a_classifier_gets_the_head_that_its_adapter_brings(tmp_path):
    base, task = saved.save(tmp_path / "base", "bert"), transformers.AutoModelForSequenceClassification
    options = {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"], "target_modules": ["query", "value"]}
    stock = save_adapter(tmp_path / "adapter", base, task, {"num_labels": 5}, **options)
    assert_same(from_pretrained(tmp_path / "adapter")(IDS).logits, stock(IDS).logits)


def test_a_sentence_embedder_opens_with_its_adapter(tmp_path):
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer(str(saved.save(tmp_path / "base", "bert", transformers.AutoModel)))
    stock.add_adapter(lora(target_modules=["query", "dense"], task_type="FEATURE_EXTRACTION"))
    stock.save(str(tmp_path / "adapter"))
    engine, texts = from_pretrained(tmp_path / "adapter", model_class=SentenceTransformer), ["One", "and another"]
    assert engine.coverage == "fused"
    assert_same(*(model.encode(texts, convert_to_tensor=True) for model in (engine, stock)))


def test_another_kind_of_adapter_opens_on_the_linear_tier(base, tmp_path):
    stock = save_adapter(tmp_path, base, use_dora=True)
    engine = from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stock forward"):
        assert_same(engine(IDS).logits, stock(IDS).logits)
    assert engine.coverage == "linear"
    with pytest.raises(UnsupportedModel, match=r"cannot be fused.*Dora"):
        from_pretrained(tmp_path, allow_linear=False)


def drop_a_weight(folder):
    weights = load_file(path := folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), path)


def save_a_prompt(folder):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, base_model_name_or_path="base")
    config.save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda folder: edit_config(folder, base_model_name_or_path=None), ValueError, "names no base model"),
        (lambda folder: edit_config(folder, base_model_name_or_path="/gone"), OSError, "base model of the .* /gone"),
        (lambda folder: edit_config(folder, base_model_name_or_path=str(folder)), ValueError, "itself an adapter"),
        (lambda folder: (folder / "adapter_config.json").write_text("[]"), ValueError, "not a JSON object"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), OSError, "no adapter_model.safetensors"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("x"), ValueError, "is damaged"),
        (drop_a_weight, ValueError, "does not fit a LlamaForCausalLM: .*missing"),
        (lambda folder: edit_config(folder, r=5), ValueError, "does not fit a LlamaForCausalLM"),
        (save_a_prompt, ValueError, "learned prompt"),
        (lambda folder: edit_config(folder, init_lora_weights="pissa_niter_4"), ValueError, "changes its base model"),
        (lambda folder: edit_config(folder, bias="all"), ValueError, "changes its base model"),
    ],
)
def test_a_faulty_adapter_is_refused_with_its_cause(damage, error, message, base, tmp_path):
    save_adapter(tmp_path, base)
    damage(tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path)


def test_the_commands_take_an_adapters_folder(cli, base, tmp_path):
    save_adapter(folder := tmp_path / "adapter", base)
    expected = saved.stock_text(folder, "Hi", 6)
    assert expected != saved.stock_text(base, "Hi", 6)
    assert expected in cli("generate", "--model", folder, "--prompt", "Hi", "--max-new-tokens", 6).out
    assert cli("accuracy", "--model", folder, "--samples", 2, "--length", 16, "--backends", "native").status == 0
    assert "cannot hold an adapter" in cli("pack", "--model", folder, "--out", tmp_path / "packed").error()


def test_the_server_applies_the_adapter_of_its_model(tmp_path):
    base = running.save(tmp_path / "base", tiny.model("llama", vocab_size=running.VOCABULARY))
    stock = save_adapter(tmp_path / "adapter", base)
    with running.serving(tmp_path / "adapter") as server, torch.no_grad():
        text = server.complete("A", max_tokens=8).choices[0].text
    assert text == running.stock_text(stock.get_base_model(), "A", 8)
