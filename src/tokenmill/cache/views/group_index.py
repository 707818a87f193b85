"""One index for all the groups of a view, so that a thousand groups cost one pass and few files.

It is a selection's index in which each block's documents are sorted by group. A "run" is one
group's documents in one block. A few more columns describe the runs, and a group's own index is
read through those: it has the values that an index of that group alone would have.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tokenmill.arrays import Ints, bounds_of, starts_of
from tokenmill.cache.index import Index, IndexBlock
from tokenmill.cache.parts.store import locate
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.views.formulas import Classes
from tokenmill.cache.views.selection import digest_of, in_passes, piece_block


def group_block(classes: Classes, counts: Ints, bounds: Ints, start: int) -> IndexBlock:
    """One block of the index, from its documents' groups, copies and bounds."""
    names, codes = classes
    held = in_passes(counts * (codes >= 0))[0]
    held = held[np.argsort(codes.astype(np.int16)[held], kind="stable")]
    offsets, documents = bounds.take(held), start + held
    lengths = bounds[1:].take(held) - offsets
    columns, totals = piece_block(documents, offsets, lengths)
    edges = bounds_of(np.bincount(codes[held], minlength=len(names)))
    digests = [digest_of(documents[low:high]) for low, high in pairwise(edges.tolist())]
    runs = {
        "run_names": np.frombuffer(json.dumps(names).encode() + b"\n", np.uint8),
        "run_pieces": np.diff(edges),
        "run_tokens": np.diff(bounds_of(lengths)[edges]),
        "run_distinct": np.bincount(codes + 1, minlength=len(names) + 1)[1:],
        "run_digests": np.array(digests, np.int64),
    }
    nameless = np.count_nonzero(counts[codes < 0])
    return IndexBlock({**columns, **runs}, {**totals, "nameless": int(nameless)})


def group_view_name(index_name: str, group: str) -> str:
    """What one group's own index would be called, from the name of the shared one."""
    return f"view-{checksum(to_json([index_name, group]))}"


def one_of_groups(view_name: str, groups: int) -> str:
    """Names a group's identity. It has their number, since a mixture changes if one is lost."""
    return f"{view_name} of {groups}"


class GroupIndex:
    """The stored index of all the groups, which gives each one's own."""

    def __init__(self, index: Index) -> None:
        self.index, self.totals, self._columns = index, index.totals, index.columns
        listed = index.columns["run_names"][:].tobytes().splitlines()
        self._runs: dict[str, list[int]] = {}
        by_block = [json.loads(names) for names in listed]
        for run, name in enumerate(name for names in by_block for name in names):
            self._runs.setdefault(name, []).append(run)
        self._block_ends = np.cumsum([len(names) for names in by_block])
        self._pieces, self._tokens, self._distinct, self._digests = (
            index.columns[f"run_{name}"][:] for name in ("pieces", "tokens", "distinct", "digests")
        )
        self._first_pieces, self._first_tokens = starts_of(self._pieces), starts_of(self._tokens)
        self.numbers = {name: number for number, name in enumerate(sorted(self._runs))}
        self.left: int | None = None  # how many groups an erasure has left, once that is counted
        self.sketches: list[bytes] = []  # for each group, once a state has asked for one

    def blocks(self) -> Iterator[tuple[Ints, Ints]]:
        """For each block that holds any, the document and the group's number of every piece."""
        numbers, bounds = np.empty(len(self._pieces), np.int64), bounds_of(self._pieces)
        for name, runs in self._runs.items():
            numbers[runs] = self.numbers[name]
        for low, high in pairwise([0, *self._block_ends.tolist()]):
            if low < high:
                documents = self._columns["documents"][bounds[low] : bounds[high]]
                yield documents, numbers[low:high].repeat(self._pieces[low:high])

    def names_with_more_than(self, documents: Ints) -> list[str]:
        """The groups that hold any document but these."""
        if not len(documents) or not self.numbers:
            return list(self.numbers)
        begins_with_one = np.isin(self._columns["documents"][self._first_pieces], documents)

        def has_more(name: str) -> bool:
            runs = self._runs[name]
            if not begins_with_one[runs].all() or self._distinct[runs].sum() > len(documents):
                return True
            held = self.of(name).columns["documents"][:]
            return bool((documents.take(documents.searchsorted(held), mode="clip") != held).any())

        return list(filter(has_more, self.numbers))

    def of(self, name: str) -> Index:
        """A group's index. Its totals also count its `distinct` documents."""
        runs = np.array(self._runs.get(name, []), np.int64)
        pieces, tokens = bounds_of(self._pieces[runs]), bounds_of(self._tokens[runs])
        own = _Runs(pieces, self._first_pieces[runs], tokens)
        skipped = self._first_tokens[runs] - tokens[:-1]
        columns: dict[str, Any] = {
            "documents": _GroupColumn(self._columns["documents"], own, 0 * skipped),
            "ends": _GroupEnds(self._columns["ends"], own, skipped),
            "shifts": _GroupColumn(self._columns["shifts"], own, skipped),
            "block_ends": pieces[runs.searchsorted(self._block_ends)],
        }
        totals = {
            "pieces": int(pieces[-1]),
            "tokens": int(tokens[-1]),
            "distinct": int(self._distinct[runs].sum()),
            "digest": sum(self._digests[runs].tolist()),
        }
        return Index(columns, totals)


class _Runs(NamedTuple):
    pieces: Ints  # the bounds of a group's runs, in its own pieces
    firsts: Ints  # where each begins among all the groups' pieces
    tokens: Ints  # their bounds in its own tokens


class _GroupColumn:
    """One group's part of a shared column, less the tokens of other groups before each run."""

    def __init__(self, shared: Any, runs: _Runs, skipped: Ints) -> None:
        self._shared, self._runs, self._skipped = shared, runs, skipped

    def __len__(self) -> int:
        return int(self._runs.pieces[-1])

    def __getitem__(self, at: ArrayLike | slice) -> Ints:
        places = np.arange(*at.indices(len(self))) if isinstance(at, slice) else np.asarray(at)
        run, within = locate(self._runs.pieces, places.ravel())
        values: Ints = self._shared[self._runs.firsts[run] + within] - self._skipped[run]
        return values.reshape(places.shape)

    def searchsorted(self, values: Ints, side: Literal["right"]) -> Ints:
        """By bisection, since the shared column does not ascend."""
        found = np.zeros(len(values), np.int64)
        for power in reversed(range(len(self).bit_length())):
            further = np.minimum(found + 2**power, len(self))
            found = np.where(self[further - 1] <= values, further, found)
        return found


class _GroupEnds(_GroupColumn):
    """Ends ascend through all the groups, so the shared column can search them."""

    def searchsorted(self, values: Ints, side: Literal["right"]) -> Ints:
        pieces, firsts, tokens = self._runs
        run = tokens[1:-1].searchsorted(values, "right")
        shared = self._shared.searchsorted(values + self._skipped[run], side)
        found: Ints = np.minimum(shared - firsts[run] + pieces[run], len(self))
        return found
