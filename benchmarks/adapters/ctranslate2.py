"""CTranslate2, and faster-whisper on it, with the settings that were fastest for them."""

import json
import os
import wave
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import faster_whisper
import numpy as np

from ..records import Setup
from .base import OUTPUT_TOKENS, Adapter, Batch, check_count


class Engine(Adapter):
    version = f"CTranslate2 {ctranslate2.__version__} with faster-whisper {faster_whisper.__version__}"

    @staticmethod
    def export(setup: Setup, target: Path) -> None:
        converter = ctranslate2.converters.TransformersConverter(setup.checkpoint, copy_files=["tokenizer.json"])
        converter.convert(str(target), quantization=setup.format, force=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"  # Its performance guide's advice for MKL.
        if "avx512f" in Path("/proc/cpuinfo").read_text():
            os.environ["CT2_FORCE_CPU_ISA"] = "AVX512"  # It would otherwise stop at AVX2.
        folder = str(setup.folder)
        if setup.model.kind == "speech":
            self._model = faster_whisper.WhisperModel(folder, compute_type=setup.format, cpu_threads=setup.threads)
        else:
            loader = ctranslate2.Generator if setup.model.kind == "decoder" else ctranslate2.Translator
            self._model = loader(folder, compute_type=setup.format, intra_threads=setup.threads)
            self._vocabulary = json.loads(next(setup.folder.glob("*vocabulary.json")).read_text(encoding="utf-8"))

    def _pieces(self, ids: np.ndarray) -> list[list[str]]:
        return [[self._vocabulary[token] for token in row] for row in ids.tolist()]

    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> None:
        def on_token(step: ctranslate2.GenerationStepResult) -> bool:
            if step.batch_id == len(ids) - 1:
                on_step()
            return False

        # With the prompt in the result, it would be fed one token at a time.
        options = {"max_length": count, "end_token": [], "include_prompt_in_result": False}
        self._model.generate_batch(self._pieces(ids), callback=on_token, **options)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate(np.array(self._model.forward_batch(ids.tolist())))

    def translate(self, batch: Batch, beams: int) -> None:
        lengths = {"max_decoding_length": OUTPUT_TOKENS, "min_decoding_length": OUTPUT_TOKENS}
        (result,) = self._model.translate_batch(self._pieces(batch["input_ids"]), beam_size=beams, **lengths)
        check_count(len(result.hypotheses[0]), OUTPUT_TOKENS)

    def transcribe(self, path: Path, words: bool, batched: bool = False) -> str:
        model = faster_whisper.BatchedInferencePipeline(self._model) if batched else self._model
        options = {"beam_size": 1, "condition_on_previous_text": False, "word_timestamps": words}
        with wave.open(str(path)) as file:  # Its own reader fails with the PyAV that pip gives it.
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15
        return "".join(segment.text for segment in model.transcribe(samples, "en", **options)[0])
