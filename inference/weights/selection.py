"""Some rows of a packed matrix, as matrices that share its memory: one module's part of several that were stacked."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .layout import PANEL, Layout
from .packed import PackedWeight


@dataclass(frozen=True)
class Selection:
    pieces: tuple[PackedWeight, ...]
    """None is gated. They may hold other rows too, since a panel cannot be cut."""
    rows: slice | Tensor | None
    """The wanted ones, among those of all pieces in turn. None is all of them."""

    @classmethod
    def of(cls, weight: PackedWeight, rows: Tensor) -> "Selection":
        """`rows` are on the host, and count in the layer's order."""
        stored, unit = weight.layout.stored_index(rows), PANEL if weight.layout.panels else 1
        ordered = stored.sort().values
        cuts = [0, *((ordered.diff() > 2 * PANEL).nonzero()[:, 0] + 1).tolist(), len(ordered)]
        spans = [range(int(ordered[a]) // unit * unit, int(ordered[b - 1]) + 1) for a, b in pairwise(cuts)]
        if weight.layout.gated:  # Both halves of the last panel, so that the gate and its partner have the same pieces.
            spans = [range(span.start, span.stop + -span.stop % unit) for span in spans]
        held = torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in spans])
        places, pieces = torch.searchsorted(held, stored), tuple(_piece(weight, span) for span in spans)
        if not (places.diff() == 1).all():
            return cls(pieces, places.to(weight.data.device))
        return cls(pieces, None if len(held) == len(rows) else slice(int(places[0]), int(places[-1]) + 1))

    def unpack(self, dtype: torch.dtype) -> Tensor:
        """A new `[rows, inputs]` matrix."""
        values = [piece.unpack(dtype) for piece in self.pieces]
        joined = values[0] if len(values) == 1 else torch.cat(values)
        if isinstance(self.rows, slice):
            return joined[self.rows].clone()
        return joined if self.rows is None else joined[self.rows]


def _piece(weight: PackedWeight, span: range) -> PackedWeight:
    layout = Layout(len(span), weight.inputs, False, weight.layout.panels)
    rows = slice(span.start, span.start + layout.stored_rows)
    data = weight.data[slice(rows.start // PANEL, rows.stop // PANEL) if layout.panels else rows]
    parts = weight.parts | {name: weight.parts[name][rows] for name in weight.format.row_parts}
    return PackedWeight(weight.format, layout, data, parts, None if weight.bias is None else weight.bias[rows])
