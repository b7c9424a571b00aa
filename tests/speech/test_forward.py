"""Speech encoders against stock transformers."""

import copy
import pickle
import random

import pytest
import torch
import transformers
from torch.nn.utils import parametrize

from inference import UnsupportedModel, from_pretrained, init_inference
from inference.hf.conversion.tolerance import SelfCheckError
from inference.layers import frontend

from .. import tiny
from ..adapters import models as adapters
from ..cases import cases
from ..families.backends import MAIN, TOLERANCE, on_main_backends
from ..hf.compare import assert_same
from . import models

pytestmark = pytest.mark.filterwarnings("error:fused-inference cannot fuse")


def is_quick_case(name, dtype, backend):
    return dtype == "fp32" or (backend == MAIN[0] and (dtype == "int8" or name == "wav2vec2"))


@pytest.mark.parametrize(
    ("name", "dtype", "device"), cases(models.MAIN, TOLERANCE, MAIN, quick=is_quick_case), indirect=["device"]
)
def test_every_dtype_matches_stock(name, dtype, device):
    stock, engine = models.pair(name, device, dtype)
    inputs = models.inputs(stock)
    assert engine.coverage == "fused"
    assert tiny.relative_error(engine(**inputs).logits, stock(**inputs).logits) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", models.MODELS)
def test_every_class_gives_every_output(name):
    stock, engine = models.pair(name)
    inputs = models.inputs(stock)
    for options in {}, {"attention_mask": None}, {"output_hidden_states": True}, {"output_attentions": True}:
        assert_same(engine(**inputs | options), stock(**inputs | options))
    assert_same(engine(**inputs, return_dict=False), stock(**inputs, return_dict=False))


@on_main_backends
@pytest.mark.parametrize("name", models.MAIN)
def test_results_do_not_depend_on_where_chunks_end(name, device):
    stock, engine = models.pair(name, device, attention="sdpa")
    runner, draw = engine._runners[0], random.Random(0)
    for _ in range(3):
        runner.chunk_size, runner.model.frontend.chunk_frames = draw.choice([8, 64]), draw.randint(1, 7)
        inputs = models.inputs(stock, [draw.randint(1, 40) for _ in range(draw.randint(1, 3))])
        assert_same(engine(**inputs), stock(**inputs))


@pytest.mark.parametrize("name", ["wav2vec2", "parakeet"])
def test_one_frame_long_audio_silence_and_empty_rows_match_stock(name):
    stock, engine = models.pair(name)
    argument, padded = stock.main_input_name, models.inputs(stock)
    shortest = engine._runners[0].model.frontend.spec.min_length()
    silent = {argument: torch.zeros_like(padded[argument])}
    empty_row = padded | {"attention_mask": padded["attention_mask"] * torch.tensor([[0], [1], [1]])}
    for inputs in {argument: padded[argument][:, :shortest]}, models.inputs(stock, [700, 90]), silent, empty_row:
        assert_same(engine(**inputs), stock(**inputs))


def test_a_large_constant_offset_costs_the_group_norm_no_precision():
    stock, engine = models.pair("wav2vec2")
    audio = models.inputs(stock)["input_values"] + 30
    assert tiny.relative_error(engine(audio).logits, stock.double()(audio.double()).logits) < TOLERANCE["fp32"]


@pytest.mark.parametrize("name", ["hubert-stable", "parakeet"])
def test_skipped_padding_changes_no_other_frame(name):
    stock = models.model(name)
    engine, inputs = init_inference(copy.deepcopy(stock), skip_padding=True), models.inputs(stock)
    ours, theirs = engine(**inputs).logits, stock(**inputs).logits
    for row, frames in enumerate((9, 23, 14)):
        assert_same(ours[row, :frames], theirs[row, :frames])
    assert not torch.allclose(ours[0, 9:], theirs[0, 9:])


@pytest.mark.parametrize("name", [name for name in models.MODELS if name.startswith("parakeet") and "bare" not in name])
def test_parakeet_generates_stocks_tokens(name):
    stock, engine = models.pair(name)
    inputs = {key: value for key, value in models.inputs(stock).items() if key != "decoder_input_ids"}
    options = {} if name == "parakeet" else {"max_new_tokens": 12, "decoder_start_token_id": 32}
    ours, theirs = (model.generate(**inputs, **options) for model in (engine, stock))
    assert torch.equal(*(getattr(result, "sequences", result) for result in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("wav2vec2", "int8"), ("hubert-bare", "fp32"), ("parakeet", "int4"), ("wav2vec2-adapter", "bf16")],
)
def test_checkpoints_and_packed_folders_give_the_same_bits(name, dtype, tmp_path):
    stock, engine = models.pair(name, dtype=dtype, attention="sdpa")
    stock.save_pretrained(tmp_path / "stock")
    engine.save_packed(tmp_path / "packed")
    inputs = models.inputs(stock)
    for opened in from_pretrained(tmp_path / "stock", dtype=dtype), from_pretrained(tmp_path / "packed"):
        assert opened.coverage == "fused" and torch.equal(opened(**inputs)[0], engine(**inputs)[0])


@pytest.mark.parametrize("name", ["wav2vec2", "hubert-bare", "parakeet"])
def test_the_state_dict_and_copies_are_whole(name):
    stock, engine = models.pair(name)
    torch.testing.assert_close(engine.module.state_dict(), stock.state_dict(), rtol=0, atol=0)
    inputs = models.inputs(stock)
    # torch cannot pickle a weight norm.
    clone = copy.deepcopy(engine) if name == "wav2vec2" else pickle.loads(pickle.dumps(engine))
    assert torch.equal(clone(**inputs)[0], engine(**inputs)[0])


