"""An array that is stored as a series of files, and is read many ranges at a time.

A small local array keeps each page in memory once it is checked, and later reads touch no file.
Any other is read and checked anew each time, so memory stays level.
"""

import time
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, ascends, bounds_of, distinct, ranges, runs
from tokenmill.cache.reading.checked_files import PagedFile, Requests, describe_all, read_all
from tokenmill.cache.reading.memory_array import FileSeries, Found, MemoryArray
from tokenmill.cache.stored.format import PAGE_BYTES
from tokenmill.errors import warn
from tokenmill.storage.bucket import CONCURRENT_REQUESTS

# An array is kept in memory if all that the process keeps then stays within this. Tokens stop at
# half of it, since a page of document ends or of an index serves many more rows.
MEMORY_BYTES = 256 * 2**20

_SCATTERED = 8  # ranges; fewer are part of a scan, which will not come back
_SCAN, _DENSE = 1024, 64  # this many look-ups, at this many a page, read whole pages at once
# Neighbouring ranges join up to the first size, and a longer range is cut at the second.
_LOCAL_BYTES, _REMOTE_BYTES = (2**18, 2**20), (2**21, 2**24)
_REMOTE_GAP_BYTES = 2**16  # fetching so many unwanted bytes is far quicker than one more request
_UNCHECKED_BYTES = 256  # what a local read is rounded to if it needs no whole pages
_SLOW_TOKENS_A_SECOND = 2e6


class _KeptBytes:
    """The size of all the arrays that this process keeps in memory."""

    total = 0

    def count(self, values: NDArray[Any]) -> None:
        """Count an array for as long as it lives."""
        self._add(values.nbytes)
        weakref.finalize(values, self._add, -values.nbytes)

    def _add(self, size: int) -> None:
        self.total += size


_kept = _KeptBytes()


