"""The self-check's inputs, and the stock model's results on them."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...families.family import Family
from ..patching.forward import BodyForward
from .twins import random_ids

if TYPE_CHECKING:
    from .fp32_model import Fp32Model

ENCODER_STATES = "encoder_hidden_states"
_SHORT, _LONG, _FARTHEST = 5, 96, 1 << 14
_ENCODER_STATE_SIZE = 0.2  # T5 does not scale its scores, so larger states would make its attention all near ties.


@dataclass(frozen=True)
class Sample:
    """A forward's arguments and its results, all on the host."""

    inputs: dict[str, Tensor]
    hidden: Tensor
    logits: Tensor | None = None
    """The logits of the whole vocabulary, or of its first tokens."""
    scaled: bool = False
    """The logits are the model's, and not just its head's."""


@dataclass(frozen=True)
class Reference:
    """The results that ours are compared with."""

    author: str
    batch: Sample
    long_row: Sample | None = None
    """Windows and rules that depend on the position show only at its end."""
    format: str | None = None
    """The weight format of the packed folder that recorded these results."""
    advice: str = "Try a wider dtype"


def padded_batch(body: BodyForward) -> dict[str, Tensor]:
    """Make two short rows. If they are tokens, the second is padded on the side that this kind of model pads."""
    model = body.runner.model
    shape, generator = (2, min(_SHORT, _positions(body))), torch.Generator().manual_seed(0)
    states = torch.randn(*shape, model.stack.hidden_size, generator=generator, dtype=torch.float32, device="cpu")
    mask = torch.ones(shape, dtype=torch.int64, device="cpu")
    if not model.vocabulary:  # An image or a sound would make up to 1,500 embeddings, and take a large model a minute.
        return {"inputs_embeds": states, "attention_mask": mask}
    mask[1, 0 if model.stack.causal else -1] = 0
    inputs = {"input_ids": random_ids(model.vocabulary, *shape), "attention_mask": mask}
    return inputs | ({ENCODER_STATES: states * _ENCODER_STATE_SIZE} if model.stack.reads_encoder else {})


def long_row(body: BodyForward) -> dict[str, Tensor] | None:
    """Make one row of tokens whose tail stands at the model's last positions. None if the stack takes no tokens."""
    model, positions = body.runner.model, _positions(body)
    if not model.vocabulary:
        return None
    length = min(_LONG, positions)
    ids, places = random_ids(model.vocabulary, 1, length), torch.arange(length, device="cpu")
    # Learned positions follow no rule, and after a jump in them GPT-Neo magnifies any rounding.
    if model.positions is None:
        # Under longrope the last position picks the frequencies for all, so a part of the row would get other ones.
        places[slice(None) if model.is_long(positions) else tail(length)] += positions - length
    inputs = {name: x[:1] for name, x in padded_batch(body).items()}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    takes_positions = "position_ids" in inspect.signature(type(body.module).forward).parameters
    return inputs | ({"position_ids": places[None]} if takes_positions else {})


def tail(length: int) -> slice:
    return slice(length - max(length // 4, 1), None)


def consecutive_length(sample: Sample) -> int:
    """Count the first row's tokens up to the jump in its positions."""
    if (places := sample.inputs.get("position_ids")) is None:
        return sample.inputs["input_ids"].shape[1]
    return int((places[0] - places[0, 0] == torch.arange(places.shape[1], device="cpu")).sum())


def _positions(body: BodyForward) -> int:
    """Return how many positions are sure to exist. A config may claim more than the tables and buffers hold, and some
    families keep two rows for padding."""
    table, module = body.runner.model.positions, body.module
    sizes = [_FARTHEST + 2, *(max(buffer.shape) for buffer in module.buffers() if buffer.dim() > 1)]
    sizes += [getattr(module.config, "max_position_embeddings", sizes[0]), sizes[0] if table is None else len(table)]
    return max(2, min(sizes) - 2)


def run_stock(
    stock: "Fp32Model", family: Family, inputs: dict[str, Tensor], logits_of: Literal["model", "head"] | None
) -> Sample:
    """Return one stack's last hidden states, and the logits of the whole model or of its LM head alone."""
    model = stock.module
    body, head = model.base_model.get_submodule(family.body), None if family.name else model.get_output_embeddings()
    given: dict[str, Any] = {name: x.to(stock.device) for name, x in inputs.items()}
    with stock.running("Running the self-check"):
        if family.stem is not None:
            return Sample(inputs, _run_blocks(model, family, family.stem.blocks, given["inputs_embeds"]).cpu())
        given |= {"use_cache": False, "output_hidden_states": False, "output_attentions": False, "return_dict": True}
        if getattr(model.config, "output_router_logits", False):  # transformers would need its hooks for them.
            given["output_router_logits"] = False
        if logits_of != "model":
            hidden = body(**given)[0]
            logits = head(fit_width(hidden, head.weight.shape[1])).cpu() if logits_of and head is not None else None
            return Sample(inputs, hidden.cpu(), logits)
        if ENCODER_STATES in given:
            given |= {f"decoder_{name}": given.pop(name) for name in ("input_ids", "attention_mask")}
            given["encoder_outputs"] = (given.pop(ENCODER_STATES),)
        outputs: list[Tensor] = []
        with body.register_forward_hook(lambda module, args, output: outputs.append(output[0])):
            logits = model(**given).logits
        return Sample(inputs, outputs[0].cpu(), logits.cpu(), scaled=True)


def _run_blocks(model: Any, family: Family, blocks: str, hidden: Tensor) -> Tensor:
    for block in model.base_model.get_submodule(family.body).get_submodule(blocks):
        masked = "attention_mask" in inspect.signature(block.forward).parameters
        hidden = block(hidden, None) if masked else block(hidden)
    norm = family.stack.final_norm
    return hidden if norm is None else model.base_model.get_submodule(norm.path)(hidden)


def fit_width(hidden: Tensor, width: int) -> Tensor:
    """Cut or pad the hidden states, for an LM head that follows layers of its own."""
    return F.pad(hidden, (0, width - hidden.shape[-1]))
