"""A damaged, foreign or newer folder is refused by name, and a save that fails leaves the old folder whole."""

import itertools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from inference import from_pretrained
from inference.hf.conversion.self_check import SelfCheckError
from inference.hf.loading import open_pretrained
from inference.hf.loading.location import Location
from inference.runtime.backend import Backend
from inference.weights import file

from .. import tiny
from ..families.variants import longrope, rope
from .compare import answers, assert_identical


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    tiny.pair("llama", dtype="int8")[1].save_packed(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my [model]")


def in_json(name, change):
    def spoil(folder):
        fields = json.loads((folder / name).read_text())
        fields.update(change) if isinstance(change, dict) else change(fields)
        (folder / name).write_text(json.dumps(fields))

    return spoil


def in_matrix(**fields):
    return in_json("packed.json", lambda manifest: manifest["matrices"]["layers.1.mlp.up"].update(fields))


def in_tensors(change):
    """With checksums to match, as from a faulty writer."""

    def spoil(folder):
        tensors = {name: each.clone() for name, each in load_file(folder / "packed.safetensors").items()}
        change(tensors)
        in_json("packed.json", {"checksums": file.write(folder / "packed.safetensors", tensors)})(folder)

    return spoil


def in_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def without(name):
    return lambda folder: (folder / name).unlink()


def halved(name):
    return in_tensors(lambda tensors: tensors.update({name: tensors[name][: len(tensors[name]) // 2]}))


def flip_a_bit(data):
    return data[:50_000] + bytes([data[50_000] ^ 4]) + data[50_001:]


DAMAGE = {
    "truncated": (in_bytes("packed.safetensors", lambda data: data[:-1]), "packed.safetensors is truncated"),
    "emptied": (in_bytes("packed.safetensors", lambda data: b""), "packed.safetensors is truncated"),
    "a bit": (in_bytes("packed.safetensors", flip_a_bit), "does not match its checksum"),
    "header shape": (
        in_bytes("packed.safetensors", lambda data: data.replace(b"16, 32, 4]", b"32, 16, 4]", 1)),
        "should be",
    ),
    "no tensors": (without("packed.safetensors"), "packed.safetensors is missing"),
    "no manifest": (without("packed.json"), "packed.json is missing"),
    "no config": (without("config.json"), "config.json is missing"),
    "no generation config": (without("generation_config.json"), "generation_config.json is missing"),
    "manifest cut": (in_bytes("packed.json", lambda data: data[:99]), "packed.json is not valid JSON"),
    "config cut": (in_bytes("config.json", lambda data: data[:99]), "config.json"),
    "config with a BOM": (in_bytes("config.json", lambda data: b"\xef\xbb\xbf" + data), "config.json.*BOM"),
    "foreign": (in_bytes("packed.json", lambda data: b"[1]"), "another program's"),
    "newer": (in_json("packed.json", {"version": 99, "novelty": 1}), "format version 99, .* upgrade"),
    "no version": (in_json("packed.json", lambda fields: fields.pop("version")), "format version None"),
    "field": (in_json("packed.json", {"dtype": "int8"}), "dtype in packed.json"),
    "other weights": (in_json("packed.json", {"weights": "bf16"}), "is not packed as"),
    "outputs": (in_matrix(outputs=4000), r"layers\.1\.mlp\.up\.\w+ is .* should be"),
    "outputs in the padding": (in_matrix(outputs=80), r"layers\.1\.mlp\.up of shape \[160, 48\]"),
    "inputs in the padding": (in_matrix(inputs=64), r"layers\.1\.mlp\.up of shape \[144, 64\]"),
    "gate": (in_matrix(gated=False, outputs=144), "is not packed as"),
    "format": (in_matrix(format="int3"), "unknown format 'int3'"),
    "short scales": (halved("head.scales"), r"head\.scales is .* should be"),
    "short norm": (halved("final_norm.weight"), r"final_norm\.weight of shape \[24\]"),
    "no norm": (in_tensors(lambda tensors: tensors.pop("final_norm.weight")), r"no final_norm\.weight"),
    "no sample": (in_tensors(lambda tensors: tensors.pop("self_check.hidden")), "self-check tensors"),
    "width": (in_json("config.json", {"hidden_size": 96}), "hidden_size=48, but its config gives 96"),
    "layers": (in_json("config.json", {"num_hidden_layers": 1}), "num_hidden_layers=2"),
    "vocabulary": (in_json("config.json", {"vocab_size": 128}), r"embedding of shape \[101, 48\]"),
    "biases": (in_json("config.json", {"mlp_bias": True}), r"no layers\.0\.mlp\.down\.bias"),
    "tied": (in_json("config.json", {"tie_word_embeddings": True}), "tie_word_embeddings"),
    "rope": (in_json("config.json", rope("linear", factor=2.0, rope_theta=10000.0)), "RoPE frequencies"),
    "both kinds": (lambda folder: tiny.model("llama").save_pretrained(folder), "also holds an ordinary checkpoint"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_refused_before_a_kernel_runs(name, folder, monkeypatch):
    spoil, cause = DAMAGE[name]
    spoil(folder)
    monkeypatch.setattr(Backend, "run", lambda *args: pytest.fail("A kernel ran"))
    with pytest.raises(ValueError, match=rf"Cannot open the packed folder .*my \[model\]: .*{cause}"):
        from_pretrained(folder)


def test_the_checksum_sees_any_bit_and_pages_that_change_places():
    values = torch.randint(256, (3 * 4096 + 5,), dtype=torch.uint8)
    variants = [values, torch.cat([values[4096:8192], values[:4096], values[8192:]])]
    for place in 0, 4095, 4096, 12287, 12292:
        variants.append(values.clone())
        variants[-1][place] ^= 128
    assert len(set(map(file.checksum, variants))) == len(variants)


def test_harmless_edits_open(original, folder):
    in_json("config.json", {"max_position_embeddings": 99, "note": "mine"})(folder)
    in_json("generation_config.json", {"max_new_tokens": 2})(folder)
    for name in "packed.json", "generation_config.json":
        in_bytes(name, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n\r\n")(folder)
    engine = from_pretrained(folder)
    assert (engine.config.note, engine.generation_config.max_new_tokens) == ("mine", 2)
    assert_identical(engine, from_pretrained(original))


def test_the_self_check_compares_with_the_saved_results(folder, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "attention")
    monkeypatch.setattr("inference.ops.plan.attention._attend", lambda *args: args[-1].copy_(args[3][:, :48]))
    with pytest.raises(SelfCheckError, match="differs from the results saved with it"):
        from_pretrained(folder)


def test_edits_that_change_no_size(folder, tmp_path):
    in_json("config.json", {"is_causal": False})(folder)
    with pytest.raises(SelfCheckError, match=r"If config\.json was edited"):
        from_pretrained(folder)
    tiny.pair("phi3", **longrope(32, factor=4.0, attention_factor=1.1))[1].save_packed(tmp_path / "phi3")
    in_json("config.json", longrope(6, factor=4.0, attention_factor=1.1))(tmp_path / "phi3")
    with pytest.raises(ValueError, match="other RoPE frequencies"):
        from_pretrained(tmp_path / "phi3")


def test_a_folder_that_is_saved_over_while_it_opens_says_so(folder):
    opened = open_pretrained(Location(str(folder)))
    tiny.pair("llama")[1].save_packed(folder)
    with pytest.raises(ValueError, match="saved over while it was being opened"):
        opened.stock_model()


def save_and_die(engine, folder, survived):
    """In a child that is ended, with no clean-up, at its first change to the files after `survived` of them."""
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


def test_a_checkpoint_or_a_file_is_not_overwritten(tmp_path):
    stock, engine = tiny.pair("gpt2")
    stock.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="ordinary checkpoint"):
        engine.save_packed(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        engine.save_packed(tmp_path / "config.json")
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "config.json").write_text('{"port": 80}')
    with pytest.raises(FileExistsError, match="not a model's"):
        engine.save_packed(tmp_path / "app")
