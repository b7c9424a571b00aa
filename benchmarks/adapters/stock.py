"""Stock transformers and sentence-transformers, through the interfaces that users call."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from inference.bench import speed, stacks, timer
from inference.cached import cached_property
from inference.hf.transcription import sound

from ..records import Setup
from .base import DECODE_STEPS, OUTPUT_TOKENS, SAMPLE_RATE, Adapter, Batch, check_count

_AUTO_CLASSES = {
    "decoder": "AutoModelForCausalLM",
    "text-to-text": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
    "ctc": "AutoModelForCTC",
    "multimodal": "AutoModelForImageTextToText",
}
_SENTENCE_CLASSES = ("SentenceTransformer", "CrossEncoder")


class Engine(Adapter):
    """The config's `model_class` names the class to load, if it is not the usual one for the kind of model.
    Its `pipeline` names a task, whose pipeline is then loaded."""

    version = f"transformers {transformers.__version__} on torch {torch.__version__}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        torch.set_num_threads(setup.threads)
        torch.set_grad_enabled(False)
        config = dict(setup.config)
        name = config.pop("model_class", _AUTO_CLASSES.get(setup.model.kind, "AutoModel"))
        self._is_sentence_model = name in _SENTENCE_CLASSES
        library = import_module("sentence_transformers") if self._is_sentence_model else transformers
        task = config.pop("pipeline", None)
        self.model = self.load_pipeline(task) if task else self.load(getattr(library, name), config)

    def load_pipeline(self, task: str) -> Any:
        return transformers.pipeline(task, self.setup.checkpoint)

    def load(self, model_class: Any, config: dict[str, Any]) -> Any:
        if self._is_sentence_model:
            return model_class(self.setup.checkpoint)
        # Without bf16 instructions, torch's bf16 is many times slower than its fp32.
        is_fp32 = self.setup.format == "fp32" or not torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return model_class.from_pretrained(self.setup.checkpoint, dtype="float32" if is_fp32 else "auto")

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.setup.checkpoint)

    def timed_generate(self, ids: np.ndarray, count: int, **options: Any) -> speed.Generation:
        result = speed.timed_generate(self.model, torch.from_numpy(ids), count, eos_token_id=None, **options)
        check_count(result.tokens.shape[1], count)
        return result

    def prefill(self, ids: np.ndarray, **options: Any) -> None:
        self.timed_generate(ids, 1, **options)

    def decode(self, ids: np.ndarray, **options: Any) -> timer.Seconds:
        return timer.Seconds(self.timed_generate(ids, 1 + DECODE_STEPS, **options).step or 0)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate([self.encode({"input_ids": row[None]})[0] for row in ids])

    def encode(self, batch: Batch) -> np.ndarray:
        return self.model(**as_tensors(batch))[0].float().numpy()

    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.encode(texts) if self._is_sentence_model else super().embed(texts)

    def rerank_each(self, pairs: list[tuple[str, str]]) -> None:
        for pair in pairs:
            self.model.predict([pair])

    def translate(self, batch: Batch, beams: int) -> None:
        self.model.generate(**as_tensors(batch), **stacks.fixed_length_options(self.model, OUTPUT_TOKENS, beams))

    def describe(self, image: np.ndarray) -> timer.Seconds:
        """Return the time from the processor's output to the first token of an answer about the image, in one tile."""
        content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = dict(self.processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt"))
        return timer.Seconds(speed.timed_generate(self.model, inputs.pop("input_ids"), 1, **inputs).first)

    def pipeline(self, inputs: list[Any], options: dict[str, Any]) -> None:
        """Call the pipeline on each text, image or sound file in turn."""
        for item in inputs:
            if not isinstance(item, str):
                item = sound.read(item, SAMPLE_RATE) if isinstance(item, Path) else Image.fromarray(item)
            self.model(item, **options)


def as_tensors(batch: Batch) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in batch.items()}
