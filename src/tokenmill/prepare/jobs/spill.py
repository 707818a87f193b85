"""Files that hold what does not fit in memory, and let a killed run go on.

A file is a list of arrays: an (offset, size, checksum) of three uint64 for each, then their bytes.
It is never synced, since it is soon deleted. The checksums find what a power cut has damaged.
"""

import os
import shutil
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.local import atomic_write

FORMAT = 3  # raise it when a hash, a key or a layout changes, so that no run mixes old and new
_ENTRY = struct.Struct("<3Q")


class SpillLost(TokenmillError):
    """A spill file is damaged, or another process that does the same work has deleted it."""


@dataclass(frozen=True)
class SpillFolder:
    """A local folder of spill files."""

    path: Path

    def __truediv__(self, name: str) -> "SpillFolder":
        return SpillFolder(self.path / name)

    def only(self, name: str) -> "SpillFolder":
        """A folder inside this one. Any others are left from runs with other settings, and go."""
        for other in self.names() - {name}:
            (self / other).clear()
        return self / name

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self.path))
        except FileNotFoundError:
            return set()

    def write(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        try:
            with atomic_write(self.path / name, durable=False) as file:
                offset = len(arrays) * _ENTRY.size
                for array in arrays:
                    file.write(
                        _ENTRY.pack(offset, array.nbytes, xxhash.xxh3_64_intdigest(array.data))
                    )
                    offset += array.nbytes
                file.writelines(array.data for array in arrays)
        except OSError as error:
            raise TokenmillError(
                f"Cannot write spill files in {self.path}: {error}. Put that right, or name "
                f"another folder with {option('spill_dir')}, and run the command again."
            ) from error

    def read(self, name: str, first: int, types: Sequence[DTypeLike]) -> list[NDArray[Any]]:
        """An array for each of the types, from the file's array number `first` on."""
        with suppress(FileNotFoundError), open(self.path / name, "rb") as file:
            file.seek(first * _ENTRY.size)
            table = file.read(len(types) * _ENTRY.size).ljust(len(types) * _ENTRY.size, b"\0")
            length, arrays = os.fstat(file.fileno()).st_size, []
            for (offset, size, checksum), dtype in zip(
                _ENTRY.iter_unpack(table), types, strict=True
            ):
                file.seek(min(offset, length))
                data = file.read(min(size, length))
                if xxhash.xxh3_64_intdigest(data) != checksum:
                    break
                arrays.append(np.frombuffer(data, dtype))
            else:
                return arrays
            self.delete([name])
        raise SpillLost(
            f"The spill file {self.path / name} is missing or damaged. Run the same command "
            "again: finished work is kept. On Ray, every node must reach that folder."
        )

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
