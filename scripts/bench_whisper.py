"""Times Whisper with word timestamps in int8, in turns with faster-whisper, from samples to words.

python scripts/bench_whisper.py short.wav long.wav --model openai/whisper-base

It needs faster-whisper and threadpoolctl.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from inference import from_pretrained
from inference.hf.transcription.sound import read

_RATE = 16000
_FALLBACK: dict[str, Any] = {"temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), "condition_on_prev_tokens": True}
_FALLBACK |= {"logprob_threshold": -1.0, "no_speech_threshold": 0.6, "compression_ratio_threshold": 1.35}
Transcriber = Callable[[np.ndarray, int], str]


def peer_model(name: str, folder: str) -> Any:
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"  # Its performance guide's advice for MKL.
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        os.environ["CT2_FORCE_CPU_ISA"] = "AVX512"  # It would otherwise stop at AVX2.
    import ctranslate2
    import faster_whisper
    import threadpoolctl

    threadpoolctl.threadpool_limits(1, "blas")  # numpy's idle threads would take time from CTranslate2's.
    ctranslate2.converters.TransformersConverter(name, copy_files=["tokenizer.json"]).convert(folder, force=True)
    return faster_whisper.WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=torch.get_num_threads())


def peer(name: str, folder: str, fallback: bool) -> Transcriber:
    model = peer_model(name, folder)
    # Its defaults are OpenAI's fallback. transformers' are one temperature, no thresholds and no earlier text.
    options: dict[str, Any] = {"temperature": 0, "condition_on_previous_text": False, "no_speech_threshold": None}
    options |= {"log_prob_threshold": None, "compression_ratio_threshold": None}
    options = {} if fallback else options

    def transcribe(sound: np.ndarray, beams: int) -> str:
        segments, _ = model.transcribe(sound, "en", beam_size=beams, word_timestamps=True, **options)
        return "".join(word.word for segment in segments for word in segment.words)

    return transcribe


def ours(name: str, fallback: bool) -> tuple[Transcriber, Transcriber]:
    """Return a transcriber that calls `generate`, and one that calls the pipeline."""
    model, processor = from_pretrained(name, dtype="int8").module, transformers.AutoProcessor.from_pretrained(name)
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipeline = transformers.pipeline("automatic-speech-recognition", model, **parts)

    recipe = {"language": "en"} | (_FALLBACK if fallback else {})

    def generate(sound: np.ndarray, beams: int) -> str:
        whole = {"truncation": False, "padding": "longest"} if len(sound) > 30 * _RATE else {}
        inputs = processor(sound, sampling_rate=_RATE, return_tensors="pt", return_attention_mask=True, **whole)
        options = {"return_timestamps": True, "return_token_timestamps": True}
        output = model.generate(**inputs, num_beams=beams, **recipe, **options)
        return processor.decode(output["sequences"][0], skip_special_tokens=True)

    def call_pipeline(sound: np.ndarray, beams: int) -> str:
        options = (
            recipe | {"num_beams": beams} | ({"max_new_tokens": 220} if fallback else {})
        )  # Its 256 leave no room.
        return pipeline(sound, return_timestamps="word", generate_kwargs=options)["text"]

    return generate, call_pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", nargs="+", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 5])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--fallback", action="store_true", help="with OpenAI's thresholds, and earlier text as a prompt"
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        engines = [peer(arguments.model, folder, arguments.fallback), *ours(arguments.model, arguments.fallback)]
    print("| Audio | Beams | faster-whisper | `generate` | Pipeline | Words |\n| --- |" + " --: |" * 5)
    for sound in (read(path, _RATE) for path in arguments.audio):
        for beams in arguments.beams:
            best, words = [float("inf")] * len(engines), [0] * len(engines)
            for _ in range(arguments.rounds):
                for index, transcribe in enumerate(engines):
                    time.sleep(0.2)  # The other engine's threads spin for a while.
                    start = time.perf_counter()
                    words[index] = len(transcribe(sound, beams).split())
                    best[index] = min(best[index], time.perf_counter() - start)
            cells = [f"{len(sound) / _RATE:.0f} s", str(beams), f"{1000 * best[0]:.0f} ms"]
            cells += [f"{1000 * seconds:.0f} ms, {best[0] / seconds:.2f}x" for seconds in best[1:]]
            print(f"| {' | '.join(cells)} | {' / '.join(map(str, words))} |", flush=True)


if __name__ == "__main__":
    main()
