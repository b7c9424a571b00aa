"""An encoder's output as a decoder's cross-attention reads it: keys and values for every layer, made once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..cache.paged import PagedLayout, PagedView, PageTables
from ..cache.view import CacheView
from ..runtime.abi import Table
from .step import DenseMask, Integers


class EncodedInput:
    """The keys and values of one input, without its padding. All sequences that continue it, such as beams, share
    them, and nothing changes them."""

    def __init__(self, layout: PagedLayout, tables: PageTables, length: int) -> None:
        self.tables, self.length, self.view = tables, length, PagedView(layout, [tables])


@dataclass(frozen=True)
class EncoderKeys:
    """The encoder's keys and values for one step. The arrays have an element for each of the decoder's cache rows."""

    view: CacheView
    rows: Integers
    """The row of `view` that each one reads."""
    first: Integers
    last: Integers
    dense: DenseMask | None = None

    @classmethod
    def of(cls, inputs: Sequence[EncodedInput]) -> "EncoderKeys":
        """Gather the inputs, of which there is one for each of the decoder's cache rows."""
        rows = {encoded: row for row, encoded in enumerate(dict.fromkeys(inputs))}
        view = inputs[0].view
        if len(rows) > 1:
            view = PagedView(view.layout, [encoded.tables for encoded in rows])
        return cls(view, *np.array([(rows[encoded], 0, encoded.length) for encoded in inputs]).T)

    def table(self, tokens: Table) -> Table:
        """Return the same tokens, seeing the encoder's keys in place of their own."""
        table, rows = tokens.copy(), tokens["row"]
        table["row"], table["first"], table["last"] = self.rows[rows], self.first[rows], self.last[rows]
        return table
