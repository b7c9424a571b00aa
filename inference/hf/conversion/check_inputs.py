"""The self-check's inputs, and the stock model's results on them."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...families.audio import AudioFamily
from ...families.family import Family
from ...layers.positions import RotaryEmbedding
from ..patching.forward import BodyForward
from .clone_model import random_ids

if TYPE_CHECKING:
    from .fp32_model import Fp32Model

ENCODER_STATES = "encoder_hidden_states"
AUDIO = "audio"
"""The input of an audio frontend. The `attention_mask` beside it is that of the frames, and has no padding."""
_SHORT_LENGTH, _LONG_LENGTH, _MAX_POSITIONS = 5, 96, 1 << 14
_ENCODER_STATE_SCALE = 0.2  # T5 does not scale its scores, so larger states would make its attention all near ties.


@dataclass(frozen=True)
class Sample:
    """A forward's arguments and its results, all on the host."""

    inputs: dict[str, Tensor]
    hidden: Tensor
    logits: Tensor | None = None
    """The logits of the whole vocabulary, or of its first tokens."""
    scaled: bool = False
    """Whether the logits are the whole model's, and not just its LM head's."""


@dataclass(frozen=True)
class Reference:
    """The results that ours are compared with."""

    author: str
    batch: Sample
    long_row: Sample | None = None
    """One long row. Windows and rules that depend on the position have an effect only at its end."""
    format: str | None = None
    """The weight format of the packed folder that recorded these results."""
    advice: str = "Try a wider dtype"


def padded_batch(body: BodyForward) -> dict[str, Tensor]:
    """Make two short rows. If they are tokens, the second is padded on the side that this kind of model pads."""
    model = body.runner.model
    shape, generator = (2, min(_SHORT_LENGTH, _num_positions(body))), torch.Generator().manual_seed(0)
    states = torch.randn(*shape, model.stack.hidden_size, generator=generator, dtype=torch.float32, device="cpu")
    mask = torch.ones(shape, dtype=torch.int64, device="cpu")
    if (frontend := model.stack.embedding.frontend) is not None:
        size = 2, frontend.min_length(shape[1]), *([frontend.bins] if frontend.bins else [])
        return {
            AUDIO: torch.randn(size, generator=generator, dtype=torch.float32, device="cpu"),
            "attention_mask": mask,
        }
    # An image or audio clip would make up to 1,500 embeddings, and take a large model a minute.
    if not model.vocabulary:
        return {"inputs_embeds": states, "attention_mask": mask}
    mask[1, 0 if model.stack.causal else -1] = 0
    inputs = {"input_ids": _text_ids(body, *shape), "attention_mask": mask}
    return inputs | ({ENCODER_STATES: states * _ENCODER_STATE_SCALE} if model.stack.reads_encoder else {})


def long_row(body: BodyForward) -> dict[str, Tensor] | None:
    """Make one row of tokens whose tail stands at the model's last positions. None if the stack takes no tokens."""
    model, num_positions = body.runner.model, _num_positions(body)
    if not model.vocabulary:
        return None
    length = min(_LONG_LENGTH, num_positions)
    ids, position_ids = _text_ids(body, 1, length), torch.arange(length, device="cpu")
    # Learned positions follow no rule, and after a jump in them GPT-Neo magnifies any rounding.
    if model.positions is None:
        # Under longrope the last position picks the frequencies for all, so a part of the row would get other ones.
        position_ids[slice(None) if model.uses_long_rope(num_positions) else tail(length)] += num_positions - length
    inputs = {name: x[:1] for name, x in padded_batch(body).items()}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    takes_positions = "position_ids" in inspect.signature(type(body.module).forward).parameters
    return inputs | ({"position_ids": position_ids[None]} if takes_positions else {})


def _text_ids(body: BodyForward, rows: int, length: int) -> Tensor:
    """Draw token ids, none of which stands for an image or a sound."""
    ids, wrapper = random_ids(body.runner.model.vocabulary, rows, length), body.family.wrapper
    placeholders = wrapper.placeholders if wrapper else frozenset()
    ordinary = min(set(range(len(placeholders) + 1)) - placeholders)
    return ids.apply_(lambda token: ordinary if token in placeholders else token)


