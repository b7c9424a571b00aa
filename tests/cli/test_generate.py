import contextlib
import io
import json
import re

import pytest

from scripts import demo
from tests.cli import saved


@pytest.mark.parametrize("fallback, backend", [("False", "cpu"), ("True", "torch")])
def test_continues_the_prompt_as_stock_does(cli, gpt2, monkeypatch, fallback, backend):
    monkeypatch.setenv("DS_KI_FALLBACK", fallback)
    prompt = "[red]a[/b] :smile:"
    result = cli("generate", "--model", gpt2, "--prompt", prompt, "--max-new-tokens", 12)
    assert result.status == 0
    assert result.out.startswith(f"{prompt}{saved.stock_text(gpt2, prompt, 12)}\n")
    assert re.search(r"18 prompt tokens in \d+ ms, 12 new at [\d.]+ tokens/s, [\d.]+ GB/s", result.out)
    assert f"backend={backend}" in result.out


def test_uses_the_chat_template_unless_raw(cli, chat):
    arguments = ("generate", "--model", chat, "--prompt", "Why?", "--max-new-tokens", 8)
    assert cli(*arguments).out.startswith(saved.stock_text(chat, "Q:Why? A:", 8) + "\n")
    assert cli(*arguments, "--raw").out.startswith(f"Why?{saved.stock_text(chat, 'Why?', 8)}\n")


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    """Yield a function that makes standard input hold the given bytes."""
    with contextlib.ExitStack() as files:

        def fill(data):
            (tmp_path / "input").write_bytes(data)
            monkeypatch.setattr("sys.stdin", files.enter_context((tmp_path / "input").open(encoding="ascii")))

        yield fill


@pytest.mark.parametrize(
    ("piped", "prompt"),
    [(b"Why?", "Why?"), ("\ufeffé\r\n\r\nb\r\n".encode(), "é\n\nb"), (b"", "Why is the sky blue?")],
)
def test_the_prompt_is_read_from_a_pipe(piped, prompt, cli, chat, pipe):
    pipe(piped)
    result = cli("generate", "--model", chat, "--max-new-tokens", 8)
    assert result.out.startswith(f"{saved.stock_text(chat, f'Q:{prompt} A:', 8)}\n\n{len(prompt) + 5} prompt tokens")


@pytest.mark.parametrize(
    ("piped", "cause"),
    [(b" \n", "is blank"), (b"caf\xe9", "not UTF-8 text: character 4"), ("Hi".encode("utf-16-le"), "NUL bytes")],
)
def test_a_bad_piped_prompt_is_refused(piped, cause, cli, chat, pipe):
    pipe(piped)
    assert cause in cli("generate", "--model", chat).error()


def test_piped_input_beside_a_prompt_gets_a_warning_of_one_line(cli, chat, pipe):
    pipe(b"The next line of a shell's loop")
    result = cli("generate", "--model", chat, "--prompt", "Hi", "--max-new-tokens", 2)
    assert result.err == "fused-inference: warning: The piped input is not read, because --prompt is given\n"


def test_is_greedy_whatever_the_checkpoint_prefers(cli, gpt2, tmp_path):
    saved.save(tmp_path, "gpt2")
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 9.0, "num_beams": 2}')
    result = cli("generate", "--model", tmp_path, "--prompt", "Hi", "--max-new-tokens", 8)
    assert result.out.startswith(f"Hi{saved.stock_text(gpt2, 'Hi', 8)}\n")


def test_a_checkpoints_stop_strings_apply_even_if_it_asks_for_several_sequences(cli, gpt2, tmp_path):
    saved.save(tmp_path, "gpt2")
    text = saved.stock_text(gpt2, "Hi", 8)
    preferred = {"do_sample": True, "num_return_sequences": 2, "stop_strings": [text[3:6]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(preferred))
    result = cli("generate", "--model", tmp_path, "--prompt", "Hi", "--max-new-tokens", 8)
    assert result.status == 0 and result.out.startswith(f"Hi{text.partition(text[3:6])[0]}\n")


def test_text_that_the_terminal_cannot_show_is_escaped(cli, gpt2):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        assert cli("generate", "--model", gpt2, "--prompt", "café", "--max-new-tokens", 2).status == 0
    assert out.buffer.getvalue().startswith(rb"caf\xe9")


def test_one_token_has_no_rate(cli, gpt2):
    result = cli("generate", "--model", gpt2, "--max-new-tokens", 1)
    assert result.status == 0 and "1 new\n" in result.out


def test_the_last_position_can_be_used(cli, gpt2):
    assert cli("generate", "--model", gpt2, "--prompt", "a" * 62, "--max-new-tokens", 3).status == 0


def test_options_override_the_config_file(cli, gpt2, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"dtype": "int8", "replace_method": "auto"}))
    arguments = ("generate", "--model", gpt2, "--max-new-tokens", 2, "--config", config)
    assert "int8 weights" in cli(*arguments).out
    assert "bf16 weights" in cli(*arguments, "--dtype", "BFloat16").out


def test_demo_shows_stock_beside_wrapped(cli, chat):
    result = cli("--model", chat, "--max-new-tokens", 8, entry=demo.main)
    assert result.status == 0
    assert result.out.count(saved.stock_text(chat, "Q:Why is the sky blue? A:", 8)) >= 2
    assert re.search(r"stock fp32 +[\d.]+ +1\.0 ", result.out)
    assert re.search(r"wrapped fp32( +[\d.]+){3} +the same", result.out)
