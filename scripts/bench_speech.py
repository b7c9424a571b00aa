"""Compares a CTC model with stock transformers and ONNX Runtime, in speed and in word error rate.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722 pocketsphinx-testdata
pip install ".[media]" onnxruntime onnx onnx-ir
python scripts/bench_speech.py speed|errors [ENGINE...]
python scripts/bench_speech.py speed|errors stock int8 --model nvidia/parakeet-ctc-0.6b
"""

import argparse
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

from inference import from_pretrained
from inference.hf.transcription.sound import read

WAV2VEC2, RATE = "facebook/wav2vec2-base-960h", 16000
ONNX = ("fp32", "dynamic", "dynamic-all", "blockwise", "static-conv", "static-all")
ENGINES = ("stock", "fp32", "bf16", "int8", "int4", *(f"onnx-{variant}" for variant in ONNX))
Engine = Callable[[np.ndarray], np.ndarray]
"""Maps one row of the model's input to the logits."""
Recording = tuple[np.ndarray, list[str]]


def words(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


def audiobook(root: Path) -> Iterator[Recording]:
    """Yield PocketSphinx's five sentences from LibriVox."""
    folder = root / "usr/share/pocketsphinx/test/data/librivox"
    for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", (folder / "transcription").read_text()):
        yield read(folder / f"{name}.wav", RATE), words(text)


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
            yield samples.astype(np.float32) / 32768, words(text)


def _call(model: Any, audio: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(audio))[0].float().numpy()


def load(name: str, folder: Path, clips: list[np.ndarray], engine: str) -> Engine:
    if not engine.startswith("onnx-"):
        is_stock = engine == "stock"
        model = (
            transformers.AutoModelForCTC.from_pretrained(name, dtype="float32")
            if is_stock
            else from_pretrained(name, dtype=engine, allow_linear=False)
        )
        return partial(_call, model)
    import onnxruntime
    from peers import wav2vec2_onnx

    if not all((folder / f"{variant}.onnx").exists() for variant in ONNX):
        folder.mkdir(parents=True, exist_ok=True)
        wav2vec2_onnx.export(name, folder, clips)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / f"{engine.removeprefix('onnx-')}.onnx", options)
    return lambda x: session.run(["logits"], {"input_values": x})[0]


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


def word_errors(engine: Engine, tokenizer: Any, recordings: list[Recording]) -> int:
    heard = (words(tokenizer.decode(engine(audio)[0].argmax(-1).tolist())) for audio, _ in recordings)
    return sum(map(Levenshtein.distance, heard, (text for _, text in recordings)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "errors"])
    parser.add_argument("engines", nargs="*", default=ENGINES, help=", ".join(ENGINES))
    parser.add_argument("--model", default=WAV2VEC2)
    parser.add_argument("--root", type=Path, default=Path("/"), help="where the Debian packages were unpacked")
    parser.add_argument("--onnx", type=Path, default=Path("build/wav2vec2-onnx"), help="keeps the exported models")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.engines) - set(ENGINES):
        parser.error(f"there is no engine {min(unknown)}")
    if args.model != WAV2VEC2 and any(engine.startswith("onnx-") for engine in args.engines):
        parser.error(f"only {WAV2VEC2} is exported for ONNX Runtime: name the other engines")
    torch.set_grad_enabled(False)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(args.model)

    def prepare(samples: np.ndarray) -> np.ndarray:
        return extractor(samples, sampling_rate=RATE, return_tensors="pt")[extractor.model_input_names[0]].numpy()

    book = list(audiobook(args.root))
    open_engine = partial(load, args.model, args.onnx, [prepare(samples) for samples, _ in book])
    if args.measure == "speed":
        engines, speech = {name: open_engine(name) for name in args.engines}, np.concatenate([x for x, _ in book])
        return speed(engines, lambda seconds: prepare(np.resize(speech, seconds * RATE)), args.rounds)
    recordings, tokenizer = [*book, *prompts(args.root)], transformers.AutoTokenizer.from_pretrained(args.model)
    total, seconds = sum(len(text) for _, text in recordings), sum(len(x) for x, _ in recordings) / RATE
    print(f"{total} words in {len(recordings)} recordings, {seconds:.0f} s")
    inputs = [(prepare(samples), text) for samples, text in recordings]
    for name in args.engines:
        wrong = word_errors(open_engine(name), tokenizer, inputs)
        print(f"{name:<17} {wrong / total:6.2%} ({wrong})", flush=True)


if __name__ == "__main__":
    main()
