"""`from_pretrained` gives what transformers' loader and then `init_inference` give."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inference import UnsupportedModel, families, from_pretrained, init_inference
from inference.hf.conversion.tolerance import SelfCheckError
from inference.system import container

from .. import tiny
from ..families.variants import CHANGED
from ..hf.conftest import device  # noqa: F401
from .compare import assert_identical

CausalLM = transformers.AutoModelForCausalLM


def save(folder, family="llama", task=None, dtype=torch.float32, **options):
    tiny.model(family, task, **options).to(dtype).save_pretrained(
        folder, max_shard_size="20KB" if family == "llama" else "1GB"
    )
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def check(folder, task=CausalLM, model_class=None, **settings):
    torch.manual_seed(0)
    expected = init_inference(task.from_pretrained(folder), **settings)
    torch.manual_seed(0)
    engine = from_pretrained(folder, model_class=model_class, **settings)
    assert type(engine.module) is type(expected.module) and engine.inference_config == expected.inference_config
    assert_identical(engine, expected)
    torch.testing.assert_close(engine.module.state_dict(), expected.module.state_dict(), rtol=0, atol=0)
    return engine


@pytest.mark.parametrize("family", CHANGED)
def test_every_family_loads_as_init_inference_converts_it(family, tmp_path):
    task = transformers.AutoModelForMaskedLM if family in tiny.ENCODERS else CausalLM
    check(save(tmp_path, family, dtype=torch.bfloat16, **CHANGED[family]), task, dtype="int8")


@pytest.mark.parametrize("dtype", [None, "fp32", "fp16", "int8"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_sharded_checkpoint_loads_in_each_dtype(tied, dtype, tmp_path, device):  # noqa: F811
    engine = check(save(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=tied), dtype=dtype)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert (engine.lm_head.weight is engine.model.embed_tokens.weight) == tied


@pytest.mark.parametrize(
    ("stored", "claimed"), [(torch.bfloat16, "float32"), (torch.float32, "bfloat16"), (torch.float16, None)]
)
def test_the_configs_dtype_counts_and_the_model_is_not_cast(stored, claimed, tmp_path, monkeypatch):
    """Gemma's embedding scale depends on the dtype."""
    edit_json(save(tmp_path, "gemma", dtype=stored) / "config.json", dtype=claimed)
    loaded, load = [], transformers.GemmaForCausalLM.from_pretrained

    def recording(*args, **kwargs):
        loaded.append(kwargs.get("dtype"))
        return load(*args, **kwargs)

    monkeypatch.setattr(transformers.GemmaForCausalLM, "from_pretrained", recording)
    check(tmp_path, dtype="int8")
    assert loaded[1] == stored


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "linear"])
@pytest.mark.parametrize("stored", ["fp32", "bf16", "mixed"])
def test_fp32_is_what_transformers_loads_in_fp32(stored, fused, tmp_path, monkeypatch):
    """The config says bf16. Neither the weights nor Gemma's embedding scale may be rounded to that."""
    stock = tiny.model("gemma3_text")
    if stored != "fp32":
        (stock if stored == "bf16" else stock.model.layers[0]).bfloat16()
    stock.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype="bfloat16")
    if not fused:
        monkeypatch.delitem(families.FAMILIES, "gemma3_text")
    engine, stock = from_pretrained(tmp_path, dtype="fp32"), CausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = tiny.padded([9], "left")["input_ids"]
    assert engine.coverage == ("fused" if fused else "linear")
    assert tiny.relative_error(engine(ids).logits, stock(ids).logits) < 1e-5
    torch.testing.assert_close(engine.get_input_embeddings()(ids), stock.get_input_embeddings()(ids))


def test_a_base_checkpoint_loads_under_a_task_class_and_the_reverse(tmp_path):
    task = transformers.AutoModelForSequenceClassification
    check(save(tmp_path / "base", "bert", transformers.AutoModel), task, task)
    check(tmp_path / "base", transformers.AutoModel)
    check(save(tmp_path / "whole"), transformers.AutoModel, transformers.LlamaModel)


