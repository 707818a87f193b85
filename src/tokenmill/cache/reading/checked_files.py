"""Reading ranges of files, on a disk or in a bucket, with every page checked against its checksum.

Bytes are copied into the process and then checked, and no file is mapped. A map could change after
its check, dies with SIGBUS if its file is cut short, and fails on FUSE mounts with `direct_io`.
"""

import os
import resource
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.cache.stored.format import PAGE_BYTES
from tokenmill.cache.stored.manifest import DamagedCache
from tokenmill.cache.stored.pages import page_checksums
from tokenmill.errors import TokenmillError
from tokenmill.storage.bucket import CONCURRENT_REQUESTS, concurrently, try_small_ranges
from tokenmill.storage.folder import Folder
from tokenmill.storage.local import LocalFolder

K = TypeVar("K")
V = TypeVar("V")

# A read from the page cache takes a few microseconds. One that takes longer than these waited for:
_DISK_SECONDS, _NETWORK_SECONDS = 40e-6, 1e-3
_OPENING_SECONDS = 150e-6  # a disk, if the file had to be opened too
_TIMED_TOGETHER = 64  # requests, at most
_SMALL_BYTES = 2**16  # of a mean request to a bucket, below which more are made at once
_ADVISED_AHEAD = 1024  # requests that a disk works on while earlier ones are checked


class Quota:
    """A limit on what many `BoundedDict`s hold together, and their entries, oldest first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.entries: deque[tuple[weakref.ref[BoundedDict[Any, Any]], Any, int]] = deque()


class BoundedDict(dict[K, V], Generic[K, V]):
    """A dict that loses its oldest entries to stay within a quota.

    It takes no lock, which a fork could leave held. A race costs one more read at worst.
    """

    def add(self, key: K, value: V, quota: Quota, cost: int = 1) -> V:
        self[key] = value
        quota.entries.append((weakref.ref(self), key, cost))
        quota.used += cost
        while quota.used > quota.limit:
            try:
                reference, oldest, freed = quota.entries.popleft()
            except IndexError:
                break
            quota.used -= freed
            if owner := reference():
                owner.pop(oldest, None)
        return value


_soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
OPEN_FILES = Quota(512 if _soft_limit < 0 else min(_soft_limit // 8, 512))
TABLE_BYTES = Quota(64 * 2**20)  # of page checksums, which is enough for 256 GiB of shards
FETCHED_BYTES = Quota(64 * 2**20)  # of pages from buckets


class _Descriptor:
    """Closed by its last user, so that a thread can go on reading a file that was evicted."""

    __slots__ = ("number",)
    _close = staticmethod(os.close)  # module globals may be gone by then

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        self._close(self.number)


class OpenFolder:
    """A folder, with the files that are open in it and the pages that were fetched from it."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.remote = not isinstance(folder, LocalFolder)
        self.descriptors: BoundedDict[str, _Descriptor] = BoundedDict()
        self.fetched: BoundedDict[tuple[str, int], bytes] = BoundedDict()

    def read_once(self, name: str, size: int) -> bytes:
        """A whole small file, unchecked. It is not kept open."""
        if not self.remote:
            try:
                descriptor = os.open(self.folder.locate(name), os.O_RDONLY)
                try:
                    if len(data := os.pread(descriptor, size + 1, 0)) == size:
                        return data
                finally:
                    os.close(descriptor)
            except OSError:
                pass  # the next read names the fault
        return PagedFile(self, name, size, None).read(0, size)


