"""Selects rows of a packed matrix without copying, such as one module's part of several that were stacked."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .layout import PANEL, Layout
from .packed import MixedWeight, PackedWeight


@dataclass(frozen=True)
class Selection:
    pieces: tuple[PackedWeight, ...]
    """Ungated views of the matrix. They may hold unselected rows too, since a panel cannot be cut."""
    rows: slice | Tensor | None
    """The selected rows, as indices into the concatenated pieces. None selects all of them."""

    @classmethod
    def of(cls, weight: PackedWeight, rows: Tensor) -> "Selection":
        """Select `rows` of `weight`. The indices are on the CPU, and follow the layer's order."""
        if isinstance(weight, MixedWeight):
            for piece, own in weight.with_rows():
                if own.start <= rows.min() and rows.max() < own.stop:
                    return cls.of(piece, rows - own.start)
            return cls(weight.pieces, rows.to(weight.data.device))
        stored, unit = weight.layout.stored_index(rows), PANEL if weight.layout.panels else 1
        ordered = stored.sort().values
        cuts = [0, *((ordered.diff() > 2 * PANEL).nonzero()[:, 0] + 1).tolist(), len(ordered)]
        spans = [range(int(ordered[a]) // unit * unit, int(ordered[b - 1]) + 1) for a, b in pairwise(cuts)]
        if weight.layout.gated:  # Take both halves of the last panel, so that gate and up have the same pieces.
            spans = [range(span.start, span.stop + -span.stop % unit) for span in spans]
        covered = torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in spans])
        indices, pieces = torch.searchsorted(covered, stored), tuple(_piece(weight, span) for span in spans)
        if not (indices.diff() == 1).all():
            return cls(pieces, indices.to(weight.data.device))
        return cls(pieces, None if len(covered) == len(rows) else slice(int(indices[0]), int(indices[-1]) + 1))

    def unpack(self, dtype: torch.dtype) -> Tensor:
        """Decode the selected rows into a new `[rows, inputs]` matrix."""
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
