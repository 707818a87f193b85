"""What a job has learnt of its source files, kept for as long as they are untouched."""

import shutil
from collections.abc import Sequence
from contextlib import suppress

from tokenmill.cache.stored.commits import CommitLog, key_of
from tokenmill.prepare.jobs.executors.base import T
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.storage.home import home
from tokenmill.storage.local import LocalFolder


class SourceMemos:
    """Values by name, in the user's cache directory. They only save time, so they may be lost."""

    def __init__(self, files: Sequence[SourceFile], purpose: object) -> None:
        versions = [(file.name, ascii(file.location), file.version) for file in files]
        self._log = CommitLog(LocalFolder(home() / "sources" / key_of([purpose, versions])))
        self._usable = all(file.version is not None for file in files)

    def read(self, name: object, kind: type[T]) -> T | None:
        with suppress(OSError):
            return self._log.read(key_of(name), kind)
        return None

    def write(self, name: object, value: object) -> None:
        if self._usable:
            with suppress(OSError):
                self._log.write(key_of(name), value)

    def clear(self) -> None:
        shutil.rmtree(self._log.folder.location, ignore_errors=True)
