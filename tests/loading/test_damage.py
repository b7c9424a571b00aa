"""A damaged, foreign or newer folder is refused by name, and harmless edits are not."""

import json
import random
import shutil

import pytest
import transformers
from safetensors.torch import load_file

from inference import from_pretrained, init_inference
from inference.hf.conversion.tolerance import SelfCheckError
from inference.hf.loading import open_pretrained
from inference.hf.loading.location import Location
from inference.hf.loading.manifest import Manifest, fields_hash
from inference.runtime.backend import Backend
from inference.weights import file

from .. import tiny
from ..families.variants import longrope, rope
from .compare import assert_identical
from .test_versions import ROOT, logits_of


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    init_inference(tiny.model("llama"), dtype="int8", calibrate=False).save_packed(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my [model]")


def in_json(name, change):
    def damage(folder):
        fields = json.loads((folder / name).read_text())
        fields.update(change) if isinstance(change, dict) else change(fields)
        (folder / name).write_text(json.dumps(fields))

    return damage


def rehashed(change):
    """Edit the manifest and give it a hash to match, as a faulty writer would."""

    def edit(fields):
        del fields["hash"]
        fields.update(change) if isinstance(change, dict) else change(fields)
        fields["hash"] = fields_hash(fields)

    return in_json("packed.json", edit)


def in_both_configs(change):
    """Edit the config and the manifest's copy of it. Versions 1 to 4 have no copy, and rely on the same checks."""

    def damage(folder):
        in_json("config.json", change)(folder)
        rehashed({"config": (folder / "config.json").read_text()})(folder)

    return damage


def in_matrix(**fields):
    return rehashed(lambda manifest: manifest["matrices"]["layers.1.mlp.up"].update(fields))


def in_tensors(change):
    """Edit the tensors and update their checksums to match, as a faulty writer would."""

    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "packed.safetensors").items()}
        change(tensors)
        rehashed({"checksums": file.write(folder / "packed.safetensors", tensors)})(folder)

    return damage


def in_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def without(name):
    return lambda folder: (folder / name).unlink()


