"""Bulk work that is killed, resumed, or given something else the second time."""

import fcntl
import os
import shutil

import pytest

from inference.bulk import journal
from inference.bulk.job import Input, Job, Result
from inference.records import Record

TEXTS = ["one", "two\nlines", "é", "four"]


class Upper:
    """Finishes the rows from the last to the first. It is interrupted once it has done `limit` of them."""

    def __init__(self, limit=None):
        self.columns, self.limit, self.done = ["upper"], limit, []

    def run(self, texts, finish, show_progress):
        for row, text in list(texts)[::-1][: self.limit]:
            self.done.append(text)
            finish(row, Result({"upper": text.upper()}))
        if self.limit is not None:
            raise KeyboardInterrupt


def run(output, texts=TEXTS, limit=None, **settings):
    """Return the texts that were computed."""
    source, task = Input("in", [Record(at, {"text": text}, text) for at, text in enumerate(texts, 1)]), Upper(limit)
    try:
        Job(source, output).run(task, settings, print)
    except KeyboardInterrupt:
        assert not output.exists()
    return task.done


def test_a_kill_at_any_byte_loses_only_the_unfinished_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    output, partial = tmp_path / "out.csv", tmp_path / "out.csv.partial"
    ends = []
    for _ in TEXTS:
        run(output, limit=1)
        ends.append(partial.stat().st_size)
    whole = partial.read_bytes()
    for size in range(len(whole) + 1):
        partial.write_bytes(whole[:size])
        assert run(output) == TEXTS[::-1][sum(end <= size for end in ends) :]
        assert (
            output.read_bytes()
            == 'text,upper,error\r\none,ONE,\r\n"two\nlines","TWO\nLINES",\r\né,É,\r\nfour,FOUR,\r\n'.encode()
        )
        assert list(tmp_path.iterdir()) == [output]
        if size < len(whole):
            output.unlink()

    partial.write_bytes(whole)  # A kill after the output was renamed, and another while it was being staged.
    (tmp_path / ".out.csv.fused-inference" / "output").mkdir(parents=True)
    assert run(output) == [] and list(tmp_path.iterdir()) == [output]
    output.unlink()
    partial.write_bytes(whole.replace(b"ONE", b"0NE"))
    assert run(output) == ["one"]


def test_only_changed_rows_are_computed_again(tmp_path):
    run(tmp_path / "out.jsonl", limit=4)
    assert run(tmp_path / "out.jsonl", ["one", "2", "é"]) == ["2"]
    run(tmp_path / "fresh.jsonl", ["one", "2", "é"])
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["out.csv", "out.csv.partial"])
@pytest.mark.parametrize("begun", [False, True])
def test_a_users_file_is_kept(name, begun, tmp_path):
    run(tmp_path / "out.csv", limit=int(begun))
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=r"never overwritten|in the way"):
        run(tmp_path / "out.csv")
    assert (tmp_path / name).read_text() == "mine"


def test_a_second_process_is_refused(tmp_path):
    run(tmp_path / "out.csv", limit=1)
    with (tmp_path / "out.csv.partial").open() as file, pytest.raises(ValueError, match="Another process"):
        fcntl.flock(file, fcntl.LOCK_EX)
        run(tmp_path / "out.csv")


def test_sampling_resumes_to_the_same_file_and_only_with_the_same_model_and_options(cli, chat, tmp_path, monkeypatch):
    model = shutil.copytree(chat, tmp_path / "model")
    (tmp_path / "in.txt").write_text("Hi\nWhy?\n" * 10)
    add, added = journal.Journal.add, []

    def generate(output, seed=1):
        options = "--temperature", 3, "--seed", seed, "--max-new-tokens", 6
        return cli(
            "generate", "--model", model, "--input", tmp_path / "in.txt", "--output", tmp_path / output, *options
        )

    def add_and_interrupt(self, entry):
        add(self, entry)
        added.append(entry.row)
        if len(added) == 7:
            raise KeyboardInterrupt

    assert generate("whole.jsonl").status == 0
    monkeypatch.setattr(journal.Journal, "add", add_and_interrupt)
    assert generate("out.jsonl").status == 130
    assert "a different --seed." in generate("out.jsonl", seed=2).error()
    (weights := model / "model.safetensors").touch()
    assert "a different model." in generate("out.jsonl").error()
    shutil.copystat(chat / weights.name, weights)
    assert generate("out.jsonl").status == 0 and sorted(added) == list(range(20))
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert lines == (tmp_path / "whole.jsonl").read_text().splitlines() and len(set(lines)) > 10
