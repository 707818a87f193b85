"""The few operations that a cache needs from the place that holds it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

Location: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

UNFINISHED = ".unfinished"  # holds all that is temporary, and goes when a cache is finished


class Folder(ABC):
    """Files under relative names. A file appears whole or not at all."""

    location: str  # for messages; holds no credential
    storage_options: StorageOptions = None  # as given; also for URLs that its files point to

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""

    @abstractmethod
    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """As much of a range as exists."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Every file below the folder, with its size."""

    @abstractmethod
    def entries(self) -> list[str]:
        """The files and folders at the top."""

    @abstractmethod
    def scratch(self) -> IO[bytes]:
        """A new file that vanishes when it is closed, unless it was published."""

    @abstractmethod
    def publish(self, scratch: IO[bytes], name: str, *, replace: bool = True) -> bool:
        """Store a scratch file durably. Without `replace`, return False if the name is taken."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Remove those of the files that exist."""

    @abstractmethod
    def child(self, name: str) -> "Folder":
        """A folder inside this one, or above it by `..`. It need not exist."""

    def sizes_of(self, names: Collection[str]) -> dict[str, int]:
        """The sizes of those of the files that exist, and perhaps of others."""
        return self.sizes()

    def write(self, name: str, data: bytes, *, replace: bool = True) -> bool:
        with self.scratch() as file:
            file.write(data)
            return self.publish(file, name, replace=replace)

    @contextmanager
    def writing_one_file(self, name: str) -> Iterator[IO[bytes]]:
        """Write into a folder of the user's, which must never look like an unfinished cache."""
        with self.scratch() as file:
            yield file
            self.publish(file, name)

    def locate(self, name: str) -> str:
        return f"{self.location}/{name}"
