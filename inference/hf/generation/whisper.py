"""Word timestamps around our loop.

For them Whisper's `generate` asks for every attention weight of both stacks, and aligns a few heads' in Python loops.
One call runs on a shallow copy of the model, in which the two methods that do so are ours. All else stays
transformers' own: the windows of long audio, their prompts, the fallback to higher temperatures and the segments."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ...engine.alignment_heads import attention_weights
from ..patching.stock_code import foreign_module
from .loop import Loop
from .time_warping import start_frames
from .trace import Trace

_REPLACED = {
    "_set_return_outputs": [
        "return_dict_in_generate",
        "return_token_timestamps",
        "logprob_threshold",
        "generation_config",
    ],
    "_extract_token_timestamps": [
        "generate_outputs",
        "alignment_heads",
        "time_precision",
        "num_frames",
        "num_input_ids",
    ],
}
"""The methods that we stand in for, with their parameters."""
_HELPERS = ("_dynamic_time_warping", "_median_filter")


def adapted(generate: Any) -> Callable[..., Any]:
    """Return a model's bound stock `generate`, or if that is Whisper's, a faster stand-in for it."""
    model = generate.__self__
    return partial(_generate, model) if _is_stock(model) else generate


def _is_stock(model: Any) -> bool:
    """Tell whether the model has the methods that we replace, and nobody else has replaced them."""
    if not all(hasattr(type(model), name) and name not in vars(model) for name in _REPLACED):
        return False
    methods = [getattr(type(model), name) for name in _REPLACED]
    helpers = [methods[-1].__globals__.get(name) for name in _HELPERS]
    return not any(map(foreign_module, methods + helpers)) and list(map(_parameters, methods)) == [*_REPLACED.values()]


@cache
def _parameters(method: Any) -> list[str]:
    return [name for name in inspect.signature(method).parameters if name != "self"]


def _generate(model: Any, *args: Any, custom_generate: Loop, **kwargs: Any) -> Any:
    call, copy = _Call(model, custom_generate), object.__new__(type(model))
    vars(copy).update(vars(model), _set_return_outputs=call.choose_outputs, _extract_token_timestamps=call.timestamps)
    return type(model).generate(copy, *args, custom_generate=call.loop, **kwargs)


class _Call:
    def __init__(self, model: Any, loop: Loop) -> None:
        self._model, self._loop, self._trace = model, loop, Trace()
        self._signatures: list[torch.Tensor] = []
        """A few values of each input's encoding, for the window's first attempt and for its latest."""

    def choose_outputs(
        self, return_dict_in_generate: Any, return_token_timestamps: Any, logprob_threshold: Any, generation_config: Any
    ) -> Any:
        """Leave out of each window's output what neither the caller nor the fallback reads."""
        config, attentions, scores = (
            generation_config,
            generation_config.output_attentions,
            generation_config.output_scores,
        )
        wants_dict = self._model._set_return_outputs(
            return_dict_in_generate, return_token_timestamps, logprob_threshold, config
        )
        self._loop = replace(self._loop, returns_cache=bool(wants_dict))
        if return_token_timestamps and not attentions:
            self._loop, config.output_attentions = replace(self._loop, trace=self._trace), attentions
            has_threshold = logprob_threshold is not None or getattr(config, "logprob_threshold", None) is not None
            config.output_scores = bool(scores or wants_dict or has_threshold)
        return wants_dict

    def loop(
        self,
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        self._signatures[1:] = [inputs["encoder_outputs"][0][:: generation_config.num_beams, :, 0].float()]
        return self._loop(self._model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs)

    def timestamps(
        self,
        generate_outputs: Any,
        alignment_heads: Sequence[Sequence[int]],
        time_precision: float = 0.02,
        num_frames: torch.Tensor | None = None,
        num_input_ids: int = 0,
    ) -> torch.Tensor:
        """Return the time at which each token starts, in seconds. `num_frames` counts each input's remaining audio."""
        output, sequences = generate_outputs, generate_outputs.sequences
        frames = None if num_frames is None else num_frames[self._attempted_inputs(len(num_frames))]
        if "cross_attentions" in output:
            return self._model._extract_token_timestamps(output, alignment_heads, time_precision, frames, num_input_ids)
        _check_heads(alignment_heads, self._model.config)
        times = torch.zeros(sequences.shape, dtype=torch.float32, device="cpu")
        if sequences.shape[1] > num_input_ids + 1:
            for row, weights in enumerate(self._weights(output, alignment_heads, num_input_ids)):
                if frames is not None:
                    # transformers cuts twice if all inputs are equally long, which shows once they have been passed.
                    for _ in range(1 + bool((frames == frames[0]).all())):
                        weights = weights[..., : int(frames[row]) // 2]
                starts = start_frames(weights, self._model.config.median_filter_width)
                seconds = [start * time_precision for start in (*starts, starts[-1])]
                times[row, num_input_ids:] = torch.tensor(seconds, dtype=torch.float32, device="cpu")
        self._trace.prompts = []
        return times.to(sequences.device)

    def _attempted_inputs(self, count: int) -> list[int]:
        """Return which of a window's `count` inputs the last attempt had. One at a higher temperature has only those
        that failed, and transformers does not say which, so they are recognized by their encodings."""
        latest = self._signatures[-1]
        if len(latest) == count:
            self._signatures = [latest]
            return list(range(count))
        return (latest[:, None] - self._signatures[0]).abs().sum(2).argmin(1).tolist()

    def _weights(self, output: Any, heads: Sequence[Sequence[int]], prompt_length: int) -> Iterator[torch.Tensor]:
        """Yield each row's `[heads, tokens, frames]`, for all but the last of the new tokens.

        A row that ended early is as long as the others, and the extra weights count in its mean and deviation. In
        transformers they are those of its padding, or after a beam search those of the first input's best beam."""
        weigh, trace = partial(attention_weights, self._loop.runner, heads=heads), self._trace
        rows = output.sequences[:, prompt_length:-1].tolist()
        if trace.first_beam is None:
            yield from map(weigh, trace.prompts, rows)
            return
        lengths = ((output.beam_indices >= 0).sum(1) - 1).tolist()
        filler: dict[int, torch.Tensor] = {}
        known: list[int] = []
        for index in reversed(range(min(lengths), len(rows[0]))):
            if (beam := trace.first_beam(index + 1)) != known[: index + 1]:
                known, weights = beam, weigh(trace.prompts[0], beam)
            filler[index] = weights[:, index : index + 1].clone()
        for prompt, tokens, length in zip(trace.prompts, rows, lengths, strict=True):
            yield torch.cat([weigh(prompt, tokens[:length]), *(filler[at] for at in range(length, len(tokens)))], 1)


def _check_heads(heads: Sequence[Sequence[int]], config: Any) -> None:
    layers, count = config.decoder_layers, config.decoder_attention_heads
    if not heads or not all(0 <= layer < layers and 0 <= head < count for layer, head in heads):
        raise ValueError(
            f"alignment_heads is {heads}, but must list pairs of a layer below {layers} and a head below {count}"
        )
