"""Runs the README's examples as written, except that the model is a tiny one of the same family."""

import io
import re
import shlex
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests import tiny
from tests.adapters.models import CONFIGS, adapted
from tests.cli import saved
from tests.serve import running

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    return str(saved.save(folder, "llama", chat_template=saved.CHAT_TEMPLATE, max_position_embeddings=1024))


def test_the_python_example_continues_its_prompt(model, capsys):
    (example,) = re.findall(r"^```python\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
    names = {}
    exec(example.replace(f'"{MODEL}"', repr(model)), names)
    assert re.fullmatch("The longest river in Africa is.{2,}", capsys.readouterr().out, re.DOTALL)
    assert names["engine"].backend == "cpu"


@pytest.mark.parametrize(
    ("command", "shown"), [("generate", "tokens/s"), ("accuracy", "Mean KL"), ("bench", "prefill")]
)
def test_a_readme_command_runs(command, shown, model, cli):
    (line,) = re.findall(rf"^python -m inference ({command} .*)$", README, re.MULTILINE)
    result = cli(*(model if word == MODEL else word for word in shlex.split(line)))
    assert result.status == 0, result.err
    assert shown in result.out


def test_every_page_is_listed():
    assert all(f"(docs/{page.name})" in README for page in PAGES[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./]+)[#)]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_loading_page_saves_and_reopens(model, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "loading.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example.replace(f'"{MODEL}"', repr(model)), names := {})
    assert names["engine"].name_or_path == "smol-int8" and "int8 weights" in repr(names["engine"])


def test_the_adapters_example_runs(model):
    page = (ROOT / "docs" / "linear.md").read_text(encoding="utf-8")
    example = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    with pytest.warns(UserWarning, match="packed linear layers"):
        exec(example.replace(f'"{MODEL}"', repr(model)), names := {})
    assert (names["engine"].coverage, names["engine"].active_adapter) == ("linear", "second")


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_page_opens_with_code(page):
    assert page.read_text(encoding="utf-8").split("\n\n")[1].startswith("```")


def test_the_quantization_page_runs(model):
    page = (ROOT / "docs" / "quantization.md").read_text(encoding="utf-8")
    example = "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    exec(example.replace(f'"{MODEL}"', repr(model)).replace("layers.29", "layers.1"), names := {})
    assert "int4 weights" in repr(names["engine"])


def examples(page, model):
    found = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.DOTALL)
    return [example.replace(f'"{MODEL}"', repr(model)) for example in found]


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_the_lora_page_runs(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock = adapted(tiny.model("llama"), {"sql": CONFIGS["all"], "chat": CONFIGS["qv"]})
    stock.save_pretrained("my-adapters")
    (example,) = examples("adapters.md", model)
    exec(example, names := {})
    assert names["engine"].coverage == "fused" and len(names["tokens"]) == 3


def test_the_scheduler_page_runs(model):
    exec("".join(examples("scheduler.md", model)), names := {})
    expected = [
        answer[0, -len(result.generated_tokens) :].tolist()
        for answer, result in zip(names["answers"], names["results"].values(), strict=True)
    ]
    assert [result.generated_tokens for result in names["results"].values()] == expected


def test_the_serving_recipes_run(model, monkeypatch, capsys):
    client, _, loop, web = examples("serving.md", model)
    with running.serving(model) as server:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        greedy = '"tiny", temperature=0'  # A random model that samples may end at its first token.
        exec(client.replace(":8000", f":{server.port}").replace(repr(model), greedy), {})
    assert capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nMore\n\n"))
    exec(loop + web, names := {})
    assert [turn["role"] for turn in names["turns"]] == ["user", "assistant"] * 2
    assert TestClient(names["app"]).get("/ask", params={"question": "Hi"}).json() == names["turns"][1]["content"]
