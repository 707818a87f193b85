"""A split's shards, the table that lists them, and the fingerprint that they add up to."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.stored import format
from tokenmill.cache.stored.erasures import read_erased
from tokenmill.cache.stored.format import FINGERPRINT_BASE, FINGERPRINT_PRIME, PAGES, StoredColumn
from tokenmill.cache.stored.manifest import Manifest, checksum, read_listed
from tokenmill.cache.stored.pages import pages_size
from tokenmill.storage.folder import Folder
from tokenmill.tokenization.vocabulary import Vocabulary


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """A written shard, before it has a place in a table."""

    documents: int
    tokens: int
    lines: int
    checksums: tuple[int, ...]
    partial: str  # its share of the fingerprint
    attributes: str = ""  # the checksum of its staged attributes, if it has any


class ShardFile(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length: int
    checksum: int

    @property
    def size(self) -> int:
        return self.length * self.dtype.itemsize


class ShardTable:
    """A split's `shards.bin`, which gives the name, type and length of each shard's files."""

    def __init__(self, split: str, rows: NDArray[np.void], token_type: np.dtype[Any]) -> None:
        self.split = split
        self.rows = rows
        self.token_type = token_type
        self.columns = format.STORED_COLUMNS[: rows["checksums"].shape[1]]

    @classmethod
    def read(cls, folder: Folder, manifest: Manifest, split: str) -> "ShardTable":
        """The table, with the shards that `erase` wrote in place of those that they replace."""
        data = read_listed(folder, manifest, table_name(split))
        row_bytes = len(data) // manifest.splits[split].shards
        rows = np.frombuffer(data, format.shard_row(row_bytes // 8 - len(format.SHARD_COUNTS)))
        if erased := read_erased(folder, manifest).get(split):
            rows = rows.copy()
            for shard, checksums in erased.shards.items():
                rows["checksums"][shard] = checksums
        return cls(split, rows, manifest.vocabulary.dtype)

    @classmethod
    def of(
        cls,
        split: str,
        shards: Sequence[tuple[Shard, int]],
        token_type: np.dtype[Any],
        version: int = 1,
    ) -> "ShardTable":
        """The table of some shards, each given with its first record, in this version or later."""
        files = max(len(format.stored_columns(version)), *(len(s.checksums) for s, _ in shards))
        empty = (format.EMPTY_CHECKSUM,) * files
        rows = [
            (s.documents, s.tokens, s.lines, first, (*s.checksums, *empty)[:files])
            for s, first in shards
        ]
        return cls(split, np.array(rows, format.shard_row(files)), token_type)

    def file(self, shard: int, column: StoredColumn) -> ShardFile:
        checksums = self.rows[shard]["checksums"]
        name = shard_name(self.split, checksums, column)
        dtype, length = np.dtype(column.dtype or self.token_type), self._length(shard, column)
        return ShardFile(name, dtype, length, int(checksums[self.columns.index(column)]))

    def paged_sizes(self, shard: int) -> dict[StoredColumn, int]:
        return {
            column: self._length(shard, column) * np.dtype(column.dtype or self.token_type).itemsize
            for column in self.columns
            if column is not PAGES
        }

    def lengths(self, column: StoredColumn) -> Ints:
        """How many values of a counted column each shard has."""
        if column not in self.columns:  # a later version's
            return np.zeros(len(self.rows), np.int64)
        absent = self.rows["checksums"][:, self.columns.index(column)] == format.EMPTY_CHECKSUM
        return np.where(absent, 0, self.rows[str(column.counted_by)].astype(np.int64))

    def sizes(self) -> dict[StoredColumn, Ints]:
        """Each shard's bytes in every column. The page table itself counts as none."""
        return {
            column: self.lengths(column) * np.dtype(column.dtype or self.token_type).itemsize
            if column.counted_by
            else np.zeros(len(self.rows), np.int64)
            for column in self.columns
        }

    def files(self, *, in_place: bool) -> Iterator[ShardFile]:
        """Every file of the split that the cache holds. An empty column has none."""
        columns = [column for column in self.columns if not (in_place and column.per_token)]
        for shard in range(len(self.rows)):
            yield from (file for c in columns if (file := self.file(shard, c)).length)

    def _length(self, shard: int, column: StoredColumn) -> int:
        row = self.rows[shard]
        if row["checksums"][self.columns.index(column)] == format.EMPTY_CHECKSUM:
            return 0
        counted_by = column.counted_by
        return int(row[counted_by]) if counted_by else pages_size(self.paged_sizes(shard))


def table_name(split: str) -> str:
    return f"{split}/{format.SHARD_TABLE}"


def shard_name(split: str, checksums: Sequence[int], column: StoredColumn) -> str:
    return shard_stem(split, np.asarray(checksums, "<u8")) + column.suffix


def shard_stem(split: str, checksums: NDArray[np.uint64]) -> str:
    """A shard's name: a hash of its files' checksums, so that other content has another name.

    Later versions' files count only if the shard has them, so its name is the same in any table.
    """
    while format.version_of(len(checksums)) > 1 and checksums.item(-1) == format.EMPTY_CHECKSUM:
        checksums = checksums[:-1]
    return f"{split}/{checksum(checksums.tobytes())}"


def extend_fingerprint(partial: int, document_hashes: Iterable[int]) -> int:
    for value in document_hashes:
        partial = (partial * FINGERPRINT_BASE + value) % FINGERPRINT_PRIME
    return partial


def extended(whole: int, term: int, documents: int) -> int:
    """A polynomial over documents' hashes, once the term of some more documents follows it."""
    return (whole * pow(FINGERPRINT_BASE, documents, FINGERPRINT_PRIME) + term) % FINGERPRINT_PRIME


def polynomial(shards: Iterable[Shard]) -> int:
    whole = 0
    for shard in shards:
        whole = extended(whole, int(shard.partial, 16), shard.documents)
    return whole


def fingerprint(shards: Iterable[Shard], vocabulary: Vocabulary) -> str:
    """A split's identity: a polynomial over its documents' hashes, in which no shard cut shows."""
    shards = list(shards)
    return fingerprint_of(polynomial(shards), sum(each.documents for each in shards), vocabulary)


def fingerprint_of(whole: int, documents: int, vocabulary: Vocabulary) -> str:
    ids = {name: getattr(vocabulary, name) for name in format.VOCABULARY_FIELDS} | {"kind": None}
    return checksum(msgspec.json.encode([f"{whole:032x}", documents, ids]))