def halved(name):
    return in_tensors(lambda tensors: tensors.update({name: tensors[name][: len(tensors[name]) // 2]}))


def flip_a_bit(data):
    return data[:50_000] + bytes([data[50_000] ^ 4]) + data[50_001:]


def flip_a_bit_in_two_words(data):
    """One bit is set and the other cleared, so the sum of the page's words stays the same."""
    data, first = bytearray(data), 12 * 4096
    second = next(offset for offset in range(first, first + 4096, 8) if (data[offset] ^ data[first]) & 4)
    data[first] ^= 4
    data[second] ^= 4
    return data


def swap_two_sectors(data, start=12 * 4096):
    return data[:start] + data[start + 512 : start + 1024] + data[start : start + 512] + data[start + 1024 :]


def nudge_an_angle(manifest):
    manifest["stacks"][""]["frequencies"][0]["angles"][1] *= 1.005


DAMAGE = {
    "truncated": (in_bytes("packed.safetensors", lambda data: data[:-1]), "packed.safetensors is truncated"),
    "emptied": (in_bytes("packed.safetensors", lambda data: b""), "packed.safetensors is truncated"),
    "a bit": (in_bytes("packed.safetensors", flip_a_bit), "does not match its checksum"),
    "header shape": (
        in_bytes("packed.safetensors", lambda data: data.replace(b"16, 32, 4]", b"32, 16, 4]", 1)),
        "the header of packed.safetensors does not match",
    ),
    "no tensors": (without("packed.safetensors"), "packed.safetensors is missing"),
    "no manifest": (without("packed.json"), "packed.json is missing"),
    "no config": (without("config.json"), "config.json is missing"),
    "no generation config": (without("generation_config.json"), "generation_config.json is missing"),
    "manifest cut": (in_bytes("packed.json", lambda data: data[:99]), "packed.json is not valid JSON"),
    "config cut": (in_bytes("config.json", lambda data: data[:99]), "config.json"),
    "no hash": (in_json("packed.json", lambda fields: fields.pop("hash")), "packed.json does not match its hash"),
    "older": (in_json("packed.json", {"version": 4}), "hash in packed.json"),
    "a RoPE angle": (in_json("packed.json", nudge_an_angle), "packed.json does not match its hash"),
    "a bit in two words": (in_bytes("packed.safetensors", flip_a_bit_in_two_words), "does not match its checksum"),
    "two sectors": (in_bytes("packed.safetensors", swap_two_sectors), "does not match its checksum"),
    "epsilon": (in_json("config.json", {"rms_norm_eps": 2e-6}), "rms_norm_eps was 1e-06, and is now 2e-06"),
    "added setting": (in_json("config.json", {"is_causal": False}), "is_causal was not set, and is now False"),
    "legacy key": (in_json("config.json", {"rope_scaling": {"type": "linear", "factor": 1.001}}), "rope_parameters"),
    "family": (in_json("config.json", {"model_type": "mistral"}), "model_type was 'llama'"),
    "foreign": (in_bytes("packed.json", lambda data: b"[1]"), "another program's"),
    "newer": (in_json("packed.json", {"version": 99, "novelty": 1}), "format version 99, .* upgrade"),
    "no version": (in_json("packed.json", lambda fields: fields.pop("version")), "format version None"),
    "field": (rehashed({"dtype": "int8"}), "dtype in packed.json"),
    "other weights": (rehashed({"weights": "bf16"}), "is not packed as"),
    "outputs": (in_matrix(outputs=4000), r"layers\.1\.mlp\.up\.\w+ is .* should be"),
    "outputs in the padding": (in_matrix(outputs=80), r"layers\.1\.mlp\.up of shape \[160, 48\]"),
    "inputs in the padding": (in_matrix(inputs=64), r"layers\.1\.mlp\.up of shape \[144, 64\]"),
    "gate": (in_matrix(gated=False, outputs=144), "is not packed as"),
    "format": (in_matrix(format="int3"), "unknown format 'int3'"),
    "short scales": (halved("head.scales"), r"head\.scales is .* should be"),
    "short norm": (halved("final_norm.weight"), r"final_norm\.weight of shape \[24\]"),
    "no norm": (in_tensors(lambda tensors: tensors.pop("final_norm.weight")), r"no final_norm\.weight"),
    "no sample": (in_tensors(lambda tensors: tensors.pop("self_check.hidden")), "self-check tensors"),
    "width": (in_both_configs({"hidden_size": 96}), "hidden_size=48, but its config gives 96"),
    "layers": (in_both_configs({"num_hidden_layers": 1}), "num_hidden_layers=2"),
    "vocabulary": (in_both_configs({"vocab_size": 128}), r"embedding of shape \[101, 48\]"),
    "biases": (in_both_configs({"mlp_bias": True}), r"no layers\.0\.mlp\.down\.bias"),
    "tied": (in_both_configs({"tie_word_embeddings": True}), "tie_word_embeddings"),
    "rope": (in_both_configs(rope("linear", factor=2.0, rope_theta=10000.0)), "RoPE frequencies"),
    "both kinds": (lambda folder: tiny.model("llama").save_pretrained(folder), "also holds an ordinary checkpoint"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_refused_before_a_kernel_runs(name, folder, monkeypatch):
    damage, cause = DAMAGE[name]
    damage(folder)
    monkeypatch.setattr(Backend, "run", lambda *args: pytest.fail("A kernel ran"))
    with pytest.raises(ValueError, match=rf"Cannot open the packed folder .*my \[model\]: .*{cause}"):
        from_pretrained(folder)


def leaves(fields):
    """Yield each number, string and boolean in a JSON document, as its container and its key."""
    for key, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
        if isinstance(value, dict | list):
            yield from leaves(value)
        elif value is not None:
            yield fields, key


def nudge(container, key):
    value = container[key]
    if isinstance(value, bool):
        container[key] = not value
    elif isinstance(value, float):
        container[key] = value * 1.0001 or 1e-9
    else:
        container[key] += "x" if isinstance(value, str) else 1


def random_edit(rng):
    """Return the name of a file and a small change to it."""

    def weights(data):
        start = rng.randrange(rng.choice([8192, len(data) - 1024]))  # Half of the edits are in or near the header.
        if rng.random() < 0.3 and (swapped := swap_two_sectors(data, start)) != data:
            return swapped
        return data[:start] + bytes([data[start] ^ 1 << rng.randrange(8)]) + data[start + 1 :]

    def manifest(fields):
        nudge(*rng.choice(list(leaves(fields))))

    def config(fields):
        free = ("transformers_version", "use_cache", "max_position_embeddings", 0)  # 0 is the name in `architectures`.
        nudge(*rng.choice([(container, key) for container, key in leaves(fields) if key not in free]))

    name = rng.choice(["packed.safetensors", "packed.json", "config.json"])
    if name == "packed.safetensors":
        return name, in_bytes(name, weights)
    return name, in_json(name, manifest if name == "packed.json" else config)


def test_none_of_200_seeded_edits_opens(original, folder):
    for seed in range(200):
        name, damage = random_edit(random.Random(seed))
        damage(folder)
        with pytest.raises(ValueError, match="Cannot open the packed folder"):
            from_pretrained(folder, self_check=False)
        shutil.copyfile(original / name, folder / name)
    assert_identical(from_pretrained(folder), from_pretrained(original))


def test_an_old_folder_with_a_flipped_bit_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "v4" / "llama-int8", tmp_path / "old")
    in_bytes("packed.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]))(folder)
    with pytest.raises(ValueError, match="does not match its checksum"):
        from_pretrained(folder)


def test_harmless_edits_open(original, folder):
    in_json("config.json", {"max_position_embeddings": 99, "note": "mine", "id2label": {"0": "a", "1": "b"}})(folder)
    in_json("generation_config.json", {"max_new_tokens": 2})(folder)
    engine = from_pretrained(folder)
    assert (engine.config.note, engine.config.id2label[1], engine.generation_config.max_new_tokens) == ("mine", "b", 2)
    assert_identical(engine, from_pretrained(original))


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("name", ["llama-int8", "composite-bf16", "linear-int8"])
def test_json_files_that_another_tool_saved_again_open(name, tmp_path):
    folder = shutil.copytree(ROOT / "v5" / name, tmp_path / name)
    for path in folder.glob("*.json"):
        fields = json.loads(
            path.read_text(),
            object_pairs_hook=lambda pairs: dict(reversed(pairs)),
            parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text),
        )
        path.write_text(json.dumps(fields, indent=4) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert logits_of(from_pretrained(folder)).equal(logits_of(from_pretrained(ROOT / "v5" / name)))


def test_a_later_transformers_may_add_defaults_and_save_the_config_again(original, folder, monkeypatch):
    expected, post_init = from_pretrained(original), transformers.LlamaConfig.__post_init__

    def with_a_new_default(config, **fields):
        post_init(config, **{"new_setting": 1.0} | fields)

    monkeypatch.setattr(transformers.LlamaConfig, "__post_init__", with_a_new_default)
    assert_identical(from_pretrained(folder), expected)
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "new_setting" in (folder / "config.json").read_text()
    assert_identical(from_pretrained(folder), expected)
    in_json("config.json", {"new_setting": 2.0})(folder)
    with pytest.raises(ValueError, match=r"new_setting was 1\.0"):
        from_pretrained(folder)


def test_the_hash_does_not_depend_on_the_schemas_defaults(original):
    class Extended(Manifest):
        new_field: int = 3

    assert Extended.read(original / "packed.json").new_field == 3


def test_an_edit_inside_a_nested_config_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "v5" / "composite-bf16", tmp_path / "model")
    in_json("config.json", lambda fields: fields["vision_config"].update(layer_norm_eps=0.1))(folder)
    with pytest.raises(ValueError, match=r"vision_config\.layer_norm_eps was"):
        from_pretrained(folder)


def test_the_self_check_compares_with_the_saved_results(folder, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "attention")
    monkeypatch.setattr("inference.ops.plan.attention._attend", lambda *args: args[-1].copy_(args[3][:, :48]))
    with pytest.raises(SelfCheckError, match="differs from the results saved with it"):
        from_pretrained(folder)


def test_config_edits_that_change_no_size_are_caught(folder, tmp_path):
    in_both_configs({"is_causal": False})(folder)
    with pytest.raises(SelfCheckError, match=r"If config\.json was edited"):
        from_pretrained(folder)
    tiny.pair("phi3", **longrope(32, factor=4.0, attention_factor=1.1))[1].save_packed(tmp_path / "phi3")
    in_both_configs(longrope(6, factor=4.0, attention_factor=1.1))(tmp_path / "phi3")
    with pytest.raises(ValueError, match="other RoPE frequencies"):
        from_pretrained(tmp_path / "phi3")


def test_a_folder_that_is_saved_over_while_it_opens_says_so(folder):
    opened = open_pretrained(Location(str(folder)))
    tiny.pair("llama")[1].save_packed(folder)
    with pytest.raises(ValueError, match="saved over while it was being opened"):
        opened.stock_model()
