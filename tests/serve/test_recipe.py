"""Runs the recipes of the server's pages as they are written."""

import re
import shlex

import pytest
from sentence_transformers.sentence_transformer.modules import Pooling

from ..cli.test_readme import ROOT, examples
from ..hf.test_structured import decoder
from . import running
from .test_command import started
from .test_encoders import CLASSIFIER, embedder, save


def answer_from_documents(port, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    exec(examples("serving.md", "")[1].replace(":8000", f":{port}"), names := {})
    return names


def test_one_server_embeds_reranks_and_answers_in_json(tmp_path, monkeypatch):
    others = {
        "chat": (chat := running.save(tmp_path / "chat", decoder())),
        "embedder": embedder(tmp_path, Pooling(48, "mean")),
        "reranker": save(tmp_path / "reranker", CLASSIFIER, num_labels=1),
    }
    with running.serving(chat, others=others, truncate=True) as server:
        names = answer_from_documents(server.port, monkeypatch)
    assert names["source"] in names["documents"] and 1900 <= names["answer"].year <= 2100


@pytest.mark.slow
def test_the_real_models_find_the_answer(monkeypatch):
    page = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    command = re.findall(r"^python -m inference serve (.*?)```", page, re.MULTILINE | re.DOTALL)[1]
    with started(shlex.split(command.replace("\\\n", ""))) as (_, server):
        answer = answer_from_documents(server.port, monkeypatch)["answer"]
    assert (answer.city, answer.year) == ("Oslo", 2022)


def test_the_structured_output_example_runs(tmp_path):
    (example,) = examples("structured.md", str(running.save(tmp_path, decoder())))
    exec(example, names := {})
    assert 1 <= names["review"].stars <= 5
