"""Adapters are attached, switched, edited and removed, between calls and during them."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter

from inference import init_inference

from .. import tiny
from ..hf.compare import assert_same
from ..linear.compare import record_unpacking
from .models import BASE, CONFIGS, NEW_TOKENS, adapted, adapters_in, check_generate, lora, pair, recorded_steps

IDS = torch.randint(3, tiny.VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Return a folder for each adapter of `CONFIGS`, and for "flipped", which has the shapes of "all"."""
    root, model = (
        tmp_path_factory.mktemp("adapters"),
        adapted(tiny.model("llama"), CONFIGS | {"flipped": CONFIGS["all"]}),
    )
    model.save_pretrained(root)
    return {name: str(root / name) for name in model.peft_config}


@pytest.mark.parametrize("wraps_engine", [False, True])
def test_pefts_methods_work_after_init_inference(wraps_engine, folders, monkeypatch):
    (base, engine), unpacked = tiny.pair("llama"), record_unpacking(monkeypatch)
    plain = base(IDS).logits
    stock = peft.PeftModel.from_pretrained(base, folders["qv"], "qv")
    ours = peft.PeftModel.from_pretrained(engine if wraps_engine else engine.module, folders["qv"], "qv")
    check_generate(ours, stock, input_ids=IDS)
    for model in stock, ours:
        model.load_adapter(folders["all"], "all")
        model.set_adapter("all")
    check_generate(ours, stock, input_ids=IDS)
    check_generate(ours, stock, input_ids=IDS.repeat(2, 1), adapter_names=["qv", "all"])
    with ours.disable_adapter():
        assert_same(ours(IDS, adapter_names=["qv"]).logits, plain)
    assert engine.coverage == "fused" and not unpacked
    ours.unload()
    assert_same(engine(IDS).logits, plain)


def test_the_methods_of_transformers_work_after_init_inference(folders, monkeypatch):
    (stock, engine), unpacked = tiny.pair("llama"), record_unpacking(monkeypatch)
    changes = [
        lambda model: model.load_adapter(folders["qv"], "qv"),
        lambda model: model.load_adapter(folders["all"], "all"),
        lambda model: model.set_adapter("qv"),
        lambda model: model.disable_adapters(),
        lambda model: model.enable_adapters(),
        lambda model: model.set_adapter("all") or model.delete_adapter("qv"),
    ]
    for change in changes:
        change(stock), change(engine)
        check_generate(engine, stock, input_ids=IDS)
    assert not unpacked
    request = {"input_ids": IDS.repeat(2, 1), "adapter_names": [BASE, "all"]}
    check_generate(engine, peft.PeftModel.from_pretrained(tiny.model("llama"), folders["all"], "all"), **request)


def _replace(model, folders):
    model.set_adapter("qv")
    model.delete_adapter("all")
    model.load_adapter(folders["flipped"], "all")
    model.set_adapter("all")


def _layer(model):
    return model.get_base_model().model.layers[0].self_attn.v_proj


def _write_through_numpy(model, folders):
    _layer(model).lora_A["all"].weight.detach().numpy()[0, 5] = 9


