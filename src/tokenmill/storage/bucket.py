"""A folder at an fsspec URL. An object appears whole or not at all, so nothing is renamed."""

import io
import os
import posixpath
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING, Any, TypeVar

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.local_copies import LocalCopies
from tokenmill.storage.remote import attempt, display, filesystem, is_web, options_for
from tokenmill.storage.retries import ShortBody, http_status, is_transient

if TYPE_CHECKING:
    from tokenmill.storage.s3_ranges import S3Ranges

T = TypeVar("T")

CONCURRENT_REQUESTS = 32
CONCURRENT_SMALL_REQUESTS = 128
_THREAD_NAME = "tokenmill-request"


class Bucket(Folder):
    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        base, mark, query = url.partition("?") if is_web(url) else (url, "", "")
        self._url, self._query = base.rstrip("/"), mark + query
        self.storage_options = storage_options
        self._options = options_for(url, storage_options)
        self._connection: tuple[int, Any, str] | None = None
        self._copies: LocalCopies | None = None  # under `simplecache::` and its kin
        self._s3_ranges: S3Ranges | None = None
        self._can_create = True  # whether the store takes `If-None-Match`
        self.location = display(self._url)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self._url + self._query, self.storage_options)

    def child(self, name: str) -> "Bucket":
        protocol, _, path = f"{self._url}/{name}".rpartition("://")
        if name.startswith(".."):  # a store takes the dots for a name
            path = posixpath.normpath(path)
        return Bucket(f"{protocol}://{path}{self._query}", self.storage_options)

    def read(self, name: str) -> bytes | None:
        def fetch(fs: Any, path: str) -> bytes | None:
            cat = self._s3_ranges.read_whole if self._s3_ranges else fs.cat_file
            return _unless_missing(cat, path)

        return self._request("read", name, fetch)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        def fetch(fs: Any, path: str) -> bytes:
            if self._copies:
                return _unless_missing(self._copies.read_range, path, start=start, stop=stop) or b""
            cat = self._s3_ranges.read if self._s3_ranges else fs.cat_file
            try:
                data: bytes = _unless_missing(cat, path, start=start, end=stop) or b""
            except Exception as error:
                if http_status(error) != 416:  # the range lies past the object's end
                    raise
                return b""
            if len(data) > stop - start:  # a server that ignores ranges
                return data[start:stop]
            if len(data) < stop - start and (_unless_missing(fs.size, path) or 0) >= stop:
                raise ShortBody(f"got {len(data)} of {stop - start} bytes")
            return data

        return self._request("read", name, fetch)

    def s3_ranges(self) -> "S3Ranges | None":
        """Its quicker reader of ranges, if it is on S3."""
        self._connect()
        return self._s3_ranges

    def sizes(self) -> dict[str, int]:
        def find(fs: Any, root: str) -> dict[str, int]:
            found = _unless_missing(fs.find, root, detail=True) or {}
            return {path[len(root) + 1 :]: info["size"] for path, info in found.items()}

        return self._request("list", "", find)

    def sizes_of(self, names: Collection[str]) -> dict[str, int]:
        def size(name: str) -> Any:
            return self._request("read", name, lambda fs, path: _unless_missing(fs.size, path))

        if not is_web(self._url):
            return self.sizes()
        found = zip(names, concurrently(size, names), strict=True)
        return {name: size for name, size in found if size is not None}

    def entries(self) -> list[str]:
        def list_top(fs: Any, root: str) -> list[str]:
            paths = _unless_missing(fs.ls, root, detail=False) or []
            return [name for path in paths if (name := path[len(root) :].strip("/"))]

        return [] if is_web(self._url) else self._request("list", "", list_top)

    def scratch(self) -> IO[bytes]:
        if is_web(self._url):
            raise TokenmillError(
                f"{self.location} can only be read. Choose another {option('out')}."
            )
        return io.BytesIO()

    def publish(self, scratch: IO[bytes], name: str, *, replace: bool = True) -> bool:
        def put(fs: Any, path: str) -> bool:
            create = not replace and self._can_create
            if not (replace or create) and _unless_missing(fs.info, path):
                return False
            scratch.seek(0)
            try:
                fs.pipe_file(path, scratch.read(), mode="create" if create else "overwrite")
            except OSError as error:
                if create and http_status(error) == 501:  # as on a disk without hard links
                    self._can_create = False
                    return put(fs, path)
                if http_status(error) == 409:
                    raise ConnectionError("another conditional write was in flight") from None
                if not isinstance(error, FileExistsError) and http_status(error) != 412:
                    raise
                return False
            return True

        return self._request("write", name, put)

    def upload(self, path: Location, name: str) -> None:
        """Store a local file of any size."""
        self._request("write", name, lambda fs, there: fs.put_file(os.fspath(path), there))

    def delete(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            self._request("delete", name, lambda fs, path: _unless_missing(fs.rm_file, path))

        concurrently(remove, list(names))

    def _request(self, verb: str, name: str, action: Callable[[Any, str], T]) -> T:
        fs, root = self._connect()
        path = f"{root}/{name}{self._query}" if name else root
        url = f"{self._url}/{name}{self._query}"
        return attempt(lambda: action(fs, path), verb, url, self._options)

    def _connect(self) -> tuple[Any, str]:
        """A connection does not survive a fork, so each process makes its own."""
        if self._connection is None or self._connection[0] != os.getpid():
            from fsspec.implementations.cached import CachingFileSystem

            options = {"use_listings_cache": False} | self._options
            if self._url.startswith("s3"):
                pool = {"max_pool_connections": CONCURRENT_SMALL_REQUESTS}
                options["config_kwargs"] = pool | dict(self._options.get("config_kwargs") or {})
            fs, root = filesystem(self._url, options)
            if isinstance(fs, CachingFileSystem):  # only ranges are read from copies
                fs, self._copies = fs.fs, LocalCopies(fs.fs, fs.storage[-1])
            elif type(fs).__module__ == "s3fs.core":
                from tokenmill.storage.s3_ranges import S3Ranges

                self._s3_ranges = S3Ranges(fs, root)
            self._connection = os.getpid(), fs, root
        return self._connection[1:]


def try_small_ranges(
    ranges: Mapping[int, tuple[Folder, str, int, int]], take: Callable[[int, bytes], None]
) -> None:
    """Pass `take` the number and bytes of each range that S3 gives at the first attempt.

    This needs no threads, which cost as much as the requests. `read_range` gets the others.
    """
    on_s3 = [
        (number, reader, name, start, stop)
        for number, (folder, name, start, stop) in ranges.items()
        if isinstance(folder, Bucket) and (reader := folder.s3_ranges())
    ]
    if on_s3:
        from tokenmill.storage.s3_ranges import try_all

        try_all(on_s3, take, CONCURRENT_SMALL_REQUESTS)


def concurrently(
    request: Callable[[Any], T], items: Collection[Any], *, small: bool = False
) -> list[T]:
    """Make many requests at once. The first failure cancels those that have not begun."""
    if len(items) <= 1:
        return [request(item) for item in items]
    nested = threading.current_thread().name.startswith(_THREAD_NAME)  # as for a mixture's sources
    threads = CONCURRENT_SMALL_REQUESTS if small and not nested else CONCURRENT_REQUESTS
    pool = ThreadPoolExecutor(threads, _THREAD_NAME)
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _unless_missing(action: Callable[..., T], path: str, **options: Any) -> T | None:
    try:
        return action(path, **options)
    except FileNotFoundError as error:
        if is_transient(error) or http_status(error) not in (None, 404):
            raise
        return None
