"""The weights of a multi-token prediction head."""

from dataclasses import replace

from ...spec import ModelSpec, Ref, StackSpec
from ..precision import Precision
from ..quantized import INT8
from .entry import Entry, norm_entries
from .stack import model_entries

MTP = "mtp."
"""The prefix of the head's weights in its model's store."""
MTP_INPUTS = "embedding", "hidden"
"""The head's two inputs, in the order of its projection's columns. Each has a norm and a half of that projection."""


def mtp_entries(stack: StackSpec, precision: Precision) -> list[Entry]:
    """List the weights of the head that has this stack, without their prefix. They have at least 8 bits: the head is
    small, and each guess that rounding spoils wastes a row of a step."""
    entries, width = model_entries(ModelSpec(stack)), stack.hidden_size
    for name in MTP_INPUTS:
        entries += norm_entries(f"{name}_input.norm", stack.final_norm, width)
        entries.append(Entry(f"{name}_input.project", "MTP projection", "linear", Ref(()), (width, width)))
    return [replace(entry, format=INT8) for entry in entries] if precision.weights.quantized else entries
