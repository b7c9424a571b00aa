import pytest
import transformers

from inference import from_pretrained
from tests.cli import saved
from tests.loading.compare import assert_identical

SMALL = ("--samples", 2, "--length", 16)


def test_every_command_takes_a_packed_folder(cli, chat, tmp_path):
    out = tmp_path / "my packed" / "model"
    result = cli("pack", "--model", chat, "--dtype", "int8", "--out", out)
    assert result.status == 0 and "int8 weights" in result.out
    assert_identical(from_pretrained(out), from_pretrained(chat, dtype="int8"))

    request = ("generate", "--prompt", "Hi", "--max-new-tokens", 6)
    texts = [cli(*request, *model).out for model in (("--model", out), ("--model", chat, "--dtype", "int8"))]
    assert len({text.partition(" prompt tokens")[0] for text in texts}) == 1 and "int8 weights" in texts[0]
    assert "packed in int8" in cli(*request, "--model", out, "--dtype", "fp32").error()

    result = cli("accuracy", "--model", out, *SMALL)
    assert result.status == 0 and "this folder's own weights" in result.out and "int8" in result.out
    report = cli("bench", "--model", out, "--new-tokens", 2, "--repeats", 1, "--workloads", "decode", "--json").json()
    assert (report["dtype"], report["stock_dtype"]) == ("int8", "fp32")
    assert cli("pack", "--model", out, "--out", out).status == 0


def test_a_decoders_own_head_is_packed(cli, tmp_path):
    saved.save(tmp_path / "model", "llama", transformers.AutoModelForSequenceClassification)
    assert cli("pack", "--model", tmp_path / "model", "--out", tmp_path / "out").status == 0
    assert type(from_pretrained(tmp_path / "out").module) is transformers.LlamaForSequenceClassification
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace("LlamaForSequenceClassification", "MyOwnHead"))
    assert "saved as MyOwnHead" in cli("pack", "--model", tmp_path / "model", "--out", tmp_path / "out").error()


def test_packing_over_another_model_removes_its_tokenizer(cli, chat, gpt2, tmp_path):
    for model, template in (chat, saved.CHAT_TEMPLATE), (gpt2, None):
        assert cli("pack", "--model", model, "--out", tmp_path).status == 0
        assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == template
    from_pretrained(gpt2, dtype="int8").save_packed(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    from_pretrained(chat).save_packed(tmp_path)
    assert not (tmp_path / "tokenizer.json").exists()


@pytest.mark.parametrize("name", ["packed.safetensors", "packed.json"])
def test_a_damaged_folder_gets_one_line(name, cli, gpt2, tmp_path):
    cli("pack", "--model", gpt2, "--out", tmp_path)
    (tmp_path / name).write_text("{")
    line = cli("generate", "--model", tmp_path, "--max-new-tokens", 2).error()
    assert "Cannot open the packed folder" in line and name in line


def test_pack_refuses_to_overwrite_a_checkpoint_or_run_on_several_ranks(cli, gpt2, tmp_path, monkeypatch):
    assert "ordinary checkpoint" in cli("pack", "--model", gpt2, "--out", gpt2).error()
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "one process" in cli("pack", "--model", gpt2, "--out", tmp_path).error()


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("options", [{}, {"hidden_act": "mish"}], ids=["fused", "linear"])
def test_every_command_takes_a_mixture_of_experts(options, cli, tmp_path):
    model, out = saved.save(tmp_path / "model", "mixtral", **options), tmp_path / "packed"
    result = cli("generate", "--model", model, "--prompt", "Hi", "--max-new-tokens", 6)
    assert saved.stock_text(model, "Hi", 6) in result.out
    assert cli("accuracy", "--model", model, *SMALL, "--layers").status == 0
    result = cli("pack", "--model", model, "--dtype", "int8", "--out", out)
    assert result.status == 0 and ("not fused" in result.out) == bool(options)
    report = cli("bench", "--model", out, "--new-tokens", 2, "--repeats", 1, "--workloads", "decode", "--json").json()
    assert report["dtype"] == "int8"


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
def test_a_vision_model_keeps_its_processor(cli, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**sizes)).save_pretrained(
        tmp_path / "in"
    )
    (tmp_path / "in" / "preprocessor_config.json").write_text('{"size": 7}')
    assert cli("pack", "--model", tmp_path / "in", "--dtype", "int8", "--out", tmp_path / "out").status == 0
    assert (tmp_path / "out" / "preprocessor_config.json").read_text() == '{"size": 7}'
    opened = from_pretrained(tmp_path / "out", model_class=transformers.AutoModelForImageClassification)
    assert type(opened.module) is transformers.DeiTForImageClassificationWithTeacher