EDITS = {
    "switched": lambda model, folders: model.set_adapter("qv"),
    "replaced under its name": _replace,
    "hot-swapped": lambda model, folders: hotswap_adapter(model, folders["flipped"], "all"),
    "edited through data": lambda model, folders: _layer(model).lora_B["all"].weight.data.mul_(-3),
    "edited through numpy": _write_through_numpy,
    "scaled": lambda model, folders: _layer(model).set_scale("all", -4),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_prefix_cache_serves_only_the_same_adapter(edit, folders):
    stock, engine = pair()
    request = {"input_ids": IDS, "output_logits": True, "return_dict_in_generate": True} | NEW_TOKENS

    def prefilled_tokens():
        with recorded_steps() as steps:
            logits = engine.generate(**request).logits
        assert_same(logits, stock.generate(**request).logits)
        return sum(prefill.stop for step in steps for prefill in step.prefills)

    assert [prefilled_tokens(), prefilled_tokens()] == [39, 0]
    for model in stock, engine.module:
        EDITS[edit](model, folders)
    assert [prefilled_tokens(), prefilled_tokens()] == [39, 0]


class OnToken:
    """A streamer that calls a function when the first token has been generated."""

    def __init__(self, function):
        self.calls = [None, function]

    def put(self, tokens):
        if self.calls and (function := self.calls.pop(0)):
            function()

    def end(self):
        assert not self.calls


def test_a_request_keeps_an_adapter_that_is_deleted_under_it_and_then_frees_it():
    stock, engine = pair()
    request = {"input_ids": IDS, "adapter_names": ["qv"]} | NEW_TOKENS
    with recorded_steps() as steps:
        tokens = engine.generate(**request, streamer=OnToken(lambda: engine.delete_adapter("qv")))
    assert_same(tokens, stock.generate(**request))
    packed = weakref.ref(adapters_in(steps[0]).pop())
    steps.clear(), gc.collect()
    assert packed() is None


def test_threads_keep_their_own_names_while_adapters_come_and_go(folders):
    (stock, engine), names, stop = pair(), [*CONFIGS, BASE], threading.Event()
    expected = {
        name: (
            stock.generate(input_ids=IDS, adapter_names=[name], **NEW_TOKENS),
            stock(IDS, adapter_names=[name]).logits,
        )
        for name in names
    }

    def ask(name):
        while True:
            tokens = engine.generate(input_ids=IDS, adapter_names=[name], **NEW_TOKENS)
            with torch.no_grad():
                assert_same((tokens, engine(IDS, adapter_names=[name], use_cache=False).logits), expected[name])
            if stop.is_set():
                return

    with ThreadPoolExecutor(len(names)) as pool:
        calls = [pool.submit(ask, name) for name in names]
        try:
            for active in CONFIGS:
                engine.load_adapter(folders["flipped"], "new")
                engine.set_adapter(active)
                engine.delete_adapter("new")
        finally:
            stop.set()
        for call in calls:
            call.result()


def test_a_merged_adapter_is_not_added_twice():
    stock = adapted(tiny.model("llama"), {"all": CONFIGS["all"]})
    expected = stock(IDS).logits
    stock.merge_adapter()
    assert_same(init_inference(stock, allow_linear=False)(IDS).logits, expected)


def test_a_refused_model_keeps_its_adapter():
    stock = adapted(tiny.model("llama"))
    expected = stock(IDS).logits
    with pytest.raises(ValueError, match="keep_precision"):
        init_inference(stock, dtype="int8", keep_precision=["no_such_layer"])
    assert torch.equal(stock(IDS).logits, expected)


def test_an_adapter_on_a_new_layer_does_not_disturb_the_others():
    stock, engine = pair(configs={"qv": CONFIGS["qv"]})
    check_generate(engine, stock, input_ids=IDS)
    for model in stock, engine:
        torch.manual_seed(1)
        model.add_adapter("mlp", lora(target_modules=["up_proj"]))
    check_generate(engine, stock, input_ids=IDS.repeat(2, 1), adapter_names=["mlp", "qv"])


def test_an_adapter_that_was_merged_before_conversion_stays_merged():
    stock = adapted(tiny.model("llama"), task_type="CAUSAL_LM")
    stock.merge_adapter()
    expected = stock(IDS).logits
    engine = init_inference(stock)
    with pytest.raises(RuntimeError, match="'all' was merged into weights that are now packed"):
        engine.unmerge_adapter()
    assert_same(engine(IDS).logits, expected)


def test_a_call_waits_for_a_switch_that_has_reached_only_some_layers(monkeypatch):
    stock, engine = pair()
    first, *others = (module for module in engine.modules() if hasattr(module, "lora_A"))
    first.enable_adapters(False)
    monkeypatch.setattr("time.sleep", lambda seconds: [layer.enable_adapters(False) for layer in others])
    with stock.disable_adapter():
        assert_same(engine(IDS).logits, stock(IDS).logits)


def test_layers_that_the_user_has_switched_apart_are_followed(monkeypatch):
    monkeypatch.setattr("inference.hf.patching.lora._SWITCH_SECONDS", 0)
    stock, engine = pair()
    for model in stock, engine:
        next(module for module in model.modules() if hasattr(module, "lora_A")).enable_adapters(False)
    assert_same(engine(IDS).logits, stock(IDS).logits)


@torch.no_grad()
def test_a_sum_of_adapters_is_freed_with_any_of_them():
    _, engine = pair()
    engine.module.base_model.set_adapter(["all", "qv"])
    with recorded_steps() as steps:
        engine.generate(IDS, **NEW_TOKENS)
    (packed,) = map(weakref.ref, adapters_in(steps[0]))
    steps.clear()
    engine.module.base_model.set_adapter("all")
    engine.delete_adapter("qv")
    gc.collect()
    assert packed() is None
