"""A shard's `.pages` file, which lets a reader check and search a column without all of it.

Each column is cut into pages of 16 KiB. The file holds the first value of each page of document
ends, as uint64, and then a uint32 checksum for each page of each column in turn.
"""

from collections.abc import Mapping

import numpy as np
import xxhash

from tokenmill.arrays import Ints
from tokenmill.cache.stored.format import ENDS, PAGE_BYTES, StoredColumn


def page_count(size: int) -> int:
    return -(-size // PAGE_BYTES)


def page_checksums(data: bytes | memoryview) -> list[int]:
    view = memoryview(data)
    starts = range(0, len(view), PAGE_BYTES)
    return [xxhash.xxh3_64_intdigest(view[at : at + PAGE_BYTES]) & 0xFFFFFFFF for at in starts]


def pages_size(sizes: Mapping[StoredColumn, int]) -> int:
    return 8 * page_count(sizes[ENDS]) + 4 * sum(map(page_count, sizes.values()))


def table_edges(sizes: Mapping[StoredColumn, Ints]) -> Ints:
    """For each shard, where each column's checksums start in its `.pages` file, and its size."""
    pages = {column: -(-size // PAGE_BYTES) for column, size in sizes.items()}
    return np.stack([8 * pages[ENDS], *(4 * each for each in pages.values())], 1).cumsum(axis=1)


class PageHasher:
    """The checksums of a file's pages, worked out as it is written."""

    def __init__(self) -> None:
        self._whole: list[int] = []
        self._rest = b""

    def add(self, data: memoryview) -> None:
        missing = -len(self._rest) % PAGE_BYTES
        self._rest += data[:missing]
        if len(data) >= missing:
            whole = len(data) - (len(data) - missing) % PAGE_BYTES
            self._whole += page_checksums(self._rest) + page_checksums(data[missing:whole])
            self._rest = bytes(data[whole:])

    def checksums(self) -> list[int]:
        return self._whole + page_checksums(self._rest)
