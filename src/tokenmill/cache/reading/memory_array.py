"""`FileSeries`, an array that is a series of files, and the kind of it that lies in memory."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, ascends, copy_ranges, runs, starts_of

_WORTH_A_CALL = 8  # values of one file; fewer are searched for in all the files at once


class Found(NamedTuple):
    """Some ranges of an array."""

    firsts: Ints  # each within its file
    counts: Ints
    values: NDArray[Any]  # of one range after another


class FileSeries(ABC):
    """One column of many files. Each call names a file for each item."""

    lengths: Ints  # of each file
    dtype: np.dtype[Any]

    @abstractmethod
    def copy(
        self, files: Ints, starts: Ints, lengths: Ints, out: NDArray[Any], places: Ints
    ) -> None:
        """Copy ranges, none empty and each within its file, to places in `out`."""

    @abstractmethod
    def take(self, files: Ints, indices: Ints) -> NDArray[Any]:
        """The value at each index."""

    @abstractmethod
    def search(self, files: Ints, values: Ints) -> Ints:
        """For each value, how many of its file's ascending values are no greater."""

    def between(self, files: Ints, lows: Ints, highs: Ints) -> Found:
        """A file's ascending values that are above each low, and up to each high."""
        edges = self.search(files.repeat(2), np.stack([lows, highs], axis=1).ravel())
        firsts, counts = edges[::2], edges[1::2] - edges[::2]
        values, some = np.empty(counts.sum(), self.dtype), np.flatnonzero(counts)
        if len(some):
            self.copy(files[some], firsts[some], counts[some], values, starts_of(counts[some]))
        return Found(firsts, counts, values)


class MemoryArray(FileSeries):
    """The files' values at known places of one array."""

    def __init__(self, values: NDArray[Any], firsts: Ints, lengths: Ints) -> None:
        self.values, self.firsts, self.lengths = values, firsts, lengths
        self.dtype = values.dtype

    @classmethod
    def of(cls, values: NDArray[Any]) -> "MemoryArray":
        return cls(values, np.zeros(1, np.int64), np.array([len(values)]))

    def copy(
        self, files: Ints, starts: Ints, lengths: Ints, out: NDArray[Any], places: Ints
    ) -> None:
        copy_ranges(self.values, self.firsts[files] + starts, lengths, out, places)

    def take(self, files: Ints, indices: Ints) -> NDArray[Any]:
        return self.values.take(self.firsts[files] + indices)

    def search(self, files: Ints, values: Ints) -> Ints:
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
