"""A folder on a local or shared file system. It takes no lock: `flock` hangs on some clusters."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import IO, Any, TypeVar, cast

from tokenmill.storage.folder import UNFINISHED, Folder, Location, StorageOptions

_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS}
_TRIES = 20
_LARGE_WRITE = 2**18
T = TypeVar("T")


class ScratchFile(io.BufferedWriter):
    """A new file in a folder, which is deleted when it is closed unless it was published.

    It is not `tempfile`'s, whose files ignore the umask and so lock teammates out.
    """

    def __init__(self, folder: Location) -> None:
        path = os.path.join(folder, f"{os.urandom(12).hex()}.tmp")
        super().__init__(_in_folder(folder, lambda: io.FileIO(path, "x")))

    def publish(self, path: Location, *, replace: bool = True, durable: bool = True) -> bool:
        """Give the file its name in one step. Without `replace`, return False if that is taken."""
        self.flush()
        if durable:
            os.fsync(self.fileno())
        parent = os.path.dirname(os.path.abspath(path))
        if replace:
            _in_folder(parent, lambda: os.replace(self.name, path))
        elif not _in_folder(parent, lambda: _rename_if_absent(self.name, path)):
            return False
        if durable:
            _sync_folder(parent)
        return True

    def close(self) -> None:
        try:
            super().close()
        finally:
            with suppress(FileNotFoundError):
                os.unlink(self.name)


class _EagerScratchFile(ScratchFile):
    """Starts to put large writes on the disk at once, so that `publish` has little to wait for."""

    def write(self, data: Any) -> int:
        size = super().write(data)
        if size >= _LARGE_WRITE and sys.platform == "linux":
            # Despite this advice, pages that are not on the disk yet stay in memory.
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), self.tell() - size, size, os.POSIX_FADV_DONTNEED)
        return size


@contextmanager
def atomic_write(path: Location, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. If `durable`, it survives a power cut."""
    with ScratchFile(os.path.dirname(os.path.abspath(path))) as file:
        yield file
        file.publish(path, durable=durable)


class LocalFolder(Folder):
    def __init__(self, path: Location, storage_options: StorageOptions = None) -> None:
        self.location = os.path.abspath(os.path.expanduser(path))
        self.storage_options = storage_options

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.locate(name))

    def open(self, name: str) -> IO[bytes]:
        return open(self.locate(name), "rb")

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError), self.open(name) as file:
            return file.read()
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError), self.open(name) as file:
            file.seek(start)
            return file.read(stop - start)
        return b""

    def sizes(self) -> dict[str, int]:
        return dict(self._walk(""))

    def _walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        # Another builder may remove any entry while it is being listed.
        with suppress(FileNotFoundError), os.scandir(self.locate(prefix)) as entries:
            for entry in entries:
                with suppress(FileNotFoundError, PermissionError):
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._walk(f"{prefix}{entry.name}/")
                    else:
                        yield prefix + entry.name, entry.stat().st_size

    def entries(self) -> list[str]:
        try:
            return os.listdir(self.location)
        except FileNotFoundError:
            return []

    def scratch(self) -> IO[bytes]:
        return _EagerScratchFile(self.locate(UNFINISHED))

    def publish(self, scratch: IO[bytes], name: str, *, replace: bool = True) -> bool:
        return cast(ScratchFile, scratch).publish(self.locate(name), replace=replace)

    @contextmanager
    def writing_one_file(self, name: str) -> Iterator[IO[bytes]]:
        with atomic_write(self.locate(name)) as file:
            yield file

    def delete(self, names: Iterable[str]) -> None:
        parents = {UNFINISHED}
        for name in names:
            parents.update(map(str, PurePath(name).parents[:-1]))
            with suppress(FileNotFoundError):
                os.unlink(self.locate(name))
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # only an empty one goes
                os.rmdir(self.locate(parent))


def make_folder(path: Location) -> None:
    _in_folder(path, lambda: None)


def _in_folder(folder: Location, create: Callable[[], T]) -> T:
    """Make a folder, and something in it. Until then, another writer may remove it as empty."""
    for _ in range(_TRIES):
        with suppress(FileNotFoundError, FileExistsError):
            os.makedirs(folder, exist_ok=True)
            return create()
    os.makedirs(folder, exist_ok=True)
    return create()


def _rename_if_absent(source: str, target: Location) -> bool:
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.exists(target):
            return False
        os.replace(source, target)
    return True


def _sync_folder(path: str) -> None:
    with suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