def test_legacy_gamma_and_beta_keys_load(tmp_path):
    stock = tiny.model("bert")
    stock.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for name, x in tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    torch.testing.assert_close(from_pretrained(tmp_path).module.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_hub_options_and_the_generation_config_are_applied(tmp_path):
    commit, repository = "a" * 40, tmp_path / "models--some--model"
    folder = save(repository / "snapshots" / commit / "inner")
    edit_json(folder / "generation_config.json", max_new_tokens=3)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    options = {"cache_dir": tmp_path, "revision": "v2", "subfolder": "inner", "local_files_only": True, "token": False}
    engine = from_pretrained("some/model", {"dtype": "bf16"}, trust_remote_code=False, **options)
    assert engine.dtype == torch.bfloat16 and engine.generation_config.max_new_tokens == 3

    engine.save_packed(folder.with_name("packed"))
    assert_identical(from_pretrained("some/model", **options | {"subfolder": "packed"}), engine)


def test_without_kernels_the_model_is_only_loaded_and_cast(tmp_path):
    assert check(save(tmp_path), dtype="bf16", replace_with_kernel_inject=False).backend == "torch"


def test_a_loaded_engine_no_longer_needs_the_checkpoint_files(tmp_path):
    engine = from_pretrained(save(tmp_path / "a", "bert", transformers.AutoModelForSequenceClassification))
    expected = from_pretrained(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    os.truncate(tmp_path / "a" / "model.safetensors", 0)
    assert_identical(engine, expected)


def test_the_self_check_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.neg)
    with pytest.raises(SelfCheckError, match="differs from transformers"):
        from_pretrained(save(tmp_path))
    assert from_pretrained(tmp_path, self_check=False).backend == "cpu"


def test_a_progress_bar_shows_on_a_terminal_only(tmp_path, capsys, monkeypatch):
    from_pretrained(save(tmp_path))  # The kernels may have to be built.
    capsys.readouterr()
    transformers.logging.enable_progress_bar()
    from_pretrained(tmp_path)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    from_pretrained(tmp_path, dtype="int8")
    out, err = capsys.readouterr()
    assert not out and all(label in err for label in ("Calibrating", "Packing", "Running the self-check"))


def test_weights_that_cannot_fit_are_refused_before_the_stock_model_runs(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr("inference.system.budget._ALWAYS_FITS", 0)
    monkeypatch.setattr(container, "free_memory", lambda: 1000)
    monkeypatch.setattr("inference.hf.conversion.fp32_model.Fp32Model.__init__", lambda *args: pytest.fail("It ran"))
    with pytest.raises(MemoryError, match="The packed weights"):
        from_pretrained(tmp_path, dtype="int8")


def only_pickles(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def config_with(**fields):
    return lambda folder: edit_json(folder / "config.json", **fields)


@pytest.mark.parametrize(
    ("damage", "options", "error", "cause"),
    [
        (only_pickles, {}, OSError, "call init_inference"),
        (
            lambda folder: os.truncate(folder / "model.safetensors", 5000),
            {},
            ValueError,
            "model.safetensors .* truncated",
        ),
        (shutil.rmtree, {}, OSError, "no model folder"),
        (
            lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"),
            {},
            ValueError,
            "adapter .* names no base model",
        ),
        (config_with(model_type="umt5"), {"allow_linear": False}, UnsupportedModel, "'umt5' family"),
        (config_with(activation_function="mish"), {"allow_linear": False}, UnsupportedModel, "mish"),
        (config_with(quantization_config={"quant_method": "hqq"}), {}, UnsupportedModel, "method is hqq"),
        (config_with(architectures=["MyOwnHead"]), {}, ValueError, "MyOwnHead.*pass model_class"),
        (config_with(), {"model_class": transformers.BertModel}, ValueError, "BertModel cannot load"),
        (config_with(), {"model_class": transformers.AutoModelForMaskedLM}, ValueError, "no class for the 'gpt2'"),
        (config_with(), {"model_class": "GPT2Model"}, TypeError, "model_class must be"),
        (config_with(), {"trust_remote_code": True}, ValueError, "no remote code"),
        (config_with(), {"dtpye": "int8"}, ValueError, "did you mean 'dtype'"),
    ],
)
def test_bad_checkpoints_and_options_are_refused_by_name(damage, options, error, cause, tmp_path):
    damage(save(tmp_path / "model", "gpt2"))
    with pytest.raises(error, match=cause):
        from_pretrained(tmp_path / "model", **options)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save(tmp_path).glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        from_pretrained(tmp_path)


def test_the_commands_still_take_pickles(tmp_path, capsys):
    from inference.cli import main

    only_pickles(save(tmp_path / "old", "gpt2"))
    assert main(["pack", "--model", str(tmp_path / "old"), "--out", str(tmp_path / "new")]) == 0
    assert "without a tokenizer" in capsys.readouterr().out
    assert_identical(from_pretrained(tmp_path / "new"), init_inference(CausalLM.from_pretrained(tmp_path / "old")))


def test_a_sentence_embedder_that_names_a_head_it_lacks_loads_as_its_base_model(tmp_path):
    model = tiny.model("mpnet", transformers.AutoModel)
    model.save_pretrained(tmp_path)
    config_with(architectures=["MPNetForMaskedLM"])(tmp_path)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert type(from_pretrained(tmp_path).module) is type(model)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_routers_bias_keeps_the_digits_that_transformers_keeps(dtype, tmp_path):
    """Real biases have a large common offset, so in bf16 they would all be equal."""
    model = tiny.model("glm4_moe_lite").bfloat16()
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias = 40 + 0.01 * torch.arange(6)
    model.save_pretrained(tmp_path / "stock")
    engine = from_pretrained(tmp_path / "stock", dtype=dtype)
    engine.save_packed(tmp_path / "packed")
    for opened in engine, from_pretrained(tmp_path / "packed"):
        assert torch.equal(opened._runner.model.store.tensors["layers.1.moe.selection_bias.weight"], bias)
