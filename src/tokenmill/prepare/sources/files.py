"""One input, wherever it is: on disk, at a URL or in memory."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.content import Stream
from tokenmill.prepare.sources.records import Damage
from tokenmill.storage import remote

_BUFFER_BYTES = 2**16


@dataclass(frozen=True, kw_only=True, slots=True)
class SourceFile:
    name: str  # relative to the sources' common parent
    location: str  # to show in messages; a URL has no credentials
    size: int
    stamp: str | None  # changes whenever the content does; None if nothing can tell
    split: str = "train"
    any_split: bool = False  # under `--split all`
    address: str = field(default="", repr=False)  # the path or URL to open
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    items: Any = field(default=None, repr=False, compare=False)

    @property
    def in_memory(self) -> bool:
        """It must be read in the calling process, and perhaps only once."""
        return self.items is not None

    @contextmanager
    def open(self) -> Iterator[Stream]:
        """The stored bytes. Whatever goes wrong with them is an error that names this file."""
        try:
            raw: io.RawIOBase
            if remote.is_url(self.address):
                from tokenmill.storage.remote_file import RemoteFile

                raw = RemoteFile(self.address, self.size, self.storage_options)
            else:
                raw = io.FileIO(self.address)
            stream: Stream = io.BufferedReader(raw, _BUFFER_BYTES)
            with stream:
                yield stream
        except TokenmillError:
            raise
        except Exception as error:  # each format's library has errors of its own
            raise TokenmillError(f"Cannot read {self.location}: {explain(error)}.") from error

    def check_unchanged(self) -> None:
        if remote.is_url(self.address):
            stamp = remote.current_stamp(self.address, self.storage_options)
        else:
            stamp = local_stamp(os.stat(self.address))
        if stamp != self.stamp:
            raise Damage("it changed while it was being read. Run again once it is complete")


def local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def explain(error: Exception) -> str:
    if isinstance(error, Damage):
        return str(error)
    if isinstance(error, EOFError):
        return "it is truncated: it ends in the middle of its data. Fetch or write it again"
    if isinstance(error, MemoryError):
        return "it needs more memory than there is, so it is damaged or holds a huge record"
    if isinstance(error, OSError) and error.errno and error.strerror:
        return error.strerror
    detail = ascii(str(error).strip().rstrip("."))[1:-1][:300]
    return (
        f"it is damaged, truncated or in another format ({detail}). "
        "Fetch it again, or correct its extension or --format"
    )
