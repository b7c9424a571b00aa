"""Says what each matrix of a quantized checkpoint has become."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from .packed import MixedWeight
from .store import WeightStore

_NUMBERED = re.compile(r"(\D*)(\d*)(.*)")


def format_lines(stores: Iterable[WeightStore]) -> list[str]:
    """Return a line for each pair of the checkpoint's types and our formats, with the matrices that have it."""
    names = defaultdict(list)
    for name, weight in (item for store in stores for item in store.matrices.items()):
        pieces = weight.pieces if isinstance(weight, MixedWeight) else [weight]
        names[", ".join(f"{piece.source_type or 'float'} as {piece.format.name}" for piece in pieces)].append(name)
    return [f"{formats}: {' '.join(_joined_layers(matrices))}" for formats, matrices in names.items()]


def _joined_layers(names: Iterable[str]) -> Iterator[str]:
    """Join the names that differ only in their first number, as in "layers.{0-3,5}.mlp"."""
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        before, number, after = _NUMBERED.findall(name)[0]
        layers[before, after] += [int(number)] if number else []
    for (before, after), numbers in layers.items():
        runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
        text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        yield before + (f"{{{text}}}" if len(numbers) > 1 else text) + after
