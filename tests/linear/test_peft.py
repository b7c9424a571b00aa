"""The PEFT adapters that are not fused. tests/adapters has those that are."""

import copy

import peft
import pytest
import torch

from inference import init_inference

from .. import tiny
from ..families.backends import TOLERANCE
from ..hf.compare import assert_same
from ..hf.test_model import assert_refused
from .compare import NEW_TOKENS, TOKENS, converted, packed_names, record_unpacking

WIDE = {"num_key_value_heads": 4}


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM", **options)


def adapted(model, config):
    torch.manual_seed(0)
    return peft.get_peft_model(model, copy.deepcopy(config)).eval()


def check(ours, stock):
    assert_same(ours(TOKENS).logits, stock(TOKENS).logits)
    assert_same(*(model.generate(input_ids=TOKENS, **NEW_TOKENS) for model in (ours, stock)))


@pytest.mark.filterwarnings("ignore:.*has no bias")
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8"])
def test_a_model_converts_with_its_adapter_attached(dtype, device, monkeypatch):
    stock = adapted(tiny.model("llama", **WIDE), lora("q_proj", "down_proj", r=32, lora_bias=True))
    engine, unpacked = converted(stock, dtype=dtype), record_unpacking(monkeypatch)
    assert engine.coverage == "linear" and "peft.tuners.lora.layer" in repr(engine)
    names = packed_names(engine)
    assert any("q_proj.base_layer" in name for name in names) and not any("lora_" in name for name in names)
    assert tiny.relative_error(engine(TOKENS).logits, stock(TOKENS).logits) < TOLERANCE[dtype]
    assert not unpacked


def test_adapters_are_loaded_switched_and_disabled(device, tmp_path):
    adapted(tiny.model("llama"), lora("v_proj", "up_proj")).save_pretrained(tmp_path)
    stock = adapted(tiny.model("llama"), lora("q_proj", use_dora=True))
    engine, first = converted(stock), stock(TOKENS).logits
    for model in stock, engine:
        model.load_adapter(tmp_path, "second")
        model.set_adapter("second")
    assert tiny.relative_error(stock(TOKENS).logits, first) > 0.01
    check(engine, stock)
    with engine.disable_adapter():
        check(engine, tiny.model("llama"))
    engine.set_adapter("default")
    assert_same(engine(TOKENS).logits, first)
    with pytest.raises(RuntimeError, match="converted by init_inference"):
        engine.merge_and_unload()
    assert_same(engine(TOKENS).logits, first)


@pytest.mark.filterwarnings("ignore:.*has no bias")
@pytest.mark.parametrize(("family", "target"), [("llama", "gate_proj"), ("gpt2", "c_attn"), ("gpt_neox", "dense")])
def test_an_adapter_on_a_fused_model_runs_on_its_packed_weights(family, target, device, monkeypatch):
    config, (stock, engine) = lora(target, fan_in_fan_out=family == "gpt2", lora_bias=True), tiny.pair(family)
    ours, unpacked = adapted(engine.module, config), record_unpacking(monkeypatch)
    with pytest.warns(UserWarning, match="stock forward"):
        check(ours, adapted(copy.deepcopy(stock), config))
    assert engine.coverage == "linear"
    assert not [shape for shape in unpacked if shape != (stock.config.max_position_embeddings, 48)]
    ours.unload()
    assert engine.coverage == "fused"
    check(engine, stock)


def test_adapters_added_through_transformers_can_be_switched():
    stock = tiny.model("llama")
    stock.add_adapter(lora("q_proj", use_dora=True), "one")
    stock.add_adapter(lora("o_proj"), "two")
    engine = converted(stock.eval())
    for name in "one", "two":
        for model in stock, engine:
            model.set_adapter(name)
        check(engine, stock)


OTHER_ADAPTERS = {
    "DoRA": lora("q_proj", use_dora=True),
    "on the embeddings, with a head of its own": lora("embed_tokens", modules_to_save=["lm_head"]),
    "IA3": peft.IA3Config(
        target_modules=["q_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    ),
}


@pytest.mark.parametrize("kind", OTHER_ADAPTERS)
def test_other_kinds_of_adapter_match_stock(kind):
    stock = adapted(tiny.model("llama"), OTHER_ADAPTERS[kind])
    check(converted(stock), stock)


def test_merging_gives_the_fused_path():
    stock = adapted(tiny.model("llama"), lora("q_proj", "down_proj", use_dora=True))
    expected = stock(TOKENS).logits
    assert_refused(stock, "merge_and_unload")
    engine = init_inference(stock.merge_and_unload())
    assert engine.coverage == "fused"
    assert_same(engine(TOKENS).logits, expected)


def test_merging_is_not_advised_where_it_cannot_work():
    prompt = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM")
    for config in prompt, lora("q_proj", alora_invocation_tokens=[3]), peft.PolyConfig(target_modules=["q_proj"]):
        assert_refused(peft.get_peft_model(tiny.model("llama"), config), "cannot be merged")


@pytest.mark.filterwarnings("ignore:.*(stock forward|no longer packed|save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("config", [lora("q_proj", modules_to_save=["lm_head", "norm"]), lora("q_proj", "lm_head")])
def test_an_adapter_with_whole_layers_is_loaded_later(config, tied, tmp_path):
    trained = adapted(tiny.model("llama", tie_word_embeddings=tied), config)
    for name, weight in trained.named_parameters():
        if "modules_to_save" in name or "lm_head.base_layer" in name:
            weight.data.mul_(-2)
    trained.save_pretrained(tmp_path)
    stock, engine = tiny.pair("llama", tie_word_embeddings=tied)
    check(*(peft.PeftModel.from_pretrained(model, tmp_path) for model in (engine.module, stock)))


@pytest.mark.filterwarnings("ignore:.*(stock forward|Unsupported layer type)")
def test_an_adapter_on_experts_matches_stock():
    config = lora("q_proj", target_parameters=["experts.gate_up_proj"])
    stock = adapted(tiny.model("mixtral"), config)
    engine = converted(stock)
    assert not any("gate_up_proj" in name for name in packed_names(engine))
    for ours in engine, adapted(tiny.pair("mixtral")[1].module, config):
        check(ours, stock)
