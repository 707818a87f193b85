"""An array that stands for a series of files, and lies in memory."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, ascends, starts_of
from tokenmill.cache.copying import copy_ranges, runs

if TYPE_CHECKING:
    from tokenmill.cache.paged_array import PagedArray

_WORTH_A_CALL = 8  # values of one file; fewer are searched for in all the files at once


class Found(NamedTuple):
    """Some ranges of an array."""

    firsts: Ints  # each within its file
    counts: Ints
    values: NDArray[Any]  # of one range after another


class MemoryArray:
    """The files' values at known places of one array. Each call names a file for each item."""

    def __init__(self, values: NDArray[Any], firsts: Ints, lengths: Ints) -> None:
        self.values, self.firsts, self.lengths = values, firsts, lengths
        self.dtype = values.dtype

    @classmethod
    def of(cls, values: NDArray[Any]) -> "MemoryArray":
        return cls(values, np.zeros(1, np.int64), np.array([len(values)]))

    def copy(
        self, files: Ints, starts: Ints, lengths: Ints, out: NDArray[Any], places: Ints
    ) -> None:
        """Copy ranges, none empty and each within its file, to places in `out`."""
        copy_ranges(self.values, self.firsts[files] + starts, lengths, out, places)

    def take(self, files: Ints, indices: Ints) -> NDArray[Any]:
        return self.values.take(self.firsts[files] + indices)

    def search(self, files: Ints, values: Ints) -> Ints:
        """For each value, how many of its file's ascending values are no greater."""
        order = slice(None) if ascends(files) else files.argsort(kind="stable")
        touched, bounds = runs(files[order])
        if len(values) < _WORTH_A_CALL * len(touched):
            return self.bisect(files, values, np.zeros_like(files), self.lengths[files])
        values, (found, answers) = values[order], np.empty((2, len(values)), np.int64)
        for file, (low, high) in zip(touched, pairwise(bounds), strict=True):
            held = self.values[self.firsts[file] : self.firsts[file] + self.lengths[file]]
            found[low:high] = held.searchsorted(values[low:high], "right")
        answers[order] = found
        return answers

    def bisect(self, files: Ints, values: Ints, lows: Ints, highs: Ints) -> Ints:
        """As `search`, for answers that are known to lie between two indices."""
        firsts = self.firsts[files]
        found, stops = firsts + lows, firsts + highs
        for bit in reversed(range(int((highs - lows).max(initial=0)).bit_length())):
            tried = np.minimum(found + 2**bit, stops)
            np.copyto(found, tried, where=self.values.take(tried - 1) <= values)
        return found - firsts

    def between(self, files: Ints, lows: Ints, highs: Ints) -> Found:
        """A file's ascending values that are above each low, and up to each high."""
        return search_between(self, files, lows, highs)


def search_between(
    array: "MemoryArray | PagedArray", files: Ints, lows: Ints, highs: Ints
) -> Found:
    """`between`, as a search and a copy."""
    edges = array.search(files.repeat(2), np.stack([lows, highs], axis=1).ravel())
    firsts, counts = edges[::2], edges[1::2] - edges[::2]
    values, some = np.empty(counts.sum(), array.dtype), np.flatnonzero(counts)
    if len(some):
        array.copy(files[some], firsts[some], counts[some], values, starts_of(counts[some]))
    return Found(firsts, counts, values)