class PagedArray(FileSeries):
    """Reads from the files only the pages that each call needs."""

    def __init__(
        self,
        describe: Callable[[int], PagedFile],
        lengths: Ints,
        dtype: np.dtype[Any],
        *,
        remote: bool = False,
        per_token: bool = False,
        checked: bool = True,
    ) -> None:
        """`describe` is called for every read, with the number of a file."""
        self.lengths, self.dtype, self._per_token = lengths, dtype, per_token
        self._remote, self._describe = remote, describe
        self._joined, self._longest = _REMOTE_BYTES if remote else _LOCAL_BYTES
        self._unit = PAGE_BYTES if checked or remote else _UNCHECKED_BYTES
        self._per_page = PAGE_BYTES // dtype.itemsize
        self._first_page = bounds_of(-(-lengths // self._per_page))
        self._memory: tuple[MemoryArray, NDArray[np.bool_]] | None = None  # and its loaded pages
        self._whole: MemoryArray | None = None  # once every page is loaded
        self._warned = False

    def copy(
        self, files: Ints, starts: Ints, lengths: Ints, out: NDArray[Any], places: Ints
    ) -> None:
        keep = len(starts) >= _SCATTERED
        if memory := self._whole or (keep and self._load(files, starts, lengths)):
            memory.copy(files, starts, lengths, out, places)
        else:
            self._copy_from_files(files, starts, lengths, out, places)

    def take(self, files: Ints, indices: Ints) -> NDArray[Any]:
        out = np.empty(len(indices), self.dtype)
        if not len(indices):
            return out
        if memory := self._whole or self._load(files, indices, 1):
            return memory.take(files, indices)
        if len(indices) >= _SCAN:
            places = self._first_page[files] * self._per_page + indices
            low, high = (int(place) // self._per_page for place in (places.min(), places.max()))
            if (high - low) * _DENSE < len(indices):
                return self._read_pages(low, high + 1).take(places - low * self._per_page)
        firsts = np.flatnonzero(np.append(True, (np.diff(indices) != 1) | (np.diff(files) != 0)))
        lengths = np.diff(firsts, append=len(indices))
        self._copy_from_files(files[firsts], indices[firsts], lengths, out, firsts)
        return out

    def search(self, files: Ints, values: Ints) -> Ints:
        if not len(values):
            return values
        if self._whole:
            return self._whole.search(files, values)
        if not (self._memory or self._reserve()):
            return self.between(files, values, values).firsts
        order = slice(None) if ascends(files) else files.argsort(kind="stable")
        lows = np.empty(len(values), np.int64)
        lows[order] = self._pages_of(files[order], values[order]) * self._per_page
        memory = self._load(files, lows, 1)
        assert memory
        highs = np.minimum(lows + self._per_page, self.lengths[files])
        return memory.bisect(files, values, lows, highs)

    def between(self, files: Ints, lows: Ints, highs: Ints) -> Found:
        if self._memory or self._reserve() or not len(files):
            return super().between(files, lows, highs)
        return self._search_densely(files, lows, highs) or self._search_files(files, lows, highs)

    def _search_files(self, files: Ints, lows: Ints, highs: Ints) -> Found:
        """As `between`, with one read of each page."""
        order = np.lexsort((lows, files))
        files, edges = files[order], np.stack([lows, highs], axis=1)[order]
        self._describe_all(files)
        pages = self._pages_of(files.repeat(2), edges.ravel()) * PAGE_BYTES
        requests, bounds, starts = self._requests(files, pages[::2], pages[1::2] + PAGE_BYTES)
        (low, high), items = edges.T.tolist(), order.tolist()
        firsts, parts = [0] * len(items), [b""] * len(items)
        code: Any = self.dtype.char

        def answer(results: Iterator[tuple[int, bytes]]) -> None:
            for request, data in results:
                held = memoryview(data).cast(code)
                for i in range(bounds[request], bounds[request + 1]):
                    firsts[items[i]] = first = bisect_right(held, low[i])
                    if high[i] > low[i]:
                        parts[items[i]] = held[first : bisect_right(held, high[i], first)].tobytes()

        read_all(requests, answer, remote=self._remote, keep=True)
        found, counts = np.array([firsts, [*map(len, parts)]])
        found[order] += starts // self.dtype.itemsize
        values = np.frombuffer(b"".join(parts), self.dtype)
        return Found(found, counts // self.dtype.itemsize, values)

    def _search_densely(self, files: Ints, lows: Ints, highs: Ints) -> Found | None:
        """As `between`, with one read of all the pages in its span, if those are few."""
        if len(files) < _SCAN:
            return None
        outer = np.array([files.min(), files.max()])
        ends = np.array([lows[files == outer[0]].min(), highs[files == outer[1]].max()])
        low, high = (self._first_page[outer] + self._pages_of(outer, ends)).tolist()
        if (high - low) * _DENSE >= len(files):
            return None
        held, own = self._read_pages(low, high + 1), slice(outer[0], outer[1] + 1)
        origins = (self._first_page[own] - low) * self._per_page
        firsts, stops = origins.clip(0), (origins + self.lengths[own]).clip(0, len(held))
        files = files - outer[0]
        found = MemoryArray(held, firsts, stops - firsts).between(files, lows, highs)
        return found._replace(firsts=found.firsts + (firsts - origins)[files])

    def _read_pages(self, low: int, high: int) -> NDArray[Any]:
        """Some pages, numbered through all the files. A file's last page is padded."""
        out = np.empty((high - low) * self._per_page, self.dtype)
        self._copy_pages(np.arange(low, high), out, low)
        return out

    def _copy_pages(self, pages: Ints, out: NDArray[Any], first: int) -> None:
        files = self._first_page.searchsorted(pages, "right") - 1
        starts = (pages - self._first_page[files]) * self._per_page
        lengths = np.minimum(self.lengths[files] - starts, self._per_page)
        self._copy_from_files(files, starts, lengths, out, (pages - first) * self._per_page)

    def _pages_of(self, files: Ints, values: Ints) -> Ints:
        """The last page of its file that starts at or below each value. The files ascend."""
        touched, bounds = runs(files)
        asked, after = values.tolist(), list[int]()
        for file, (low, high) in zip(map(self._describe, touched), pairwise(bounds), strict=True):
            if (firsts := file.first_values) is None:
                offsets, key = range(0, file.size, PAGE_BYTES), partial(self._first_value, file)
                after += [bisect_right(offsets, value, key=key) for value in asked[low:high]]
            else:
                after += map(bisect_right, repeat(firsts), asked[low:high])
        return np.asarray(np.maximum(after, 1) - 1)

    def _first_value(self, file: PagedFile, at: int) -> int:
        return int(np.frombuffer(file.read(at, at + PAGE_BYTES), self.dtype)[0])

    def _load(self, files: Ints, starts: Ints, lengths: Ints | int) -> MemoryArray | None:
        """Bring some ranges into memory, if the array may be kept there."""
        if not (kept := self._memory or self._reserve()):
            return None
        memory, loaded = kept
        lows = starts // self._per_page
        pages = ranges(
            self._first_page[files] + lows, -(-(starts + lengths) // self._per_page) - lows
        )
        if len(missing := pages[~loaded[pages]]):
            missing = distinct(missing)
            self._copy_pages(missing, memory.values, 0)
            loaded[missing] = True
            if loaded.all():
                self._whole = memory
        return memory

    def _reserve(self) -> tuple[MemoryArray, NDArray[np.bool_]] | None:
        pages = int(self._first_page[-1])
        room = MEMORY_BYTES // (2 if self._per_token else 1) - pages * PAGE_BYTES
        if self._remote or _kept.total > room:
            return None
        values = np.empty(pages * self._per_page, self.dtype)
        _kept.count(values)
        memory = MemoryArray(values, self._first_page * self._per_page, self.lengths)
        self._memory = memory, np.zeros(pages, bool)
        return self._memory

    def _copy_from_files(
        self, files: Ints, starts: Ints, lengths: Ints, out: NDArray[Any], places: Ints
    ) -> None:
        began, width, unit = time.monotonic(), self.dtype.itemsize, self._unit
        longest = self._longest // width
        if lengths.max() > longest:
            parts = -(-lengths // longest)
            whole, skipped = np.arange(len(parts)).repeat(parts), ranges(0 * parts, parts) * longest
            files, starts, places = files[whole], starts[whole] + skipped, places[whole] + skipped
            lengths = np.minimum(lengths[whole] - skipped, longest)
        if not ascends(line := self._first_page[files] * self._per_page + starts):
            order = line.argsort()
            files, starts, lengths, places = (a[order] for a in (files, starts, lengths, places))
        lows, highs = starts * width, (starts + lengths) * width
        requests, bounds, origins = self._requests(
            files, lows // unit * unit, -(-highs // unit) * unit
        )
        edges = np.array(
            [lows - origins, highs - origins, places * width, (places + lengths) * width]
        )
        (low, high, place, end), target = edges.tolist(), out.data.cast("B")

        def fill(results: Iterator[tuple[int, bytes]]) -> None:
            for request, data in results:
                source = memoryview(data)
                for i in range(bounds[request], bounds[request + 1]):
                    target[place[i] : end[i]] = source[low[i] : high[i]]

        self._describe_all(files)
        read_all(requests, fill, remote=self._remote, keep=not self._per_token)
        if self._remote and self._per_token:
            self._warn_if_slow(requests.files, int(lengths.sum()), time.monotonic() - began)

    def _requests(self, files: Ints, lows: Ints, highs: Ints) -> tuple[Requests, list[int], Ints]:
        """Join ranges of bytes that lie together. They ascend by file, and then by start.

        Also returns the bounds of each request's ranges, and each range's request's start.
        """
        gap = _REMOTE_GAP_BYTES if self._remote and self._per_token else 0
        shifts = files * (int(highs.max()) + gap + 1)  # sets the files apart on one line
        line = shifts + lows
        apart = np.append(True, line[1:] > np.maximum.accumulate(shifts + highs)[:-1] + gap)
        into_run = line - np.maximum.accumulate(line * apart)
        apart[1:] |= np.diff(into_run // self._joined) != 0
        firsts = np.flatnonzero(apart)
        fields = files[firsts], lows[firsts], np.maximum.reduceat(highs, firsts)
        bounds = np.append(firsts, len(lows))
        requests = Requests(self._describe, *(field.tolist() for field in fields))
        return requests, bounds.tolist(), lows[firsts].repeat(np.diff(bounds))

    def _describe_all(self, files: Ints) -> None:
        """Fetch page tables first, or each request for a file would wait for its own."""
        describe_all(self._describe, runs(files)[0], remote=self._remote)

    def _warn_if_slow(self, files: list[int], tokens: int, seconds: float) -> None:
        requests = len(files)
        scattered = requests >= CONCURRENT_REQUESTS and tokens < requests * 2 * PAGE_BYTES
        if scattered and tokens < seconds * _SLOW_TOKENS_A_SECOND and not self._warned:
            self._warned = True
            location = self._describe(files[0]).place.folder.location
            warn(
                f"Reading {location} is slow: {tokens / seconds:,.0f} tokens a "
                f"second, at {tokens // requests:,} a request. If training waits for it, use "
                'shuffle=tokenmill.BlockShuffle() with packing="concat" or '
                "tokenmill.BestFit(block_tokens=2**17) for few large reads, or copy the cache to a "
                "local disk."
            )