def test_a_weight_norm_may_have_been_removed():
    stock = models.model("wav2vec2")
    parametrize.remove_parametrizations(stock.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    inputs = models.inputs(stock)
    assert_same(init_inference(copy.deepcopy(stock), allow_linear=False)(**inputs), stock(**inputs))


def test_masked_frames_and_gradients_take_the_stock_forward():
    stock, engine = models.pair("wav2vec2-bare")
    inputs = models.inputs(stock)
    masked = inputs | {"mask_time_indices": torch.arange(69).view(3, 23) % 4 == 0}
    with pytest.warns(UserWarning, match="cannot fuse mask_time_indices"):
        assert_same(engine(**masked), stock(**masked))
    audio = inputs["input_values"].requires_grad_()
    with torch.enable_grad(), pytest.warns(UserWarning, match="a gradient through input_values"):
        ours, theirs = (torch.autograd.grad(model(audio)[0][..., 0].sum(), audio)[0] for model in (engine, stock))
    assert_same(ours, theirs)


def test_bad_audio_is_refused_by_name():
    waves, spectrograms = (models.pair(name)[1] for name in ("wav2vec2", "parakeet"))
    for engine, audio, mask, error, message in [
        (waves, torch.zeros(400), None, ValueError, r"input_values has shape \[400\], not \[batch, samples\]"),
        (waves, torch.zeros(0, 400), None, ValueError, "input_values has shape"),
        (waves, torch.zeros(1, 29), None, ValueError, "needs at least 30"),
        (waves, torch.zeros(1, 400, dtype=torch.int16), None, TypeError, "floating tensor, not torch.int16"),
        (spectrograms, torch.zeros(1, 16, 50), None, ValueError, r"not \[batch, frames, 16\]"),
        (spectrograms, torch.zeros(1, 50, 16), torch.full((1, 50), 2), ValueError, "1 at audio and 0 at padding"),
    ]:
        with pytest.raises(error, match=message):
            engine(audio, attention_mask=mask)


def test_a_mask_of_another_length_takes_the_stock_forward():
    (stock, engine), audio, mask = models.pair("wav2vec2"), torch.randn(1, 400), torch.ones(1, 399, dtype=torch.int64)
    with pytest.warns(UserWarning, match="whose shape is not the audio's"):
        assert_same(engine(audio, attention_mask=mask).logits, stock(audio, attention_mask=mask).logits)


def test_language_adapters_and_edited_convolutions_are_not_fused():
    with pytest.raises(UnsupportedModel, match="adapter_attn_dim"):
        models.pair("wav2vec2-bare", adapter_attn_dim=8)
    for setting, value in ("stride", (3,)), ("dilation", (2,)), ("padding", (1,)):
        stock = models.model("wav2vec2")
        setattr(stock.wav2vec2.feature_extractor.conv_layers[1].conv, setting, value)
        with pytest.raises(UnsupportedModel, match=setting):
            init_inference(stock, allow_linear=False)


def test_the_self_check_covers_the_convolutions(monkeypatch):
    monkeypatch.setattr(frontend._Convolution, "filters_for", lambda self, row: self.filters)
    with pytest.raises(SelfCheckError, match="the forward differs"):
        models.pair("wav2vec2")


@pytest.mark.parametrize("name", ["wav2vec2", "parakeet"])
def test_calibration_protects_a_convolution_from_a_loud_channel(name):
    stock = models.model(name)
    if name == "wav2vec2":
        first, second = stock.wav2vec2.feature_extractor.conv_layers[:2]
        loud, reader = first.layer_norm, second.conv
    else:
        loud, reader = stock.encoder.layers[0].norm_conv, stock.encoder.layers[0].conv.pointwise_conv1
    loud.weight[0] *= 300
    reader.weight[:, 0] /= 300
    inputs = models.inputs(stock)
    engines = [init_inference(copy.deepcopy(stock), dtype="int8", calibrate=on) for on in (True, False)]
    calibrated, plain = (tiny.relative_error(engine(**inputs).logits, stock(**inputs).logits) for engine in engines)
    assert calibrated < plain / 2


def test_the_audio_classification_pipeline_matches_stock():
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    classifier = transformers.pipeline(
        "audio-classification", models.model("hubert-classes"), feature_extractor=extractor
    )
    sounds = [torch.randn(length).numpy() for length in (900, 500)]
    expected = [
        [top | {"score": pytest.approx(top["score"], abs=1e-5)} for top in row]
        for row in classifier(sounds, batch_size=2)
    ]
    assert init_inference(classifier, allow_linear=False)(sounds, batch_size=2) == expected


@pytest.mark.parametrize(("name", "unfused"), [("wav2vec2", "projection"), ("parakeet", "relative_k_proj")])
def test_lora_is_fused_in_the_blocks_and_right_elsewhere(name, unfused):
    configs = {"blocks": adapters.CONFIGS["qv"], "other": {"target_modules": [unfused]}}
    stock, engine = adapters.pair(models.model(name), configs)
    inputs = models.inputs(models.model(name))
    assert_same(engine(**inputs), stock(**inputs))
    for model in stock, engine:
        model.set_adapter("other")
        model.requires_grad_(False)
    with pytest.warns(UserWarning, match=f"cannot fuse a LoRA adapter on .*{unfused}"):
        assert_same(engine(**inputs), stock(**inputs))
