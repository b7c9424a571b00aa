"""An encoder's output as a decoder's cross-attention reads it: keys and values for every layer, made once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..cache.paged import PagedView, PageLayout, Pages
from ..cache.view import CacheView
from ..runtime.abi import Table
from .step import DenseMask, Integers


@dataclass(frozen=True)
class EncoderKeys:
    """For one step. The arrays have an element for each of the decoder's cache rows."""

    view: CacheView
    rows: Integers
    """Its row of `view`."""
    first: Integers
    last: Integers
    dense: DenseMask | None = None

    def table(self, tokens: Table) -> Table:
        """The same tokens, seeing the encoder's keys in place of their own."""
        table, rows = tokens.copy(), tokens["row"]
        table["row"], table["first"], table["last"] = self.rows[rows], self.first[rows], self.last[rows]
        return table


class Encoded:
    """Those of one input, without its padding. All the sequences that continue it, such as beams, share them."""

    def __init__(self, layout: PageLayout, pages: Pages, length: int) -> None:
        self.pages, self.length, self.view = pages, length, PagedView(layout, [pages])


def keys_of(inputs: Sequence[Encoded]) -> EncoderKeys:
    """There is one of `inputs` for each of the decoder's cache rows."""
    distinct = {each: row for row, each in enumerate(dict.fromkeys(inputs))}
    view = inputs[0].view
    if len(distinct) > 1:
        view = PagedView(view.layout, [each.pages for each in distinct])
    return EncoderKeys(view, *np.array([(distinct[each], 0, each.length) for each in inputs]).T)
