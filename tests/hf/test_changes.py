"""A change to the arithmetic, before or after conversion, gives stock's result or is refused by name."""

import copy
import functools
import re
import warnings

import pytest
import torch
import transformers
from torch.nn.utils import parametrizations, prune
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from inference import UnsupportedModel, init_inference
from inference.hf.conversion.tolerance import SelfCheckError

from .. import tiny
from ..families.backends import TOLERANCE
from ..families.variants import longrope
from .compare import assert_same, ids
from .test_generate import count_stock_loops
from .test_model import assert_refused


def sinks_and_window(module, query, key, value, attention_mask, **kwargs):
    keys = torch.arange(key.shape[2])
    queries = keys[-query.shape[2] :, None]
    visible = (keys <= queries) & ((keys < 4) | (keys > queries - 16))
    mask = attention_mask.masked_fill(~visible, torch.finfo(torch.float32).min)
    return modeling_llama.eager_attention_forward(module, query, key, value, mask, **kwargs)


def register(patch, name):
    patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, name, sinks_and_window)
    patch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, name, eager_mask)


def select_attention(patch, models):
    register(patch, "sinks")
    for model in models:
        patch.setattr(model.config, "_attn_implementation", "sinks")


def select_in_one_layer(patch, models):
    register(patch, "sinks")
    for model in models:
        config = copy.deepcopy(model.config)
        config._attn_implementation = "sinks"
        patch.setattr(model.model.layers[0].self_attn, "config", config)


def doubled(owner, name):
    def change(patch, models):
        original = getattr(owner, name)
        patch.setattr(owner, name, functools.wraps(original)(lambda *args: 2 * original(*args)))

    return change


CODE_CHANGES = {
    "attention selected": (select_attention, "sinks"),
    "attention in one layer": (select_in_one_layer, "(sinks|self_attn.config)"),
    "attention overridden": (lambda patch, _: register(patch, "eager"), "attention function"),
    "class": (doubled(modeling_llama.LlamaMLP, "forward"), "forward"),
    "torch's class": (doubled(torch.nn.Embedding, "forward"), "forward"),
    "function": (doubled(modeling_llama, "rotate_half"), "rotate_half"),
}


def check_linear_tier(model, cause, dtype="int8"):
    tokens = ids(1, 30)
    expected = model(tokens).logits
    with pytest.warns(UserWarning, match=f"packed linear layers.*{cause}"):
        engine = init_inference(model, dtype=dtype)
    assert tiny.relative_error(engine(tokens).logits, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", CODE_CHANGES)
def test_code_changed_before_conversion_selects_the_linear_tier(name, monkeypatch):
    (change, cause), model = CODE_CHANGES[name], tiny.model("llama")
    change(monkeypatch, [model])
    assert_refused(model, cause, self_check=False)
    check_linear_tier(model, cause)


@pytest.mark.parametrize("name", CODE_CHANGES)
def test_code_changed_after_conversion_runs_the_stock_forward(name, device):
    (change, cause), (stock, engine), tokens = CODE_CHANGES[name], tiny.pair("llama", device), ids(1, 60)
    before = engine(tokens)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match=f"{cause}.*stock forward"):
        change(patch, [stock, engine.module])
        assert tiny.relative_error(stock(tokens).logits, before.logits) > 0.05
        assert_same(engine(tokens), stock(tokens))
        assert_same(*(model.generate(tokens, max_new_tokens=3) for model in (engine, stock)))
    assert_same(engine(tokens), before)


def other_value(value):
    if isinstance(value, torch.Tensor) and value.dtype == torch.bool:
        return value.triu(-2)
    if isinstance(value, dict) and "rope_theta" in value:
        return value | {"rope_theta": 50.0}
    if value is None or isinstance(value, bool):
        return 3 if value is None else not value
    if isinstance(value, int):
        return value // 2 if value > 1 else 1 - value
    if isinstance(value, torch.Tensor):
        return value / 4 if value.is_floating_point() else (value + 1) % 2
    return 3 * value + 0.5 if isinstance(value, float) else None


def settings(model):
    """Yield the path and name of every number, flag and buffer, in the config and in one layer's modules."""
    owners = {
        re.sub(r"\d+", "", path): (path, vars(module) | module._buffers) for path, module in model.named_modules()
    }
    for path, fields in [*owners.values(), (None, vars(model.config))]:
        for name, value in fields.items():
            if not name.startswith("_") and name != "training" and other_value(value) is not None:
                yield path, name


def edit(model, path, name):
    owner = model.config if path is None else model.get_submodule(path)
    old = getattr(owner, name)
    setattr(owner, name, other_value(old))
    return lambda: setattr(owner, name, old)


