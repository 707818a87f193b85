"""Shards in a bucket, read by concurrent range requests. Every page is checked as it arrives."""

import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.columns import Columns
from tokenmill.cache.copying import copy_ranges
from tokenmill.cache.format import (
    PAGE_BYTES,
    PAGES,
    TOKENS,
    StoredColumn,
)
from tokenmill.cache.manifest import DamagedCache
from tokenmill.cache.pages import PageTable, page_checksums, page_count
from tokenmill.cache.shards import ShardFile, ShardTable
from tokenmill.errors import warn
from tokenmill.storage.bucket import CONCURRENT_REQUESTS, concurrently
from tokenmill.storage.folder import Folder

_PER_PAGE = PAGE_BYTES // 8  # values in a page of any column but the tokens
_REQUEST_PAGES = 128  # neighbouring ranges join up to about 2 MiB
_SLOW_TOKENS_A_SECOND = 2e6


class _Kept:
    """The bytes used most lately, shared by every cache of the process.

    It takes no lock, which a fork could leave held. A race costs one more request at worst.
    """

    def __init__(self, most_pages: int) -> None:
        self._most = most_pages
        self._pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()

    def get(self, name: str, pages: range) -> bytes | None:
        try:
            for page in pages:
                self._pages.move_to_end((name, page))
            return b"".join([self._pages[name, page] for page in pages])
        except KeyError:
            return None

    def put(self, name: str, pages: range, data: bytes) -> None:
        for at, page in zip(range(0, len(data), PAGE_BYTES), pages, strict=True):
            self._pages[name, page] = data[at : at + PAGE_BYTES]
        with suppress(KeyError):
            while len(self._pages) > self._most:
                self._pages.popitem(last=False)


_kept = _Kept(64 * 2**20 // PAGE_BYTES)


class RemoteColumns(Columns):
    remote = True

    def __init__(self, folder: Folder, table: ShardTable) -> None:
        self._folder = folder
        self._table = table
        self._warned = False

    def arrays(self, shards: Sequence[int], column: StoredColumn) -> Iterator[NDArray[Any]]:
        def whole(shard: int) -> NDArray[Any]:
            return self._read(shard, column, _all_pages(self._table.file(shard, column)))

        for first in range(0, len(shards), CONCURRENT_REQUESTS):
            yield from concurrently(whole, shards[first : first + CONCURRENT_REQUESTS])

    def look_up(
        self,
        column: StoredColumn,
        shards: list[int],
        bounds: list[int],
        within: Ints,
        *,
        search: bool,
    ) -> Ints:
        pages = within // _PER_PAGE
        tables = concurrently(self._page_table, shards)
        if search:
            for table, (low, high) in zip(tables, pairwise(bounds), strict=True):
                after = table.first_ends.searchsorted(within[low:high], side="right")
                pages[low:high] = np.maximum(after - 1, 0)
        owners = np.repeat(np.array(shards, np.int64), np.diff(bounds))
        answers = np.empty_like(within)

        def answer(request: tuple[int, range, Ints]) -> None:
            shard, wanted, chosen = request
            values, first = self._read(shard, column, wanted), wanted.start * _PER_PAGE
            if search:
                answers[chosen] = values.searchsorted(within[chosen], side="right") + first
            else:
                answers[chosen] = values[within[chosen] - first]

        concurrently(answer, _requests(owners, pages, pages + 1))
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
        per_page = PAGE_BYTES // out.itemsize

        def fill(request: tuple[int, range, Ints]) -> None:
            shard, wanted, chosen = request
            tokens, first = self._read(shard, column, wanted), wanted.start * per_page
            ranges = starts[chosen] - first, lengths[chosen]
            copy_ranges([tokens], [0, len(chosen)], *ranges, out, places[chosen])

        began = time.monotonic()
        concurrently(self._page_table, np.unique(shards).tolist())
        requests = _requests(shards, starts // per_page, -(-(starts + lengths) // per_page))
        concurrently(fill, requests)
        self._warn_if_slow(len(requests), int(lengths.sum()), time.monotonic() - began)

    def _read(self, shard: int, column: StoredColumn, pages: range) -> NDArray[Any]:
        file, keep = self._table.file(shard, column), column is not TOKENS
        data = _kept.get(self._folder.locate(file.name), pages) if keep else None
        if data is None:
            expected = self._page_table(shard).checksums[column][pages.start : pages.stop]
            data = self._fetch(file, pages)
            if page_checksums(data) != expected.tolist():
                raise DamagedCache(self._folder, file.name, "does not match its checksum")
            if keep:
                _kept.put(self._folder.locate(file.name), pages, data)
        return np.frombuffer(data, file.dtype)

    def _page_table(self, shard: int) -> PageTable:
        file = self._table.file(shard, PAGES)
        name, pages = self._folder.locate(file.name), _all_pages(file)
        if (data := _kept.get(name, pages)) is None:
            data = self._fetch(file, pages)
            if xxhash.xxh3_64_intdigest(data) != file.checksum:
                raise DamagedCache(self._folder, file.name, "does not match its checksum")
            _kept.put(name, pages, data)
        return PageTable(data, self._table.paged_sizes(shard))

    def _fetch(self, file: ShardFile, pages: range) -> bytes:
        start, stop = pages.start * PAGE_BYTES, min(pages.stop * PAGE_BYTES, file.size)
        data = self._folder.read_range(file.name, start, stop)
        if len(data) != stop - start:
            raise DamagedCache(self._folder, file.name, "is missing or cut short")
        return data

    def _warn_if_slow(self, requests: int, tokens: int, seconds: float) -> None:
        scattered = requests >= CONCURRENT_REQUESTS and tokens < requests * 2 * PAGE_BYTES
        if scattered and tokens < seconds * _SLOW_TOKENS_A_SECOND and not self._warned:
            self._warned = True
            warn(
                f"Reading {self._folder.location} is slow: {tokens / seconds:,.0f} tokens a "
                f"second, at {tokens // requests:,} a request. If training waits for it, use "
                'shuffle=tokenmill.BlockShuffle() with packing="concat" for few large reads, '
                "or copy the cache to a local disk."
            )


def _all_pages(file: ShardFile) -> range:
    return range(page_count(file.size))


def _requests(shards: Ints, lows: Ints, highs: Ints) -> list[tuple[int, range, Ints]]:
    """Join ranges of pages that touch. Each request has a shard, its pages, and whom it serves."""
    if not len(shards):
        return []
    order = np.lexsort((lows, shards))
    stride = int(highs.max()) + 1  # sets the shards' pages apart on one line
    line_lows, line_highs = ((shards * stride + pages)[order] for pages in (lows, highs))
    apart = np.append(True, line_lows[1:] > np.maximum.accumulate(line_highs)[:-1])
    into_run = line_lows - np.maximum.accumulate(line_lows * apart)
    apart[1:] |= np.diff(into_run // _REQUEST_PAGES) != 0
    return [
        (int(shards[chosen[0]]), range(lows[chosen[0]], highs[chosen].max()), chosen)
        for chosen in np.split(order, np.flatnonzero(apart)[1:])
    ]
