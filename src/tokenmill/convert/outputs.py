"""What an export gives the writer of each format."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import IO, Any

import msgspec
import numpy as np

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import Column, Documents
from tokenmill.convert.inputs import BLOCK_RECORDS, BLOCK_TOKENS, with_end_token
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.storage.folder import Folder


class ExportRecord(msgspec.Struct):
    """The commit record of one exported file and its companions."""

    sizes: dict[str, int] = {}  # by name, in the order in which they were finished
    inner_end_tokens: int = 0  # which a format with no index cannot tell from a document's end


@dataclass(frozen=True, kw_only=True)
class ExportUnit:
    """One file to write, with its companions."""

    reader: Dataset
    span: range  # of documents, or for packed rows of the loader's steps
    rows: Mapping[str, Any] | None  # the loader's keywords, for packed rows
    dtype: np.dtype[Any]
    eos_id: int | None
    add_eos: bool | None  # False leaves it to the tokens to show where documents end
    format: "ExportFormat"
    columns: tuple[Column, ...]  # the stored ones to write
    tokenizer_name: str | None
    attributes: Any  # the Arrow schema of those to write, if the format holds them
    folder: Folder
    names: Mapping[str, str]  # by a companion's suffix, or "" for the main file
    size: int  # in bytes, roughly
    record: ExportRecord = field(default_factory=ExportRecord)

    @contextmanager
    def create(self, companion: str = "") -> Iterator[IO[bytes]]:
        with self.folder.scratch() as file:
            yield file
            self.record.sizes[self.names[companion]] = file.seek(0, 2)
            self.folder.publish(file, self.names[companion])

    def blocks(self) -> Iterator[Documents]:
        """The documents a block at a time, with tokens of the type to write."""
        store, start = self.reader.store, self.span.start
        while start < self.span.stop:
            bounds = store.bounds(start, min(start + BLOCK_RECORDS, self.span.stop))
            count = min(int(bounds.searchsorted(bounds[0] + BLOCK_TOKENS)), len(bounds) - 1)
            block = store.documents(start, start + count, self.columns)
            block = replace(block, tokens=block.tokens.astype(self.dtype, copy=False))
            if self.add_eos and self.eos_id is not None:
                block = with_end_token(block, self.eos_id)
            if not self.format.indexed and self.eos_id is not None:
                found = block.tokens == self.eos_id
                ends = block.lengths.cumsum()
                found[ends - 1] = False
                if self.eos_id in self.reader.vocabulary.before:  # it opens each document too
                    found[ends - block.lengths] = False
                self.record.inner_end_tokens += int(np.count_nonzero(found))
            yield block
            emit(ProgressEvent(block.tokens.nbytes, len(block.tokens)))
            start += count


@dataclass(frozen=True, kw_only=True)
class ExportFormat:
    """How a format is written."""

    write: Callable[[ExportUnit], None]
    name: str  # of a file in a folder, from {split}, {short}, {folder}, {number} and {count}
    suffixes: tuple[str, ...]  # a path with one of these names a file, not a folder
    companions: tuple[str, ...] = ()  # suffixes that take the place of the first one
    types: tuple[str, ...]  # narrowest first
    file_tokens: int | None = None  # None if a split is always one file
    loss_mask: str | None = None  # the suffix of the file that holds it; "" for the main file
    indexed: bool = True  # else only the end token shows where documents end


def cut_documents(reader: Dataset, files: int) -> list[range]:
    """The documents of each file. Even sizes, since llm.c fails on a file under one batch."""
    marks = np.array([reader.num_tokens * file // files for file in range(files)])
    firsts = np.unique(reader.store.documents_at(marks)).tolist()
    return [range(*each) for each in pairwise([*firsts, reader.num_documents])]


def last_tokens(reader: Dataset, documents: Ints) -> Tokens:
    ends, last = reader.store.ends(documents), np.empty(len(documents), reader.store.dtype)
    reader.store.copy(ends - 1, np.ones_like(ends), last, np.arange(len(ends)))
    return last
