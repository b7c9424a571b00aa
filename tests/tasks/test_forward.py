"""Encoder-decoders and vision models against stock transformers."""

import copy
import warnings

import pytest
import torch
import transformers

from inference import UnsupportedModel, from_pretrained, init_inference

from .. import tiny
from ..cases import cases
from ..families.backends import MAIN, TOLERANCE, on_main_backends
from ..hf.compare import CACHE, assert_same, cache_of
from . import models

pytestmark = pytest.mark.filterwarnings("error:fused-inference cannot fuse")


def is_quick_case(name, dtype, backend):
    if backend == MAIN[0]:
        return dtype in ("fp32", "int8") or name in ("flan-t5", "whisper")
    return (name, dtype) in (("t5", "int8"), ("whisper", "bf16"), ("dinov2", "fp32"), ("clip", "fp32"))


@pytest.mark.parametrize(
    ("name", "dtype", "device"), cases(models.MAIN, TOLERANCE, MAIN, quick=is_quick_case), indirect=["device"]
)
def test_every_dtype_matches_stock(name, dtype, device):
    stock, engine = models.pair(name, device, dtype)
    inputs = models.inputs(stock)
    assert engine.coverage == "fused"
    assert tiny.relative_error(models.answer(engine(**inputs)), models.answer(stock(**inputs))) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", models.MODELS)
def test_every_class_gives_every_output(name):
    stock, engine = models.pair(name)
    inputs = models.inputs(stock)
    for options in {}, {"output_hidden_states": True}, {"output_attentions": True}:
        assert_same(engine(**inputs, **options), stock(**inputs, **options))
    assert_same(engine(**inputs, return_dict=False)[0], stock(**inputs, return_dict=False)[0])


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_a_cache_continues_in_either_model(name):
    stock, engine = models.pair(name)
    inputs = models.inputs(stock, "left")
    ids, expected = inputs.pop("decoder_input_ids"), stock(**models.inputs(stock, "left")).logits
    for first, second in (engine, engine), (engine, stock), (stock, engine):
        cache = cache_of(first(**inputs, decoder_input_ids=ids[:, :3], use_cache=True))
        assert_same(second(**inputs, decoder_input_ids=ids[:, 3:], **{CACHE: cache}).logits, expected[:, 3:])


@on_main_backends
@pytest.mark.parametrize(("name", "use_cache"), [("t5", False), ("marian", True)])
def test_masks_embeddings_labels_and_chunks_match_stock(name, use_cache, device):
    stock, engine = models.pair(name, device)
    for runner in engine._runners:
        runner.chunk_size = 8
    inputs = models.inputs(stock) | {"use_cache": use_cache}
    holes = inputs["attention_mask"] * (torch.arange(12, device=device) != 1)
    embeddings = {"input_ids": None, "inputs_embeds": torch.randn(3, 12, 48, device=device)}
    embeddings |= {"decoder_input_ids": None, "decoder_inputs_embeds": torch.randn(3, 7, 48, device=device)}
    padded = {"decoder_attention_mask": tiny.padded([2, 5, 4], "right", device)["attention_mask"]}
    labels = {"decoder_input_ids": None, "labels": inputs["decoder_input_ids"]}
    for change in {"attention_mask": holes}, {"attention_mask": None}, embeddings, padded, labels:
        assert_same(engine(**inputs | change), stock(**inputs | change))


def test_t5_matches_stock_past_its_last_relative_position_bucket():
    stock, engine = models.pair("t5", relative_attention_num_buckets=32, relative_attention_max_distance=20)
    inputs = models.source(stock, lengths=[70, 45])
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :40]
    assert_same(engine(**inputs), stock(**inputs))


