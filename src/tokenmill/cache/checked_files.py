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
from typing import Any, Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from tokenmill.cache.format import PAGE_BYTES
from tokenmill.cache.manifest import DamagedCache
from tokenmill.cache.pages import page_checksums
from tokenmill.errors import TokenmillError
from tokenmill.storage.bucket import CONCURRENT_REQUESTS, concurrently
from tokenmill.storage.folder import Folder
from tokenmill.storage.local import LocalFolder

K = TypeVar("K")
V = TypeVar("V")

# A read from the page cache takes a few microseconds. One that takes longer than these waited for:
_DISK_SECONDS, _NETWORK_SECONDS = 40e-6, 1e-3
_OPENING_SECONDS = 150e-6  # a disk, if the file had to be opened too
_TIMED_TOGETHER = 64  # requests, at most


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


class PagedFile(NamedTuple):
    name: str
    size: int
    checksums: Sequence[int] | None  # of each page; None reads without checks
    first_values: Sequence[int] | None = None  # of each page, if they are stored


class Requests(NamedTuple):
    """Ranges of bytes to read, each in one of a series of files."""

    describe: Callable[[int], PagedFile]
    files: list[int]
    starts: list[int]
    stops: list[int]


class _Descriptor:
    """Closed by its last user, so that a thread can go on reading a file that was evicted."""

    __slots__ = ("number",)
    _close = staticmethod(os.close)  # module globals may be gone by then

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        self._close(self.number)


class FileReader:
    """Reads whole pages of a folder's files. Any failure is an error that names the file."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.remote = not isinstance(folder, LocalFolder)
        self._open: BoundedDict[str, _Descriptor] = BoundedDict()
        self._fetched: BoundedDict[tuple[str, int], bytes] = BoundedDict()

    def read(self, file: PagedFile, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`, or to the file's end."""
        name, size, checksums, _ = file
        wanted = (stop if stop < size else size) - start
        if self.remote:
            data = self.folder.read_range(name, start, start + wanted)
        else:
            try:
                descriptor = self._open.get(name) or self._opened(file)
                data = os.pread(descriptor.number, wanted, start)
            except OSError:
                data = b""
            if len(data) == wanted and _matches(data, checksums, start):
                return data
            self._open.pop(name, None)  # the file may have been replaced by a sound one
            data = self._open_and_read(file, start, wanted)
        if len(data) != wanted:
            raise DamagedCache(self.folder, name, "is missing or cut short")
        if not _matches(data, checksums, start):
            raise DamagedCache(self.folder, name, "does not match its checksum")
        return data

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
        return self.read(PagedFile(name, size, None), 0, size)

    def _read_and_keep(self, file: PagedFile, start: int, stop: int) -> bytes:
        """Like `read`, but the pages are kept for a while. It is for a bucket's small columns."""
        offsets = range(start, min(stop, file.size), PAGE_BYTES)
        with suppress(KeyError):
            return b"".join([self._fetched[file.name, at] for at in offsets])
        data = self.read(file, start, stop)
        for at in offsets:
            page = data[at - start : at - start + PAGE_BYTES]
            self._fetched.add((file.name, at), page, FETCHED_BYTES, PAGE_BYTES)
        return data

    def read_all(
        self,
        requests: Requests,
        use: Callable[[Iterator[tuple[int, bytes]]], None],
        *,
        keep: bool = False,
    ) -> None:
        """Pass runs of (request's number, its bytes) to `use`, perhaps on many threads at once.

        Only timing tells whether local reads wait: the system counts none on a FUSE mount.
        """
        describe, files, starts, stops = requests
        read = self._read_and_keep if keep and self.remote else self.read

        def serve(run: range) -> None:
            use((i, read(describe(files[i]), starts[i], stops[i])) for i in run)

        count = len(files)
        if self.remote:
            concurrently(serve, [range(i, i + 1) for i in range(count)])
            return
        done, length, earlier, advised = 0, 1, 0.0, False
        while run := range(done, min(done + length, count)):
            began, done = time.perf_counter(), run.stop
            serve(run)
            copying = 1e-9 * (sum(stops[run.start : done]) - sum(starts[run.start : done]))
            wait = (time.perf_counter() - began - copying) / len(run)
            steady, earlier = min(wait, earlier), wait  # one pause may be the scheduler's
            if steady > _NETWORK_SECONDS:
                threads = min(CONCURRENT_REQUESTS, count - done)
                concurrently(serve, [range(done + i, count, threads) for i in range(threads)])
                return
            if steady > _DISK_SECONDS and not advised:
                advised = True
                self._advise(requests, range(done, count))
            length = 1 if wait > _NETWORK_SECONDS else min(2 * length, _TIMED_TOGETHER)

    def for_each(self, read: Callable[[int], object], files: list[int]) -> None:
        """Call what may read a small file for each of some: many at once, if those wait."""
        done, slow = 0, 2 * self.remote
        while slow < 2 and done < len(files):  # one pause may be the scheduler's
            began = time.perf_counter()
            read(files[done])
            done, slow = done + 1, (slow + 1) * (time.perf_counter() - began > _OPENING_SECONDS)
        concurrently(read, files[done:])

    def _advise(self, requests: Requests, run: range) -> None:
        """Have the system start on all these reads at once, where it takes such advice."""
        describe, files, starts, stops = requests
        for i in run if hasattr(os, "posix_fadvise") else ():
            file, size = describe(files[i]), stops[i] - starts[i]
            with suppress(OSError):  # the read itself will report it
                descriptor = self._open.get(file.name) or self._opened(file)
                os.posix_fadvise(descriptor.number, starts[i], size, os.POSIX_FADV_WILLNEED)

    def _opened(self, file: PagedFile, *, measure: bool = False) -> _Descriptor:
        """The size matters only if no checksum vouches for what is read, or to explain a fault."""
        descriptor = _Descriptor(os.open(self.folder.locate(file.name), os.O_RDONLY))
        measure |= file.checksums is None
        if measure and (size := os.fstat(descriptor.number).st_size) != file.size:
            problem = f"has {size:,} bytes and should have {file.size:,}"
            raise DamagedCache(self.folder, file.name, problem)
        return self._open.add(file.name, descriptor, OPEN_FILES)

    def _open_and_read(self, file: PagedFile, start: int, wanted: int) -> bytes:
        path, data = self.folder.locate(file.name), b""
        try:
            descriptor = self._opened(file, measure=True)
            while len(data) < wanted and (
                more := os.pread(descriptor.number, wanted - len(data), start + len(data))
            ):
                data += more
        except FileNotFoundError:
            raise DamagedCache(self.folder, file.name, "is missing") from None
        except OSError as error:
            raise TokenmillError(f"Cannot read {path}: {error.strerror}.") from None
        return data


def _matches(data: bytes, checksums: Sequence[int] | None, start: int) -> bool:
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
