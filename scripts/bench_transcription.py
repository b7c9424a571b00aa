"""Times /v1/audio/transcriptions in int8, in turns with faster-whisper in this process, from a file to its text.

python scripts/bench_transcription.py short.wav long.wav --model openai/whisper-base

It needs openai, faster-whisper and threadpoolctl. All decode greedily, with OpenAI's fallback and no earlier text.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import openai
from bench_whisper import peer_model

from inference.hf.transcription import sound


@contextmanager
def server(name: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "inference", "serve", "--model", name, "--dtype", "int8", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            url = next(line for line in process.stdout or () if line.startswith("Serving")).split()[-1]
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=url, api_key="none", http_client=direct)
        finally:
            process.terminate()


def ours(client: openai.OpenAI, name: str, path: Path, words: bool) -> str:
    fields: Any = {"response_format": "verbose_json", "timestamp_granularities": ["word"]} if words else {}
    return client.audio.transcriptions.create(model=name, file=path, language="en", **fields).text


def peer(model: Any, path: Path, words: bool) -> str:
    segments, _ = model.transcribe(
        sound.read(path, 16000), "en", beam_size=1, condition_on_previous_text=False, word_timestamps=words
    )
    return "".join(segment.text for segment in segments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", nargs="+", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = peer_model(arguments.model, folder)
    from faster_whisper import BatchedInferencePipeline  # After `peer_model` has chosen CTranslate2's kernels.

    print("| Audio | Word times | Our server | faster-whisper | Its batched pipeline | Words |")
    print("| --- | --- |" + " --: |" * 4)
    with server(arguments.model) as client:
        engines = [partial(ours, client, arguments.model), partial(peer, model)]
        engines.append(partial(peer, BatchedInferencePipeline(model)))
        for path, words in product(arguments.audio, [False, True]):
            best, counts = [float("inf")] * len(engines), [0] * len(engines)
            for _, (index, transcribe) in product(range(arguments.rounds), enumerate(engines)):
                time.sleep(0.2)  # The other engine's threads spin for a while.
                start = time.perf_counter()
                counts[index] = len(transcribe(path, words).split())
                best[index] = min(best[index], time.perf_counter() - start)
            cells = [f"{sound.duration(path):.0f} s", "yes" if words else "no", f"{1000 * best[0]:,.0f} ms"]
            cells += [f"{1000 * seconds:,.0f} ms, {seconds / best[0]:.2f}x" for seconds in best[1:]]
            print(f"| {' | '.join(cells)} | {' / '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    main()
