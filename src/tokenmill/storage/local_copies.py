"""Local copies of a bucket's files, for URLs such as `simplecache::s3://...`.

fsspec downloads a file under its final name, so other threads and ranks would read it half written.
It also keeps a copy after the file has changed. Here a copy appears whole, and its name follows
from the file's version.
"""

import os
import threading
import uuid
from pathlib import Path
from typing import Any

import xxhash

from tokenmill.storage.remote import stamp_of


class LocalCopies:
    """Reads a bucket's files from local copies. A process asks for each file's version once."""

    def __init__(self, remote: Any, folder: str) -> None:
        self._remote, self._folder = remote, Path(folder)
        self._copies: dict[str, Path] = {}
        self._locks: dict[str, threading.Lock] = {}

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self._locks.setdefault(path, threading.Lock()):
            if path not in self._copies or not self._copies[path].exists():
                self._copies[path] = self._download(path)
            file = self._copies[path].open("rb")
        with file:
            file.seek(start)
            return file.read(stop - start)

    def _download(self, path: str) -> Path:
        self._remote.invalidate_cache(path)
        info = self._remote.info(path)
        version = f"{self._remote.unstrip_protocol(path)} {stamp_of(info) or info['size']}"
        copy = self._folder / xxhash.xxh3_128_hexdigest(os.fsencode(version))
        if copy.exists() and info["size"] in (None, copy.stat().st_size):
            return copy
        partial = copy.with_suffix(f".{uuid.uuid4().hex}.part")
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._remote.get_file(path, str(partial))
            partial.replace(copy)
        finally:
            partial.unlink(missing_ok=True)
        return copy
