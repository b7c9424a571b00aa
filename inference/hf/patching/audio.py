"""The forward that replaces that of a speech encoder."""

from typing import Any

import torch

from ...families.audio import AudioFamily
from ...layers.frontend import Embedded
from .. import compat
from .forward import BodyForward


class AudioForward(BodyForward):
    family: AudioFamily

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        family, arguments = self.family, self._by_name(args, kwargs)
        unfused = next((name for name in family.unfused if arguments.get(name) is not None), None)
        audio, mask = arguments.get(family.argument), arguments.get("attention_mask")
        if isinstance(audio, torch.Tensor) and isinstance(mask, torch.Tensor) and mask.shape != audio.shape[:2]:
            unfused = "an attention_mask whose shape is not the audio's"
        if reason := unfused or self._fallback_reason(arguments, None):
            return self._fall_back_to_stock(reason, *args, **kwargs)
        (embeddings, features), mask = self.embed(audio, mask)
        options = {name: arguments.get(name) for name in ("output_hidden_states", "output_attentions")}
        done = self.run(options | {"inputs_embeds": embeddings, "attention_mask": mask}, None, match_masked_rows=True)
        if (adapter := self.module._modules.get(family.adapter)) is not None:
            done = done._replace(hidden=adapter(done.hidden))
        extras = family.extra_outputs(arguments, features.to(self.runner.dtype), mask) if family.extra_outputs else {}
        output = compat.model_output(family.output, None, last_hidden_state=done.hidden, **extras)
        for name, value in self._output(arguments | {"return_dict": True}, done).items():
            output[name] = value
        return output if self._option(arguments, "return_dict", True) else output.to_tuple()

    def embed(self, audio: Any, mask: Any = None) -> tuple[Embedded, torch.Tensor | None]:
        """Run the frontend. Return its results, and the mask of their frames."""
        frontend, name = self.runner.model.frontend, self.family.argument
        assert frontend is not None
        if not isinstance(audio, torch.Tensor) or not audio.is_floating_point():
            raise TypeError(f"{name} must be a floating tensor, not {getattr(audio, 'dtype', type(audio).__name__)}")
        bins, shape = frontend.spec.bins, list(audio.shape)
        if audio.dim() < 2 or shape[2:] != [bins] * bool(bins) or not len(audio):
            raise ValueError(f"{name} has shape {shape}, not [batch, {f'frames, {bins}' if bins else 'samples'}]")
        if shape[1] < (minimum := frontend.spec.min_length()):
            raise ValueError(f"{name} has a length of {shape[1]}, and this model needs at least {minimum}: pad it")
        if self.runner.ranks.size > 1:
            self.runner.ranks.agree("input", *shape, mask is None)
        if mask is None:
            return frontend(audio), None
        if not isinstance(mask, torch.Tensor):
            raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
        lengths = [int(length) for length in mask.sum(1).tolist()]
        if not 0 <= min(lengths) <= max(lengths) <= shape[1]:
            raise ValueError("attention_mask must have 1 at audio and 0 at padding")
        frame_mask = self.family.frame_mask(self.module, mask, frontend.spec.lengths(shape[1])[-1])
        return frontend(audio, lengths, frame_mask), frame_mask
