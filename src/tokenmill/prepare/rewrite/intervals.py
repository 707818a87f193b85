"""Sets of positions, as an array of starts over an array of ends."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints

Mask: TypeAlias = NDArray[np.bool_]


def merged(starts: NDArray[np.integer[Any]], ends: NDArray[np.integer[Any]]) -> Ints:
    """The union of intervals that come in any order."""
    starts, ends = np.sort(starts), np.sort(ends)
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.array(
        [np.append(starts[:1], starts[gaps + 1]), np.append(ends[gaps], ends[-1:])], np.int64
    )


def covered(starts: Ints, ends: Ints, *, size: int) -> Mask:
    """Which of the positions below `size` lie in any of the intervals."""
    edges = merged(starts, ends).T.ravel().clip(0, size)
    lengths = np.diff(edges, prepend=0, append=size)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def intervals_of(mask: Mask) -> Ints:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
