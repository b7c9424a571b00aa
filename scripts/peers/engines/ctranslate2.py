"""CTranslate2: its own classes for each kind of model. It quantizes on loading, and has no bf16 on the CPU."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import numpy as np

from ..catalog import MAX_OUTPUT_TOKENS, OUTPUT_TOKENS, Model
from ..workspace import Workspace
from .base import Runner, Setting

_CLASSES = {
    "decoder": ctranslate2.Generator,
    "encoder": ctranslate2.Encoder,
    "text-to-text": ctranslate2.Translator,
    "speech": ctranslate2.models.Whisper,
}
_WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class CTranslate2(Runner):
    @staticmethod
    def export(model: Model, workspace: Workspace, target: Path) -> None:
        converter = ctranslate2.converters.TransformersConverter(str(workspace.checkpoint(model)))
        converter.convert(str(target), quantization="float32", force=True)

    def __init__(self, setting: Setting) -> None:
        os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"  # its performance guide's advice for MKL
        path = setting.workspace.model_dir(setting.model, "ctranslate2")
        loader = _CLASSES[setting.model.kind]
        compute_type = {"fp32": "float32", "int8": "int8"}[setting.format]
        self.model = loader(str(path), compute_type=compute_type, inter_threads=1, intra_threads=setting.threads)
        self.vocabulary = json.loads(next(path.glob("*vocabulary.json")).read_text(encoding="utf-8"))
        self.ids = {token: index for index, token in enumerate(self.vocabulary)}
        self.description = f"{ctranslate2.__version__}, {self.model.compute_type}"

    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> np.ndarray:
        def on_token(step: ctranslate2.GenerationStepResult) -> bool:
            if step.batch_id == len(ids) - 1:
                on_step()
            return False

        results = self.model.generate_batch(
            [[self.vocabulary[token] for token in row] for row in ids.tolist()],
            max_length=count,
            end_token=[],
            include_prompt_in_result=False,  # otherwise the prompt is fed one token at a time
            callback=on_token,
        )
        return np.array([result.sequences_ids[0] for result in results])

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.array(self.model.forward_batch(ids.tolist()))

    def encode(self, ids: np.ndarray) -> np.ndarray:
        return np.array(self.model.forward_batch(ids.tolist()).last_hidden_state)

    def generate_seq2seq(self, source: np.ndarray, beams: int, fixed_length: bool) -> list[int]:
        max_tokens = OUTPUT_TOKENS if fixed_length else MAX_OUTPUT_TOKENS
        if source.ndim == 3:
            # -1 stands for the model's default suppressed tokens. Whisper generates at most half of max_length.
            options = {
                "max_length": 2 * max_tokens,
                "suppress_tokens": [-1, *[self.ids["<|endoftext|>"]] * fixed_length],
            }
            features = ctranslate2.StorageView.from_array(source)
            return self.model.generate(features, [_WHISPER_PROMPT], beam_size=beams, **options)[0].sequences_ids[0]
        tokens = [[self.vocabulary[token] for token in source[0].tolist()]]
        options = {"max_decoding_length": max_tokens, "min_decoding_length": max_tokens * fixed_length}
        return [
            self.ids[token] for token in self.model.translate_batch(tokens, beam_size=beams, **options)[0].hypotheses[0]
        ]


RUNNER = CTranslate2
