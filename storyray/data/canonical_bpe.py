"""Finds the pairs of BPE tokens that the tokenizer would never put next to each other.

A generator could write "cat" as c + at, which the tokenizer never does. A discriminator would learn
to spot that, and the same text would score differently depending on who wrote it. A sequence is
canonical exactly when each adjacent pair is. So banning pairs keeps every sample canonical, and
rollouts never need to be decoded and encoded again.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Merge = tuple[int, int, int]  # left, right, merged


def banned_pairs(merges: Sequence[Merge], rows: int, columns: int) -> NDArray[np.bool_]:
    """Returns a table that is true at [a, b] if BPE would merge across the border of a and b."""
    right_edges, left_edges = _edges(merges, rows, side=1), _edges(merges, columns, side=0)
    table = np.zeros((rows, columns), dtype=np.bool_)
    for rank, (left, right, _) in enumerate(merges):
        # The two halves must both still lie at the border when this merge's turn comes. At equal
        # ranks BPE merges the leftmost pair first.
        before = [token for token, until in right_edges[left] if until > rank]
        after = [token for token, until in left_edges[right] if until >= rank]
        table[np.ix_(before, after)] = True
    return table


def _edges(merges: Sequence[Merge], tokens: int, side: int) -> dict[int, list[tuple[int, int]]]:
    """Maps each piece to the tokens that have it at one edge as they form, and until which rank."""
    made_by = {merge[2]: rank for rank, merge in enumerate(merges)}
    edges = defaultdict(list)
    for token in range(tokens):
        piece, until = token, len(merges)
        edges[piece].append((token, until))
        while piece in made_by:
            until = made_by[piece]
            piece = merges[until][side]
            edges[piece].append((token, until))
    return edges
