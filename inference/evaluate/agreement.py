"""How closely a model agrees with a reference on a text. The first model scored becomes the reference."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .. import terminal

_GREEDY_ROWS, _GREEDY_PROMPT, _GREEDY_STEPS = 4, 32, 32
_CHARACTERS_PER_TOKEN = 32  # Far more than any prose needs; it spares tokenising all of a large file.
_ENCODER_BATCH = 4


def right_padded(rows: Sequence[Sequence[int]], device: torch.device, padding: int = 0) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


class DecoderAgreement:
    """Consecutive windows of the text, each scored in one pass; and greedy continuations of their beginnings."""

    def __init__(self, tokenizer: Any, passages: list[str], samples: int | None, length: int) -> None:
        if length < 2:
            raise ValueError("--length must be at least 2 for a decoder")
        samples = samples or 4
        start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        stride = length - len(start)
        text = "\n".join(passages)[: samples * length * _CHARACTERS_PER_TOKEN]
        tokens = tokenizer(text, add_special_tokens=False).input_ids[: samples * stride]
        windows = [start + tokens[at : at + stride] for at in range(0, len(tokens), stride)]
        self.rows = [window for window in windows if len(window) > 1]
        if not self.rows:
            raise ValueError("The text is too short: a decoder needs at least two tokens of it")
        self._count = sum(map(len, self.rows))
        self.summary = f"{self._count:,} tokens in windows of {len(self.rows[0])}"
        self._logits: list[torch.Tensor] = []
        self._greedy: torch.Tensor | None = None
        """The reference's logits at each step, `[rows, steps, vocabulary]`."""

    def stored_bytes(self, vocabulary: int) -> int:
        """The reference's logits, and two windows' worth at work."""
        return 4 * vocabulary * (self._count + 2 * len(self.rows[0]))

    def score(self, model: Any, label: str) -> dict[str, float]:
        is_reference = not self._logits
        surprise = divergence = agreed = 0.0
        for index, row in enumerate(terminal.progress(self.rows, label)):
            ids = torch.tensor(row)
            logits = model(input_ids=ids[None].to(model.device), use_cache=False).logits[0].float().cpu()
            surprise += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
            if is_reference:
                self._logits.append(logits)
            else:
                divergence += summed_divergence(logits, self._logits[index])
                agreed += (logits.argmax(-1) == self._logits[index].argmax(-1)).sum().item()
        scores = {"perplexity": torch.tensor(surprise / (self._count - len(self.rows))).double().exp().item()}
        if not is_reference:
            scores |= {"kl": divergence / self._count, "top1": agreed / self._count}
        return scores | (self._decode(model) if math.isfinite(surprise) else {})

    def _decode(self, model: Any) -> dict[str, float]:
        """The share of greedy tokens before the first difference, and by how many nats the reference preferred its
        own there. Decoding runs other kernels than scoring does, and a near tie is no fault."""
        length = min(_GREEDY_PROMPT, len(self.rows[0]) // 2)
        prompts = [row[:length] for row in self.rows[:_GREEDY_ROWS] if len(row) >= length]
        request = right_padded(prompts, model.device) | {"max_new_tokens": min(_GREEDY_STEPS, length)}
        if self._greedy is None:
            steps = model.generate(**request, output_logits=True, return_dict_in_generate=True).logits
            self._greedy = torch.stack(steps, 1).cpu()
            return {}
        tokens = model.generate(**request)[:, length:].cpu()
        differs = tokens != self._greedy.argmax(-1)
        same_prefix = differs.cumsum(1) - differs.long() == 0
        gaps = self._greedy.amax(-1) - self._greedy.gather(-1, tokens[..., None])[..., 0]
        match = (same_prefix & ~differs).double().mean().item()
        return {"greedy_match": match, "greedy_gap": gaps[same_prefix].max().item()}

    @staticmethod
    def failure(scores: dict[str, Any], max_kl: float) -> str | None:
        if not scores["kl"] <= max_kl:
            return f"the mean KL divergence is {scores['kl']:.3g}, and the threshold {max_kl:g}"
        # Logit noise of variance v gives a divergence near v / 2, so this is ten deviations of a gap between two.
        if scores.get("greedy_gap", 0) > 20 * math.sqrt(max_kl):
            return f"greedy decoding chose a token that stock puts {scores['greedy_gap']:.3g} nats below its own"
        return None


def summed_divergence(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """KL(reference || ours) over `[tokens, vocabulary]`; in float64, as fp32's own noise would exceed an fp32 gap."""
    total = 0.0
    for ours, theirs in zip(logits.split(16), reference.split(16), strict=True):
        log_q, log_p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        total += (log_p.exp() * (log_p - log_q)).sum().item()
    return total


class EncoderAgreement:
    """Passages in padded batches: the cosine of mean-pooled outputs, and the labels that the model's head gives."""

    def __init__(self, tokenizer: Any, passages: list[str], samples: int | None, length: int) -> None:
        texts = [text[: length * _CHARACTERS_PER_TOKEN] for text in passages[: samples or 16]]
        self.rows: list[list[int]] = tokenizer(texts, truncation=True, max_length=length).input_ids
        self.summary = f"{len(self.rows)} passages"
        self._padding = tokenizer.pad_token_id or 0
        self._reference: tuple[torch.Tensor, torch.Tensor] | None = None

    def stored_bytes(self, vocabulary: int) -> int:
        """One batch of a masked language model's logits."""
        return 4 * vocabulary * _ENCODER_BATCH * max(map(len, self.rows))

    def score(self, model: Any, label: str) -> dict[str, float]:
        starts = range(0, len(self.rows), _ENCODER_BATCH)
        parts = [self._encode(model, self.rows[at : at + _ENCODER_BATCH]) for at in terminal.progress(starts, label)]
        pooled, labels = (torch.cat(each).cpu() for each in zip(*parts, strict=True))
        if self._reference is None:
            self._reference = pooled, labels
            return {}
        scores = {"cosine": torch.cosine_similarity(pooled, self._reference[0]).min().item()}
        if labels.numel():
            scores["label_agreement"] = (labels == self._reference[1]).double().mean().item()
        return scores

    def _encode(self, model: Any, rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Pooled outputs, `[rows, width]`; and a label for each passage or token, or none without a head."""
        batch = right_padded(rows, model.device, self._padding)
        real = batch["attention_mask"].bool()
        states: list[torch.Tensor] = []
        with model.base_model.register_forward_hook(lambda module, inputs, result: states.append(result[0])):
            result = model(**batch)
        pooled = states[0].double().masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True)
        if "start_logits" in result:
            ends = torch.cat([result.start_logits, result.end_logits])
            return pooled, ends.masked_fill(~real.repeat(2, 1), -torch.inf).argmax(-1)
        logits = result.get("logits", result.get("prediction_logits"))
        if logits is None or logits.shape[-1] == 1:
            return pooled, torch.empty(0)
        return pooled, logits.argmax(-1)[real] if logits.dim() == 3 else logits.argmax(-1)

    @staticmethod
    def failure(scores: dict[str, Any], min_cosine: float) -> str | None:
        if not scores["cosine"] >= min_cosine:
            return f"the lowest pooled cosine is {scores['cosine']:.7f}, and the threshold {min_cosine:g}"
        return None
