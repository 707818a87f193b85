"""Each shard's files with their pages' checksums, which are read on first use.

Under an exact shuffle of a large cache, nearly every row is the first use of a shard.
"""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.cache.checked_files import TABLE_BYTES, BoundedDict, FileReader, PagedFile
from tokenmill.cache.format import ENDS, PAGES, TOKENS
from tokenmill.cache.manifest import DamagedCache
from tokenmill.cache.pages import table_edges
from tokenmill.cache.shards import ShardTable, shard_stem


class _KnownShard(NamedTuple):
    stem: str
    sizes: list[int]
    edges: list[int]
    table: memoryview
    files: dict[int, PagedFile]  # those that have been asked for


class ShardFiles:
    """Describes a file by its column's place in the table, and its shard."""

    def __init__(self, reader: FileReader, table: ShardTable, verify: bool) -> None:
        self._reader, self._split, self._verify = reader, table.split, verify
        self._columns, self._checksums = table.columns, table.rows["checksums"]
        self._pages = table.columns.index(PAGES)
        sizes = table.sizes()
        # As narrow as they can be, since there may be hundreds of thousands of shards.
        edges = table_edges(sizes)
        self._edges = edges.astype(np.min_scalar_type(edges.max(initial=0)))
        self._sizes = np.stack(list(sizes.values()), axis=1)
        self._known: BoundedDict[int, _KnownShard] = BoundedDict()

    def describe(self, slot: int, shard: int) -> PagedFile:
        stem, sizes, edges, table, files = self._known.get(shard) or self._read(shard)
        if not (file := files.get(slot)):
            column, checksums = self._columns[slot], table[edges[slot] : edges[slot + 1]].cast("I")
            files[slot] = file = PagedFile(
                stem + column.suffix,
                sizes[slot],
                checksums if self._verify or column is not TOKENS else None,
                table[: edges[0]].cast("q") if column is ENDS else None,
            )
        return file

    def _read(self, shard: int) -> _KnownShard:
        checksums, edges = self._checksums[shard], self._edges[shard].tolist()
        stem = shard_stem(self._split, checksums)
        data = self._reader.read_once(name := stem + PAGES.suffix, edges[-1])
        if xxh3_64_intdigest(data) != checksums.item(self._pages):
            raise DamagedCache(self._reader.folder, name, "does not match its checksum")
        known = _KnownShard(stem, self._sizes[shard].tolist(), edges, memoryview(data), {})
        return self._known.add(shard, known, TABLE_BYTES, len(data) + 2**11)
