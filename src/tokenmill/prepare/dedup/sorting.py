"""Bringing equal hashes together.

NumPy sorts plain integers several times faster than it finds their order. So a key gives up its
low 24 bits to hold its item's position, which also keeps the copies of an item in their order.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints, ranges
from tokenmill.prepare.dedup.intervals import Mask
from tokenmill.randomness import Hashes

_POSITION = np.uint64(2**24 - 1)
_BLOCK = 2**14  # so that the work after the sort stays in the processor's cache


class SortedHashes(NamedTuple):
    """Some items, in the order of their hashes."""

    keys: Hashes
    checks: Hashes
    positions: Ints
    previous: Ints  # the position of the item before each one
    repeats: Mask  # the items that equal the one before them

    def copies(self) -> tuple[Ints, Ints]:
        """The position of each repeat, and of the copy before it."""
        places = np.flatnonzero(self.repeats)
        return self.positions.take(places), self.previous.take(places)


def sorted_blocks(keys: Hashes, checks: Hashes, real: Mask | None = None) -> Iterator[SortedHashes]:
    """Sort the real items. This uses up `keys`."""
    count = 0
    for start in range(0, len(keys), _BLOCK):
        numbered = keys[start : start + _BLOCK] & ~_POSITION
        numbered |= np.arange(start, start + len(numbered), dtype=np.uint64)
        if real is not None:
            numbered = numbered[real[start : start + _BLOCK]]
        keys[count : count + len(numbered)] = numbered
        count += len(numbered)
    keys = keys[:count]
    keys.sort()
    cuts = np.unique(keys.searchsorted(keys[::_BLOCK] & ~_POSITION)).tolist()
    for low, high in pairwise([*cuts, count]):
        block = _block(keys[low:high], checks)
        for start in range(0, high - low, 2 * _BLOCK):  # one item may have millions of copies
            yield SortedHashes._make(array[start : start + 2 * _BLOCK] for array in block)


def positions_in(keys: Hashes) -> Ints:
    return (keys & _POSITION).view(np.int64)


def partition_starts(count: int) -> Hashes:
    """Where each but the first of some equal ranges of keys begins. None divides equal hashes."""
    return np.array([(n << 64) // count for n in range(1, count)], np.uint64) & ~_POSITION


def _block(keys: Hashes, all_checks: Hashes) -> SortedHashes:
    """`keys` are sorted, and hold all the copies of each of their items."""
    positions = positions_in(keys)
    checks = all_checks.take(positions, mode="clip")
    same_key = keys[1:] ^ keys[:-1] <= _POSITION
    # Different items that share a key are few. Sort those by their checks too.
    if len(clashes := np.flatnonzero(same_key & (checks[1:] != checks[:-1]))):
        shared = np.unique(keys[clashes] & ~_POSITION)
        low, high = keys.searchsorted(shared), keys.searchsorted(shared | _POSITION, side="right")
        places = ranges(low, high - low)
        order = places[np.lexsort((checks[places], keys[places] & ~_POSITION))]
        for array in keys, checks, positions:
            array[places] = array[order]
    repeats = np.append(False, same_key & (checks[1:] == checks[:-1]))
    return SortedHashes(keys, checks, positions, np.roll(positions, 1), repeats)
