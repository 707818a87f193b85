"""Shard files as read-only arrays."""

import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.copying import copy_ranges, runs
from tokenmill.cache.documents import Documents
from tokenmill.cache.format import (
    ENDS,
    STORED_COLUMNS,
    TOKENS,
    StoredColumn,
)
from tokenmill.cache.manifest import DamagedCache
from tokenmill.cache.mapping import announce, blocks_read, map_file
from tokenmill.cache.shards import ShardTable
from tokenmill.storage.local import LocalFolder

_MOST_MAPS = 8192  # in the whole process; Linux allows 65,530 of all kinds
_SCATTERED = 8  # ranges; fewer may be part of a scan, which the system reads ahead by itself
_maps: "deque[tuple[weakref.ref[MappedColumns], tuple[int, StoredColumn]]]" = deque()


class Columns(ABC):
    """Where a token store's data comes from. Each call names everything that it will need."""

    remote = False  # reads wait on a network

    @abstractmethod
    def arrays(self, shards: Sequence[int], column: StoredColumn) -> Iterator[NDArray[Any]]:
        """One whole column of each of the shards."""

    def look_up(
        self,
        column: StoredColumn,
        shards: list[int],
        bounds: list[int],
        within: Ints,
        *,
        search: bool,
    ) -> Ints:
        """A column's value at each of `within`, or with `search`, how many are no greater.

        The part of `within` between two bounds belongs to one shard.
        """
        answers = np.empty_like(within)
        for array, (low, high) in zip(self.arrays(shards, column), pairwise(bounds), strict=True):
            asked = within[low:high]
            answers[low:high] = array.searchsorted(asked, "right") if search else array[asked]
        return answers

    def copy(
        self,
        column: StoredColumn,
        shards: Ints,
        starts: Ints,
        lengths: Ints,
        out: Tokens,
        places: Ints,
    ) -> None:
        """Copy ranges, each within its shard, to places in `out`. The shards ascend."""
        touched, bounds = runs(shards)
        copy_ranges(self.arrays(touched, column), bounds, starts, lengths, out, places)


class MappedColumns(Columns):
    def __init__(self, folder: LocalFolder, table: ShardTable) -> None:
        self._folder = folder
        self._table = table
        self._mapped: dict[tuple[int, StoredColumn], NDArray[Any]] = {}
        self._checked: set[int] = set()
        self._cold = True  # the last read went to the disk

    def arrays(self, shards: Sequence[int], column: StoredColumn) -> Iterator[NDArray[Any]]:
        for shard in shards:
            array = self._mapped.get((shard, column))
            yield self._map(shard, column) if array is None else array

    def copy(
        self,
        column: StoredColumn,
        shards: Ints,
        starts: Ints,
        lengths: Ints,
        out: Tokens,
        places: Ints,
    ) -> None:
        before = blocks_read()
        if self._cold and len(starts) >= _SCATTERED:
            touched, bounds = runs(shards)
            arrays = self.arrays(touched, column)
            for array, (low, high) in zip(arrays, pairwise(bounds), strict=True):
                announce(array, starts[low:high], lengths[low:high])
        super().copy(column, shards, starts, lengths, out, places)
        self._cold = blocks_read() > before

    def _map(self, shard: int, column: StoredColumn) -> NDArray[Any]:
        file = self._table.file(shard, column)
        if not file.length:
            return np.empty(0, file.dtype)
        try:
            with self._folder.open(file.name) as opened:
                size = os.fstat(opened.fileno()).st_size
                if size != file.size:
                    problem = f"has {size:,} bytes and should have {file.size:,}"
                    raise DamagedCache(self._folder, file.name, problem)
                array = map_file(opened, file.dtype, file.length)
        except FileNotFoundError:
            raise DamagedCache(self._folder, file.name, "is missing") from None
        if column is ENDS and shard not in self._checked:  # small, and every row rests on it
            if xxhash.xxh3_64_intdigest(array.data) != file.checksum:
                raise DamagedCache(self._folder, file.name, "does not match its checksum")
            self._checked.add(shard)
        self._mapped[shard, column] = array
        _maps.append((weakref.ref(self), (shard, column)))
        if len(_maps) > _MOST_MAPS:
            reference, key = _maps.popleft()
            if owner := reference():
                owner._mapped.pop(key, None)
        return array


class MemoryColumns(Columns):
    """Some documents as a single shard."""

    def __init__(self, documents: Documents) -> None:
        self._columns = {
            c: documents.columns.get(c.column, np.empty(0, c.dtype))
            for c in STORED_COLUMNS
            if c.column
        }
        self._columns |= {TOKENS: documents.tokens, ENDS: np.cumsum(documents.lengths)}

    def arrays(self, shards: Sequence[int], column: StoredColumn) -> Iterator[NDArray[Any]]:
        return (self._columns[column] for _ in shards)
