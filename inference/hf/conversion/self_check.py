"""Compares a fused stack with the stock forward, before the model is changed.

The stock forward runs in fp32 on the dequantized weights, so only the rounding of activations and of the cache sets
the two apart. Each stage takes the path that users' calls take: the forward, its cache, and `generate`'s paged cache.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
import transformers
from torch import Tensor

from ...batching.packing import Inputs
from ...engine import cross_attention
from ...engine import request as generation
from ...engine.core import EngineCore
from ...engine.runner import Runner
from ...ops.plan.sample_batch import Sample as SampledToken
from ..patching.audio import AudioForward
from ..patching.conventions import pack_for
from ..patching.forward import BodyForward
from . import check_inputs, tolerance
from .check_inputs import AUDIO, ENCODER_STATES, Reference, Sample, tail
from .fp32_model import Fp32Model, Noise
from .handles import PackedPart

if TYPE_CHECKING:
    from .origin import Origin

_RECORDED_LOGITS = 256
_PAGED_PROMPT, _PAGED_STEPS = 64, 3  # The prompt fills a page, and the steps begin the next.


def check(origin: "Origin", part: PackedPart, forwards: Sequence[BodyForward], generates: bool) -> None:
    """Raise `SelfCheckError` if a stack differs. `generates` says that our own loop will run the first one."""
    ranks = part.store.ranks
    # No rank of a sharded model holds all the packed weights, so the first runs the stock model on the originals.
    stock = cache(lambda: Fp32Model(origin, [part] if ranks.size == 1 else ()))
    recorded = origin.recorded_references()
    for index, body in enumerate(forwards):
        _check_stack(part, body, stock, recorded[index] if recorded else None, generates and index == 0)
        body.runner.release()


def record(body: BodyForward) -> Sample:
    """Return our own results, for a packed folder. They stand in for the stock model's when it is opened."""
    inputs = check_inputs.padded_batch(body)
    hidden = torch.cat(_prefill_and_step(body, inputs), 1) if body.is_causal(inputs) else _forward(body, inputs)
    logits = (
        None if body.runner.model.head is None else _logits(body.runner, hidden, False)[..., :_RECORDED_LOGITS].cpu()
    )
    return Sample(inputs, hidden.float().cpu(), logits)


def _check_stack(
    part: PackedPart, body: BodyForward, stock: Callable[[], Fp32Model], recorded: Reference | None, generates: bool
) -> None:
    runner, ranks = body.runner, body.runner.ranks
    batch_inputs = recorded.batch.inputs if recorded else check_inputs.padded_batch(body)
    long_inputs = None if recorded else check_inputs.long_row(body)

    def run_stock(noise: Noise | None) -> Reference:
        stock().hooks.noise = noise
        batch = check_inputs.run_stock(stock(), body.family, batch_inputs, "model" if generates else "head")
        long_row = long_inputs and check_inputs.run_stock(stock(), body.family, long_inputs, None)
        stock().hooks.noise = None
        return Reference(f"transformers {transformers.__version__}", batch, long_row or None)

    exact = cache(partial(run_stock, None))
    reference = recorded or ranks.compute_on_rank0(exact)
    measure = tolerance.median_error if runner.model.stack.moes else tolerance.worst_row_error
    errors = {stage: measure(ours, expected) for stage, ours, expected in _stages(body, reference, generates)}

    def deviation(noise: Noise) -> float:
        return ranks.compute_on_rank0(lambda: _deviation(run_stock(noise), exact()))

    tolerance.require_close(part, errors, reference, deviation)


def _deviation(noisy: Reference, exact: Reference) -> float:
    """Return how far the noise has moved the stock model's results."""
    real = exact.batch.inputs["attention_mask"].bool()
    pairs = [(noisy.batch.hidden[real], exact.batch.hidden[real])]
    if noisy.batch.logits is not None and exact.batch.logits is not None:
        pairs.append(_centered(noisy.batch.logits[real], exact.batch.logits[real]))
    if noisy.long_row is not None and exact.long_row is not None:
        pairs.append((noisy.long_row.hidden[0], exact.long_row.hidden[0]))
    return max(tolerance.p90_error(*pair) for pair in pairs)


Stage = tuple[str, Sequence[Tensor], Sequence[Tensor]]
"""Its name, and our results and the expected ones: a `[tokens, width]` tensor for each row of the batch."""


def _stages(body: BodyForward, reference: Reference, generates: bool) -> Iterator[Stage]:
    """Nothing is compared if the reference itself is not finite."""
    runner, inputs, hidden = body.runner, reference.batch.inputs, reference.batch.hidden
    real = inputs["attention_mask"].bool()
    if not hidden[real].isfinite().all():
        return
    if body.is_causal(inputs):
        prefill, step = _prefill_and_step(body, inputs)
        yield "the prefill", _real_rows(prefill, real[:, :-1]), _real_rows(hidden[:, :-1], real[:, :-1])
        yield "a cached decode step", list(step), list(hidden[:, -1:])
    else:
        yield "the forward", _real_rows(_forward(body, inputs), real), _real_rows(hidden, real)
    if reference.batch.logits is not None and runner.model.head is not None:
        ours, expected = _centered(_logits(runner, hidden[real], reference.batch.scaled), reference.batch.logits[real])
        yield "the LM head", [ours], [expected]
    samples = [reference.batch]
    if (row := reference.long_row) is not None and row.hidden.isfinite().all():
        end = tail(row.hidden.shape[1])
        yield (
            "the end of a long row",
            [body.run(row.inputs | {"use_cache": False}, None).hidden[0, end]],
            [row.hidden[0, end]],
        )
        samples.append(row)
    if generates and body.is_causal(inputs):
        yield from _paged_stages(body, samples)


