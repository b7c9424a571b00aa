"""A save replaces only what an earlier save wrote, waits for other writers, and is atomic."""

import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inference import from_pretrained
from inference.hf.loading import atomic
from inference.hf.loading.save import save_packed
from inference.weights import file

from .. import tiny
from .compare import answers, assert_identical
from .test_versions import ROOT


@pytest.fixture(scope="module")
def engine():
    return tiny.pair("llama", dtype="int8")[1]


@pytest.fixture(scope="module")
def original(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    engine.save_packed(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my [model]")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {name: (folder / name).read_text("latin-1") for name in atomic.list_files(folder)}


def save_with(engine, folder, files):
    save_packed(engine.module, folder, lambda stage: write(stage, files))


@pytest.mark.parametrize(
    "files",
    [
        {"model.onnx": "graph", "config.json": '{"model_type": "llama"}'},
        {"config.json": '{"port": 80}'},
        {"packed.json": '{"format": "theirs"}'},
        {"packed.json": "[]", "config.json": "{}"},
        {"packed.safetensors": "theirs"},
        {"generation_config.json": "{}"},
        {"config.json/notes.txt": "mine"},
        {"tokenizer.json": "mine"},
        {"2_Dense/model.safetensors": "mine"},
        {"2_Dense": "mine"},
        {atomic.WORK_FOLDER: "mine"},
    ],
    ids=" ".join,
)
def test_files_that_would_be_overwritten_are_refused(files, engine, tmp_path):
    write(tmp_path, files)
    with pytest.raises(FileExistsError, match=r"would overwrite it|is in the way"):
        save_with(engine, tmp_path, {"tokenizer.json": "ours", "2_Dense/model.safetensors": "ours"})
    assert contents(tmp_path) == files


def test_a_checkpoint_or_a_file_is_not_overwritten(engine, tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="ordinary checkpoint"):
        engine.save_packed(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        engine.save_packed(tmp_path / "config.json")


def test_other_files_are_kept_whatever_their_names(engine, tmp_path):
    beside = [".model.saving/a", ".model.saving.lock", f".model{atomic.WORK_FOLDER}/a"]
    inside = ["notes.txt", ".saved/notes.txt", ".saved/config.json", ".saving/a", ".saving.lock"]
    user_files = {name: name for name in beside}
    write(tmp_path, user_files)
    engine.save_packed(tmp_path / "model")
    user_files |= {f"model/{name}": name for name in (*inside, f"{atomic.WORK_FOLDER}/notes.txt")}
    write(tmp_path, user_files)
    engine.save_packed(tmp_path / "model")
    assert user_files.items() <= contents(tmp_path).items()
    assert_identical(from_pretrained(tmp_path / "model"), engine)


def test_a_file_that_the_user_added_to_a_packed_folder_stays_theirs(engine, folder):
    write(folder, {"tokenizer.json": "mine"})
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"tokenizer\.json is not part of a packed model"):
        save_with(engine, folder, {"tokenizer.json": "ours"})
    save_with(engine, folder, {"tokenizer.json": "mine"})
    save_with(engine, folder, {})
    assert contents(folder) == before


def test_the_previous_models_files_go_with_it(engine, tmp_path):
    save_with(engine, tmp_path, {"chat_template.jinja": "a", "1_Pooling/config.json": "b", "2_Dense/config.json": "c"})
    write(tmp_path, {"2_Dense/notes.txt": "mine"})
    engine.save_packed(tmp_path)
    assert (tmp_path / "chat_template.jinja").exists()
    tiny.pair("bert")[1].save_packed(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["2_Dense", "config.json", "packed.json", "packed.safetensors"]
    assert contents(tmp_path / "2_Dense") == {"notes.txt": "mine"}
    write(tmp_path, {"generation_config.json": "mine"})
    with pytest.raises(FileExistsError, match=r"generation_config\.json"):
        engine.save_packed(tmp_path)


@pytest.mark.parametrize("name", ["generation_config.json", "config.json", "tokenizer.json", "chat_template.jinja"])
def test_an_edited_file_is_backed_up(name, engine, tmp_path):
    save_with(engine, tmp_path, {"tokenizer.json": "old", "chat_template.jinja": "old"})
    write(tmp_path, {name: "edited", f"{name}.bak": "mine"})
    with pytest.warns(UserWarning, match=f"kept as {name}.bak1"):
        save_with(engine, tmp_path, {"tokenizer.json": "new"})
    save_with(engine, tmp_path, {"tokenizer.json": "newer"})
    found = contents(tmp_path)
    assert (found[f"{name}.bak"], found[f"{name}.bak1"], found["tokenizer.json"]) == ("mine", "edited", "newer")
    assert "chat_template.jinja" not in found and sum(".bak" in path for path in found) == 2
    assert_identical(from_pretrained(tmp_path), engine)


@pytest.mark.filterwarnings("ignore:.*may have been edited")
def test_an_old_or_damaged_folder_can_be_packed_again(engine, folder, tmp_path):
    (folder / "packed.json").write_bytes((folder / "packed.json").read_bytes()[:99])
    for destination in folder, shutil.copytree(ROOT / "v1" / "llama-int8", tmp_path / "old"):
        engine.save_packed(destination)
        assert_identical(from_pretrained(destination), engine)


def test_writers_to_a_new_folder_go_one_after_the_other(tmp_path):
    """Each thread opens the lock file itself, so the system treats it as it would another process."""
    alone, folder = threading.Lock(), tmp_path / "new"

    def save_five_times(writer):
        for index in range(5):
            with atomic.staged(folder) as stage:
                assert alone.acquire(blocking=False)
                write(stage.path, {f"{writer}-{index}": "", "last": ""})
                time.sleep(0.002)
                alone.release()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save_five_times, range(6)))
    assert os.listdir(tmp_path) == ["new"] and len(os.listdir(folder)) == 31


def save_and_die(engine, folder, survived):
    """Save in a child that exits, with no clean-up, after `survived` changes to the files. Return its exit status."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    count = itertools.count()

    def fatal(function):
        return lambda *args, **kwargs: os._exit(9) if next(count) == survived else function(*args, **kwargs)

    try:
        os.rename, os.replace, os.rmdir, file.write = map(fatal, (os.rename, os.replace, os.rmdir, file.write))
        engine.save_packed(folder)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("exists", [True, False], ids=["over a folder", "a new folder"])
def test_a_killed_save_leaves_the_old_model_or_the_new(exists, original, tmp_path):
    old, new, found = from_pretrained(original), tiny.pair("gpt2")[1], []
    for survived in itertools.count():
        folder = tmp_path / str(survived) / "model"
        if exists:
            (shutil.copytree(original, folder) / "notes.txt").write_text("mine")
        status = save_and_die(new, folder, survived)
        assert status in (0, 9)
        engine = from_pretrained(folder) if folder.exists() else None
        found.append(engine and engine.config.model_type)
        if engine:
            assert_identical(engine, new if found[-1] == "gpt2" else old)
        old.save_packed(folder)  # The next save clears up.
        assert [path.name for path in folder.parent.iterdir()] == ["model"]
        assert {path.name for path in folder.iterdir()} == {*os.listdir(original), *["notes.txt"] * exists}
        if status == 0:
            break
    assert [kind for kind, _ in itertools.groupby(found)] == ["llama" if exists else None, "gpt2"]


def test_a_full_disk_leaves_the_old_folder(original, folder, monkeypatch):
    def full(path, tensors):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(file, "write", full)
    with pytest.raises(OSError, match="No space"):
        tiny.pair("gpt2")[1].save_packed(folder)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(original))
    torch.testing.assert_close(answers(from_pretrained(folder)), answers(from_pretrained(original)), rtol=0, atol=0)
