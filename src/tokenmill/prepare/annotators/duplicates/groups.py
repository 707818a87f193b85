"""Joining the documents that share keys into groups, each of which can be judged alone.

This is union-find on whole arrays. They are files that are mapped into memory, so the system pages
them out if they do not fit.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.arrays import Ints

_BLOCK = 2**18


def mapped_zeros(folder: Path, count: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array in a nameless file, which goes when the array does."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # A full disk is an error here. In a map of a sparse file, it would be a signal.
        for start, stop in _blocks(count + 1):
            file.write(np.zeros(stop - start, dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+"))[:count]


class Groups:
    """Call `join` with all links, and then `batches` once."""

    def __init__(self, documents: int, folder: Path) -> None:
        self._folder = folder
        # A group's root is its first document.
        self._parents: Ints = mapped_zeros(folder, documents, np.int64)
        for start, stop in _blocks(documents):
            self._parents[start:stop] = np.arange(start, stop)

    def join(self, ones: Ints, others: Ints) -> None:
        for start in range(0, len(ones), _BLOCK):
            one, other = (self.roots(each[start : start + _BLOCK]) for each in (ones, others))
            apart = one != other
            roots, places = np.unique(np.append(one[apart], other[apart]), return_inverse=True)
            self._parents[roots] = roots[_components(len(roots), *places.reshape(2, -1))]

    def roots(self, documents: Ints) -> Ints:
        roots: Ints = self._parents[documents]
        climbing = np.flatnonzero(self._parents[roots] != roots)
        moved = climbing
        while len(climbing):
            roots[climbing] = above = self._parents[roots[climbing]]
            climbing = climbing[self._parents[above] != above]
        self._parents[documents[moved]] = roots[moved]
        return roots

    def batches(self, size: int) -> Iterator[Ints]:
        """The members of the groups of two or more, in whole groups, about `size` at a time."""
        members, ends = self._sorted_by_group()
        start = 0
        while start < len(members):
            last = members[min(start + size, len(members)) - 1]
            stop = int(ends[self._parents[last]])
            yield members[start:stop]
            start = stop

    def _sorted_by_group(self) -> tuple[Ints, Ints]:
        """A counting sort. It gives the members, and for each root where its group ends."""
        blocks = list(_blocks(len(self._parents)))
        places: Ints = mapped_zeros(self._folder, len(self._parents), np.int64)
        for start, stop in blocks:
            np.add.at(places, self.roots(np.arange(start, stop)), 1)
        total = 0
        for start, stop in blocks:  # each group's size becomes its start, or -1 if it is alone
            sizes = np.where(places[start:stop] > 1, places[start:stop], 0)
            places[start:stop] = np.where(sizes, total + sizes.cumsum() - sizes, -1)
            total += int(sizes.sum())
        members: Ints = mapped_zeros(self._folder, total, np.int64)
        for start, stop in blocks:
            documents = start + np.flatnonzero(places[self._parents[start:stop]] >= 0)
            documents = documents[self._parents[documents].argsort(kind="stable")]
            roots = self._parents[documents]
            within_group = np.arange(len(roots)) - roots.searchsorted(roots)
            members[places[roots] + within_group] = documents
            np.add.at(places, roots, 1)
        return members, places


def _blocks(count: int) -> Iterator[tuple[int, int]]:
    for start in range(0, count, _BLOCK):
        yield start, min(start + _BLOCK, count)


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
