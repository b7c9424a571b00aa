"""Compares wav2vec2-base with stock transformers and ONNX Runtime, in speed and in word error rate.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722 pocketsphinx-testdata
pip install ".[media]" onnxruntime onnx onnx-ir av
python scripts/bench_speech.py speed|errors [ENGINE...]
python scripts/bench_speech.py parakeet  # Eight layers of the 0.6B encoder's shape, with random weights.
"""

import argparse
import copy
import gzip
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from rapidfuzz.distance import Levenshtein

from inference import from_pretrained, init_inference
from inference.evaluate import media

NAME, RATE = "facebook/wav2vec2-base-960h", 16000
ONNX = ("fp32", "dynamic", "dynamic-all", "blockwise", "static-conv", "static-all")
ENGINES = ("stock", "fp32", "bf16", "int8", "int4", *(f"onnx-{variant}" for variant in ONNX))
Engine = Callable[[np.ndarray], np.ndarray]
"""Maps `[1, samples]` to the logits."""
Recording = tuple[np.ndarray, list[str]]


def words(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


def normalized(samples: np.ndarray) -> np.ndarray:
    return ((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)).astype(np.float32)[None]


def audiobook(root: Path) -> Iterator[Recording]:
    """Yield PocketSphinx's five sentences from LibriVox."""
    folder = root / "usr/share/pocketsphinx/test/data/librivox"
    for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", (folder / "transcription").read_text()):
        yield normalized(media.sound(folder / f"{name}.wav", RATE)), words(text)


def prompts(root: Path) -> Iterator[Recording]:
    """Yield Asterisk's recorded prompts of three words or more, whose transcripts have no digits or remarks."""
    import av

    with gzip.open(root / "usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "rt") as file:
        lines = re.findall(r"^([\w/-]+): ([A-Za-z ,.'?!-]+)$", file.read(), re.MULTILINE)
    for name, text in lines:
        path = root / f"usr/share/asterisk/sounds/en_US_f_Allison/{name}.g722"
        if len(words(text)) >= 3 and path.exists():
            with av.open(str(path), format="g722") as container:
                samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
            yield normalized(samples / 32768), words(text)


def _call(model: Any, audio: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(audio))[0].float().numpy()


def load(engine: str, folder: Path, clips: list[np.ndarray]) -> Engine:
    if not engine.startswith("onnx-"):
        is_stock = engine == "stock"
        model = transformers.AutoModelForCTC.from_pretrained(NAME) if is_stock else from_pretrained(NAME, dtype=engine)
        return partial(_call, model)
    import onnxruntime
    from peers import wav2vec2_onnx

    if not all((folder / f"{variant}.onnx").exists() for variant in ONNX):
        folder.mkdir(parents=True, exist_ok=True)
        wav2vec2_onnx.export(NAME, folder, clips)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / f"{engine.removeprefix('onnx-')}.onnx", options)
    return lambda x: session.run(["logits"], {"input_values": x})[0]


def random_parakeet() -> dict[str, Engine]:
    stock = transformers.ParakeetEncoder(transformers.ParakeetEncoderConfig(num_hidden_layers=8)).eval()
    models = {dtype: init_inference(copy.deepcopy(stock), dtype=dtype) for dtype in ("fp32", "int8")}
    return {name: partial(_call, model) for name, model in ({"stock": stock} | models).items()}


def speed(engines: dict[str, Engine], inputs: Callable[[int], np.ndarray], rounds: int) -> None:
    """Print the median time of each engine, on the `inputs` for so many seconds. They take turns, after a pause in
    which the last one's threads stop."""
    for seconds, calls in (2, 7), (30, 1):
        audio = inputs(seconds)
        times: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(1 + rounds):
            for name, engine in engines.items():
                time.sleep(0.2)
                for _ in range(calls):
                    start = time.perf_counter()
                    engine(audio)
                    times[name].append(time.perf_counter() - start)
        for name, samples in times.items():
            print(f"{seconds:>2} s  {name:<17} {statistics.median(samples[calls:]) * 1e3:7.1f} ms")


def errors(name: str, engine: Engine, recordings: list[Recording]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    heard = (words(tokenizer.decode(engine(audio)[0].argmax(-1))) for audio, _ in recordings)
    wrong = sum(map(Levenshtein.distance, heard, (text for _, text in recordings)))
    total, seconds = sum(len(text) for _, text in recordings), sum(audio.size for audio, _ in recordings) / RATE
    print(f"{name:<17} {wrong / total:6.2%}: {wrong} of {total} words, {len(recordings)} recordings, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "errors", "parakeet"])
    parser.add_argument("engines", nargs="*", default=ENGINES, help=", ".join(ENGINES))
    parser.add_argument("--root", type=Path, default=Path("/"), help="where the Debian packages were unpacked")
    parser.add_argument("--onnx", type=Path, default=Path("build/wav2vec2-onnx"), help="keeps the exported models")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.engines) - set(ENGINES):
        parser.error(f"there is no engine {min(unknown)}")
    torch.set_grad_enabled(False)
    if args.measure == "parakeet":
        return speed(random_parakeet(), lambda seconds: torch.randn(1, 100 * seconds, 80).numpy(), args.rounds)
    book = list(audiobook(args.root))
    clips = [audio for audio, _ in book]
    if args.measure == "speed":
        engines, speech = {name: load(name, args.onnx, clips) for name in args.engines}, np.concatenate(clips, 1)
        return speed(engines, lambda seconds: normalized(np.resize(speech, seconds * RATE)), args.rounds)
    recordings = [*book, *prompts(args.root)]
    for name in args.engines:
        errors(name, load(name, args.onnx, clips), recordings)


if __name__ == "__main__":
    main()
