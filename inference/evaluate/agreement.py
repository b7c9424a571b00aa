"""How closely a model agrees with a reference on a text. The first model scored becomes the reference."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence

from .. import terminal
from .texts import CHARACTERS_PER_TOKEN

_GREEDY_ROWS, _GREEDY_PROMPT, _GREEDY_STEPS = 4, 32, 32
_ENCODER_PASSAGES, _ENCODER_BATCH, _QUERY_WORDS = 200, 4, 8
_PROBED_WINDOWS, _PROBED_PASSAGES, _PROBES_PER_BATCH = 4, 16, 4


def right_padded(rows: Sequence[Sequence[int]], device: torch.device, padding: int = 0) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


class DecoderAgreement:
    """Compares decoders on consecutive windows of a text, each scored in one pass, and on greedy continuations of the
    windows' first tokens."""

    pools = False
    # Mean KL: several times the rounding error of each format on real models, and far below the error of a bug.
    thresholds: ClassVar = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 5e-2, "int8": 2e-2, "int4": 0.3}

    def __init__(
        self, tokenizer: Any, passages: list[str], samples: int | None, length: int, vocab_size: int | None = None
    ) -> None:
        """Only the first `vocab_size` logits count, since two models may pad their vocabulary differently."""
        self._vocab_size = vocab_size
        if length < 2:
            raise ValueError("--length must be at least 2 for a decoder")
        samples = samples or 4
        bos = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        stride = length - len(bos)
        text = "\n".join(passages)[: samples * length * CHARACTERS_PER_TOKEN]
        tokens = tokenizer(text, add_special_tokens=False).input_ids[: samples * stride]
        windows = [bos + tokens[offset : offset + stride] for offset in range(0, len(tokens), stride)]
        self.rows = [window for window in windows if len(window) > 1]
        if not self.rows:
            raise ValueError("The text is too short: a decoder needs at least two tokens of it")
        self._count = sum(map(len, self.rows))
        self.summary = f"{self._count:,} tokens in windows of {len(self.rows[0])}"
        self._logits: list[torch.Tensor] = []
        self._greedy_logits: torch.Tensor | None = None
        """The reference's logits at each step, `[rows, steps, vocabulary]`."""

    def stored_bytes(self, vocab_size: int) -> int:
        """Return the bytes of the reference's logits, plus working space for the logits of two windows."""
        return 4 * vocab_size * (self._count + 2 * len(self.rows[0]))

    def score(self, model: Any, label: str) -> dict[str, float]:
        is_reference = not self._logits
        nll = divergence = top1_matches = 0.0
        for index, row in enumerate(terminal.progress(self.rows, label)):
            ids = torch.tensor(row)
            logits = model(input_ids=ids[None].to(model.device), use_cache=False).logits
            logits = logits[0, :, : self._vocab_size].float().cpu()
            nll += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
            if is_reference:
                self._logits.append(logits)
            else:
                divergence += summed_divergence(logits, self._logits[index])
                top1_matches += (logits.argmax(-1) == self._logits[index].argmax(-1)).sum().item()
        scores = {"perplexity": torch.tensor(nll / (self._count - len(self.rows))).double().exp().item()}
        if not is_reference:
            scores |= {"kl": divergence / self._count, "top1": top1_matches / self._count}
        return scores | (self._decode(model) if math.isfinite(nll) else {})

    def probes(self, model: Any, generator: torch.Generator) -> Iterator[tuple[torch.Tensor, int]]:
        """Yield random objectives with their sample counts. Each is the negative log-likelihood of tokens sampled from
        the model itself, so its squared gradient is on average the curvature of the KL divergence."""
        for row in self.rows[:_PROBED_WINDOWS]:
            logits = model(input_ids=torch.tensor([row], device=model.device), use_cache=False).logits[0].cpu()
            sampled = logits.detach().softmax(-1).multinomial(1, generator=generator)[:, 0]
            yield torch.nn.functional.cross_entropy(logits, sampled, reduction="sum"), len(row)

    def _decode(self, model: Any) -> dict[str, float]:
        """Return the fraction of greedy tokens before the first mismatch, and by how many nats the reference preferred
        its own token there. Decoding uses other kernels than scoring does, and a mismatch at a near tie is no bug."""
        length = min(_GREEDY_PROMPT, len(self.rows[0]) // 2)
        prompts = [row[:length] for row in self.rows[:_GREEDY_ROWS] if len(row) >= length]
        request: dict[str, Any] = right_padded(prompts, model.device) | {"max_new_tokens": min(_GREEDY_STEPS, length)}
        if self._vocab_size and (padding := range(self._vocab_size, model.config.get_text_config().vocab_size)):
            request["suppress_tokens"] = list(padding)
        if self._greedy_logits is None:
            steps = model.generate(**request, output_logits=True, return_dict_in_generate=True).logits
            self._greedy_logits = torch.stack(steps, 1)[..., : self._vocab_size].cpu()
            return {}
        tokens = model.generate(**request)[:, length:].cpu()
        differs = tokens != self._greedy_logits.argmax(-1)
        same_prefix = differs.cumsum(1) - differs.long() == 0
        gaps = self._greedy_logits.amax(-1) - self._greedy_logits.gather(-1, tokens[..., None])[..., 0]
        match = (same_prefix & ~differs).double().mean().item()
        return {"greedy_match": match, "greedy_gap": gaps[same_prefix].max().item()}

    @staticmethod
    def failure(scores: dict[str, Any], max_kl: float) -> str | None:
        if not scores["kl"] <= max_kl:
            return f"the mean KL divergence is {scores['kl']:.3g}, and the threshold {max_kl:g}"
        # Logit noise of variance v gives a divergence near v / 2, so this is ten standard deviations of a logit gap.
        if scores.get("greedy_gap", 0) > 20 * math.sqrt(max_kl):
            return f"greedy decoding chose a token that stock puts {scores['greedy_gap']:.3g} nats below its own"
        return None


def summed_divergence(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """Return KL(reference || ours) summed over `[tokens, vocabulary]` logits.
    It is computed in float64, because fp32 rounding would exceed the divergence between two fp32 models."""
    total = 0.0
    for ours, theirs in zip(logits.split(16), reference.split(16), strict=True):
        log_q, log_p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        total += (log_p.exp() * (log_p - log_q)).sum().item()
    return total


class EncoderAgreement:
    """Compares encoders on padded batches of passages, by the cosine of the embeddings and by the head's labels."""

    pools = True
    thresholds: ClassVar = {"fp32": 0.999999, "fp16": 0.9999, "bf16": 0.999, "int8": 0.998, "int4": 0.99}

    def __init__(
        self, tokenizer: Any, passages: list[str], samples: int | None, length: int, pooling: Any = None
    ) -> None:
        """`pooling` holds the modules that sentence-transformers runs after the model. By default the mean is taken."""
        self._pooling = pooling
        texts = [text[: length * CHARACTERS_PER_TOKEN] for text in passages[: samples or _ENCODER_PASSAGES]]
        encoded = tokenizer(*self._segments(texts), truncation=True, max_length=length)
        self.rows: list[list[int]] = encoded.input_ids
        self._token_type_ids: list[list[int]] | None = encoded.get("token_type_ids")
        self.summary = f"{len(self.rows)} passages" + ("" if pooling is None else " (by its own pooling)")
        self._pad_token_id = tokenizer.pad_token_id or 0
        self._reference: tuple[torch.Tensor, torch.Tensor] | None = None

    @staticmethod
    def _segments(texts: list[str]) -> list[list[str]]:
        return [texts]

    def stored_bytes(self, vocab_size: int) -> int:
        """Return the bytes of one batch of a masked language model's logits."""
        return 4 * vocab_size * _ENCODER_BATCH * max(map(len, self.rows))

    def score(self, model: Any, label: str) -> dict[str, float]:
        batches = self._batches(model, len(self.rows))
        parts = [self._encode(model, rows) for rows in terminal.progress(batches, label)]
        pooled, labels = (torch.cat(tensors).cpu() for tensors in zip(*parts, strict=True))
        if self._reference is None:
            self._reference = pooled, labels
            return {}
        cosine = torch.cosine_similarity(pooled, self._reference[0]).min().item()
        return {"cosine": cosine} | (self._compare(labels, self._reference[1]) if labels.numel() else {})

    @staticmethod
    def _compare(labels: torch.Tensor, reference: torch.Tensor) -> dict[str, float]:
        return {"label_agreement": (labels == reference).double().mean().item()}

    def probes(self, model: Any, generator: torch.Generator) -> Iterator[tuple[torch.Tensor, int]]:
        """Yield objectives like `DecoderAgreement.probes`: random projections of the normalized pooled outputs."""
        for rows in self._batches(model, min(len(self.rows), _PROBED_PASSAGES)):
            outputs = self._measured_output(*self._encode(model, rows)).cpu()
            for _ in range(_PROBES_PER_BATCH):
                yield (outputs * torch.randn(outputs.shape, generator=generator)).sum(), len(outputs)

    @staticmethod
    def _measured_output(pooled: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(pooled)

    def _batches(self, model: Any, count: int) -> list[slice]:
        """Split the first `count` rows into batches. A causal classifier finds the end of a row by its config's pad
        token, so rows run one at a time if the tokenizer pads with another."""
        size = (
            _ENCODER_BATCH if getattr(model.config.get_text_config(), "pad_token_id", None) == self._pad_token_id else 1
        )
        return [slice(start, start + size) for start in range(0, count, size)]

    def _encode(self, model: Any, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return pooled outputs, `[rows, width]`, and a label for each passage or token (none without a head)."""
        batch = right_padded(self.rows[rows], model.device, self._pad_token_id)
        if (
            self._token_type_ids
            and any(map(any, self._token_type_ids))
            and getattr(model.config, "type_vocab_size", 0) > 1
        ):
            batch["token_type_ids"] = right_padded(self._token_type_ids[rows], model.device)["input_ids"]
        mask = batch["attention_mask"].bool()
        states: list[torch.Tensor] = []
        # A multiple-choice head takes groups of passages, so only its body is run.
        target = (
            model.base_model if type(getattr(model, "module", model)).__name__.endswith("MultipleChoice") else model
        )
        with model.base_model.register_forward_hook(lambda module, inputs, result: states.append(result[0])):
            result = target(**batch)
        return self._pool(states[0].double().masked_fill(~mask[..., None], 0), batch), self._predictions(result, mask)

    def _pool(self, hidden: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        if self._pooling is None:
            return hidden.sum(1) / batch["attention_mask"].sum(1, keepdim=True)
        return self._pooling.to(hidden)(batch | {"token_embeddings": hidden})["sentence_embedding"]

    @staticmethod
    def _predictions(result: Any, mask: torch.Tensor) -> torch.Tensor:
        if "start_logits" in result:
            span_logits = torch.cat([result.start_logits, result.end_logits])
            return span_logits.masked_fill(~mask.repeat(2, 1), -torch.inf).argmax(-1)
        logits = result.get("logits", result.get("prediction_logits"))
        if logits is None or logits.shape[-1] == 1:
            return torch.empty(0)
        return logits.argmax(-1)[mask] if logits.dim() == 3 else logits.argmax(-1)

    @staticmethod
    def failure(scores: dict[str, Any], threshold: float) -> str | None:
        if not scores["cosine"] >= threshold:
            return f"the lowest pooled cosine is {scores['cosine']:.7f}, and the threshold {threshold:g}"
        return None


class ScoreAgreement(EncoderAgreement):
    """Compares the scores of a reranker or a regression head. Each passage's query is the first words of that passage
    or of the previous one, so that there are both high and low scores."""

    thresholds: ClassVar = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.1, "int8": 0.1, "int4": 0.5}

    @staticmethod
    def applies_to(model: Any) -> bool:
        config = model.config
        regresses = config.num_labels == 1 or config.problem_type == "regression"
        return regresses and type(model).__name__.endswith("ForSequenceClassification")

    @staticmethod
    def _segments(texts: list[str]) -> list[list[str]]:
        return [[" ".join(texts[index - index % 2].split()[:_QUERY_WORDS]) for index in range(len(texts))], texts]

    @staticmethod
    def _predictions(result: Any, mask: torch.Tensor) -> torch.Tensor:
        return result.logits.double()

    @staticmethod
    def _measured_output(pooled: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return labels

    @staticmethod
    def _compare(labels: torch.Tensor, reference: torch.Tensor) -> dict[str, float]:
        """Return the largest score error in standard deviations, and the fraction of pairs ranked in the same order.
        If the scores hardly vary, a tenth of their mean magnitude replaces the standard deviation."""
        spread = torch.maximum(reference.std(0, correction=0), reference.abs().mean(0) / 10).clamp(min=1e-30)
        ours, theirs = (torch.sign(values[:, None] - values) for values in (labels, reference))
        scores = {"score_error": ((labels - reference).abs() / spread).max().item()}
        return scores | (
            {"order_agreement": (ours == theirs)[theirs != 0].double().mean().item()} if theirs.any() else {}
        )

    @staticmethod
    def failure(scores: dict[str, Any], threshold: float) -> str | None:
        if not scores["score_error"] <= threshold:
            return f"a score is off by {scores['score_error']:.3g} deviations, and the threshold is {threshold:g}"
        return None