@on_main_backends
def test_flan_t5_in_fp16_takes_activations_past_the_range_of_fp16(device):
    stock = models.model("flan-t5").to(device)
    for block in (*stock.encoder.block, *stock.decoder.block):
        block.layer[-1].DenseReluDense.wi_1.weight *= 5e4
    inputs = models.inputs(stock.half().float())  # As from a checkpoint in fp16.
    ours = init_inference(copy.deepcopy(stock), dtype="fp16")(**inputs).logits
    expected = stock(**inputs, output_hidden_states=True)
    assert expected.encoder_hidden_states[1].max() > torch.finfo(torch.float16).max
    assert tiny.relative_error(ours, expected.logits) < TOLERANCE["fp16"]


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip", "siglip"])
def test_another_image_size_matches_stock(name):
    stock, engine = models.pair(name)
    inputs = models.inputs(stock) | {"pixel_values": torch.randn(3, 3, 20, 28)}
    if name != "dinov2":
        with pytest.raises((ValueError, RuntimeError), match="size"):
            engine(**inputs)
        inputs["interpolate_pos_encoding"] = True
    assert_same(engine(**inputs), stock(**inputs))


@pytest.mark.parametrize("skip_padding", ["auto", True])
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_padded_text_is_pooled_at_the_right_token(name, skip_padding):
    stock = models.model(name)
    engine, inputs = init_inference(copy.deepcopy(stock), skip_padding=skip_padding), models.inputs(stock)
    for text in {"input_ids": inputs["input_ids"]}, {key: inputs[key] for key in ("input_ids", "attention_mask")}:
        assert_same(engine.get_text_features(**text).pooler_output, stock.get_text_features(**text).pooler_output)


SAVED = {"t5": "fp32", "flan-t5": "int8", "marian-two-vocabularies": "fp32", "siglip": "int8", "vit": "fp32"}


@pytest.mark.parametrize(
    ("name", "dtype"), cases(models.MODELS, ["fp32", "int8"], quick=lambda name, dtype: SAVED.get(name) == dtype)
)
def test_checkpoints_and_packed_folders_give_the_same_outputs(name, dtype, tmp_path):
    stock, engine = models.pair(name, dtype=dtype)
    inputs = models.inputs(stock)
    expected = models.answer(engine(**inputs))
    engine.save_packed(tmp_path / "packed")
    stock.save_pretrained(tmp_path / "stock")
    for folder in ("packed",) if name.startswith("marian") else ("packed", "stock"):  # It does not save its positions.
        opened = from_pretrained(tmp_path / folder, dtype=dtype, allow_linear=False)
        assert tiny.relative_error(models.answer(opened(**inputs)), expected) < (1e-6 if folder == "stock" else 1e-30)
    unpacked = from_pretrained(tmp_path / "packed", replace_with_kernel_inject=dtype != "fp32")
    assert tiny.relative_error(models.answer(unpacked(**inputs)), expected) < TOLERANCE["fp32"]


