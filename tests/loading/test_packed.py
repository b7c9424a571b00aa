"""A packed folder gives back the engine that was saved, wherever it is opened."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

from inference import from_pretrained, init_inference

from .. import tiny
from ..conftest import select_backend
from ..families.backends import TOLERANCE, on_main_backends
from ..families.variants import CHANGED, OTHERS
from .compare import answers, assert_identical


def reopened(engine, folder, **options):
    engine.save_packed(folder)
    return from_pretrained(folder, **options)


def check_round_trip(engine, folder, **options):
    again = reopened(engine, folder, **options)
    assert (repr(again), again.inference_config) == (repr(engine), engine.inference_config)
    assert_identical(again, engine)
    torch.testing.assert_close(again.module.state_dict(), engine.module.state_dict(), rtol=0, atol=0)
    return again


@pytest.mark.parametrize("name", [*CHANGED, "opt-bare", "bert-decoder", "llama-longrope"])
def test_every_family_round_trips(name, tmp_path):
    """Casting the whole model also rounds its RoPE frequencies, which no config records."""
    family, options = OTHERS.get(name) or (name, CHANGED[name])
    model = tiny.model(family, transformers.AutoModelForCausalLM if name in OTHERS else None, **options)
    check_round_trip(init_inference(model.to(torch.bfloat16), dtype="fp32" if family == "gemma" else "int8"), tmp_path)


@on_main_backends
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_dtype_round_trips_on_every_back_end(dtype, device, tmp_path):
    check_round_trip(tiny.pair("llama", device, dtype=dtype, **CHANGED["llama"])[1], tmp_path, device=device)


@pytest.mark.parametrize(
    ("writer", "reader"), [("native", "portable"), ("native", "torch"), ("torch", "native"), ("native", "emulated")]
)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
def test_a_folder_opens_on_another_back_end(writer, reader, dtype, tmp_path, monkeypatch):
    """The fp32 values are bf16 values, which only the CPU kernels store as such."""
    select_backend(writer, monkeypatch)
    stock = tiny.model("llama", **CHANGED["llama"]).bfloat16().float()
    saved = init_inference(copy.deepcopy(stock), dtype=dtype)
    saved.save_packed(tmp_path)
    expected = answers(saved)[0]
    select_backend(reader, monkeypatch)
    engine = from_pretrained(tmp_path)
    torch.testing.assert_close(engine.module.state_dict(), saved.module.state_dict(), rtol=0, atol=0)
    assert tiny.relative_error(answers(engine)[0], expected) < TOLERANCE[dtype]


def test_the_matrices_stay_in_the_mapped_file_and_are_aligned(tmp_path):
    engine = reopened(tiny.pair("gpt2", dtype="int8")[1], tmp_path)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for weight in engine._runner.model.store.matrices.values():
        assert weight.data.data_ptr() % 64 == 0 and any(weight.data.data_ptr() in region for region in mapped)


def test_a_task_head_and_the_configs_are_kept(tmp_path):
    engine = tiny.pair("bert", task=transformers.AutoModelForSequenceClassification, id2label={0: "a", 1: "b", 2: "é"})[
        1
    ]
    engine.classifier.bias.add_(1)
    assert check_round_trip(engine, tmp_path / "bert").config.id2label[2] == "é"
    engine = tiny.pair("gpt2")[1]
    engine.generation_config.update(max_new_tokens=3, repetition_penalty=1.5)
    again = check_round_trip(engine, tmp_path / "gpt2")
    assert again.generation_config.to_diff_dict() == engine.generation_config.to_diff_dict()


def test_a_head_that_was_untied_or_tied_by_hand_round_trips(tmp_path):
    for tied in False, True:
        model = tiny.model("llama", tie_word_embeddings=not tied)
        table = model.model.embed_tokens.weight
        model.lm_head.weight = table if tied else torch.nn.Parameter(table.flip(0))
        check_round_trip(init_inference(model, dtype="int8"), tmp_path)


def test_a_folder_opens_as_another_class_if_it_has_the_weights(tmp_path):
    engine = tiny.pair("llama", tie_word_embeddings=True)[1]
    base = reopened(engine, tmp_path / "whole", model_class=transformers.AutoModel)
    assert_identical(base, engine.model)
    assert_identical(reopened(base, tmp_path / "base", model_class=transformers.AutoModelForCausalLM), engine)
    with pytest.raises(ValueError, match="holds no head"):
        reopened(
            tiny.pair("llama", task=transformers.AutoModel)[1],
            tmp_path / "c",
            model_class=transformers.LlamaForCausalLM,
        )


def test_a_folder_opens_in_another_dtype_unless_it_is_quantized(tmp_path):
    model = tiny.model("llama")
    engine = reopened(init_inference(copy.deepcopy(model)), tmp_path, dtype="int8")
    assert_identical(engine, init_inference(copy.deepcopy(model), dtype="int8"))
    assert_identical(
        from_pretrained(tmp_path, replace_with_kernel_inject=False),
        type(model).from_pretrained(
            None, config=model.config, state_dict=model.state_dict(), attn_implementation="eager"
        ),
    )
    with pytest.raises(ValueError, match="packed in int8, and dtype='fp32'"):
        reopened(engine, tmp_path, dtype="fp32")


def test_a_reopened_model_is_an_ordinary_converted_one(tmp_path):
    stock, engine = tiny.pair("gpt_neox")
    engine = reopened(engine, tmp_path / "packed")
    engine.save_pretrained(tmp_path / "plain")
    torch.testing.assert_close(
        type(stock).from_pretrained(tmp_path / "plain").state_dict(), stock.state_dict(), rtol=0, atol=0
    )
    before = answers(engine)
    tiny.pair("gpt2")[1].save_packed(tmp_path / "packed")  # Over the file that it has mapped.
    torch.testing.assert_close(answers(copy.deepcopy(engine)), before, rtol=0, atol=0)
    engine.gpt_neox.layers[0].register_forward_hook(lambda *args: None)
    with pytest.warns(UserWarning, match="stock forward"):
        tokens = torch.tensor([[4, 5, 6]])
        assert tiny.relative_error(engine(tokens).logits, stock(tokens).logits) < TOLERANCE["fp32"]


def test_transformers_refuses_a_packed_folder(tmp_path):
    tiny.pair("gpt2")[1].save_packed(tmp_path)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def cut_layers(model):
    model.transformer.h = model.transformer.h[:1]
    return init_inference(model)


def new_module(model):
    model.value_head = torch.nn.Linear(48, 1)
    return init_inference(model)


def new_weight(model):
    engine = init_inference(model)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(tiny.VOCABULARY, 48))
    return engine


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (cut_layers, "num_hidden_layers=1, but its config gives 2"),
        (new_module, r"value_head\.bias is not in its config's model"),
        (new_weight, "weight, which was changed"),
        (lambda model: init_inference(model, replace_with_kernel_inject=False), "use save_pretrained"),
        (lambda model: init_inference(torch.nn.Sequential(model)), "not the Sequential"),
    ],
)
def test_a_model_that_would_not_round_trip_is_not_saved(make, cause, tmp_path):
    engine = make(tiny.model("gpt2"))
    with pytest.raises((TypeError, ValueError), match=cause):
        engine.save_packed(tmp_path / "packed")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda model: setattr(model.bert.pooler, "activation", torch.nn.Identity()), "activation is not a Tanh"),
        (lambda model: model.classifier.register_forward_hook(lambda *args: None), "classifier has a hook"),
        (lambda model: setattr(model.classifier, "forward", torch.tanh), "classifier has .* a patched method"),
        (lambda model: setattr(model.classifier, "bias", None), r"classifier\.bias is missing"),
        (lambda model: setattr(model, "classifier", torch.nn.Linear(48, 7)), r"classifier\.bias has another shape"),
        (lambda model: setattr(model, "num_labels", 7), "num_labels is not what the config makes it"),
    ],
)
def test_an_edited_task_head_is_not_saved(edit, cause, tmp_path):
    engine = tiny.pair("bert", task=transformers.AutoModelForSequenceClassification)[1]
    edit(engine.module)
    with pytest.raises(ValueError, match=cause):
        engine.save_packed(tmp_path)


def test_a_removed_pooler_round_trips_and_a_compile_config_is_dropped(tmp_path):
    bert = tiny.model("bert", transformers.AutoModel)
    bert.pooler = None  # As add_pooling_layer=False leaves it.
    assert check_round_trip(init_inference(bert), tmp_path).pooler is None
    engine = tiny.pair("gpt2")[1]
    engine.generation_config.compile_config = transformers.CompileConfig()
    assert reopened(engine, tmp_path).generation_config.compile_config is None


def test_the_callers_default_dtype_and_autocast_change_nothing(tmp_path):
    stock, expected = tiny.pair("gemma")
    stock.save_pretrained(tmp_path / "plain")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            engine = reopened(from_pretrained(tmp_path / "plain"), tmp_path / "packed")
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(engine, expected)


def test_a_folder_with_unpacked_parameters_opens_in_inference_mode(tmp_path):
    engine, tokens = tiny.pair("bert", task=transformers.AutoModel)[1], torch.tensor([[5, 6, 7]])
    with torch.inference_mode():
        opened = reopened(engine, tmp_path)
    assert torch.equal(opened(tokens).pooler_output, engine(tokens).pooler_output)


def test_threads_load_and_save_at_once(tmp_path):
    stock, engine = tiny.pair("gpt2")
    stock.save_pretrained(tmp_path / "plain")
    tie_weights = transformers.PreTrainedModel.tie_weights

    def work(index):
        return reopened(from_pretrained(tmp_path / "plain") if index % 2 else engine, tmp_path / str(index))

    with ThreadPoolExecutor(4) as pool:
        for loaded in list(pool.map(work, range(12))):
            assert_identical(loaded, engine)
    assert transformers.PreTrainedModel.tie_weights is tie_weights
