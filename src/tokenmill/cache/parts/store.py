"""A dataset as one stream of tokens, whatever parts and shards it is cut into."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, ascends, bounds_of, ranges, starts_of
from tokenmill.cache.documents import Column, Documents
from tokenmill.cache.parts.shard_files import ShardFiles
from tokenmill.cache.reading.checked_files import PagedFile, WidenedFile
from tokenmill.cache.reading.memory_array import FileSeries, MemoryArray
from tokenmill.cache.reading.paged_array import PagedArray
from tokenmill.cache.stored import format
from tokenmill.cache.stored.format import ENDS, LINES, ORIGINS, TOKENS, StoredColumn

_STORED_AS = {stored.column: stored for stored in format.STORED_COLUMNS}


class TokenStore(ABC):
    """Whole-array reads of documents. Offsets count tokens from the start of the first.

    A `ShardStore` holds all the documents of some parts, and a `Selection` some pieces of those.
    """

    num_documents: int
    num_tokens: int
    dtype: np.dtype[Any]
    remote: bool  # reads wait on a network

    @property
    @abstractmethod
    def whole(self) -> "ShardStore":
        """The store of the parts, of which this may hold only some pieces."""

    @abstractmethod
    def numbers(self, documents: Ints) -> Ints:
        """The numbers that the given documents have in the whole."""

    @abstractmethod
    def cache_offsets(self, documents: Ints, offsets: Ints) -> Ints:
        """Where tokens of the given documents lie in the whole's stream."""

    @abstractmethod
    def covering(self, first: int, stop: int) -> range:
        """Documents that include all those from a range of the whole's, and perhaps others."""

    @abstractmethod
    def read(self, start: int, stop: int, column: StoredColumn = TOKENS) -> Tokens:
        """One range of the tokens, or of another per-token column, as a fresh array."""

    @abstractmethod
    def copy(
        self, starts: Ints, lengths: Ints, out: Tokens, places: Ints, column: StoredColumn = TOKENS
    ) -> None:
        """Copy many ranges of a per-token column to places in a flat array."""

    @abstractmethod
    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """Where the given documents start and end."""

    @abstractmethod
    def ends(self, documents: Ints) -> Ints:
        """Where the given documents end."""

    @abstractmethod
    def ends_within(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """How many documents end after each start and by its stop, and where they end."""

    @abstractmethod
    def documents_at(self, offsets: Ints) -> Ints:
        """The document that holds each of the given tokens."""

    @abstractmethod
    def bounds(self, start: int, stop: int) -> Ints:
        """Where the documents from `start` to `stop` begin, and where the last one ends."""

    @abstractmethod
    def line_ends(self, start: int, stop: int, column: StoredColumn = LINES) -> Ints:
        """The line ends, or other marks, above token offset `start` and up to `stop`."""

    def has(self, column: StoredColumn) -> bool:
        """Whether any shard stores the column. Where none is stored, reads give its default."""
        return column in self.whole.stored_columns

    def origins(self, documents: Ints) -> Ints:
        """Each document's source record, counted from 0 through all the parts' source files."""
        return self.whole.of_documents(ORIGINS, self.numbers(documents))

    def held(self, first: int, stop: int) -> Ints:
        """The document of each piece that it holds of a range of the whole's documents."""
        near = self.covering(first, stop)
        numbers = self.numbers(np.arange(near.start, near.stop))
        return numbers[(first <= numbers) & (numbers < stop)]

    def copies(self, first: int, stop: int) -> Ints:
        """How many pieces it holds of each of that range's documents."""
        return np.bincount(self.held(first, stop) - first, minlength=stop - first)

    def in_cache(self, documents: Ints, offsets: Ints) -> tuple[Ints, Ints]:
        """The whole's document that holds each of those tokens, and the token's place in it."""
        numbers = self.numbers(documents)
        return numbers, self.cache_offsets(documents, offsets) - self.whole.spans(numbers)[0]

    def documents(self, start: int, stop: int, columns: Sequence[Column] = ()) -> Documents:
        """A run of whole documents, with the given stored columns."""
        return self._between(self.bounds(start, stop), np.arange(start, stop), columns)

    def between(self, bounds: Ints, columns: Sequence[Column] = ()) -> Documents:
        """The tokens between consecutive offsets as documents, cut as by `Documents.recut`."""
        return self._between(bounds, self.documents_at(bounds[:-1]), columns)

    def _between(self, bounds: Ints, owners: Ints, columns: Sequence[Column]) -> Documents:
        first, last = int(bounds[0]), int(bounds[-1])

        def values(column: Column) -> NDArray[Any]:
            stored = _STORED_AS[column]
            if column.kind == "token":
                return self.read(first, last, stored)
            if column.kind == "marks":
                return self.line_ends(first, last, stored) - first
            return self.whole.of_documents(stored, self.numbers(owners))

        return Documents(self.read(first, last), np.diff(bounds), {c: values(c) for c in columns})


class ShardStore(TokenStore):
    """The shards of some parts, one after another."""

    def __init__(
        self,
        shards: Mapping[str, Ints],
        arrays: Mapping[StoredColumn, FileSeries],
        *,
        first_records: Callable[[], list[int]] = lambda: [0],
        remote: bool = False,
    ) -> None:
        """`shards` has each one's `tokens`, `documents`, `part`, and `first_record` in that part.

        `first_records` gives the number of each part's first record, when origins are asked for.
        """
        self._shards, self._arrays, self._first_records = shards, arrays, first_records
        self.stored_columns = {column for column, array in arrays.items() if array.lengths.any()}
        self._first_token = bounds_of(shards["tokens"])
        self._first_document = bounds_of(shards["documents"])
        self.num_tokens = int(self._first_token[-1])
        self.num_documents = int(self._first_document[-1])
        self.num_shards = len(shards["tokens"])
        self.dtype, self.remote = arrays[TOKENS].dtype, remote

    @classmethod
    def open(
        cls,
        parts: Sequence[ShardFiles],
        dtype: np.dtype[Any],
        first_records: Callable[[], list[int]] = lambda: [0],
    ) -> "ShardStore":
        """A store of some parts' files, whose tokens are all read as one type."""
        tables, remote = [part.table for part in parts], any(part.remote for part in parts)
        shards = {
            name: np.concatenate([table.rows[name] for table in tables]).astype(np.int64)
            for name in ("tokens", "documents", "first_record")
        }
        shards["part"] = np.arange(len(parts)).repeat([len(table.rows) for table in tables])
        arrays = {}
        for column in format.STORED_COLUMNS:
            if column.counted_by:
                arrays[column] = PagedArray(
                    _file_finder(parts, column, dtype),
                    np.concatenate([table.lengths(column) for table in tables]),
                    np.dtype(column.dtype or dtype),
                    remote=remote,
                    per_token=column.counted_by == "tokens",
                    checked=column is not TOKENS or any(part.verify for part in parts),
                )
        return cls(shards, arrays, first_records=first_records, remote=remote)

    @classmethod
    def of(cls, documents: Documents) -> "ShardStore":
        """A store of documents that are in memory."""
        shard = {"tokens": len(documents.tokens), "documents": len(documents)}
        shard |= {"part": 0, "first_record": 0}
        values = {TOKENS: documents.tokens, ENDS: np.cumsum(documents.lengths)}
        for stored in format.STORED_COLUMNS:
            if stored.column:
                values[stored] = documents.columns.get(stored.column, np.empty(0, stored.dtype))
        arrays = {stored: MemoryArray.of(each) for stored, each in values.items()}
        return cls({name: np.array([value]) for name, value in shard.items()}, arrays)

    @property
    def whole(self) -> "ShardStore":
        return self

    def numbers(self, documents: Ints) -> Ints:
        return documents

    def cache_offsets(self, documents: Ints, offsets: Ints) -> Ints:
        return offsets

    def covering(self, first: int, stop: int) -> range:
        return range(first, stop)

    def read(self, start: int, stop: int, column: StoredColumn = TOKENS) -> Tokens:
        shards, lows, highs = _touched(self._first_token, start, stop)
        return self._joined(column, shards, lows, highs - lows)

    def copy(
        self, starts: Ints, lengths: Ints, out: Tokens, places: Ints, column: StoredColumn = TOKENS
    ) -> None:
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
        shards, within = locate(self._first_document, documents)
        both = within.repeat(2)
        both[::2] -= within > 0
        ends, first = self._arrays[ENDS].take(shards.repeat(2), both), self._first_token[shards]
        return first + ends[::2] * (within > 0), first + ends[1::2]

    def ends(self, documents: Ints) -> Ints:
        shards, within = locate(self._first_document, documents)
        return np.asarray(self._first_token[shards] + self._arrays[ENDS].take(shards, within))

    def ends_within(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        owners, shards, lows, highs = self._by_shard(starts, stops)
        first = self._first_token[shards]
        _, counts, ends = self._arrays[ENDS].between(shards, lows - first, highs - first)
        offsets = first.repeat(counts)
        offsets += ends
        return np.bincount(owners, counts, len(starts)).astype(np.int64), offsets

    def documents_at(self, offsets: Ints) -> Ints:
        shards, within = locate(self._first_token, offsets)
        return self._first_document[shards] + self._arrays[ENDS].search(shards, within)

    def bounds(self, start: int, stop: int) -> Ints:
        shards, lows, highs = _touched(self._first_document, max(start - 1, 0), stop)
        ends = self._offsets(ENDS, shards, lows, highs - lows)
        return np.append(0, ends) if start == 0 else ends

    def line_ends(self, start: int, stop: int, column: StoredColumn = LINES) -> Ints:
        shards, lows, highs = _touched(self._first_token, start, stop)
        marked = self._arrays[column].lengths[shards] > 0
        shards, edges = shards[marked], np.stack([lows, highs], 1)[marked].ravel()
        lows, highs = self._arrays[column].search(shards.repeat(2), edges).reshape(-1, 2).T
        return self._offsets(column, shards, lows, highs - lows)

    def of_documents(self, column: StoredColumn, documents: Ints) -> NDArray[Any]:
        """The given documents' values in a column that has one for each document."""
        shards, within = locate(self._first_document, documents)
        values = self._arrays[column].take(shards, within)
        return values + self._first_record[shards] if column is ORIGINS else values

    def own_origins(self, documents: Ints) -> Ints:
        """Each document's source record, counted through the source files of its own part."""
        shards, within = locate(self._first_document, documents)
        records: Ints = self._arrays[ORIGINS].take(shards, within)
        return records + self._shards["first_record"][shards]

    @cached_property
    def _first_record(self) -> Ints:
        of_parts: Ints = np.array(self._first_records())
        return self._shards["first_record"] + of_parts[self._shards["part"]]

    def _by_shard(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Ranges of tokens, cut where shards end: each cut's range, shard, start and stop."""
        owners, shards = np.arange(len(starts)), _shards_of(self._first_token, starts)
        if (stops > self._first_token[shards + 1]).any():
            count = _shards_of(self._first_token, stops - 1) - shards + 1
            owners, shards = owners.repeat(count), ranges(shards, count)
            starts = np.maximum(starts[owners], self._first_token[shards])
            stops = np.minimum(stops[owners], self._first_token[shards + 1])
        return owners, shards, starts, stops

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
        array = self._arrays[column]
        if column.column and (default := column.column.default) is not None:
            held = array.lengths[shards] > 0
            if not held.all():
                out[ranges(places[~held], counts[~held])] = default
                shards, starts, counts, places = (a[held] for a in (shards, starts, counts, places))
        if not len(shards):
            return
        if out.itemsize == array.dtype.itemsize:
            array.copy(shards, starts, counts, out, places)
        else:  # a mixture's rows are as wide as its largest vocabulary needs
            narrow = np.empty(counts.sum(), array.dtype)
            array.copy(shards, starts, counts, narrow, starts_of(counts))
            out[ranges(places, counts)] = narrow


def _file_finder(
    parts: Sequence[ShardFiles], column: StoredColumn, dtype: np.dtype[Any]
) -> Callable[[int], PagedFile]:
    """A function from a shard's number, counted through all the parts, to its file of a column."""
    slot = format.STORED_COLUMNS.index(column)
    if len(parts) == 1:
        return partial(parts[0].file, slot)
    firsts = list(accumulate((len(part.table.rows) for part in parts), initial=0))
    narrow = [column is TOKENS and part.table.token_type != dtype for part in parts]

    def find(shard: int) -> PagedFile:
        part = bisect_right(firsts, shard) - 1
        file = parts[part].file(slot, shard - firsts[part])
        return WidenedFile(file) if narrow[part] else file

    return find


def locate(firsts: Ints, indices: Ints) -> tuple[Ints, Ints]:
    """Each index's shard, and its place there."""
    shards = _shards_of(firsts, indices)
    return shards, indices - firsts[shards]


def _shards_of(firsts: Ints, indices: Ints) -> Ints:
    if len(indices) > 8 * len(firsts) and ascends(indices):  # search for the fewer things
        bounds = indices.searchsorted(firsts)
        return np.arange(len(firsts) - 1).repeat(bounds[1:] - bounds[:-1])
    return firsts.searchsorted(indices, side="right") - 1


def _touched(firsts: Ints, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
    """The shards that a range touches, and where it starts and stops within each."""
    first, last = firsts.searchsorted([start, stop - 1], side="right").tolist()
    shards = np.arange(first - 1, last if start < stop else 0)
    lows = firsts[shards]
    return shards, np.maximum(start - lows, 0), np.minimum(stop, firsts[shards + 1]) - lows
