"""Joining linked documents into clusters, and choosing the one of each to keep.

This is union-find on whole arrays. Its 32 bytes a document are a file that is mapped into memory,
so the system pages them out if they do not fit.
"""

from typing import IO

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints

_BLOCK = 2**18


class Clusters:
    """Call `join` with all links, then `count`, then `offer` with all documents."""

    def __init__(self, documents: int, file: IO[bytes]) -> None:
        self._blocks = [(at, min(at + _BLOCK, documents)) for at in range(0, documents, _BLOCK)]
        for start, stop in self._blocks:  # a full disk is an error here, and a signal in a map
            file.write(np.arange(start, stop).data)
        for start, stop in self._blocks * 3:
            file.write(bytes(8 * (stop - start)))
        file.flush()
        arrays = np.asarray(np.memmap(file, np.int64, "r+", shape=(4, documents)))
        # A cluster's root is its first document, and the other three arrays are by root.
        self._parents, self._sizes = arrays[:2]
        self._kept, self._scores = arrays[2], arrays[3].view(np.float64)  # `_kept` counts from 1

    def join(self, ones: Ints, others: Ints) -> None:
        for start in range(0, len(ones), _BLOCK):
            one, other = (self._roots(each[start : start + _BLOCK]) for each in (ones, others))
            apart = one != other
            roots, places = np.unique(np.append(one[apart], other[apart]), return_inverse=True)
            self._parents[roots] = roots[_components(len(roots), *places.reshape(2, -1))]

    def count(self) -> None:
        for start, stop in self._blocks:
            np.add.at(self._sizes, self._roots(np.arange(start, stop)), 1)

    def offer(self, first: int, scores: NDArray[np.float64]) -> None:
        """Keep each of some consecutive documents, unless its cluster has kept one as good."""
        roots = self._parents[first : first + len(scores)]
        order = np.lexsort((-scores, roots))
        best = order[np.diff(roots[order], prepend=-1) != 0]
        best = best[(self._kept[roots[best]] == 0) | (scores[best] > self._scores[roots[best]])]
        self._kept[roots[best]], self._scores[roots[best]] = first + best + 1, scores[best]

    def settle(self) -> None:
        """Let no document that is offered later replace one that is kept by now."""
        self._scores[:] = np.inf

    def rows(self, start: int, stop: int) -> tuple[NDArray[np.bool_], Ints, Ints]:
        """For some documents: whether another is kept in its place, its root, and their number."""
        roots = self._parents[start:stop].copy()
        return self._kept[roots] - 1 != np.arange(start, stop), roots, self._sizes[roots]

    def _roots(self, documents: Ints) -> Ints:
        roots: Ints = self._parents[documents]
        climbing = np.flatnonzero(self._parents[roots] != roots)
        moved = climbing
        while len(climbing):
            roots[climbing] = above = self._parents[roots[climbing]]
            climbing = climbing[self._parents[above] != above]
        self._parents[documents[moved]] = roots[moved]
        return roots


def _components(count: int, ones: Ints, others: Ints) -> Ints:
    """The least node that each node of a graph is connected to."""
    labels = np.arange(count)
    while len(ones):
        np.minimum.at(labels, np.maximum(ones, others), np.minimum(ones, others))
        while not np.array_equal(above := labels[labels], labels):
            labels = above
        ones, others = labels[ones], labels[others]
        apart = ones != others
        ones, others = ones[apart], others[apart]
    return labels
