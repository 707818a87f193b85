"""What a job has learnt of its source files, kept for as long as they are untouched."""

import shutil
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tokenmill.cache.manifest import checksum, to_json
from tokenmill.prepare.jobs.executors.base import T
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.storage.home import home
from tokenmill.storage.local import atomic_write


class SourceMemos:
    """Values by name, in the user's cache directory. They only save time, so they may be lost."""

    def __init__(self, files: Sequence[SourceFile], purpose: object) -> None:
        versions = [(file.name, ascii(file.location), file.version) for file in files]
        self._path = home() / "sources" / checksum(to_json([purpose, versions]))
        self._usable = all(file.version is not None for file in files)

    def read(self, name: object, kind: type[T]) -> T | None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode((self._path / str(name)).read_bytes(), type=kind)
        return None

    def write(self, name: object, value: object) -> None:
        if self._usable:
            with suppress(OSError), atomic_write(self._path / str(name), durable=False) as file:
                file.write(to_json(value))

    def clear(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