@dataclass(slots=True)
class PagedFile:
    """A file that is read in whole pages. Any failure is an error that names it."""

    place: OpenFolder
    name: str
    size: int
    checksums: Sequence[int] | None  # of each page; None reads without checks
    first_values: Sequence[int] | None = None  # of each page, if they are stored

    def read(self, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`, or to the file's end."""
        place, name, size = self.place, self.name, self.size
        wanted = (stop if stop < size else size) - start
        if place.remote:
            data = place.folder.read_range(name, start, start + wanted)
        else:
            try:
                descriptor = place.descriptors.get(name) or self._open()
                data = os.pread(descriptor.number, wanted, start)
            except OSError:
                data = b""
            if len(data) == wanted and matches_checksums(data, self.checksums, start):
                return data
            place.descriptors.pop(name, None)  # the file may have been replaced by a sound one
            data = self._open_and_read(start, wanted)
        if len(data) != wanted:
            raise DamagedCache(place.folder, name, "is missing or cut short")
        if not matches_checksums(data, self.checksums, start):
            raise DamagedCache(place.folder, name, "does not match its checksum")
        return data

    def read_and_keep(self, start: int, stop: int) -> bytes:
        """Like `read`, but the pages are kept for a while. It is for a bucket's small columns."""
        fetched, offsets = self.place.fetched, range(start, min(stop, self.size), PAGE_BYTES)
        with suppress(KeyError):
            return b"".join([fetched[self.name, at] for at in offsets])
        data = self.read(start, stop)
        for at in offsets:
            page = data[at - start : at - start + PAGE_BYTES]
            fetched.add((self.name, at), page, FETCHED_BYTES, PAGE_BYTES)
        return data

    def advise(self, start: int, stop: int) -> None:
        """Have the system start on a local read that is coming."""
        try:
            descriptor = self.place.descriptors.get(self.name) or self._open()
            os.posix_fadvise(descriptor.number, start, stop - start, os.POSIX_FADV_WILLNEED)
        except OSError:
            pass  # the read itself will report it

    def _open(self, *, measure: bool = False) -> _Descriptor:
        """The size matters only if no checksum vouches for what is read, or to explain a fault."""
        folder = self.place.folder
        descriptor = _Descriptor(os.open(folder.locate(self.name), os.O_RDONLY))
        measure |= self.checksums is None
        if measure and (size := os.fstat(descriptor.number).st_size) != self.size:
            problem = f"has {size:,} bytes and should have {self.size:,}"
            raise DamagedCache(folder, self.name, problem)
        return self.place.descriptors.add(self.name, descriptor, OPEN_FILES)

    def _open_and_read(self, start: int, wanted: int) -> bytes:
        folder, data = self.place.folder, b""
        try:
            descriptor = self._open(measure=True)
            while len(data) < wanted and (
                more := os.pread(descriptor.number, wanted - len(data), start + len(data))
            ):
                data += more
        except FileNotFoundError:
            raise DamagedCache(folder, self.name, "is missing") from None
        except OSError as error:
            path = folder.locate(self.name)
            raise TokenmillError(f"Cannot read {path}: {error.strerror}.") from None
        return data


class WidenedFile(PagedFile):
    """A file of 16-bit ids that reads as 32-bit ones, in a union with a larger vocabulary."""

    def __init__(self, narrow: PagedFile) -> None:
        super().__init__(narrow.place, narrow.name, 2 * narrow.size, None)
        self._narrow = narrow

    def read(self, start: int, stop: int) -> bytes:
        low, high = start // 2, stop // 2
        page = low - low % PAGE_BYTES
        data = self._narrow.read(page, high + -high % PAGE_BYTES)
        return np.frombuffer(data[low - page : high - page], "<u2").astype("<u4").tobytes()

    def advise(self, start: int, stop: int) -> None:
        self._narrow.advise(start // 2, stop // 2)


class Requests(NamedTuple):
    """Ranges of bytes to read, each in one of a series of files."""

    describe: Callable[[int], PagedFile]
    files: list[int]
    starts: list[int]
    stops: list[int]


def read_all(
    requests: Requests,
    use: Callable[[Iterator[tuple[int, bytes]]], None],
    *,
    remote: bool,
    keep: bool,
) -> None:
    """Pass runs of (request's number, its bytes) to `use`, perhaps on many threads at once."""
    _, files, starts, stops = requests
    describe = lru_cache(1)(requests.describe)  # a file's requests come one after another

    def serve(run: range) -> None:
        if keep and remote:
            use((i, describe(files[i]).read_and_keep(starts[i], stops[i])) for i in run)
        else:
            use((i, describe(files[i]).read(starts[i], stops[i])) for i in run)

    def advise(run: range) -> None:
        for i in run if hasattr(os, "posix_fadvise") else ():
            describe(files[i]).advise(starts[i], stops[i])

    if remote:
        small = sum(stops) - sum(starts) < _SMALL_BYTES * len(files)
        served = _serve_from_s3(requests, use) if small and not keep else set()
        left = [range(i, i + 1) for i in range(len(files)) if i not in served]
        concurrently(serve, left, small=small)
    else:
        _serve_locally(requests, serve, advise)


def _serve_from_s3(
    requests: Requests, use: Callable[[Iterator[tuple[int, bytes]]], None]
) -> set[int]:
    """Serve the requests that S3 answers soundly at the first attempt, and return their numbers."""
    describe, numbers, starts, stops = requests
    files, served = list(map(describe, numbers)), set()

    def take(i: int, data: bytes) -> None:
        whole = len(data) == min(stops[i], files[i].size) - starts[i]
        if whole and matches_checksums(data, files[i].checksums, starts[i]):
            use(iter([(i, data)]))
            served.add(i)

    ranges = {
        i: (file.place.folder, file.name, starts[i], min(stops[i], file.size))
        for i, file in enumerate(files)
        if type(file) is PagedFile  # the others are made of other files' bytes
    }
    try_small_ranges(ranges, take)
    return served


def _serve_locally(
    requests: Requests, serve: Callable[[range], None], advise: Callable[[range], None]
) -> None:
    """Serve requests in order, and have many under way at once if they turn out to wait.

    The system counts the blocks that come from a disk. On a FUSE mount only timing tells.
    """
    _, files, starts, stops = requests
    count, done, advised = len(files), 0, 0
    length, earlier_wait, blocks = 1, 0.0, _blocks_read()
    while run := range(done, min(done + length, count)):
        began, done = time.perf_counter(), run.stop
        serve(run)
        copying = 1e-9 * (sum(stops[run.start : done]) - sum(starts[run.start : done]))
        wait = (time.perf_counter() - began - copying) / len(run)
        steady, earlier_wait = min(wait, earlier_wait), wait  # one pause may be the scheduler's
        if steady > _NETWORK_SECONDS:
            threads = min(CONCURRENT_REQUESTS, count - done)
            concurrently(serve, [range(done + i, count, threads) for i in range(threads)])
            return
        earlier_blocks, blocks = blocks, _blocks_read()
        if blocks > earlier_blocks or steady > _DISK_SECONDS:
            coming = range(max(advised, done), min(done + _ADVISED_AHEAD, count))
            advise(coming)
            advised = coming.stop
        length = 1 if wait > _NETWORK_SECONDS else min(2 * length, _TIMED_TOGETHER)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def describe_all(describe: Callable[[int], PagedFile], files: list[int], *, remote: bool) -> None:
    """Fetch the page tables of some files: many at once, if those reads wait."""
    done, slow = 0, 2 if remote else 0
    while slow < 2 and done < len(files):  # one pause may be the scheduler's
        began = time.perf_counter()
        describe(files[done])
        done += 1
        slow = slow + 1 if time.perf_counter() - began > _OPENING_SECONDS else 0
    concurrently(describe, files[done:], small=remote)


def matches_checksums(data: bytes, checksums: Sequence[int] | None, start: int) -> bool:
    """Whether whole pages, from byte `start` of a file, have that file's checksums."""
    if checksums is None:
        return True
    page = start // PAGE_BYTES
    if len(data) <= PAGE_BYTES:  # most reads, for which a list would cost a tenth of the time
        return xxh3_64_intdigest(data) & 0xFFFFFFFF == checksums[page]
    if len(data) <= 2 * PAGE_BYTES:
        view = memoryview(data)
        return (
            xxh3_64_intdigest(view[:PAGE_BYTES]) & 0xFFFFFFFF == checksums[page]
            and xxh3_64_intdigest(view[PAGE_BYTES:]) & 0xFFFFFFFF == checksums[page + 1]
        )
    found = page_checksums(data)
    return found == list(checksums[page : page + len(found)])
