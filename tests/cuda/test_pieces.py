"""How a step is split for the attention kernels, whose grid sizes and workspaces depend on the bounds of `Pieces`."""

from collections import Counter

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inference.batching.attention_schedule import SPLIT_TILES, Pieces
from inference.runtime.abi import TOKEN

sequences = st.lists(
    st.tuples(st.sampled_from([0, 100, 129, 700, 40_000]), st.sampled_from([1, 8, 9, 65, 200])), max_size=40
)


def split_step(sequences, kv_heads, decoded=-1):
    """Split a step of (cached keys, new tokens) sequences.

    Return the `Pieces`, tokens, single-token pieces and tiles.
    """
    tokens = [
        (0, 0, 0, row, at, 0, at + 1) for row, (past, new) in enumerate(sequences) for at in range(past, past + new)
    ]
    pieces = Pieces(max(len(tokens), 1), kv_heads, 132)
    out = np.zeros((pieces.nbytes // 16, 4), np.int32)
    pieces.write(np.array(tokens, TOKEN), min(decoded, len(tokens)), out)
    (singles, tiles, _, _), *rest = out.tolist()
    return pieces, tokens, rest[:singles], rest[singles : singles + tiles]


@settings(max_examples=200)
@given(sequences, st.sampled_from([1, 8, 600]), st.integers(-1, 30))
@example([(129, 1)] * 40, 16, -1)
def test_every_part_of_every_token_is_there_once_and_within_the_bounds(sequences, kv_heads, decoded):
    pieces, tokens, singles, tiles = split_step(sequences, kv_heads, decoded)
    assert len(singles) <= pieces.max_singles and len(tiles) <= pieces.max_tiles
    covered = Counter()
    for listed, max_split_pieces in (singles, pieces.split_singles), (tiles, SPLIT_TILES):
        for index, (first, count, split, splits) in enumerate(listed):
            assert splits == 1 or index < max_split_pieces
            assert listed[index - split :][:splits] == [[first, count, part, splits] for part in range(splits)]
            assert count <= 64 and tokens[first][3] == tokens[first + count - 1][3]
            covered.update(range(first, first + count) if split == 0 else ())
    assert sorted(covered.elements()) == list(range(len(tokens)))


def test_long_keys_are_split_whatever_shares_the_step():
    _, _, singles, tiles = split_step([*[(100, 1)] * 100, (32_000, 1), (32_000, 20)], 8)
    assert (singles[0], len(singles), tiles[0]) == ([100, 1, 0, 32], 132, [101, 20, 0, SPLIT_TILES])
