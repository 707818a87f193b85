"""Spill files, which hold what does not fit in memory and let a killed job go on.

A file is a list of arrays: an (offset, size, checksum) of three uint64 for each, then their bytes.
It is never synced, since it is soon deleted. The checksums find what a power cut has damaged.
"""

import os
import shutil
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.jobs.job import Job
from tokenmill.storage.local import atomic_write

Arrays: TypeAlias = Sequence[NDArray[Any]]
R = TypeVar("R")

FORMAT = 5  # raise it when a hash, a key or a layout changes, so that no run mixes old and new
_ENTRY = struct.Struct("<3Q")
_IN_USE = "in-use"  # a file that marks a folder from `fill` until `clear`


class SpillLost(TokenmillError):
    """A spill file is damaged, or another process that does the same work has deleted it."""


@dataclass(frozen=True)
class SpillFolder:
    """A local folder of spill files."""

    path: Path

    def __truediv__(self, name: str) -> "SpillFolder":
        return SpillFolder(self.path / name)

    def only(self, name: str) -> "SpillFolder":
        """A folder inside this one. Any others were left by other settings, and are deleted."""
        for other in self.names() - {name}:
            (self / other).clear()
        return self / name

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self.path))
        except FileNotFoundError:
            return set()

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.path, name))

    def write(self, name: str, arrays: Arrays) -> None:
        table, offset = [], len(arrays) * _ENTRY.size
        for array in arrays:
            table.append(_ENTRY.pack(offset, array.nbytes, xxhash.xxh3_64_intdigest(array.data)))
            offset += array.nbytes
        try:
            with atomic_write(self.path / name, durable=False) as file:
                file.write(b"".join(table))
                file.writelines(array.data for array in arrays)
        except FileNotFoundError:
            raise self._lost(name) from None
        except OSError as error:
            raise TokenmillError(
                f"Cannot write spill files in {self.path}: {error}. Put that right, or name "
                f"another folder with {option('spill_dir')}, and run the command again."
            ) from error

    def read(self, name: str, first: int, types: Sequence[DTypeLike]) -> list[NDArray[Any]]:
        """A read-only array for each of the types, from the file's array number `first` on."""
        with suppress(FileNotFoundError), open(os.path.join(self.path, name), "rb", 0) as file:
            parts = _read_checked(file.fileno(), first, len(types))
            if len(parts) == len(types):
                return list(map(np.frombuffer, parts, types))
            self.delete([name])
        raise self._lost(name)

    def fill(
        self, job: Job, label: str, make: Callable[[int], Arrays], count: int, size: int
    ) -> None:
        """Have the job make those of the files "0", "1", ... that are missing.

        `size` is the bytes that the progress bar shows for all `count` of them.
        """
        if self.is_filled(count):
            return
        self.write(_IN_USE, [])
        write = partial(self._write_made, make)
        names = list(map(str, range(count)))
        for _ in job.map(label, write, names, lambda _: size // count, self.has):
            pass

    def is_filled(self, count: int) -> bool:
        return self.names().issuperset(map(str, range(count)))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        with suppress(OSError):
            self.delete([_IN_USE])
        shutil.rmtree(self.path, ignore_errors=True)

    def _write_made(self, make: Callable[[int], Arrays], name: str) -> None:
        arrays = make(int(name))
        if not self.has(_IN_USE):  # a process that is further on has no more use for these files
            raise self._lost(_IN_USE)
        self.write(name, arrays)

    def _lost(self, name: str) -> SpillLost:
        return SpillLost(
            f"The spill file {self.path / name} is missing or damaged. Run the same command "
            "again: finished work is kept. On Ray, every node must reach that folder."
        )


def remaking_lost_spill(work: Callable[[], R]) -> R:
    """Call `work`, which skips what is done, again after each spill file that it finds lost."""
    lost = set()
    while True:
        try:
            return work()
        except SpillLost as error:
            if str(error) in lost:  # making it again did not help
                raise
            lost.add(str(error))


def _read_checked(descriptor: int, first: int, count: int) -> list[bytes]:
    """The bytes of consecutive arrays of a file, up to the first that is damaged."""
    table = os.pread(descriptor, count * _ENTRY.size, first * _ENTRY.size)
    if len(table) < count * _ENTRY.size:
        return []
    length, parts = os.fstat(descriptor).st_size, []
    for offset, size, checksum in _ENTRY.iter_unpack(table):
        if offset + size > length:
            break
        data = os.pread(descriptor, size, offset)
        while len(data) < size:  # one read gives at most 2 GB
            data += os.pread(descriptor, size - len(data), offset + len(data))
        if xxhash.xxh3_64_intdigest(data) != checksum:
            break
        parts.append(data)
    return parts
