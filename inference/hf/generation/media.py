"""Turns the images and sounds of a call of `generate` into the engine's media spans.

The stock forward runs up to the text model, so transformers' own code makes the features, places them among the token
embeddings, and chooses the positions and the masks. Whatever differs from plain text there becomes a span.
"""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...batching.step import Integers
from ...engine.media import Bidirectional, MediaSpan
from ...engine.runner import Runner
from ...families import multimodal
from ...families.family import Family
from ...spec import StackSpec
from .. import compat
from ..patching import features, multi_axis
from ..patching.interception import intercept
from .stock_loop import NeedsStockLoop

_READ = {*features.ARGUMENTS, "input_ids", "position_ids", "attention_mask"}
_NO_EFFECT = {"use_cache", "return_dict", "logits_to_keep"}


class Media:
    """The media of each row. The constructor runs the towers, unless transformers has done so already."""

    def __init__(
        self, model: Any, runner: Runner, family: Family, ids: torch.Tensor, inputs: dict[str, Any], cache: Any
    ) -> None:
        self._past = past = 0 if cache is None else int(cache.get_seq_length())
        new_ids, body = ids[:, past:], multimodal.text_model(model.base_model)
        arguments = _text_model_arguments(model, runner, ids, inputs, cache if past else None, new_ids.shape[1])
        shape = len(ids), new_ids.shape[1]
        positions: Any = arguments.get("position_ids")
        if arguments.get("inputs_embeds") is None:
            arguments["inputs_embeds"] = body.get_input_embeddings()(arguments.pop("input_ids"))
        if arguments["inputs_embeds"].shape[:2] != shape:
            raise NeedsStockLoop("a model that adds tokens of its own to the prompt")
        given = features.read(body, family, runner.model, arguments, shape)
        assert given is not None
        self._features, self._stack, self._mask = given, runner.model.stack, arguments.get("attention_mask")

        known_ids = new_ids.clamp(0, runner.model.vocabulary - 1)
        is_media = (body.get_input_embeddings()(known_ids) != arguments["inputs_embeds"]).any(-1).cpu()
        is_media |= (known_ids != new_ids).cpu()
        if given.deepstack is not None:
            is_media |= arguments["visual_pos_masks"].cpu()
        if multi_axis.has_axes(family, positions):
            if reason := multi_axis.fallback_reason(positions):
                raise NeedsStockLoop(reason)
            is_media |= multi_axis.axes_differ(positions).cpu()
            positions = positions[-1]
        self._is_media: NDArray[np.bool_] = is_media.numpy()
        self.text_ids = torch.cat([ids[:, :past], known_ids], 1)
        """The ids, with any placeholder that lies past the vocabulary moved into it."""
        slots = torch.arange(past, ids.shape[1], device="cpu")
        self._offsets: Integers = ((slots if positions is None else positions.cpu()) - slots).expand(shape).numpy()
        """Each token's position less its slot."""

    def text_inputs(self, mask: torch.Tensor | None) -> dict[str, Any]:
        """Return the mask, and the positions that the tokens would have if no span shifted them."""
        rows, length = self._offsets.shape
        first = np.zeros(rows, np.int64) if mask is None else (mask[:, self._past :] != 0).cpu().numpy().argmax(1)
        positions = self._offsets[np.arange(rows), first, None] + self._past + np.arange(length)
        return {"attention_mask": mask, "position_ids": torch.from_numpy(positions.clip(min=0))}

    def spans(self, row: int, padding: int) -> tuple[MediaSpan, ...]:
        """Return a row's spans, whose indices do not count its left padding."""
        first, length = max(padding - self._past, 0), self._is_media.shape[1]
        offsets, has_own_rotation = self._offsets[row], self._features.cos_sin is not None
        edges = np.flatnonzero(np.diff(self._is_media[row, first:], prepend=False, append=False)) + first
        runs = [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
        bidirectional, spans = self._bidirectional_layers(row, padding, runs), []
        expected_offsets = np.full(length, offsets[first])
        for run in runs:
            if run.stop == length and (bidirectional != "none" or has_own_rotation):
                raise NeedsStockLoop("a prompt that ends with an image")
            shift = int(offsets[run.stop] - expected_offsets[run.stop]) if has_own_rotation else 0
            expected_offsets[run.stop :] += shift
            given = self._features[row * length + run.start : row * length + run.stop].clone()
            index = self._past - padding
            spans.append(MediaSpan(run.start + index, run.stop + index, given, bidirectional, shift))
        if ((offsets != expected_offsets) & ~(self._is_media[row] & has_own_rotation))[first:].any():
            raise NeedsStockLoop("position_ids that do not count up")
        return tuple(spans)

    def _bidirectional_layers(self, row: int, padding: int, runs: list[range]) -> Bidirectional:
        """Tell from the stock masks in which layers the tokens of a span see each other."""
        first, length = max(padding - self._past, 0), self._is_media.shape[1]
        causal = np.arange(1, length + 1)
        by_span = causal.copy()
        for run in runs:
            by_span[run.start : run.stop] = run.stop
        sees_ahead = {}
        for window, mask in _masks(self._stack, self._mask):
            begin = np.maximum(padding - self._past, causal - (window or self._past + length))
            seen = mask[row if len(mask) > 1 else 0, 0, first:] if getattr(mask, "ndim", 0) == 4 else None
            if seen is None or _has_ranges(seen, begin[first:] - length, causal[first:] - length):
                sees_ahead[window] = False
            elif _has_ranges(seen, begin[first:] - length, by_span[first:] - length):
                sees_ahead[window] = True
            else:
                raise NeedsStockLoop("an attention mask that is neither causal nor bidirectional within each image")
        if len(set(sees_ahead.values())) < 2:
            return "all" if any(sees_ahead.values()) else "none"
        if any(value != bool(window) for window, value in sees_ahead.items()):
            raise NeedsStockLoop("images that are bidirectional only in the layers without a window")
        return "windowed"


def _text_model_arguments(
    model: Any, runner: Runner, ids: torch.Tensor, inputs: dict[str, Any], cache: Any, num_new: int
) -> dict[str, Any]:
    parameters = inspect.signature(type(model).forward).parameters
    inputs = inputs | {"use_cache": True, next(filter(parameters.__contains__, compat.CACHE_NAMES)): cache}
    prepared = model.prepare_inputs_for_generation(ids, next_sequence_length=num_new, is_first_iteration=True, **inputs)
    if (arguments := intercept(runner, lambda: model(**prepared, return_dict=True))) is None:
        raise NeedsStockLoop("a forward that does not call its text model")
    passed = {name for name, value in arguments.items() if value is not None and value is not False}
    if others := passed - _READ - _NO_EFFECT:
        raise NeedsStockLoop(", ".join(sorted(others)))
    mask: Any = arguments.get("attention_mask")
    original = inputs.get("attention_mask")
    is_2d = isinstance(mask, torch.Tensor) and mask.dim() == 2
    if is_2d and not (mask.all() if original is None else mask.bool().equal(original.bool())):
        raise NeedsStockLoop("a model that changes its attention_mask")
    return arguments


def _masks(stack: StackSpec, masks: Any) -> Iterator[tuple[int, Any]]:
    """Yield each size of window, with 0 for none, and the mask of its layers."""
    for window in {attention.window for attention in stack.attentions}:
        kind = "sliding_attention" if window else "full_attention"
        yield window, masks.get(kind) if isinstance(masks, dict) else masks


def _has_ranges(mask: torch.Tensor, begin: Integers, end: Integers) -> bool:
    """Tell whether each query of a `[queries, keys]` mask sees just its range of keys. The bounds count from the end,
    since the mask of a window may lack the first keys."""
    keys = torch.arange(-mask.shape[1], 0, device=mask.device)
    bounds = torch.from_numpy(np.stack([begin, end])).to(mask.device)[..., None]
    for start, stop in pairwise([*range(0, len(mask), 256), len(mask)]):
        seen = mask[start:stop] if mask.dtype == torch.bool else mask[start:stop] == 0
        if not torch.equal(seen, (keys >= bounds[0, start:stop]) & (keys < bounds[1, start:stop])):
            return False
    return True
