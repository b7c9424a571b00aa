"""Multimodal checkpoints, packed folders and shards."""

import json
from unittest import mock

import pytest
import torch
import transformers

from inference import families, from_pretrained, init_inference
from inference.families import multimodal
from inference.hf.checkpoint import Checkpoint
from inference.hf.conversion.towers import TowerValues

from .. import tiny
from ..distributed.launcher import Launcher
from ..engine import mtp_checkpoints
from ..families.backends import TOLERANCE
from ..hf.compare import assert_same
from . import models
from .models import DECODERS, KINDS, NEW_TOKENS, quick


@pytest.mark.parametrize("dtype", [pytest.param("fp32", marks=pytest.mark.slow), "int4"])
@quick(KINDS, "gemma4")
def test_a_bf16_checkpoint_is_loaded_and_saved_packed_without_reading_its_towers(kind, dtype, tmp_path, monkeypatch):
    original = models.model(kind, tied=dtype == "int4", **models.no_routing(kind)).bfloat16()
    for config in filter(None, map(vars(original.config).get, original.config.sub_configs)):
        config.dtype = torch.bfloat16  # As in real checkpoints. transformers then builds each part in that dtype.
    original.save_pretrained(tmp_path / "stock")
    engine = from_pretrained(tmp_path / "stock", dtype=dtype)
    engine.save_packed(tmp_path / "packed")
    # The reference of a quantized model has its dequantized weights.
    source = tmp_path / ("stock" if dtype == "fp32" else "packed")
    stock = Checkpoint(str(source)).load(torch.float32)
    with monkeypatch.context() as patch:
        for method in () if multimodal._DESCRIPTIONS[kind].loads_towers else ("read", "as_stored"):
            patch.setattr(TowerValues, method, lambda self: pytest.fail("a tower was read"))
        opened = from_pretrained(tmp_path / "packed")
        opened(**models.text(kind))
    assert opened.coverage == "fused" and repr(opened) == repr(engine)
    for batch in models.text(kind), models.with_images(kind):
        real, output = batch["attention_mask"].bool(), engine(**batch)[0]
        assert tiny.relative_error(output[real], stock(**batch)[0][real]) < TOLERANCE[dtype]
        assert torch.equal(opened(**batch)[0], output)


def test_a_folder_from_before_the_wrapper_was_fused_still_opens(tmp_path, recwarn):
    stock, batch = models.model("gemma3"), models.with_images("gemma3")
    with mock.patch.dict(families.FAMILIES), mock.patch.object(multimodal, "is_multimodal", return_value=False):
        del families.FAMILIES["gemma3"]
        engine = init_inference(stock, dtype="int8")
        engine.save_packed(tmp_path)
    opened = from_pretrained(tmp_path)
    assert "pack the original model again" in str(recwarn[-1].message) and "language_model is fused" in repr(opened)
    assert torch.equal(opened(**batch).logits, engine(**batch).logits)
    recwarn.clear()


@pytest.mark.parametrize("model_class", [None, transformers.AutoModelForCausalLM])
@quick(["qwen3_5", "qwen3_5_moe"], "qwen3_5")
def test_a_qwen_checkpoint_opens_with_its_mtp_head_as_either_class(kind, model_class, tmp_path):
    stock, prompt = models.model(kind), models.text(kind)["input_ids"][1:]
    mtp_checkpoints.save(tmp_path / "stock", stock, mtp_checkpoints.Head(stock))
    expected = stock.generate(prompt, **NEW_TOKENS)
    from_pretrained(tmp_path / "stock").save_packed(tmp_path / "packed")
    for folder in "stock", "packed":
        engine = from_pretrained(tmp_path / folder, model_class=model_class)
        assert type(engine.module).__name__.endswith("ForCausalLM" if model_class else "ForConditionalGeneration")
        assert "drafts with its MTP head" in repr(engine)
        assert torch.equal(engine.generate(prompt, **NEW_TOKENS), expected)


def answers(model, kind):
    batches = [models.text(kind), models.with_images(kind)]
    outputs = [model(**batch)[0][batch["attention_mask"].bool()] for batch in batches]
    return outputs + [model.generate(**batch, **NEW_TOKENS) for batch in batches if kind in DECODERS]


def sharded_answers(rank, device, kind):
    return answers(init_inference(models.model(kind), mp_size=2), kind)


@pytest.mark.slow
def test_text_and_images_match_stock_on_two_ranks():
    with Launcher(2) as group:
        for kind in (kind for kind in KINDS if kind in transformers.CONFIG_MAPPING):
            for result in group.run(sharded_answers, kind):
                assert_same(result, answers(models.model(kind), kind))


def test_a_dtype_that_only_the_text_config_names_is_the_checkpoints(tmp_path):
    models.model("qwen3_5").bfloat16().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["dtype"] = config.pop("dtype")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint(str(tmp_path)).native_dtype() == from_pretrained(tmp_path).dtype == torch.bfloat16
