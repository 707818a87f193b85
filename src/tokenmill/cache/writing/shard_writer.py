"""Writing one shard."""

import re
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.documents import ATTRIBUTES, Documents
from tokenmill.cache.stored import format
from tokenmill.cache.stored.format import ENDS, LINES, PAGES, TOKENS, StoredColumn
from tokenmill.cache.stored.manifest import SPLIT_NAME
from tokenmill.cache.stored.pages import PageHasher
from tokenmill.cache.stored.shards import Shard, extend_fingerprint, shard_name
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder

_FILLED_AT_ONCE = 2**20


class ShardWriter:
    """Streams documents to scratch files. Unless `commit` is called, leaving it discards them."""

    def __init__(
        self, folder: Folder, split: str, token_type: np.dtype[Any], *, in_place: bool = False
    ) -> None:
        """`in_place` leaves out the files of tokens and masks, and keeps their checksums."""
        taken = format.MANIFEST, format.SOURCES, format.RECEIPTS, format.LINEAGE
        if not re.fullmatch(SPLIT_NAME, split) or split in taken:
            raise TokenmillError(
                f"A cache cannot have a split called {split!r}. Rename it in the source, with "
                "only letters, digits and underscores."
            )
        self._folder = folder
        self._split = split
        self._token_type = token_type
        self._in_place = in_place
        self._cleanup = ExitStack()
        self._files: dict[StoredColumn, IO[bytes]] = {}
        self._hashes = {column: xxhash.xxh3_64() for column in format.STORED_COLUMNS}
        self._counts: Counter[StoredColumn] = Counter()
        self._pages: dict[StoredColumn, PageHasher] = defaultdict(PageHasher)
        self._first_ends: list[int] = []
        self._partial = 0
        self._attributes: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, documents: Documents) -> None:
        """Append documents, with all their columns. The format must list each."""
        tokens = np.ascontiguousarray(documents.tokens, self._token_type)
        bounds, written = bounds_of(documents.lengths), self._counts[TOKENS]
        ends, per_page = bounds[1:] + written, format.PAGE_BYTES // 8
        self._first_ends += ends[-self._counts[ENDS] % per_page :: per_page].tolist()
        self._append(TOKENS, tokens)
        self._append(ENDS, ends)
        hashes = _hash_items(tokens, bounds)
        stored_as = {stored.column: stored for stored in format.STORED_COLUMNS}
        begun = [s.column for s in self._counts if s.column and s.column.default is not None]
        for column, given in documents.with_defaults(begun).columns.items():
            if column == ATTRIBUTES:
                self._attributes += [given] if len(given) else []
                continue
            stored = stored_as[column]
            values = np.ascontiguousarray(given, stored.dtype)
            if column.default is not None:
                hashes = self._add_optional(stored, values, bounds, written, hashes)
                continue
            self._append(stored, values + written if column.kind == "marks" else values)
            if weight := stored.fingerprint_weight:
                items = bounds if column.kind == "token" else np.arange(len(bounds))
                if column.kind == "marks":  # hashed as offsets from each document's start
                    items = values.searchsorted(bounds, side="right")
                    values = values - np.repeat(bounds[:-1], np.diff(items))
                own = _hash_items(values, items)
                hashes = [a + weight * b for a, b in zip(hashes, own, strict=True)]
        self._partial = extend_fingerprint(self._partial, hashes)

    def _add_optional(
        self,
        stored: StoredColumn,
        values: NDArray[Any],
        bounds: Ints,
        written: int,
        hashes: list[int],
    ) -> list[int]:
        """Append a per-token column whose file begins once a value is not the default."""
        default = stored.column and stored.column.default
        unusual = values != default
        if stored not in self._counts and not unusual.any():
            return hashes
        for start in range(self._counts[stored], written, _FILLED_AT_ONCE):
            size = min(_FILLED_AT_ONCE, written - start)
            self._append(stored, np.full(size, default, stored.dtype))
        self._append(stored, values)
        weights = stored.fingerprint_weight * np.logical_or.reduceat(unusual, bounds[:-1])
        parts = zip(hashes, weights.tolist(), _hash_items(values, bounds), strict=True)
        return [a + weight * b for a, weight, b in parts]

    def commit(self) -> Shard | None:
        """Store the shard under its final name. Without documents there is no shard."""
        if not self._counts[ENDS]:
            return None
        columns = format.stored_columns(max(column.version for column in self._counts))
        pages = [value for column in columns for value in self._pages[column].checksums()]
        self._append(PAGES, np.array(self._first_ends, "<u8"))
        self._append(PAGES, np.array(pages, "<u4"))
        checksums = tuple(self._hashes[column].intdigest() for column in columns)
        for column, file in self._files.items():
            self._folder.publish(file, shard_name(self._split, checksums, column))
        return Shard(
            documents=self._counts[ENDS],
            tokens=self._counts[TOKENS],
            lines=self._counts[LINES],
            checksums=checksums,
            partial=f"{self._partial:032x}",
            attributes=self._stage_attributes() if self._attributes else "",
        )

    def _stage_attributes(self) -> str:
        from tokenmill.cache.attributes.staging import stage

        return stage(self._folder, [values.table for values in self._attributes])

    def _append(self, column: StoredColumn, values: NDArray[Any]) -> None:
        if not len(values):
            return
        if not (self._in_place and column.per_token):
            if column not in self._files:
                self._files[column] = self._cleanup.enter_context(self._folder.scratch())
            self._files[column].write(values.data)
        self._hashes[column].update(values.data)
        self._counts[column] += len(values)
        self._pages[column].add(values.view(np.uint8).data)


def _hash_items(values: NDArray[Any], bounds: NDArray[Any]) -> list[int]:
    data = values.data
    return [xxhash.xxh3_128_intdigest(data[a:b]) for a, b in pairwise(bounds.tolist())]