def tail(length: int) -> slice:
    return slice(length - max(length // 4, 1), None)


def consecutive_length(sample: Sample) -> int:
    """Count the first row's tokens up to the jump in its positions."""
    if (position_ids := sample.inputs.get("position_ids")) is None:
        return sample.inputs["input_ids"].shape[1]
    return int((position_ids[0] - position_ids[0, 0] == torch.arange(position_ids.shape[1], device="cpu")).sum())


def _num_positions(body: BodyForward) -> int:
    """Return how many positions are sure to exist. A config may claim more than the tables and buffers hold, and some
    families keep two rows for padding."""
    table, module = body.runner.model.positions, body.module
    sizes = [_MAX_POSITIONS + 2, *(max(buffer.shape) for buffer in module.buffers() if buffer.dim() > 1)]
    sizes += [getattr(module.config, "max_position_embeddings", sizes[0]), sizes[0] if table is None else len(table)]
    return max(2, min(sizes) - 2)


def run_stock(
    stock: "Fp32Model", family: Family, inputs: dict[str, Tensor], logits_of: Literal["model", "head"] | None
) -> Sample:
    """Return one stack's last hidden states, and the logits of the whole model or of its LM head alone."""
    model = stock.module
    body, head = model.base_model.get_submodule(family.body), None if family.name else model.get_output_embeddings()
    kwargs: dict[str, Any] = {name: x.to(stock.device) for name, x in inputs.items()}
    with stock.running("Running the self-check"):
        if isinstance(family, AudioFamily):
            return Sample(inputs, _run_on_audio(body, family, kwargs[AUDIO]).cpu())
        if family.stem is not None:
            return Sample(inputs, _run_blocks(model, family, family.stem.blocks, kwargs["inputs_embeds"]).cpu())
        kwargs |= {"use_cache": False, "output_hidden_states": False, "output_attentions": False, "return_dict": True}
        if getattr(body.config, "output_router_logits", False):  # transformers would need its hooks for them.
            kwargs["output_router_logits"] = False
        if family.wrapper is not None:  # We skip the wrapper for text, so its results are the ones to match.
            body, types = model.base_model, (x for x in family.wrapper.arguments if x.endswith("token_type_ids"))
            kwargs |= dict.fromkeys(types, torch.zeros_like(kwargs["input_ids"]))
        if logits_of != "model":
            hidden = body(**kwargs)[0]
            logits = head(fit_width(hidden, head.weight.shape[1])).cpu() if logits_of and head is not None else None
            return Sample(inputs, hidden.cpu(), logits)
        if ENCODER_STATES in kwargs:
            kwargs |= {f"decoder_{name}": kwargs.pop(name) for name in ("input_ids", "attention_mask")}
            kwargs["encoder_outputs"] = (kwargs.pop(ENCODER_STATES),)
        outputs: list[Tensor] = []
        with body.register_forward_hook(lambda module, args, output: outputs.append(output[0])):
            logits = model(**kwargs).logits
        return Sample(inputs, outputs[0].cpu(), logits.cpu(), scaled=True)


def _run_on_audio(body: Any, family: AudioFamily, audio: Tensor) -> Tensor:
    if family.adapter:  # It stays in torch, and shortens the rows. `body` is a copy.
        setattr(body, family.adapter, None)
    return body(audio, output_hidden_states=False, output_attentions=False, return_dict=True)[0]


def _run_blocks(model: Any, family: Family, blocks: str, hidden: Tensor) -> Tensor:
    options, length = {}, hidden.shape[1]
    for rope in family.stack.ropes[:1]:
        cos_sin = torch.from_numpy(RotaryEmbedding(rope).cos_sin(np.arange(length), length)).to(hidden.device)
        options["position_embeddings"] = tuple(half.repeat(1, 2) for half in cos_sin.chunk(2, 1))
    for block in model.base_model.get_submodule(family.body).get_submodule(blocks):
        masked = "attention_mask" in inspect.signature(block.forward).parameters
        hidden = block(hidden, None, **options) if masked else block(hidden, **options)
    norm = family.stack.final_norm
    return hidden if norm is None else model.base_model.get_submodule(norm.path)(hidden)


def fit_width(hidden: Tensor, width: int) -> Tensor:
    """Cut or pad the hidden states, for an LM head that follows layers of its own."""
    return F.pad(hidden, (0, width - hidden.shape[-1]))
