"""Keyed permutations that are computed, never stored.

A number is a cell of a nearly square grid. Each round of a Feistel network moves it along one axis
by a hash of its place on the other. The few cells past the end are moved again until they land
inside (cycle walking). Sizes and keys are arrays, so one call serves many permutations.
"""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.frozen import FEISTEL_LEAST_SIDE, FEISTEL_ROUNDS
from tokenmill.randomness import GOLDEN, Hashes, below, mix

_ROUND_KEYS = np.arange(1, FEISTEL_ROUNDS + 1, dtype=np.uint64)[:, None] * np.uint64(GOLDEN)


def permute(indices: Ints, sizes: Ints, keys: Hashes) -> Ints:
    """Where each index goes in its key's permutation of `range(size)`."""
    return _walk(indices, sizes, keys, forward=True)


def unpermute(values: Ints, sizes: Ints, keys: Hashes) -> Ints:
    return _walk(values, sizes, keys, forward=False)


def _walk(numbers: Ints, sizes: Ints, keys: Hashes, *, forward: bool) -> Ints:
    moved = _feistel(numbers, sizes, keys, forward)
    outside = np.flatnonzero(moved >= sizes)
    while len(outside):
        their_sizes = sizes if len(sizes) == 1 else sizes[outside]
        their_keys = keys if len(keys) == 1 else keys[outside]
        moved[outside] = _feistel(moved[outside], their_sizes, their_keys, forward)
        outside = outside[moved[outside] >= their_sizes]
    return moved


def _feistel(numbers: Ints, sizes: Ints, keys: Hashes, forward: bool) -> Ints:
    width = np.maximum(np.sqrt(sizes).astype(np.int64), FEISTEL_LEAST_SIDE)
    height = np.maximum(-(-sizes // width), FEISTEL_LEAST_SIDE)
    sides = height.view(np.uint64), width.view(np.uint64)
    line = numbers // width  # much faster than divmod when there is one width
    cell = [line.view(np.uint64), (numbers - line * width).view(np.uint64)]
    rounds = range(len(_ROUND_KEYS))
    for turn in rounds if forward else reversed(rounds):
        moving, other, side = cell[turn % 2], cell[1 - turn % 2], sides[turn % 2]
        round_keys, places = keys + _ROUND_KEYS[turn], sides[1 - turn % 2]
        if len(keys) == len(sizes) == 1 and 2 * places[0] < len(other):  # hash each place once
            table = below(mix(np.arange(places[0], dtype=np.uint64) + round_keys), side)
            distance = table.take(other.view(np.int64))
        else:
            distance = below(mix(other + round_keys), side)
        moving += distance if forward else side - distance
        np.minimum(moving, moving - side, out=moving)  # modulo: a negative difference wraps high
    return (cell[0] * sides[1] + cell[1]).view(np.int64)
