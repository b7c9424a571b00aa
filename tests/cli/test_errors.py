"""A user's mistake gets one line of error and exit status 2, before any weight is loaded."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import transformers

from inference.cli import guarded
from inference.hf.checkpoint import Checkpoint
from tests.cli import saved

FILES = {"empty": "", "broken.jsonl": "{", "typo.json": '{"dtpye": 1}', "two.json": '{"mp_size": 2}', "short.txt": "a"}
FILES |= {"zero.json": '{"max_tokens": 0}', "good.jsonl": '{"text": "a b"}'}
WITHOUT_TRANSFORMERS = [
    ("", "required: command"),
    ("generate", "required: --model"),
    ("generate --model m --max-new-tokens 0", "'0' is not a whole number of at least 1"),
    ("bench --model a --model b", "--model: it takes one value"),
    ("pack --model m --out a --out b", "--out: it takes one value"),
    ("accuracy --model m --dtype int3 --dtype fp32", "dtype 'int3'"),
    ("generate --model m --prompt=", "--prompt is empty"),
    ("generate --model m --dtype fp8", "dtype 'fp8' is not supported"),
    ("generate --model m --device gpu", "'gpu' is not a torch device"),
    ("generate --model m --device cuda:99", "no device cuda:99"),
    ("generate --model m --config absent.json", "absent.json: No such file"),
    ("generate --model m --config empty", "empty is empty"),
    ("generate --model m --config broken.jsonl", "not valid JSON"),
    ("generate --model m --config typo.json", "'dtpye' (did you mean 'dtype'?)"),
    ("generate --model m --config zero.json", "'max_out_tokens': Input should be greater"),
    ("generate --model m --config two.json", "torchrun --nproc-per-node 2"),
    ("generate --model ./absent", "no model folder ./absent"),
    ("generate --model .", "holds no config.json"),
    ("generate --model empty", "is a file"),
    ("chat --model model.gguf", "There is no file model.gguf"),
    ("accuracy --model m --text empty", "empty is empty"),
    ("accuracy --model m --text .", "Is a directory"),
    ("accuracy --model m --lambada broken.jsonl", "broken.jsonl, line 1"),
    ("accuracy --model m --limit 3", "--limit counts the passages of --lambada"),
    ("accuracy --model m --dtype fp32 int3", "dtype 'int3'"),
    ("accuracy --model m --max-kl nan", "not a finite number"),
    ("accuracy --model m --plot absent/a.png", "no folder absent"),
    ("accuracy --model m --plot a.doc", "must end in .png"),
    ("bench", "--model --random-1b --ops"),
    ("bench --model m --new-tokens 1", "at least 2"),
    ("build --device tpu", "invalid choice"),
]
WITHOUT_WEIGHTS = [
    ("generate --model nobody/nothing", "Cannot load the model 'nobody/nothing'"),
    ("generate --model {gpt2} --prompt caf\udce9", "--prompt is not UTF-8 text: character 4"),
    ("generate --model {bert}", "is an encoder"),
    ("generate --model {gpt2} --prompt ab --max-new-tokens 64", "takes 65 positions"),
    ("accuracy --model {gpt2} --length 65", "takes 65 positions"),
    ("accuracy --model {gpt2} --text short.txt", "too short"),
    ("accuracy --model {bert} --lambada good.jsonl", "--lambada needs a decoder"),
    ("bench --model {bert} --workloads decode", "these do: encode"),
    ("bench --model {gpt2} --new-tokens 2 --batch 1000000000000", "would take"),
    ("bench --model {bert} --batch 1000000000000", "would take"),
]


@pytest.fixture(autouse=True)
def in_folder_of_sample_files(tmp_path, monkeypatch):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line, cause", WITHOUT_TRANSFORMERS + WITHOUT_WEIGHTS)
def test_refused_before_the_weights_load(cli, gpt2, bert, monkeypatch, line, cause):
    for method in "load", "engine":
        monkeypatch.setattr(Checkpoint, method, lambda *arguments, **options: pytest.fail("The weights were loaded"))
    assert cause in cli(*(word.format(gpt2=gpt2, bert=bert) for word in line.split())).error()


def test_commands_that_need_no_model_do_not_import_transformers():
    script = """if True:
        import sys
        sys.path.insert(0, sys.argv[1])
        from inference.cli import main
        assert main(["build"]) == 0
        assert main(["report"]) == 0
        for line in sys.argv[2:]:
            try:
                main(line.split())
            except SystemExit:
                pass
        assert "transformers" not in sys.modules
    """
    lines = [line for line, _ in WITHOUT_TRANSFORMERS]
    subprocess.run([sys.executable, "-c", script, Path(__file__).parents[2], *lines], check=True)


def test_an_unsupported_kind_of_model_is_refused(cli):
    transformers.T5Config().save_pretrained("t5")
    assert "causal language models and text encoders" in cli("generate", "--model", "t5").error()


@pytest.mark.parametrize(
    "pattern, content, cause",
    [
        ("tokenizer*", None, "tokenizer"),
        ("tokenizer.json", "{", "tokenizer"),
        ("config.json", "{", "Cannot load the model"),
        ("*.safetensors", None, "model.safetensors"),
        ("*.safetensors", "cut short", "The weights of copy do not load"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(cli, gpt2, pattern, content, cause):
    for path in Path(shutil.copytree(gpt2, "copy")).glob(pattern):
        path.unlink() if content is None else path.write_text(content)
    assert cause in cli("generate", "--model", "copy", "--max-new-tokens", 2).error()


def test_a_missing_lm_head_is_an_error(cli):
    config = saved.save(Path("base"), "llama", transformers.AutoModel) / "config.json"
    assert "writes no text" in cli("generate", "--model", "base", "--max-new-tokens", 2).error()
    config.write_text(config.read_text().replace("LlamaModel", "LlamaForCausalLM"))
    assert "lm_head.weight" in cli("generate", "--model", "base", "--max-new-tokens", 2).error()


def test_a_bad_environment_flag_is_named(cli, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "maybe")
    assert "DS_KI_FALLBACK='maybe'" in cli("generate", "--model", "m").error()


def test_verbose_shows_the_traceback(cli, monkeypatch):
    monkeypatch.setenv("DS_KI_VERBOSE", "1")
    with pytest.raises(FileNotFoundError):
        cli("accuracy", "--model", "m", "--text", "absent")


def test_a_warning_is_one_plain_line(capsys):
    def warns():
        warnings.warn("The model keeps\n  its stock forward", stacklevel=1)
        return 0

    assert guarded(warns) == 0
    assert capsys.readouterr().err == "fused-inference: warning: The model keeps its stock forward\n"


def test_an_interrupt_exits_with_status_130():
    def interrupted():
        raise KeyboardInterrupt

    assert guarded(interrupted) == 130
