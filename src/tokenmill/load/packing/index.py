"""What a packer works out from every document's length, kept on disk and mapped.

An index is a folder with a file for each column. It is planned a block of documents at a time, and
each block is appended and then noted in `progress.json`; `totals.json` comes last. Its bytes depend
only on the corpus and the settings, so processes that build it at once write the same bytes to the
same places, and need no lock.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.cache.mapping import map_file
from tokenmill.errors import TokenmillError
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.packing.packer import Corpus
from tokenmill.storage.local import LocalFolder

_MANY_RANKS = 8
_MANY_DOCUMENTS = 100_000_000


class Index(NamedTuple):
    """Of a block of documents, or of them all."""

    columns: Mapping[str, NDArray[Any]]
    totals: Mapping[str, int]  # added up over the blocks


# From a block's first document, its last one's successor, and the totals of the earlier blocks.
Plan: TypeAlias = Callable[[int, int, Mapping[str, int]], Index]


class _Progress(msgspec.Struct):
    documents: int = 0
    totals: dict[str, int] = {}
    columns: dict[str, tuple[str, int]] = {}  # the type and the length of each

    def add(self, documents: int, block: Index) -> None:
        self.documents += documents
        for name, count in block.totals.items():
            self.totals[name] = self.totals.get(name, 0) + int(count)
        for name, array in block.columns.items():
            self.columns[name] = array.dtype.str, self.length(name) + len(array)

    def length(self, column: str) -> int:
        return self.columns[column][1] if column in self.columns else 0


def load_index(
    corpus: Corpus, name: str, plan: Plan, block_documents: int = BLOCK_DOCUMENTS
) -> Index:
    """Map the index of this name, which is built first if need be."""
    blocks = partial(_blocks, corpus.store.num_documents, plan, block_documents)
    if corpus.index_folder is None:
        progress = _Progress()
        parts = [block.columns for block in blocks(progress)]
        columns = {name: np.concatenate([p[name] for p in parts]) for name in progress.columns}
        return Index(columns, Counter(progress.totals))
    folder = corpus.index_folder / name
    try:
        progress = _read(folder / "totals.json") or _build(corpus, folder, blocks)
        columns = {
            name: _map(folder / name, np.dtype(dtype), length)
            for name, (dtype, length) in progress.columns.items()
        }
    except OSError as error:
        raise TokenmillError(
            f"The packing index at {folder} cannot be used: {error}. It is safe to delete that "
            "folder. To keep indexes elsewhere, pass index_dir=."
        ) from None
    return Index(columns, Counter(progress.totals))


def _blocks(documents: int, plan: Plan, size: int, progress: _Progress) -> Iterator[Index]:
    """The blocks that are left. Each has been added to `progress` when it is yielded."""
    for start in range(progress.documents, documents, size):
        stop = min(start + size, documents)
        block = plan(start, stop, Counter(progress.totals))
        progress.add(stop - start, block)
        yield block


def _build(
    corpus: Corpus, folder: Path, blocks: Callable[[_Progress], Iterator[Index]]
) -> _Progress:
    if corpus.ranks > _MANY_RANKS and corpus.store.num_documents > _MANY_DOCUMENTS:
        raise TokenmillError(
            f"This packing needs an index of {corpus.store.num_documents:,} documents, and "
            f"{corpus.ranks} ranks would all wait to build it. Run `tokenmill plan` with the same "
            f"settings first, with an index folder that every rank can read. It goes in {folder}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    progress = _read(folder / "progress.json") or _Progress()
    for block in blocks(progress):
        for name, array in block.columns.items():
            _write_at(folder / name, progress.length(name) - len(array), array)
        _commit(folder / "progress.json", progress)
    _commit(folder / "totals.json", progress)
    return progress


def _read(path: Path) -> _Progress | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=_Progress)
    return None


def _commit(path: Path, progress: _Progress) -> None:
    LocalFolder(path.parent).write(path.name, msgspec.json.encode(progress))


def _write_at(path: Path, item: int, array: NDArray[Any]) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        if file.seek(0, os.SEEK_END) < item * array.itemsize:
            raise OSError(f"{path.name} is too short")
        file.seek(item * array.itemsize)
        file.write(np.ascontiguousarray(array).data)
        file.flush()
        os.fsync(file.fileno())


def _map(path: Path, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size != length * dtype.itemsize:
            raise OSError(f"{path.name} has the wrong size")
        return map_file(file, dtype, length)