def _forward(body: BodyForward, inputs: dict[str, Tensor]) -> Tensor:
    if isinstance(body, AudioForward):
        inputs = {"inputs_embeds": body.embed(inputs[AUDIO])[0].embeddings}
    return body.run(inputs, None).hidden


def _prefill_and_step(body: BodyForward, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the hidden states of all tokens but the last, and then those of the last, from the forward's cache."""
    prompt = {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    prefill = body.run(inputs | prompt | {"use_cache": True}, None)
    return prefill.hidden, body.run(inputs | {"input_ids": inputs["input_ids"][:, -1:]}, prefill.cache).hidden


def _paged_stages(body: BodyForward, samples: Sequence[Sample]) -> Iterator[Stage]:
    """Feed the first row of each sample to the scheduler: a prompt, and then its next tokens one step at a time."""
    runner = body.runner
    lengths = [min(check_inputs.consecutive_length(sample), _PAGED_PROMPT + _PAGED_STEPS) for sample in samples]
    steps = min(_PAGED_STEPS, *lengths) if len(samples) > 1 else 1  # A packed folder has no long row.
    params = generation.SamplingParams(steps, return_logits=True)
    sequences = [
        _sequence(body, sample, length - steps + 1, params) for sample, length in zip(samples, lengths, strict=True)
    ]
    logits: list[list[Tensor]] = [[] for _ in samples]
    for core, request in _steps(runner, sequences):
        for sequence, sample, seen in zip(sequences, samples, logits, strict=True):
            if sequence.logits:
                seen.append(sequence.logits[0])
                ids = sample.inputs["input_ids"][0].tolist()
                core.append(request, {sequence: SampledToken(ids[len(sequence.tokens) % len(ids)])})
    pairs = [
        _centered(torch.stack(seen), _logits(runner, sample.hidden[0, length - steps : length], True))
        for sample, length, seen in zip(samples, lengths, logits, strict=True)
    ]
    yield "the paged cache of generate", [ours for ours, _ in pairs], [expected for _, expected in pairs]

    # A greedy step takes a path of its own, which computes in full only the logits that may be the largest.
    greedy = _sequence(body, samples[0], lengths[0] - steps + 1, generation.SamplingParams(1))
    for _ in _steps(runner, [greedy]):
        pass
    scores = logits[0][0].float().cpu()
    scores = scores - scores[scores.isfinite()].mean()
    yield "the sampler", [scores[greedy.tokens[-1]].view(1, 1)], [scores.max().view(1, 1)]


def _sequence(body: BodyForward, sample: Sample, length: int, params: generation.SamplingParams) -> generation.Sequence:
    """Make a sequence of the first `length` tokens of the sample's first row."""
    runner, inputs = body.runner, sample.inputs
    positions = inputs["position_ids"][:1, :1] if "position_ids" in inputs else None
    first_token = pack_for(
        body.family,
        Inputs(1, 1, torch.zeros_like(inputs["input_ids"][:1, :1]), positions=positions),
        torch.device("cpu"),
    )
    encoder_input = None
    if ENCODER_STATES in inputs:
        states = inputs[ENCODER_STATES][:1].to(runner.device)
        mask = torch.ones(states.shape[:2], dtype=torch.bool, device="cpu")
        (encoder_input,) = cross_attention.write_paged(runner, states, mask, runner.model.internal_cache_layout)
    token_ids, first_position = inputs["input_ids"][0, :length].tolist(), int(first_token.table["position"][0])
    return generation.Sequence(generation.Prompt(token_ids, first_position, encoder_input), params)


def _steps(runner: Runner, sequences: list[generation.Sequence]) -> Iterator[tuple[EngineCore, generation.Request]]:
    """Run the sequences to their ends, and yield after each step."""
    core = EngineCore(runner)
    core.add(request := generation.Request(sequences, runner.model.internal_cache_layout, use_prefix_cache=False))
    while not request.finished:
        core.step()
        if request.error is not None:
            raise request.error
        yield core, request


def _real_rows(hidden: Tensor, real: Tensor) -> list[Tensor]:
    return [row[mask] for row, mask in zip(hidden.cpu(), real, strict=True) if mask.any()]


def _logits(runner: Runner, hidden: Tensor, scaled: bool) -> Tensor:
    assert runner.model.head is not None
    return runner.logits(check_inputs.fit_width(hidden, runner.model.head.inputs).to(runner.device), scaled)


def _centered(ours: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the tokens that `expected` has and that no bias bans, and subtract each row's mean.

    An offset shared by all tokens changes no probability, and in GPT-2 it is large enough to hide any fault.
    """
    allowed = (~expected[0].isneginf()).nonzero()[:, 0].cpu()
    ours, expected = ours.cpu()[:, allowed], expected.cpu()[:, allowed]
    return ours - ours.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
