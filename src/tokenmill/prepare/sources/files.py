"""An input file on disk, at a URL or in memory, and how it is opened."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.sources.records import BadFile
from tokenmill.storage import remote
from tokenmill.storage.folder import StorageOptions

_BUFFER_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One input file, or one split of a source in memory."""

    name: str  # an absolute path until it is listed; then relative to the sources' common parent
    location: str  # to show in messages; a URL has no credentials
    size: int
    version: str | None  # changes whenever the content does; None if nothing can tell
    address: str = field(default="", repr=False)  # the path or URL to open
    target: str = field(default="", repr=False)  # the same, with symbolic links resolved
    storage_options: StorageOptions = field(default=None, repr=False, compare=False)
    split: str = "train"
    items: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def on_disk(cls, path: str, target: str, status: os.stat_result) -> "SourceFile":
        return cls(path, storable(path), status.st_size, _local_version(status), path, target)

    @classmethod
    def at_url(cls, path: str, url: str, info: Any, options: StorageOptions) -> "SourceFile":
        """A remote file, from fsspec's description of it."""
        return cls(
            path, remote.display(url), info["size"], remote.stamp_of(info), url, url, options
        )

    @property
    def in_memory(self) -> bool:
        """Whether it is an iterable, to be read in the calling process and perhaps only once."""
        return self.items is not None

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """The stored bytes. Whatever goes wrong with them is an error that names this file."""
        try:
            raw: io.RawIOBase
            if remote.is_url(self.address):
                from tokenmill.storage.remote_file import RemoteFile

                raw = RemoteFile(self.address, self.size, self.storage_options)
            else:
                raw = io.FileIO(self.address)
            stream: BufferedReader = BufferedReader(raw, _BUFFER_BYTES)
            with stream:
                yield stream
        except TokenmillError:
            raise
        except Exception as error:  # each format's library has errors of its own
            raise TokenmillError(f"Cannot read {self.location}: {explain(error)}.") from error

    def check_unchanged(self) -> None:
        if remote.PINNED_HUB_FILE.fullmatch(self.address):
            return
        if remote.is_url(self.address):
            version = remote.current_stamp(self.address, self.storage_options)
        else:
            version = _local_version(os.stat(self.address))
        if version != self.version:
            raise BadFile("it changed while it was being read. Run again once it is complete")


def _local_version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def expect_end(stream: BufferedReader, offset: int) -> None:
    """Say where reading will stop or jump, so that a remote file is not fetched far past there."""
    if hasattr(stream.raw, "expected_end"):
        stream.raw.expected_end = offset


def storable(name: str) -> str:
    """A name that can be stored and shown, even if the file system's is not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def explain(error: Exception) -> str:
    """What an error from a reader says about the file, as the end of a message."""
    if isinstance(error, BadFile):
        return str(error)
    if isinstance(error, EOFError):
        return "it is truncated: it ends in the middle of its data. Fetch or write it again"
    if isinstance(error, MemoryError):
        return "it needs more memory than there is, so it is damaged or holds a huge record"
    if isinstance(error, OSError) and error.errno and error.strerror:
        return error.strerror
    detail = ascii(str(error).strip().rstrip("."))[1:-1][:300]
    return (
        f"it is damaged, truncated or in another format ({detail}). Fetch it again, or correct "
        f"its extension or {option('format')}"
    )
