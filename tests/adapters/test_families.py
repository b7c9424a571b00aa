"""Adapters on every linear layer, in each family."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from .. import tiny
from ..hf.compare import assert_same
from ..multimodal import models as multimodal
from ..speech import models as speech
from ..tasks import models as tasks
from ..tasks import test_whisper as whisper
from .models import BASE, NEW_TOKENS, check_generate, pair, recorded_steps

NAMES = ["second", BASE, "first"]
# These weights are transformed when the model is built, or lie in a speech front end.
# An adapter on them takes the stock forward.
UNFUSED = ("kv_b_proj", "query_proj", "key_proj", "value_proj", "relative_k_proj")
UNFUSED += ("feature_projection.projection", "subsampling.linear")
LINEAR = "Linear", "Conv1D", "FalconLinear"
CONVERT_TARGETS = "peft.utils.transformers_weight_conversion._convert_peft_config_moe"

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def cases(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def with_adapters(model):
    """Return PEFT's model and an engine. "first" is on all linear layers, and "second" on a third of them."""
    linear = [path for path, module in model.named_modules() if type(module).__name__ in LINEAR]
    skipped = *UNFUSED, "head.attention.out_proj"  # PEFT takes that one only with its MultiheadAttention.
    paths = [path for path in linear if model.get_submodule(path) is not model.get_output_embeddings()]
    paths = [path for path in paths if not path.endswith(skipped)]
    first, second = ({"target_modules": "|".join(chosen), "r": 4, "lora_alpha": 2} for chosen in (paths, paths[1::3]))
    # PEFT would take a dense MLP's names for those of the experts, and refuses what Mamba's fused kernels would skip.
    with mock.patch(CONVERT_TARGETS), mock.patch("peft.tuners.tuners_utils._check_lora_target_modules_mamba"):
        return pair(model, {"first": first, "second": second | {"r": 5}})


def by_row(stock, call):
    """Return each row as PEFT gives it under that row's adapter. Its own `adapter_names` fails in the layers that
    flatten their batch, such as OPT's MLP and shared experts."""
    rows = []
    for row, name in enumerate(NAMES):
        stock.set_adapter("first" if name == BASE else name, inference_mode=True)
        with stock.disable_adapter() if name == BASE else nullcontext(), torch.no_grad():
            rows.append(call(stock)[row])
    return torch.stack(rows)


def check_tokens(engine, stock, request):
    with recorded_steps() as steps:
        tokens = engine.generate(**request, adapter_names=NAMES)
    assert steps and tokens.tolist() == by_row(stock, lambda model: model.generate(**request)).tolist()


@pytest.mark.parametrize(
    "family", cases(tiny.CONFIGS, "gpt2", "gpt_neox", "qwen3_5_moe_text", "deepseek_v3", "gemma4_text", "bert")
)
def test_a_text_model_matches_peft(family):
    stock, engine = with_adapters(tiny.model(family))
    batch = tiny.padded([3, 8, 5], "left" if family in tiny.DECODERS else "right")
    real, expected = batch["attention_mask"].bool(), by_row(stock, lambda model: model(**batch).logits)
    assert tiny.relative_error(engine(**batch, adapter_names=NAMES).logits[real], expected[real]) < 1e-5
    if family in tiny.DECODERS:
        check_tokens(engine, stock, batch | NEW_TOKENS)


@pytest.mark.parametrize("name", cases(tasks.MAIN, "t5", "whisper", "vit"))
def test_an_encoder_decoder_or_a_vision_model_matches_peft(name):
    model = tasks.model(name)
    inputs, source = tasks.inputs(model), tasks.source(model)
    stock, engine = with_adapters(model)
    assert_same(*(tasks.answer(side(**inputs, adapter_names=NAMES)) for side in (engine, stock)))
    for beams in (1, 2) if name in tasks.GENERATING else ():
        check_generate(engine, stock, **source, adapter_names=NAMES, num_beams=beams)


@pytest.mark.parametrize("name", cases(speech.MAIN, "wav2vec2"))
def test_a_speech_encoder_matches_peft(name):
    inputs = speech.inputs(model := speech.model(name))
    stock, engine = with_adapters(model)
    expected = by_row(stock, lambda model: model(**inputs).logits)
    assert tiny.relative_error(engine(**inputs, adapter_names=NAMES).logits, expected) < 1e-5


@pytest.mark.parametrize("kind", cases(multimodal.DECODERS, "llava"))
def test_a_vision_language_model_matches_peft(kind):
    warnings.filterwarnings("ignore", ".*the vision tower's slower stock forward")
    stock, engine = with_adapters(multimodal.model(kind))
    for active in "first", "second":  # The same images must not get the features of the other adapter's tower.
        for side in stock, engine:
            side.set_adapter(active)
        check_generate(engine, stock, **multimodal.with_images(kind), **multimodal.NEW_TOKENS)
    check_tokens(engine, stock, multimodal.text(kind, (3, 9, 5)) | multimodal.NEW_TOKENS)


@pytest.mark.parametrize(("family", "target"), [("deepseek_v3", "kv_b_proj"), ("deberta-v2", "key_proj")])
def test_an_adapter_on_a_transformed_weight_takes_the_stock_forward(family, target):
    stock, engine = pair(tiny.model(family), {"default": {"target_modules": [target]}})
    ids = torch.tensor([[5, 9, 30, 7]])
    with pytest.warns(UserWarning, match=f"a LoRA adapter on .*{target}"):
        assert_same(engine(ids).logits, stock(ids).logits)


def test_whisper_refuses_names_that_no_longer_fit_after_a_row_has_ended():
    """The two beams of the remaining row must not pass for the two rows."""
    _, engine = pair(whisper.stock_model(), {"default": {"target_modules": r".*decoder.*q_proj"}})
    with pytest.raises(ValueError, match="2 names, but a layer with an adapter has 2 rows"):
        engine.generate(**whisper.sounds(400, 100), language="en", num_beams=2, adapter_names=["default", BASE])
