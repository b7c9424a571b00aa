"""`accuracy`, `bench` and `pack` on encoder-decoders and vision models, and on users' sound and image files."""

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

from inference.evaluate import tasks

from ..tasks import models
from . import saved


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a folder with one subfolder for each model, two sound files and two images."""
    root, generator = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    square = {"height": 12, "width": 12}
    images = transformers.ViTImageProcessorPil(size=square)
    processors = {"vit": images, "dinov2": images}
    processors["whisper"] = transformers.WhisperFeatureExtractor(8, 1400, hop_length=10, chunk_length=1, n_fft=40)
    processors["clip"] = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=square)
    for name in "flan-t5", "t5-encoder", "bart", "whisper", "vit", "dinov2", "clip":
        models.model(name).save_pretrained(root / name)
        if name not in ("vit", "dinov2"):
            saved.tokenizer().save_pretrained(root / name)
        if name in processors:
            processors[name].save_pretrained(root / name)
    soundfile.write(root / "stereo.WAV", generator.uniform(-1, 1, (20000, 2)), 8000)
    soundfile.write(root / "short.flac", generator.uniform(-1, 1, 700), 1400)
    Image.fromarray(generator.integers(256, size=(30, 20, 4), dtype=np.uint8)).save(root / "clear.png")
    Image.fromarray(generator.integers(256, size=(20, 30), dtype=np.uint8)).save(root / "grey.JPG")
    return root


@pytest.fixture
def run(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda line: cli(*line.split())


SOUNDS, IMAGES = "--audio stereo.WAV short.flac", "--images clear.png grey.JPG"


@pytest.mark.parametrize(
    ("model", "options", "sample", "exact"),
    [
        ("flan-t5", "--samples 2", "2 passages", {"same_outputs": 1, "greedy_match": 1, "kl": 0}),
        ("bart", "--samples 2", "2 passages", {"same_outputs": 1}),
        ("t5-encoder", "--samples 2", "2 passages", {"cosine": 1}),
        ("whisper", SOUNDS, "4 windows", {"wer": 0, "kl": 0}),
        ("vit", IMAGES, "2 images", {"cosine": 1, "label_agreement": 1}),
        ("dinov2", IMAGES, "2 images", {"cosine": 1}),
        ("clip", IMAGES, "2 images and 2 passages", {"cosine": 1}),
    ],
)
def test_accuracy_is_exact_in_fp32_and_sees_the_error_of_int4(model, options, sample, exact, run):
    report = run(f"accuracy --model {model} {options} --dtype fp32 int4 --backends native --json").json()
    _, fp32, int4 = report["results"]
    assert (report["sample"], fp32["verdict"]) == (sample, "pass")
    assert {name: fp32[name] for name in exact} == pytest.approx(exact, abs=1e-7)
    assert int4["kl"] > 1e-4 if "kl" in int4 else int4["cosine"] < 0.9999


def test_the_word_error_rate_counts_words_and_can_fail():
    class Spelling:
        def decode(self, tokens, skip_special_tokens):
            return "".join(map(chr, tokens))

    agreement = tasks.TranscriptAgreement([], 1, Spelling(), max_wer=0.4)
    ours, theirs = (
        [list(map(ord, text)) for text in pair] for pair in (["Its a cat, sir", ""], ["it's the Cat.", "so"])
    )
    scores = agreement._compare(ours, theirs) | {"kl": 0}
    assert scores["wer"] == 3 / 4 and "word error rate is 0.75" in agreement.failure(scores, 1)


@pytest.mark.parametrize(
    ("model", "options", "workloads"),
    [
        ("flan-t5", "--length 20", ["greedy, 20 + 4", "4 beams, 20 + 4"]),
        ("whisper", SOUNDS, ["greedy, a window + 4", "5 beams, a window + 4"]),
        ("clip", "", ["encode 1 x 12 x 12", "encode 8 x 12 x 12"]),
    ],
)
def test_bench_runs_each_tasks_workloads_on_a_packed_folder(model, options, workloads, run, tmp_path):
    assert run(f"pack --model {model} --dtype int8 --out {tmp_path}").status == 0
    rows = run(f"bench --model {tmp_path} {options} --new-tokens 4 --repeats 1 --json").json()["workloads"]
    assert [row["workload"] for row in rows] == workloads
    assert all(row["speedup"] > 0 and row["share_of_limit"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("accuracy --model whisper", "give it files with --audio"),
        ("accuracy --model vit", "give it files with --images"),
        (f"accuracy --model bart {IMAGES}", "--images needs a vision model"),
        (f"bench --model vit {SOUNDS}", "--audio needs a speech model"),
        (f"accuracy --model vit {IMAGES} --layers", "--layers needs a decoder or a text encoder"),
        ("accuracy --model bart --max-wer 0.1", "--max-wer does not apply"),
        (f"accuracy --model vit {IMAGES} --max-kl 0", "--max-kl does not apply"),
        ("accuracy --model whisper --audio clear.png", "clear.png is not WAV"),
        ("accuracy --model whisper --audio none.wav", "none.wav: No such file"),
        ("accuracy --model vit --images short.flac", "short.flac cannot be read as an image"),
        ("bench --model bart --length 200", "200 positions"),
        ("generate --model bart", "causal language models and text encoders"),
    ],
)
def test_mistakes_are_named(line, cause, run):
    assert cause in run(line).error()
