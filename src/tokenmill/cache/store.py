"""A split as one stream of tokens, whatever shards it is cut into."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, ascends, bounds_of, ranges, starts_of
from tokenmill.cache import format
from tokenmill.cache.checked_files import FileReader
from tokenmill.cache.documents import Column, Documents
from tokenmill.cache.format import ENDS, LINES, ORIGINS, TOKENS, StoredColumn
from tokenmill.cache.memory_array import MemoryArray
from tokenmill.cache.paged_array import PagedArray
from tokenmill.cache.shard_files import ShardFiles
from tokenmill.cache.shards import ShardTable
from tokenmill.storage.folder import Folder

_STORED_AS = {stored.column: stored for stored in format.STORED_COLUMNS}


class TokenStore:
    """Whole-array reads. Offsets count tokens from the start of the split."""

    def __init__(
        self,
        table: ShardTable,
        arrays: Mapping[StoredColumn, PagedArray | MemoryArray],
        *,
        remote: bool = False,
    ) -> None:
        self._arrays = arrays
        self._stored = {column for column, array in arrays.items() if array.lengths.any()}
        self._first_token = bounds_of(table.rows["tokens"])
        self._first_document = bounds_of(table.rows["documents"])
        self._first_record = table.rows["first_record"].astype(np.int64)
        self.num_tokens = int(self._first_token[-1])
        self.num_documents = int(self._first_document[-1])
        self.num_shards = len(table.rows)
        self.dtype = table.token_type
        self.remote = remote  # reads wait on a network

    @classmethod
    def open(cls, folder: Folder, table: ShardTable, *, verify: bool = True) -> "TokenStore":
        """A store of shard files. Without `verify`, pages of tokens are not checked."""
        reader, arrays = FileReader(folder), {}
        files = ShardFiles(reader, table, verify)
        for slot, column in enumerate(table.columns):
            if column.counted_by:
                arrays[column] = PagedArray(
                    reader,
                    partial(files.describe, slot),
                    table.lengths(column),
                    np.dtype(column.dtype or table.token_type),
                    per_token=column.counted_by == "tokens",
                    checked=verify or column is not TOKENS,
                )
        return cls(table, arrays, remote=reader.remote)

    @classmethod
    def of(cls, documents: Documents) -> "TokenStore":
        """A store of documents that are in memory."""
        rows = np.zeros(1, format.shard_row())
        rows["documents"], rows["tokens"] = len(documents), len(documents.tokens)
        values = {TOKENS: documents.tokens, ENDS: np.cumsum(documents.lengths)}
        for stored in format.STORED_COLUMNS:
            if stored.column:
                values[stored] = documents.columns.get(stored.column, np.empty(0, stored.dtype))
        arrays = {stored: MemoryArray.of(each) for stored, each in values.items()}
        return cls(ShardTable("", rows, documents.tokens.dtype), arrays)

    def has(self, column: StoredColumn) -> bool:
        """Whether any shard stores the column. Where none is stored, reads give its default."""
        return column in self._stored

    @property
    def whole(self) -> "TokenStore":
        """The cache's store, of which this may hold only some pieces."""
        return self

    def numbers(self, documents: Ints) -> Ints:
        """The numbers that the given documents have in the cache."""
        return documents

    def cache_offsets(self, documents: Ints, offsets: Ints) -> Ints:
        """Where tokens of the given documents lie in the cache's stream."""
        return offsets

    def in_cache(self, documents: Ints, offsets: Ints) -> tuple[Ints, Ints]:
        """The cache's document that holds each of those tokens, and the token's place in it."""
        numbers = self.numbers(documents)
        return numbers, self.cache_offsets(documents, offsets) - self.whole.spans(numbers)[0]

    def covering(self, first: int, stop: int) -> range:
        """Documents that include all those from a range of the cache's."""
        return range(first, stop)

    def read(self, start: int, stop: int, column: StoredColumn = TOKENS) -> Tokens:
        """One range of the tokens, or of another per-token column, as a fresh array."""
        shards, lows, highs = _shares(self._first_token, start, stop)
        return self._joined(column, shards, lows, highs - lows)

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
        owners, shards, starts, ends = self._by_shard(starts, ends)
        within = starts - self._first_token[shards]
        self._copy(column, shards, within, ends - starts, out, starts + shifts[owners])

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """Where the given documents start and end."""
        shards, within = locate(self._first_document, documents)
        both = within.repeat(2)
        both[::2] -= within > 0
        ends, first = self._arrays[ENDS].take(shards.repeat(2), both), self._first_token[shards]
        return first + ends[::2] * (within > 0), first + ends[1::2]

    def ends(self, documents: Ints) -> Ints:
        """Where the given documents end."""
        shards, within = locate(self._first_document, documents)
        return np.asarray(self._first_token[shards] + self._arrays[ENDS].take(shards, within))

    def ends_within(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """How many documents end after each start and by its stop, and where they end."""
        owners, shards, lows, highs = self._by_shard(starts, stops)
        first = self._first_token[shards]
        _, counts, ends = self._arrays[ENDS].between(shards, lows - first, highs - first)
        offsets = first.repeat(counts)
        offsets += ends
        return np.bincount(owners, counts, len(starts)).astype(np.int64), offsets

    def documents_at(self, offsets: Ints) -> Ints:
        """The document that holds each of the given tokens."""
        shards, within = locate(self._first_token, offsets)
        return self._first_document[shards] + self._arrays[ENDS].search(shards, within)

    def origins(self, documents: Ints) -> Ints:
        """Each document's source record, counted from 0 through all the source files."""
        shards, within = locate(self._first_document, documents)
        return np.asarray(self._first_record[shards] + self._arrays[ORIGINS].take(shards, within))

    def bounds(self, start: int, stop: int) -> Ints:
        """Where the documents from `start` to `stop` begin, and where the last one ends."""
        shards, lows, highs = _shares(self._first_document, max(start - 1, 0), stop)
        ends = self._offsets(ENDS, shards, lows, highs - lows)
        return np.append(0, ends) if start == 0 else ends

    def line_ends(self, start: int, stop: int, column: StoredColumn = LINES) -> Ints:
        """The line ends, or other marks, above token offset `start` and up to `stop`."""
        shards, lows, highs = _shares(self._first_token, start, stop)
        marked = self._arrays[column].lengths[shards] > 0
        shards, edges = shards[marked], np.stack([lows, highs], 1)[marked].ravel()
        lows, highs = self._arrays[column].search(shards.repeat(2), edges).reshape(-1, 2).T
        return self._offsets(column, shards, lows, highs - lows)

    def documents(self, start: int, stop: int, columns: Sequence[Column] = ()) -> Documents:
        """A run of whole documents, with the given stored columns."""
        return self._between(self.bounds(start, stop), np.arange(start, stop), columns)

    def between(self, bounds: Ints, columns: Sequence[Column] = ()) -> Documents:
        """The tokens between consecutive offsets as documents, cut as by `Documents.recut`."""
        return self._between(bounds, self.documents_at(bounds[:-1]), columns)

    def _by_shard(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Ranges of tokens, cut where shards end: each part's range, shard, start and stop."""
        owners, shards = np.arange(len(starts)), _shards_of(self._first_token, starts)
        if (stops > self._first_token[shards + 1]).any():
            count = _shards_of(self._first_token, stops - 1) - shards + 1
            owners, shards = owners.repeat(count), ranges(shards, count)
            starts = np.maximum(starts[owners], self._first_token[shards])
            stops = np.minimum(stops[owners], self._first_token[shards + 1])
        return owners, shards, starts, stops

    def _between(self, bounds: Ints, owners: Ints, columns: Sequence[Column]) -> Documents:
        first, last = int(bounds[0]), int(bounds[-1])

        def values(column: Column) -> NDArray[Any]:
            stored = _STORED_AS[column]
            if column.kind == "token":
                return self.read(first, last, stored)
            if column.kind == "marks":
                return self.line_ends(first, last, stored) - first
            return self.whole._of_documents(stored, self.numbers(owners))

        return Documents(self.read(first, last), np.diff(bounds), {c: values(c) for c in columns})

    def _of_documents(self, column: StoredColumn, documents: Ints) -> NDArray[Any]:
        if column is ORIGINS:
            return self.origins(documents)
        return self._arrays[column].take(*locate(self._first_document, documents))

    def _offsets(self, column: StoredColumn, shards: Ints, starts: Ints, counts: Ints) -> Ints:
        """Ranges of a column whose values count from their shard's start, as offsets."""
        within: Ints = self._joined(column, shards, starts, counts)
        return within + self._first_token[shards].repeat(counts)

    def _joined(
        self, column: StoredColumn, shards: Ints, starts: Ints, counts: Ints
    ) -> NDArray[Any]:
        """A range of each of some shards, one after another."""
        out, some = np.empty(counts.sum(), column.dtype or self.dtype), counts > 0
        if len(out):
            places = starts_of(counts[some])
            self._copy(column, shards[some], starts[some], counts[some], out, places)
        return out

    def _copy(
        self, column: StoredColumn, shards: Ints, starts: Ints, counts: Ints, out: Any, places: Ints
    ) -> None:
        if column.column and (default := column.column.default) is not None:
            held = self._arrays[column].lengths[shards] if self.has(column) else 0 * shards
            if not held.all():
                out[ranges(places[held == 0], counts[held == 0])] = default
                shards, starts, counts, places = np.array([shards, starts, counts, places])[
                    :, held > 0
                ]
        if len(shards):
            self._arrays[column].copy(shards, starts, counts, out, places)


def locate(firsts: Ints, indices: Ints) -> tuple[Ints, Ints]:
    """Each index's shard, and its place there."""
    shards = _shards_of(firsts, indices)
    return shards, indices - firsts[shards]


def _shards_of(firsts: Ints, indices: Ints) -> Ints:
    if len(indices) > 8 * len(firsts) and ascends(indices):  # search for the fewer things
        bounds = indices.searchsorted(firsts)
        return np.arange(len(firsts) - 1).repeat(bounds[1:] - bounds[:-1])
    return firsts.searchsorted(indices, side="right") - 1


def _shares(firsts: Ints, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
    """The shards that a range touches, and where it starts and stops within each."""
    first, last = firsts.searchsorted([start, stop - 1], side="right").tolist()
    shards = np.arange(first - 1, last if start < stop else 0)
    lows = firsts[shards]
    return shards, np.maximum(start - lows, 0), np.minimum(stop, firsts[shards + 1]) - lows
