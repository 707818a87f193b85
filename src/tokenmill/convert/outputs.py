"""What an export gives the writer of each format."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, Any, TypeAlias

import numpy as np

from tokenmill.cache.documents import Column, Documents
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.convert.end_tokens import with_end_token
from tokenmill.convert.inputs import BLOCK_RECORDS, BLOCK_TOKENS

# Takes a file's number, the number of files, and a companion's suffix or "" for the main file.
Create: TypeAlias = Callable[[int, int, str], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True, kw_only=True)
class Output:
    """One split on its way out."""

    cache: Cache
    dtype: np.dtype[Any]
    eos_id: int | None
    add_eos: bool
    columns: tuple[Column, ...]  # the stored ones to write
    rows: dict[str, Any] | None  # a loader's settings, for packed rows in place of documents
    files: int  # how many to spread it over, at most
    create: Create
    advance: Callable[[Documents | int], None]  # takes what was written, or its number of tokens

    def cuts(self) -> list[range]:
        """The documents of each file. Even sizes, since llm.c fails on a file under one batch."""
        marks = [self.cache.num_tokens * file // self.files for file in range(self.files)]
        firsts = np.unique(reader_of(self.cache).store.documents_at(np.array(marks))).tolist()
        return [range(*each) for each in pairwise([*firsts, len(self.cache)])]

    def runs(self, documents: range) -> Iterator[Documents]:
        """Documents a block at a time, with tokens of the type to write."""
        store, start = reader_of(self.cache).store, documents.start
        while start < documents.stop:
            bounds = store.bounds(start, min(start + BLOCK_RECORDS, documents.stop))
            count = min(int(bounds.searchsorted(bounds[0] + BLOCK_TOKENS)), len(bounds) - 1)
            run = store.documents(start, start + count, self.columns)
            ready = replace(run, tokens=run.tokens.astype(self.dtype, copy=False))
            if self.add_eos and self.eos_id is not None:
                ready = with_end_token(ready, self.eos_id)
            yield ready
            self.advance(ready)
            start += count


@dataclass(frozen=True, kw_only=True)
class Target:
    """How a format is written."""

    write: Callable[[Output], None]
    name: str  # of a file in a folder, from {split}, {short}, {folder}, {number} and {count}
    suffixes: tuple[str, ...]  # a path with one of these names a file, not a folder
    companions: tuple[str, ...] = ()  # suffixes that take the place of the first one
    types: tuple[str, ...]  # narrowest first
    file_tokens: int | None = None  # None if a split is always one file
    indexed: bool = True  # else only the end token shows where documents end
