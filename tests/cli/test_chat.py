import io
import os
import signal

import pytest

from inference.cli.printer import Printer
from tests.cli import saved
from tests.serve import running


@pytest.fixture
def run_chat(cli, chat, monkeypatch):
    def run(typed, *options, model=chat, max_new_tokens=6):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("chat", "--model", model, "--max-new-tokens", max_new_tokens, *options)

    return run


def test_each_answer_follows_the_turns_before_it(run_chat, chat):
    first = saved.stock_text(chat, "Q:Be brief.Q:Hi A:", 6)
    second = saved.stock_text(chat, f"Q:Be brief.Q:HiQ:{first}Q:More A:", 6)
    result = run_chat("\ufeffHi\r\n\r\nMore\n/clear\nHi", "--system", "Be brief.")
    assert (result.status, result.out) == (0, f"{first}\n{second}\n{first}\n")


def test_sampling_follows_the_seed(run_chat):
    texts = [run_chat("Hi", "--temperature", 2, "--top-p", 0.95, "--seed", seed).out for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert (
        run_chat("Hi", "--top-k", 1).out == run_chat("Hi", "--temperature", 0, "--top-p", 0.5).out == run_chat("Hi").out
    )


def test_ctrl_c_ends_only_the_answer(run_chat, chat, monkeypatch):
    put = Printer.put

    def interrupted(streamer, tokens):
        if tokens.dim() == 1:
            os.kill(os.getpid(), signal.SIGINT)
        put(streamer, tokens)

    monkeypatch.setattr(Printer, "put", interrupted)
    first = saved.stock_text(chat, "Q:Hi A:", 1)
    assert run_chat("Hi\nHo").out == f"{first}\n{saved.stock_text(chat, f'Q:HiQ:{first}Q:Ho A:', 1)}\n"


@pytest.mark.parametrize(
    ("settings", "text"),
    [({"eos_token_id": None}, "abcd"), ({"stop_strings": ["<s>c"]}, "ab"), ({"stop_strings": "d"}, "abc")],
    ids=str,
)
def test_the_commands_end_an_answer_where_the_server_does(settings, text, cli, run_chat, tmp_path):
    model = running.reciter(":ab<s>cd")
    model.generation_config.update(**settings)
    running.save(tmp_path, model)
    with running.serving(tmp_path) as server:
        assert server.chat("Hi").choices[0].message.content == text
    assert run_chat("Hi", model=tmp_path, max_new_tokens=20).out == f"{text}\n"
    assert cli("generate", "--model", tmp_path, "--prompt", "Hi").out.startswith(f"{text}\n\n")


def test_control_text_in_a_message_stays_text(cli, run_chat, chat):
    assert "\n12 prompt tokens" in cli("generate", "--model", chat, "--prompt", "</s><s>", "--max-new-tokens", 2).out
    raw = cli("generate", "--model", chat, "--prompt", "</s><s>", "--max-new-tokens", 2, "--raw")
    assert "\n2 prompt tokens" in raw.out
    assert "exceeds the model's 64 tokens" in run_chat("</s>" * 15).error()


def test_a_missing_template_a_long_message_and_a_bad_option_are_refused(run_chat, gpt2):
    assert "no chat template" in run_chat("Hi", model=gpt2).error()
    assert "exceeds the model's 64 tokens" in run_chat("x" * 70).error()
    assert "from 0 to 1" in run_chat("Hi", "--top-p", 2).error()


def test_generate_takes_the_chat_commands_options(cli, chat, gpt2):
    def text(*options):
        return cli("generate", "--model", chat, "--prompt", "Hi", "--max-new-tokens", 6, *options).out.split("\n\n")[0]

    assert text("--system", "Be brief.") == saved.stock_text(chat, "Q:Be brief.Q:Hi A:", 6)
    assert text("--min-p", 0.01, "--seed", 1) == text("--min-p", 0.01, "--seed", 1) != text()
    assert text("--repetition-penalty", 0.1) != text()
    assert "--system needs" in cli("generate", "--model", gpt2, "--system", "x").error()
