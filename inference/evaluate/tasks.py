"""How closely an encoder-decoder or a vision model agrees with a reference: the first model that is scored."""

import re
from typing import Any, ClassVar

import torch

from .. import terminal
from ..hf.inputs import Request, moved
from .agreement import DecoderAgreement, EncoderAgreement, summed_divergence


class OutputAgreement:
    """Compares greedy outputs. Logits are compared up to the first differing token, while the contexts are equal."""

    thresholds: ClassVar = DecoderAgreement.thresholds
    failure = staticmethod(DecoderAgreement.failure)

    def __init__(self, requests: list[Request], new_tokens: int) -> None:
        self._requests, self._options = requests, dict[str, Any](max_new_tokens=new_tokens)
        self.summary = f"{len(requests)} passages"
        self._reference: list[tuple[list[int], torch.Tensor]] = []

    def stored_bytes(self, vocab_size: int) -> int:
        return 4 * vocab_size * self._options["max_new_tokens"] * (len(self._requests) + 2)

    def score(self, model: Any, label: str) -> dict[str, float]:
        outputs = (self._generate(model, request) for request in terminal.progress(self._requests, label))
        if not self._reference:
            self._reference = list(outputs)
            return {}
        divergence, steps, matches, generated = 0.0, 0, 0, []
        for (tokens, logits), (expected, reference) in zip(outputs, self._reference, strict=True):
            mismatch = next(
                (index for index, pair in enumerate(zip(tokens, expected, strict=False)) if pair[0] != pair[1]), None
            )
            compared = min(len(tokens), len(expected)) if mismatch is None else mismatch + 1
            divergence += summed_divergence(logits[:compared], reference[:compared])
            steps, matches = steps + compared, matches + (compared if mismatch is None else mismatch)
            generated.append(tokens)
        scores = {"kl": divergence / steps, "top1": matches / steps}
        scores["greedy_match"] = matches / sum(len(tokens) for tokens, _ in self._reference)
        return scores | self._compare(generated, [tokens for tokens, _ in self._reference])

    def _generate(self, model: Any, request: Request) -> tuple[list[int], torch.Tensor]:
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        details = {"return_dict_in_generate": True, "output_logits": True}
        output = model.generate(**moved(request, model), **greedy, **details, **self._options)
        return output.sequences[0, -len(output.logits) :].tolist(), torch.cat(output.logits).cpu()

    def _compare(self, outputs: list[list[int]], references: list[list[int]]) -> dict[str, float]:
        return {"same_outputs": sum(a == b for a, b in zip(outputs, references, strict=True)) / len(outputs)}


class TranscriptAgreement(OutputAgreement):
    def __init__(self, requests: list[Request], new_tokens: int, tokenizer: Any, max_wer: float | None) -> None:
        super().__init__(requests, new_tokens)
        self._options["force_unique_generate_call"] = True  # Otherwise Whisper decodes again from a timestamp.
        self._tokenizer, self._max_wer = tokenizer, max_wer
        try:
            from rapidfuzz.distance import Levenshtein
        except ModuleNotFoundError:
            raise ValueError("Word errors need rapidfuzz: pip install 'fused-inference[media]'") from None
        self._distance = Levenshtein.distance
        self.summary = f"{len(requests)} windows"

    def _compare(self, outputs: list[list[int]], references: list[list[int]]) -> dict[str, float]:
        ours, theirs = ([self._words(tokens) for tokens in transcripts] for transcripts in (outputs, references))
        errors = sum(map(self._distance, ours, theirs))
        return super()._compare(outputs, references) | {"wer": errors / max(sum(map(len, theirs)), 1)}

    def _words(self, tokens: list[int]) -> list[str]:
        """Decode tokens into words without case or punctuation, as is usual for a word error rate."""
        return re.sub(r"[^\w\s]", "", self._tokenizer.decode(tokens, skip_special_tokens=True).casefold()).split()

    def failure(self, scores: dict[str, Any], max_kl: float) -> str | None:  # type: ignore[override]
        if self._max_wer is not None and not scores["wer"] <= self._max_wer:
            return f"the word error rate is {scores['wer']:.3g}, and the threshold {self._max_wer:g}"
        return DecoderAgreement.failure(scores, max_kl)


class ImageAgreement:
    """Compares vision models by the cosine of each image's embedding (and each passage's, if there is a text tower),
    and by the head's labels."""

    thresholds: ClassVar = EncoderAgreement.thresholds | {"int4": 0.95}
    failure = staticmethod(EncoderAgreement.failure)

    def __init__(self, images: list[Request], passages: list[Request]) -> None:
        self._requests = images + passages
        self.summary = f"{len(images)} images" + (f" and {len(passages)} passages" if passages else "")
        self._reference: list[tuple[torch.Tensor, int | None]] = []

    def stored_bytes(self, vocab_size: int) -> int:
        return 0

    def score(self, model: Any, label: str) -> dict[str, float]:
        results = [_embed(model, moved(request, model)) for request in terminal.progress(self._requests, label)]
        if not self._reference:
            self._reference = results
            return {}
        pairs = list(zip(results, self._reference, strict=True))
        scores = {"cosine": torch.stack([torch.cosine_similarity(a[0], b[0], 0) for a, b in pairs]).min().item()}
        if labels := [a[1] == b[1] for a, b in pairs if b[1] is not None]:
            scores["label_agreement"] = sum(labels) / len(labels)
        return scores


def _embed(model: Any, request: Request) -> tuple[torch.Tensor, int | None]:
    """Return an input's embedding and its label, if any. With a classifier head, the embedding is the head's input."""
    if hasattr(model, "get_text_features"):
        tower = model.get_image_features if "pixel_values" in request else model.get_text_features
        return tower(**request).pooler_output[0].double().cpu(), None
    if (classifier := getattr(model, "classifier", None)) is not None:
        head_inputs: list[torch.Tensor] = []
        with classifier.register_forward_pre_hook(lambda module, inputs: head_inputs.append(inputs[0])):
            label = int(model(**request).logits[0].argmax())
        return head_inputs[0][0].double().cpu(), label
    result = model(**request)
    pooled = result.get("image_embeds", result.get("pooler_output"))
    return (result[0] if pooled is None else pooled)[0].flatten().double().cpu(), None
