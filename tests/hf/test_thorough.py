"""`calibrate="thorough"`, on whole models."""

import copy
import json
import threading

import pytest
import torch
import transformers

from inference import InferenceConfig, from_pretrained, init_inference
from inference.cli import accuracy, pack
from inference.cli.arguments import parse
from inference.hf.conversion import calibration_text, thorough
from inference.hf.conversion.origin import Origin

from .. import tiny
from ..families.backends import on_main_backends
from ..loading.compare import assert_identical
from ..multimodal import models as multimodal
from ..tasks import models
from . import tokenizer_kinds

QUICK_FAMILIES = ("gpt2", "gemma4_text", "gpt_oss", "granitemoehybrid")
UNSEEN = torch.randint(3, 90, (8, 40), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    """Twenty rows of a tiny model's 64 positions make two batches."""
    monkeypatch.setattr(calibration_text, "_ROWS", 20)


def converted(stock, **settings):
    return init_inference(copy.deepcopy(stock), **{"dtype": "int4", "calibrate": "thorough"} | settings)


def matrices(engine):
    return engine._runner.model.store.matrices


@torch.no_grad()
def assert_better_at_the_same_size(stock, **settings):
    engines = converted(stock, **settings), converted(stock, calibrate=True, self_check=False, **settings)
    ids = UNSEEN.to(stock.device)
    expected = stock(ids).logits
    ours, ordinary = ((engine(ids).logits - expected).norm(dim=-1).median() for engine in engines)
    assert ours < 0.95 * ordinary
    for name, matrix in matrices(engines[0]).items():
        other = matrices(engines[1])[name]
        assert (matrix.format, matrix.nbytes) == (other.format, other.nbytes)


@pytest.mark.parametrize(
    "family", [name if name in QUICK_FAMILIES else pytest.param(name, marks=pytest.mark.slow) for name in tiny.DECODERS]
)
def test_every_decoder_gets_closer_to_stock(family):
    assert_better_at_the_same_size(tiny.model(family))


@pytest.mark.slow
@on_main_backends
@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_both_formats_get_closer_on_every_back_end(dtype, device):
    assert_better_at_the_same_size(tiny.model("gpt2").to(device), dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("kind", multimodal.DECODERS)
def test_the_text_model_of_a_multimodal_one_gets_closer(kind):
    assert_better_at_the_same_size(multimodal.model(kind))


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_every_block_matrix_is_rounded_again_but_those_that_are_kept(dtype):
    stock, settings = tiny.model("olmoe", intermediate_size=32), {"dtype": dtype, "keep_precision": "*.0.self_attn"}
    ours, ordinary = matrices(converted(stock, **settings)), matrices(converted(stock, calibrate=True, **settings))
    changed = {name for name, matrix in ours.items() if not torch.equal(matrix.data, ordinary[name].data)}
    experts = {f"layers.{layer}.moe.{part}" for layer in (0, 1) for part in ("up", "down")}
    assert changed == {"layers.1.attention.qkv", "layers.1.attention.out", *experts}


def test_the_pack_command_and_a_live_model_give_the_same_folder(tmp_path):
    stock = tiny.model("llama")
    stock.save_pretrained(tmp_path / "stock")
    state = torch.get_rng_state()
    live = converted(stock)
    assert torch.equal(torch.get_rng_state(), state)
    options = ["--dtype", "int4", "--calibrate", "thorough", "--out", str(tmp_path / "packed")]
    pack.run(parse(["pack", "--model", str(tmp_path / "stock"), *options]))
    assert_identical(from_pretrained(tmp_path / "packed"), live)
    with pytest.raises(ValueError, match="already quantized"):
        from_pretrained(tmp_path / "packed", calibrate="thorough")


def test_the_text_opens_with_prose_code_and_chat_if_there_is_a_tokenizer(tmp_path):
    tokenizer = tokenizer_kinds.byte_level()
    tokenizer.chat_template = "<user>{{ messages[0].content }}<assistant>"
    tokenizer.save_pretrained(tmp_path)
    stock = tiny.model("llama", vocab_size=len(tokenizer))
    stock.name_or_path = str(tmp_path)
    openings = [tokenizer.decode(ids) for ids in calibration_text._openings(Origin(stock))]
    assert all(any(text.startswith(start) for text in openings) for start in ("Chapter", "import os", "<user>"))
    smaller = tiny.model("llama")
    smaller.name_or_path = str(tmp_path)
    with pytest.warns(UserWarning, match="random tokens"):
        assert max(map(max, calibration_text._openings(Origin(smaller)))) < tiny.VOCABULARY


@pytest.mark.parametrize("failing", ["round_rows", "pause"], ids=["between the passes", "inside a pass"])
def test_an_interruption_leaves_no_thread_and_the_model_unchanged(failing, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(thorough, failing, interrupt)
    stock, threads = tiny.model("llama"), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        init_inference(stock, dtype="int4", calibrate="thorough")
    assert set(threading.enumerate()) <= threads and {type(p) for p in stock.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda: tiny.model("llama"), {"dtype": "bf16"}, "needs dtype='int4' or 'int8', not bf16"),
        (lambda: tiny.model("llama"), {"mp_size": 2}, "needs mp_size=1"),
        (lambda: tiny.model("bert"), {}, "BertForMaskedLM does not run as one"),
        (lambda: tiny.model("llama", transformers.AutoModel), {}, "LlamaModel does not run as one"),
        (lambda: models.model("flan-t5"), {}, "decoder-only"),
        (lambda: on_the_linear_tier(), {}, "needs a fused"),
    ],
    ids=["floating", "sharded", "encoder", "no head", "encoder-decoder", "linear tier"],
)
def test_what_cannot_be_done_is_refused(build, settings, message):
    with pytest.raises(ValueError, match=message):
        converted(build(), **settings)


def on_the_linear_tier():
    config = transformers.CodeGenConfig(vocab_size=64, n_embd=32, n_layer=1, n_head=4, rotary_dim=4)
    return transformers.CodeGenForCausalLM(config)


def test_the_setting_survives_json():
    config = InferenceConfig(dtype="int4", calibrate=" Thorough")
    assert json.loads(config.model_dump_json())["calibrate"] == "thorough" and config.calibrates


@pytest.mark.slow
def test_real_weights_lose_a_fifth_less_even_on_an_eighth_of_the_text(monkeypatch):
    """The KL divergence is measured on the built-in text, which calibration does not use."""
    monkeypatch.setattr(calibration_text, "_ROWS", 32)
    monkeypatch.setattr(calibration_text, "_LENGTH", 64)
    request = ["accuracy", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "int4", "--backends", "native"]
    ordinary, ours = (
        accuracy.measure(parse([*request, *options]))["results"][1]["kl"]
        for options in ([], ["--calibrate", "thorough"])
    )
    print(ordinary, ours)
    assert ours < 0.8 * ordinary
