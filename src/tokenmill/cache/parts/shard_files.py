"""A part's own shard files, with their pages' checksums, which are read on first use.

Under an exact shuffle of a large cache, nearly every row is the first use of a shard.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.arrays import Ints
from tokenmill.cache.reading.checked_files import TABLE_BYTES, BoundedDict, OpenFolder, PagedFile
from tokenmill.cache.stored.format import ENDS, PAGES, TOKENS, StoredColumn
from tokenmill.cache.stored.manifest import DamagedCache
from tokenmill.cache.stored.pages import table_edges
from tokenmill.cache.stored.shards import ShardTable, shard_stem
from tokenmill.storage.folder import Folder


class _KnownShard(NamedTuple):
    stem: str
    sizes: list[int]
    edges: list[int]
    table: memoryview
    files: dict[int, PagedFile]  # those that have been asked for


class ShardFiles:
    """The files of a part's shards. Without `verify`, pages of tokens are not checked."""

    def __init__(self, folder: Folder, table: ShardTable, verify: bool) -> None:
        self.table, self.verify = table, verify
        self._folder = OpenFolder(folder)
        self.remote = self._folder.remote
        self._checksums, self._pages = table.rows["checksums"], table.columns.index(PAGES)
        self._known: BoundedDict[int, _KnownShard] = BoundedDict()

    def file(self, slot: int, shard: int) -> PagedFile:
        """A shard's file of the column that has this place in `STORED_COLUMNS`."""
        stem, sizes, edges, table, files = self._known.get(shard) or self._read(shard)
        if not (file := files.get(slot)):
            column = self.table.columns[slot]
            checksums = table[edges[slot] : edges[slot + 1]].cast("I")
            own = PagedFile(
                self._folder,
                stem + column.suffix,
                sizes[slot],
                checksums if self.verify or column is not TOKENS else None,
                table[: edges[0]].cast("q") if column is ENDS else None,
            )
            files[slot] = file = self._open(shard, column, own)
        return file

    def _open(self, shard: int, column: StoredColumn, file: PagedFile) -> PagedFile:
        """What reads a shard's file. A part of another format reads something in its place."""
        return file

    @cached_property
    def _layout(self) -> tuple[Ints, NDArray[Any]]:
        """For each shard, its files' sizes and the edges within its page table."""
        sizes = self.table.sizes()
        edges = table_edges(sizes)
        # As narrow as they can be, since there may be hundreds of thousands of shards.
        narrow = edges.astype(np.min_scalar_type(edges.max(initial=0)))
        return np.stack(list(sizes.values()), axis=1), narrow

    def _read(self, shard: int) -> _KnownShard:
        sizes, edges = self._layout[0][shard].tolist(), self._layout[1][shard].tolist()
        checksums = self._checksums[shard]
        stem = shard_stem(self.table.split, checksums)
        name = stem + PAGES.suffix
        data = self._folder.read_once(name, edges[-1])
        if xxh3_64_intdigest(data) != checksums.item(self._pages):
            raise DamagedCache(self._folder.folder, name, "does not match its checksum")
        known = _KnownShard(stem, sizes, edges, memoryview(data), {})
        return self._known.add(shard, known, TABLE_BYTES, len(data) + 2**11)
