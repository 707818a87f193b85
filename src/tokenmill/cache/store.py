"""A split as one stream of tokens, whatever shards it is cut into."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of, ranges
from tokenmill.cache.columns import Columns, MemoryColumns
from tokenmill.cache.copying import runs
from tokenmill.cache.documents import Column, Documents
from tokenmill.cache.format import (
    ENDS,
    LINES,
    ORIGINS,
    STORED_COLUMNS,
    TOKENS,
    StoredColumn,
    shard_row,
)
from tokenmill.cache.shards import ShardTable


class TokenStore:
    """Whole-array reads. Offsets count tokens from the start of the split."""

    def __init__(self, table: ShardTable, columns: Columns) -> None:
        self._table = table
        self._columns = columns
        self._first_token = bounds_of(table.rows["tokens"])
        self._first_document = bounds_of(table.rows["documents"])
        self.num_tokens = int(self._first_token[-1])
        self.num_documents = int(self._first_document[-1])
        self.dtype = table.token_type
        self.remote = columns.remote

    @classmethod
    def of(cls, documents: Documents) -> "TokenStore":
        """A store of documents that are in memory."""
        rows = np.zeros(1, shard_row())
        rows["documents"], rows["tokens"] = len(documents), len(documents.tokens)
        return cls(ShardTable("", rows, documents.tokens.dtype), MemoryColumns(documents))

    def read(self, start: int, stop: int, column: StoredColumn = TOKENS) -> Tokens:
        """One range of the tokens, or of another per-token column, as a fresh array."""
        out = np.empty(stop - start, column.dtype or self.dtype)
        self.copy(np.array([start]), np.array([stop - start]), out, np.zeros(1, np.int64), column)
        return out

    def copy(
        self, starts: Ints, lengths: Ints, out: Tokens, places: Ints, column: StoredColumn = TOKENS
    ) -> None:
        """Copy many ranges of a per-token column to places in a flat array of its type."""
        if not lengths.all():
            kept = np.flatnonzero(lengths)
            starts, lengths, places = starts[kept], lengths[kept], places[kept]
        if not len(starts):
            return
        ends, shifts = starts + lengths, places - starts
        apart = np.flatnonzero((starts[1:] != ends[:-1]) | (shifts[1:] != shifts[:-1]))
        firsts, lasts = np.concatenate([[0], apart + 1]), np.concatenate([apart, [-1]])
        starts, ends, shifts = starts[firsts], ends[lasts], shifts[firsts]
        if not _ascends(starts):
            order = starts.argsort()
            starts, ends, shifts = starts[order], ends[order], shifts[order]

        shards = _shards_of(self._first_token, starts)
        if (ends > self._first_token[shards + 1]).any():
            count = _shards_of(self._first_token, ends - 1) - shards + 1
            whole, shards = np.repeat(np.arange(len(shards)), count), ranges(shards, count)
            order = shards.argsort(kind="stable")
            whole, shards = whole[order], shards[order]
            starts = np.maximum(starts[whole], self._first_token[shards])
            ends, shifts = np.minimum(ends[whole], self._first_token[shards + 1]), shifts[whole]
        within = starts - self._first_token[shards]
        self._columns.copy(column, shards, within, ends - starts, out, starts + shifts)

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """Where the given documents start and end."""
        shards, within = _locate(self._first_document, documents)
        both = within.repeat(2)
        both[::2] -= within > 0
        ends = self._look_up(ENDS, shards.repeat(2), both, search=False)
        first = self._first_token[shards]
        return first + ends[::2] * (within > 0), first + ends[1::2]

    def ends(self, documents: Ints) -> Ints:
        """Where the given documents end."""
        shards, within = _locate(self._first_document, documents)
        return self._look_up(ENDS, shards, within, search=False) + self._first_token[shards]

    def documents_at(self, offsets: Ints) -> Ints:
        """The document that holds each of the given tokens."""
        shards, within = _locate(self._first_token, offsets)
        found = self._look_up(ENDS, shards, within, search=True)
        return found + self._first_document[shards]

    def origins(self, documents: Ints) -> Ints:
        """Each document's source record, counted from 0 through all the source files."""
        shards, within = _locate(self._first_document, documents)
        records = self._look_up(ORIGINS, shards, within, search=False)
        return records + self._table.rows["first_record"][shards].astype(np.int64)

    def bounds(self, start: int, stop: int) -> Ints:
        """Where the documents from `start` to `stop` begin, and where the last one ends."""
        parts = self._parts(ENDS, self._first_document, max(start - 1, 0), stop)
        ends = [array[low:high] + self._first_token[shard] for shard, array, low, high in parts]
        return np.concatenate([np.zeros(int(start == 0), np.int64), *ends])

    def line_ends(self, start: int, stop: int, column: StoredColumn = LINES) -> Ints:
        """The line ends, or other marks, above token offset `start` and up to `stop`."""
        found = [np.empty(0, np.int64)]
        for shard, lines, *within in self._parts(column, self._first_token, start, stop):
            low, high = lines.searchsorted(within, side="right")
            found.append(lines[low:high] + self._first_token[shard])
        return np.concatenate(found)

    def documents(self, start: int, stop: int, columns: Sequence[Column] = ()) -> Documents:
        """A run of whole documents, with the given stored columns."""
        return self._between(self.bounds(start, stop), np.arange(start, stop), columns)

    def between(self, bounds: Ints, columns: Sequence[Column] = ()) -> Documents:
        """The tokens between consecutive offsets as documents, cut as by `Documents.recut`."""
        return self._between(bounds, self.documents_at(bounds[:-1]), columns)

    def _between(self, bounds: Ints, owners: Ints, columns: Sequence[Column]) -> Documents:
        first, last = int(bounds[0]), int(bounds[-1])
        stored_as = {stored.column: stored for stored in STORED_COLUMNS}

        def values(column: Column) -> NDArray[Any]:
            stored = stored_as[column]
            if column.kind == "token":
                return self.read(first, last, stored)
            if column.kind == "marks":
                return self.line_ends(first, last, stored) - first
            if stored is ORIGINS:
                return self.origins(owners)
            return self._look_up(stored, *_locate(self._first_document, owners), search=False)

        return Documents(self.read(first, last), np.diff(bounds), {c: values(c) for c in columns})

    def _look_up(self, column: StoredColumn, shards: Ints, within: Ints, *, search: bool) -> Ints:
        if _ascends(shards):
            return self._columns.look_up(column, *runs(shards), within, search=search)
        order, answers = shards.argsort(kind="stable"), np.empty_like(within)
        answers[order] = self._look_up(column, shards[order], within[order], search=search)
        return answers

    def _parts(
        self, column: StoredColumn, firsts: Ints, start: int, stop: int
    ) -> Iterator[tuple[int, NDArray[Any], int, int]]:
        """The shards that a range touches, each with its column and its part of the range."""
        first, last = _shards_of(firsts, np.array([start, stop - 1])).tolist()
        shards = range(first, last + 1) if start < stop else range(0)
        for shard, array in zip(shards, self._columns.arrays(shards, column), strict=True):
            low, high = firsts[shard : shard + 2].tolist()
            yield shard, array, max(start, low) - low, min(stop, high) - low


def _shards_of(firsts: Ints, indices: Ints) -> Ints:
    if len(indices) > 8 * len(firsts) and _ascends(indices):  # search for the fewer things
        bounds = indices.searchsorted(firsts)
        return np.arange(len(firsts) - 1).repeat(bounds[1:] - bounds[:-1])
    return firsts.searchsorted(indices, side="right") - 1


def _locate(firsts: Ints, indices: Ints) -> tuple[Ints, Ints]:
    """Each index's shard, and its place there."""
    shards = _shards_of(firsts, indices)
    return shards, indices - firsts[shards]


def _ascends(values: Ints) -> bool:
    return not (values[1:] < values[:-1]).any()
