"""What people do to a model object, before and after it is converted."""

import copy
import gc
import inspect
import io
import weakref
from collections import OrderedDict
from operator import attrgetter

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook

from inference import UnsupportedModel, init_inference
from inference.hf.patching.parameter import PackedParameter
from inference.layers import TensorParallelAttention

from .. import tiny
from ..layers import reference
from .compare import FAMILIES, assert_same, ids


def assert_refused(model, message, error=UnsupportedModel, **options):
    before = copy.deepcopy(model.state_dict())
    attributes = [(set(vars(module)), module.training) for module in model.modules()]
    with pytest.raises(error, match=message):
        init_inference(model, allow_linear=False, **options)
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert [(set(vars(module)), module.training) for module in model.modules()] == attributes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_conversion_keeps_only_one_copy_of_the_weights(family, device):
    model = tiny.model(family)
    matrices = [weakref.ref(parameter) for parameter in model.base_model.parameters() if parameter.dim() == 2]
    engine = init_inference(model)
    assert engine.module is model
    assert all(matrix() is None for matrix in matrices)
    assert all(isinstance(parameter, PackedParameter) for parameter in model.base_model.parameters())
    packed = engine._runner.model
    assert (packed.head is packed.embed_tokens) == model.config.tie_word_embeddings


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_model_is_the_stock_one(family, device, tmp_path):
    stock, engine = tiny.pair(family, device)
    engine.tie_weights()
    engine.save_pretrained(tmp_path)
    state = io.BytesIO()
    torch.save(engine.module.state_dict(), state)
    for saved in type(stock).from_pretrained(tmp_path).state_dict(), torch.load(io.BytesIO(state.getvalue())):
        torch.testing.assert_close(saved, stock.state_dict(), rtol=0, atol=0)
    tokens = ids(2, 4)
    assert_same(engine(tokens), stock(tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_changes_are_refused_and_no_ops_pass(family, subtests):
    stock, engine = tiny.pair(family)
    model, tokens = engine.module, ids(2, 4)
    weight = model.get_input_embeddings().weight
    zeros = {name: torch.zeros_like(value) for name, value in stock.state_dict().items()}
    for name, change in {
        "half": model.half,
        "to dtype": lambda: engine.to(torch.bfloat16),
        "resize": lambda: model.resize_token_embeddings(200, mean_resizing=False),
        "load": lambda: model.load_state_dict(zeros),
        "assign": lambda: model.load_state_dict(zeros, assign=True),
        "in place": weight.zero_,
        "row": lambda: weight.data[0].fill_(1),
        "item": lambda: weight.data.__setitem__(0, 1.0),
        "train": model.requires_grad_,
    }.items():
        with subtests.test(name), pytest.raises(RuntimeError, match="converted by init_inference"):
            change()
    engine.to("cpu").to(torch.float32).float().cpu().eval().requires_grad_(False)
    model.resize_token_embeddings(tiny.VOCABULARY)
    assert (model.dtype, model.device, model.config.vocab_size) == (torch.float32, tokens.device, tiny.VOCABULARY)
    assert_same(engine(tokens), stock(tokens))


def test_task_head_can_be_loaded_and_trained():
    models = tiny.pair("bert", task=transformers.AutoModelForSequenceClassification)
    tokens, gradients = ids(2, 4), []
    for model in models[0], models[1].module:
        model.load_state_dict({"classifier.bias": torch.tensor([1.0, 2.0])}, strict=False)
        model.classifier.requires_grad_()
        model(tokens, labels=torch.tensor([0, 1])).loss.backward()
        gradients.append(model.classifier.weight.grad)
    assert_same(*gradients)


def test_copy_is_a_model_of_its_own(device):
    stock, engine = tiny.pair("gpt2", device)
    clone, tokens = copy.deepcopy(engine), ids(1, 4)
    engine.module.transformer.h[0].register_forward_hook(lambda *args: 1 / 0)
    engine.generation_config.max_new_tokens = 1
    clone.generation_config.max_new_tokens = 6
    assert_same(clone(tokens), stock(tokens))
    del engine
    assert_same(clone.generate(tokens), stock.generate(tokens, max_new_tokens=6))
    assert clone.lm_head.weight is clone.transformer.wte.weight
    clone.transformer.h[0].register_forward_hook(lambda *args: None)
    with pytest.warns(UserWarning, match="hooks"):
        clone(tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropped_model_is_freed_without_the_collector(family, device):
    engine = tiny.pair(family, device)[1]
    gc.disable()
    try:
        engine(ids(1, 4))
        if family != "bert":
            engine.generate(ids(1, 4), max_new_tokens=2)
            engine.generate(**tiny.padded([2, 4], "left"), max_new_tokens=2, num_beams=2)
        weights = weakref.ref(engine._runner.model.embed_tokens.data)
        del engine
        assert weights() is None
    finally:
        gc.enable()


def test_method_outlives_its_model():
    stock, engine = tiny.pair("gpt2")
    generate, tokens = engine.module.generate, ids(1, 4)
    del engine
    for beams in 1, 2:
        assert_same(*(call(tokens, max_new_tokens=4, num_beams=beams) for call in (generate, stock.generate)))


def _steer(model):
    return model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 3 * output).remove


def _steer_from_a_new_table(model):
    mlp = model.model.layers[0].mlp
    mlp._forward_hooks = OrderedDict()
    _steer(model)
    return lambda: setattr(mlp, "_forward_hooks", OrderedDict())


def _hook_embeddings(model):
    return model.model.embed_tokens.register_forward_pre_hook(lambda module, args: (args[0] // 2,)).remove


def _hook_every_module(model):
    mlp = model.model.layers[0].mlp
    return register_module_forward_hook(lambda module, args, output: 3 * output if module is mlp else None).remove


def _swap(owner, name, new):
    old = getattr(owner, name)
    setattr(owner, name, new)
    return lambda: setattr(owner, name, old)


def _patch(model):
    model.model.layers[1].mlp.forward = torch.tanh
    return lambda: delattr(model.model.layers[1].mlp, "forward")


def _parameter(*shape):
    return torch.nn.Parameter(torch.arange(torch.Size(shape).numel()).sin().view(shape), requires_grad=False)


EDITS = {
    "hook": _steer,
    "hook in a new table": _steer_from_a_new_table,
    "hook on the embeddings": _hook_embeddings,
    "global hook": _hook_every_module,
    "patched forward": _patch,
    "module": lambda model: _swap(model.model.layers[0], "mlp", torch.nn.Tanh()),
    "fewer layers": lambda model: _swap(model.model, "layers", model.model.layers[:1]),
    "parameter": lambda model: _swap(model.model.norm, "weight", _parameter(48)),
    "embeddings": lambda model: _swap(model.model.embed_tokens, "weight", _parameter(tiny.VOCABULARY, 48)),
    "buffer": lambda model: _swap(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq / 4),
    "class": lambda model: _swap(model.model.layers[0].mlp.act_fn, "__class__", torch.nn.Tanh),
    "training": lambda model: model.train().eval,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_model_runs_the_stock_forward_until_restored(edit):
    stock, engine = tiny.pair("llama")
    tokens = ids(1, 4)
    engine.generate(tokens, max_new_tokens=1), engine(tokens)  # Change detection has seen the unedited model.
    restores = [EDITS[edit](model) for model in (stock, engine.module)]
    with pytest.warns(UserWarning, match="stock forward"):
        assert_same(engine(tokens), stock(tokens))
        assert_same(*(model.generate(tokens, max_new_tokens=4) for model in (engine, stock)))
    assert engine.coverage == "linear" and "not fused" in repr(engine)
    for restore in restores:
        restore()
    assert engine.coverage == "fused"
    assert_same(engine(tokens), stock(tokens))


def test_a_new_head_matrix_is_used_on_the_fused_body():
    (stock, engine), tokens = tiny.pair("llama"), ids(1, 4)
    engine.generate(tokens, max_new_tokens=1)
    for model in stock, engine.module:
        model.lm_head.weight = _parameter(tiny.VOCABULARY, 48)
    assert_same(engine(tokens), stock(tokens))
    assert_same(*(model.generate(tokens, max_new_tokens=4) for model in (engine, stock)))


@pytest.mark.parametrize("path", ["", "model", "lm_head"])
def test_outer_hooks_fire_on_the_fast_path(path):
    stock = tiny.model("llama")
    model, tokens, calls = copy.deepcopy(stock), ids(1, 4), []
    model.get_submodule(path).register_forward_hook(lambda *args: calls.append(1))
    engine, request = init_inference(model), {"max_new_tokens": 4, "min_new_tokens": 4}
    assert_same(engine.generate(tokens, **request), stock.generate(tokens, **request))
    assert len(calls) == 4


def test_model_fresh_from_fine_tuning_takes_the_fast_path():
    model, tokens = tiny.model("llama"), ids(1, 4)
    expected = model(tokens).logits
    model.enable_input_require_grads()
    model.enable_input_require_grads()
    assert_same(init_inference(model.train())(tokens).logits, expected)


def test_signatures_are_the_stock_ones():
    stock, engine = tiny.pair("gpt2")
    for model in engine, engine.module:
        assert inspect.signature(model.forward) == inspect.signature(stock.forward)
        assert inspect.signature(model.generate) == inspect.signature(stock.generate)
        assert inspect.signature(model.base_model.forward) == inspect.signature(stock.base_model.forward)
    assert type(engine.module) is type(stock)


def test_torch_compile_leaves_our_path_alone():
    stock, engine = tiny.pair("llama")
    for model in engine, engine.module, engine.module.model:
        compiled = torch.compile(model, backend="eager")
        for tokens in ids(1, 4), ids(1, 4), ids(2, 7):
            assert_same(compiled(tokens)[0], (stock.model if model is engine.module.model else stock)(tokens)[0])


@pytest.mark.parametrize(
    "trace",
    [
        lambda call, x: torch.jit.trace(call, x),
        lambda call, x: make_fx(call)(x),
        lambda call, x: make_fx(call, pre_dispatch=True)(x),
        lambda call, x: make_fx(call, tracing_mode="fake")(x),
    ],
)
def test_tracing_is_refused(trace, device):
    stock, engine = tiny.pair("llama", device)
    x = torch.randn(1, 4, 48)
    config, weights = reference.case("encoder")

    def as_function(call):
        return lambda x: call(x)

    for call in lambda x: engine(inputs_embeds=x).logits, engine.lm_head, TensorParallelAttention(config, *weights):
        with pytest.raises(RuntimeError, match="cannot be traced"):
            trace(as_function(call), x)
    assert_same(engine(inputs_embeds=x), stock(inputs_embeds=x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda call, x: torch.func.vmap(call)(x[None]),
        lambda call, x: torch.func.jvp(call, (x,), (x,)),
        lambda call, x: torch.func.grad(lambda x: call(x).sum())(x),
    ],
)
def test_function_transforms_run_the_stock_forward(transform):
    models, x = tiny.pair("llama"), torch.randn(1, 4, 48)
    with pytest.warns(UserWarning, match="stock forward"):
        assert_same(*(transform(lambda x, model=model: model(inputs_embeds=x).logits, x) for model in models))
    config, weights = reference.case("encoder")
    with pytest.raises(RuntimeError, match=r"cannot run under torch\.func"):
        transform(TensorParallelAttention(config, *weights), x)


def test_torch_compile_with_fullgraph_is_refused():
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(tiny.pair("llama")[1].module, backend="eager", fullgraph=True)(ids(1, 4))


def test_a_model_loaded_with_a_device_map_converts(tmp_path):
    stock, tokens = tiny.model("llama"), ids(1, 4)
    stock.save_pretrained(tmp_path)
    assert_same(init_inference(type(stock).from_pretrained(tmp_path, device_map="cpu"))(tokens), stock(tokens))


def test_unsupported_family_is_refused():
    config = transformers.UMT5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    assert_refused(transformers.UMT5Model(config), "'umt5' family has no fused path")


def test_changed_arithmetic_is_refused():
    class Doubled(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny.model("llama")
    model.model.layers[1].mlp = Doubled(model.config)
    assert_refused(model, r"model\.layers\.1\.mlp \(Doubled\)")
    model = tiny.model("llama")
    model.model.layers[0].forward = torch.tanh
    assert_refused(model, r"model\.layers\.0 .* patched forward")


@pytest.mark.parametrize(
    ("family", "owner", "field", "value", "message"),
    [
        ("gpt2", "transformer.h.1.mlp", "act", torch.nn.GELU(), r"h\.1\.mlp\.act is a GELU"),
        ("opt", "model.decoder.layers.0", "activation_fn", torch.nn.PReLU(init=0), "is a PReLU"),
        ("bloom", "transformer.h.0.mlp", "gelu_impl", torch.nn.GELU(), "is a GELU"),
        ("bert", "config", "hidden_act", "gelu_new", "not the config's gelu_tanh"),
        ("gpt2", "config", "layer_norm_epsilon", 1e-4, "epsilon 1e-05, not the config's 0.0001"),
        ("llama", "model.norm", "variance_epsilon", 1e-3, "epsilon 0.001"),
        ("llama", "model", "norm", torch.nn.Identity(), r"norm \(Identity\)"),
    ],
)
def test_modules_at_odds_with_the_config_are_refused(family, owner, field, value, message):
    model = tiny.model(family)
    setattr(attrgetter(owner)(model), field, value)
    assert_refused(model, message)


def test_the_meta_device_is_refused():
    assert_refused(tiny.model("gpt2"), "device='meta'", ValueError, device="meta")
    with pytest.raises(UnsupportedModel, match="on the meta device"):
        init_inference(tiny.model("gpt2").to("meta"))


def test_a_missing_device_is_refused():
    assert_refused(tiny.model("gpt2"), "no device cuda:99", ValueError, device="cuda:99")


def test_second_conversion_is_refused():
    engine = tiny.pair("gpt2")[1]
    for model in engine, engine.module:
        with pytest.raises(UnsupportedModel, match="already been converted"):
            init_inference(model)