def check_every_setting(family, before):
    stock, tokens, effective = tiny.model(family, transformers.AutoModel), ids(2, 20), 0
    converted, plain = init_inference(copy.deepcopy(stock)).module, stock(tokens)[0]
    for path, name in list(settings(stock)):
        edited = copy.deepcopy(stock)
        try:
            edit(edited, path, name)
            expected = edited(tokens)[0]
        except Exception:  # Stock refuses it too.
            continue
        effective += expected.shape != plain.shape or not torch.allclose(expected, plain)
        with warnings.catch_warnings(action="ignore"):
            if before:
                try:
                    actual = init_inference(edited, self_check=False)(tokens)[0]
                except ValueError:
                    continue
            else:
                restore = edit(converted, path, name)
                try:
                    actual = converted(tokens)[0]
                except RuntimeError as error:  # An embedding's max_norm rewrites its table.
                    assert (name, "cannot be changed" in str(error)) == ("max_norm", True)
                    continue
                finally:
                    restore()
        assert actual.shape == expected.shape and tiny.relative_error(actual, expected) < 1e-4, (path, name)
    assert effective
    assert_same(converted(tokens)[0], plain)


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "family",
    [name if name in ("gpt_neo", "qwen2") else pytest.param(name, marks=pytest.mark.slow) for name in tiny.CONFIGS],
)
def test_every_edited_setting_matches_stock_or_is_refused(family, before):
    check_every_setting(family, before)


def test_a_window_edited_after_loading_is_refused():
    model = tiny.model("gpt_neo", window_size=40)
    model.config.window_size = 30
    assert_refused(model, r"h\.1\.attn\.attention\.bias is not what the config makes it", self_check=False)


def test_an_in_place_edit_of_a_config_list_is_noticed():
    (stock, engine), tokens = tiny.pair("qwen2"), ids(1, 9)
    engine(tokens)
    for model in stock, engine:
        model.config.layer_types[1] = "full_attention"
    with pytest.warns(UserWarning, match="config that was changed"):
        assert_same(engine(tokens), stock(tokens))


def test_self_check_sees_the_end_of_a_long_row():
    for options, change in [
        ({"max_position_embeddings": 4096}, "positions"),
        ({"max_position_embeddings": 128}, "window"),
    ]:
        model = tiny.model("llama", **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("inference.hf.conversion.audit.check_code", lambda *args: None)
            if change == "window":
                select_attention(patch, [model])
            else:
                rotary = model.model.rotary_emb
                rotary.forward = lambda x, position_ids, forward=rotary.forward: forward(
                    x, position_ids.clamp(max=2048)
                )
            assert_refused(model, "the end of a long row", SelfCheckError)


def test_harmless_changes_keep_the_fast_path(monkeypatch):
    model, tokens, calls = tiny.pair("llama", dtype="bf16")[1].module, ids(1, 5), count_stock_loops(monkeypatch)
    before = model(tokens).logits
    model.config.update({"pad_token_id": 7, "use_cache": False, "table": torch.zeros(3)})
    model.model.layers[0].note = "mine"
    model.model.layers[0].self_attn.attention_dropout = 0.5
    model.model.embed_tokens.padding_idx = 5
    model.set_attn_implementation("sdpa")
    model.to(torch.bfloat16).train().eval().tie_weights()
    model.model.layers = torch.nn.ModuleList(model.model.layers).eval()
    model.value_head = model.model.probe = torch.nn.Dropout()
    assert torch.equal(model(tokens).logits, before)
    calls.clear()
    model.generate(tokens, max_new_tokens=2)
    assert not calls


def test_a_removed_pooler_keeps_the_fast_path():
    models, tokens = tiny.pair("bert", task=transformers.AutoModel), ids(1, 5)
    for model in models:
        model.pooler = None
    assert_same(*(model(tokens) for model in models))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {"max_position_embeddings": 1000}),
        ("gpt2", {"n_positions": 1000, "reorder_and_upcast_attn": True}),
        ("gptj", {"n_positions": 30}),
        ("opt", {"max_position_embeddings": 30, "layerdrop": 0.5}),
        ("llama", {"pad_token_id": tiny.VOCABULARY}),
        ("distilbert", {"n_layers": 1}),
    ],
)
def test_a_config_edit_that_changes_nothing_converts(family, fields):
    model, tokens = tiny.model(family), ids(1, 5)
    model.config.update(fields)
    expected = model(tokens)
    assert_same(init_inference(model)(tokens), expected)


def test_longrope_is_right_on_the_fused_path_after_a_stock_forward():
    (stock, engine), tokens = tiny.pair("phi3", **longrope(8)), ids(1, 12)
    with pytest.warns(UserWarning, match="training"):
        assert_same(engine.train()(tokens), stock(tokens))
    assert_same(engine.eval()(tokens[:, :5]), stock(tokens[:, :5]))


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "prune.remove"),
        (parametrizations.weight_norm, "remove_parametrizations"),
    ],
)
def test_the_advice_fits_the_layer(change, advice):
    model = tiny.model("llama")
    change(model.model.layers[0].mlp.up_proj)
    with pytest.raises(UnsupportedModel, match=advice):
        init_inference(model, allow_linear=False)
    check_linear_tier(model, advice, "fp16")
