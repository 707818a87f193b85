"""Joining the documents that share keys into groups, each of which can be judged alone.

This is union-find. Its arrays are files that are mapped into memory, so the system pages them out
if they do not fit.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.kernels import inline, kernel

_WRITTEN_AT_ONCE = 2**18


def mapped_zeros(folder: Path, count: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array in a nameless file, which goes when the array does."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # A full disk is an error here. In a map of a sparse file, it would be a signal.
        for start in range(0, count + 1, _WRITTEN_AT_ONCE):
            file.write(np.zeros(min(_WRITTEN_AT_ONCE, count + 1 - start), dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+"))[:count]


class GroupedDocuments(NamedTuple):
    """The members of the groups of two or more, one group after another."""

    members: Ints
    roots: Ints  # for every document, the first of its group
    places: Ints  # for every document, its place in `members`, or -1

    def batches(self, size: int) -> Iterator[slice]:
        """Ranges of `members` that hold whole groups, about `size` documents at a time."""
        start = 0
        while start < len(self.members):
            stop = _group_end(self.members, self.roots, min(start + size, len(self.members)))
            yield slice(start, stop)
            start = stop


class Groups:
    """Call `join` with all links, and then `finish` once."""

    def __init__(self, documents: int, folder: Path) -> None:
        self._folder = folder
        # How far back each document's parent is. A root has 0, and is its group's first document.
        self._steps: Ints = mapped_zeros(folder, documents, np.int64)

    def join(self, ones: Ints, others: Ints) -> None:
        _join(self._steps, ones, others)

    def finish(self) -> GroupedDocuments:
        roots, places = self._steps, mapped_zeros(self._folder, len(self._steps), np.int64)
        members = mapped_zeros(self._folder, _find_roots(roots, places), np.int64)
        _sort_by_group(roots, places, members)
        return GroupedDocuments(members, roots, places)


def compile_groups() -> None:
    """Call the kernels on no documents."""
    nothing = np.empty(0, np.int64)
    _join(nothing, nothing, nothing)
    _find_roots(nothing, nothing)
    _sort_by_group(nothing, nothing, nothing)
    _group_end(nothing, nothing, 0)


@kernel
def _join(steps: Ints, ones: Ints, others: Ints) -> None:
    for link in range(len(ones)):
        one, other = _root(steps, ones[link]), _root(steps, others[link])
        steps[max(one, other)] = abs(one - other)


@inline
def _root(steps: Ints, document: int) -> int:
    """A document's root. Those on the way get their grandparents as parents, to shorten it."""
    while steps[document]:
        steps[document] += steps[document - steps[document]]
        document -= steps[document]
    return document


@kernel
def _find_roots(steps: Ints, sizes: Ints) -> int:
    """Replace each step with the root, and count each root's group. Return how many are grouped."""
    for document in range(len(steps)):
        root = steps[document - steps[document]] if steps[document] else document
        steps[document] = root
        sizes[root] += 1
    grouped = 0
    for size in sizes:
        if size > 1:
            grouped += size
    return grouped


@kernel
def _sort_by_group(roots: Ints, places: Ints, members: Ints) -> None:
    """A counting sort into `members`. `places` has each root's group size, and is overwritten."""
    filled = 0
    for root, size in enumerate(places):  # each size becomes the end of its group
        if size > 1:
            filled += size
        places[root] = filled if size > 1 else -1
    for document in range(len(roots) - 1, -1, -1):  # a root comes last, and ends at its own place
        root = roots[document]
        if places[root] >= 0:
            places[root] -= 1
            members[places[root]], places[document] = document, places[root]


@kernel
def _group_end(members: Ints, roots: Ints, place: int) -> int:
    """The first place from this one on at which a group ends."""
    while place < len(members) and roots[members[place]] != members[place]:
        place += 1
    return place
