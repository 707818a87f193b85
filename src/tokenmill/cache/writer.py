"""Writing one shard."""

import re
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import bounds_of
from tokenmill.cache import fingerprint
from tokenmill.cache.documents import LINE_ENDS, ORIGINS, Documents
from tokenmill.cache.manifest import MANIFEST, RECEIPTS, SOURCES, SPLIT_NAME
from tokenmill.cache.pages import PageWriter, encode_pages
from tokenmill.cache.shards import PAGED, Column, Shard, shard_name
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder


class ShardWriter:
    """Streams documents to scratch files. Unless `commit` is called, leaving it discards them."""

    def __init__(self, folder: Folder, split: str, token_type: np.dtype[Any]) -> None:
        if not re.fullmatch(SPLIT_NAME, split) or split in (MANIFEST, SOURCES, RECEIPTS):
            raise TokenmillError(
                f"A cache cannot have a split called {split!r}. Rename it in the source, with "
                "only letters, digits and underscores."
            )
        self._folder = folder
        self._split = split
        self._token_type = token_type
        self._cleanup = ExitStack()
        self._files: dict[Column, IO[bytes]] = {}
        self._hashes = [xxhash.xxh3_64() for _ in Column]
        self._counts = [0 for _ in Column]
        self._pages = {column: PageWriter() for column in PAGED}
        self._partial = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, documents: Documents) -> None:
        tokens = np.ascontiguousarray(documents.tokens, self._token_type)
        bounds = bounds_of(documents.lengths)
        written = self._counts[Column.TOKENS]
        self._append(Column.TOKENS, tokens)
        self._append(Column.ENDS, (bounds[1:] + written).astype("<u8"))
        self._append(Column.ORIGINS, documents.columns[ORIGINS].astype("<u8"))
        hashes = _hash_items(tokens, bounds)
        if (lines := documents.columns.get(LINE_ENDS)) is not None:
            self._append(Column.LINES, (lines + written).astype("<u8"))
            line_bounds = np.searchsorted(lines, bounds, side="right")
            within = lines - np.repeat(bounds[:-1], np.diff(line_bounds))
            line_hashes = _hash_items(within.astype("<u8"), line_bounds)
            hashes = [a + 2 * b for a, b in zip(hashes, line_hashes, strict=True)]
        self._partial = fingerprint.extend(self._partial, hashes)

    def commit(self) -> Shard | None:
        """Store the shard under its final name. Without documents there is no shard."""
        if not self._counts[Column.ENDS]:
            return None
        pages = encode_pages(list(self._pages.values()))
        self._append(Column.PAGES, np.frombuffer(pages, np.uint8))
        checksums = tuple(digest.intdigest() for digest in self._hashes)
        for column, file in self._files.items():
            self._folder.publish(file, shard_name(self._split, checksums, column))
        return Shard(
            documents=self._counts[Column.ENDS],
            tokens=self._counts[Column.TOKENS],
            lines=self._counts[Column.LINES],
            checksums=checksums,
            partial=f"{self._partial:032x}",
        )

    def _append(self, column: Column, values: NDArray[Any]) -> None:
        if not len(values):
            return
        if column not in self._files:
            self._files[column] = self._cleanup.enter_context(self._folder.scratch())
        self._files[column].write(values.data)
        self._hashes[column].update(values.data)
        self._counts[column] += len(values)
        if column in self._pages:
            self._pages[column].add(values.view(np.uint8).data)


def _hash_items(values: NDArray[Any], bounds: NDArray[Any]) -> list[int]:
    data = values.data
    return [xxhash.xxh3_128_intdigest(data[a:b]) for a, b in pairwise(bounds.tolist())]