@pytest.mark.parametrize(("name", "dtype"), [("flan-t5", "fp16"), ("marian", "bf16"), ("whisper", "int4")])
def test_a_packed_folder_generates_the_same(name, dtype, tmp_path):
    stock, engine = models.pair(name, dtype=dtype)
    engine.save_packed(tmp_path)
    request = models.source(stock) | {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    assert torch.equal(
        *(torch.stack(model.generate(**request).logits) for model in (engine, from_pretrained(tmp_path)))
    )


def test_the_shared_embedding_is_packed_once():
    engine = models.pair("bart", dtype="int8")[1]
    decoder, encoder = (runner.model for runner in engine._runners)
    assert encoder.embed_tokens is decoder.embed_tokens is decoder.head
    assert f" {decoder.store.nbytes:,} bytes" in repr(engine)


BAD = {
    "width": ("bart", {"encoder_outputs": (torch.zeros(3, 12, 40),)}, ValueError, r"not \[3, length, 48\]"),
    "rows": ("bart", {"decoder_input_ids": torch.ones(2, 4).long()}, ValueError, r"not \[2, length, 48\]"),
    "mask": ("t5", {"encoder_outputs": (torch.zeros(3, 11, 48),)}, ValueError, r"attention_mask is \[3, 12\]"),
    "integers": ("t5", {"encoder_outputs": (torch.zeros(3, 12, 48).long(),)}, TypeError, "floating"),
    "token": ("t5", {"decoder_input_ids": torch.full((3, 2), 101)}, ValueError, "out of range"),
    "position": ("whisper", {"decoder_input_ids": torch.ones(3, 41).long()}, ValueError, "40 positions"),
    "frames": ("whisper", {"input_features": torch.zeros(3, 8, 100)}, ValueError, "mel bins, 140"),
    "no image": ("vit", {"pixel_values": None}, TypeError, "pixel_values must be a tensor"),
}


@pytest.mark.parametrize(("name", "change", "error", "message"), BAD.values(), ids=BAD)
def test_bad_input_is_named_and_leaves_the_model_usable(name, change, error, message):
    stock, engine = models.pair(name)
    inputs = models.inputs(stock)
    with pytest.raises(error, match=message):
        engine(**inputs | change)
    assert_same(engine(**inputs), stock(**inputs))


def test_gradients_reach_an_image_and_a_stem():
    stock, engine = models.pair("vit")
    gradients = []
    for model in stock, engine:
        pixels, stem = models.inputs(stock)["pixel_values"], model.vit.embeddings.cls_token
        with warnings.catch_warnings(action="ignore"):
            image = torch.autograd.grad(model(pixels.requires_grad_()).logits.sum(), pixels)
            stem.requires_grad_()
            gradients.append((*image, *torch.autograd.grad(model(pixels.detach()).logits.sum(), stem)))
    assert_same(*gradients)


def test_a_decoder_alone_is_not_fused():
    config = models.model("bart").config
    with pytest.raises(UnsupportedModel, match="without its encoder"):
        init_inference(transformers.BartForCausalLM(config), allow_linear=False)


@pytest.mark.parametrize("name", ["t5", "bart", "clip"])
def test_arguments_that_stock_ignores_are_ignored(name):
    stock, engine = models.pair(name)
    inputs = models.inputs(stock) | {"token_type_ids": torch.ones(3, 12).long()}
    inputs |= {} if name == "clip" else {"position_ids": torch.ones(3, 12).long()}
    assert_same(engine(**inputs), stock(**inputs))


@pytest.mark.parametrize("shape", [(12,), (1, 3, 12)])
def test_a_text_tower_flattens_its_ids(shape):
    stock, engine = models.pair("clip-text")
    ids = torch.randint(tiny.VOCABULARY, shape)
    assert_same(engine(ids), stock(ids))


def test_a_gradient_reaches_the_encoders_keys_in_a_cache():
    stock, engine = models.pair("t5")
    inputs, gradients = models.inputs(stock), []
    for model in stock, engine:
        cache = cache_of(stock(**inputs, use_cache=True))
        values = cache.cross_attention_cache.layers[0].values.requires_grad_()
        with warnings.catch_warnings(action="ignore"):
            gradients += torch.autograd.grad(model(**inputs, **{CACHE: cache}).logits.sum(), values)
    assert_same(*gradients)


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_embeddings_that_were_untied_by_hand_are_not_saved(side, tmp_path):
    model = models.model("t5")
    getattr(model, side).embed_tokens = torch.nn.Embedding(tiny.VOCABULARY, 48)
    with pytest.raises(ValueError, match="differs from its config"):
        init_inference(model).save_packed(tmp_path)


def test_a_call_that_fails_leaves_no_encoders_keys_in_the_cache():
    stock, engine = models.pair("bart")
    cache = {CACHE: transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())}
    with pytest.raises(ValueError, match="positions"):
        engine(**models.inputs(stock) | {"decoder_input_ids": torch.ones(3, 200).long()}, **cache)
    inputs = models.inputs(stock, "left")
    assert_same(engine(**inputs, **cache).logits, stock(**inputs).logits)
