"""What the reader of each format gives an import."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.documents import LINE_ENDS, Documents
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.sources.content import refuse_web_page, signature_of
from tokenmill.prepare.sources.files import SourceFile

BLOCK_TOKENS = 2**21
BLOCK_RECORDS = 2**18
_LARGEST_PAGE = 2**21  # bytes of what a failed download leaves in place of a file

EndTokenRole: TypeAlias = Literal["ends", "starts", "wraps"]  # each document
Ids: TypeAlias = NDArray[np.integer[Any]]


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    eos_id: int | None
    least_vocab_size: int  # from what the caller has said of the ids
    dtype: str | None
    documents: str | None  # "eos", "bos" or "file"; None if the caller has not said
    line_ends: bool
    ids_field: str
    max_document_tokens: int
    drop_loss_mask: bool = False


class InputPosition(NamedTuple):
    """How much of an input lies before a record."""

    records: int = 0
    tokens: int = 0

    def after(self, run: "RawDocuments") -> "InputPosition":
        return InputPosition(self.records + len(run.lengths), self.tokens + len(run.tokens))


@dataclass(frozen=True, kw_only=True)
class RawDocuments(Documents):
    """Records that start in one file, as it holds them: ids are unchecked, and lengths may be 0."""

    file: SourceFile


@dataclass(frozen=True)
class FileArray:
    """Numbers of one type in a file. They are read and not mapped, so memory stays level."""

    file: SourceFile
    dtype: np.dtype[Any]
    offset: int
    length: int

    def read(self, start: int, stop: int) -> Ids:
        values = np.empty(max(min(stop, self.length) - start, 0), self.dtype)
        with self.file.open() as stream:
            stream.seek(self.offset + start * self.dtype.itemsize)
            if stream.readinto(values.view(np.uint8).data) != values.nbytes:
                raise EOFError
        return values

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def wider_type(self) -> str | None:
        """The type that the ids look like, if they seem to be read in halves or quarters."""
        if self.dtype.itemsize not in (2, 4) or self.length < 8 or self.length % 2:
            return None
        sample = self.read(0, 2**12).view(f"<u{self.dtype.itemsize}")
        low, high = int(sample[::2].max()), int(sample[1::2].max())
        if self.dtype.itemsize == 4:
            return "int64" if high == 0 and low >= 4 else None
        if not (high < 4 <= low or (high < 32 and low >= 2**12)):  # up to 2 million ids
            return None
        return "uint32" if self.length % 4 or sample[2::4].any() or sample[3::4].any() else "int64"

    def runs(
        self, start: int, lengths: Ints, options: ImportOptions, line_ends: Ints | None = None
    ) -> Iterator[RawDocuments]:
        """The records of these lengths, the first at token `start`, a block at a time."""
        check_length(self.file, int(lengths.max(initial=0)), options)
        bounds, record = bounds_of(lengths), 0
        while record < len(lengths):
            stop = min(int(bounds.searchsorted(bounds[record] + BLOCK_TOKENS)), len(lengths))
            first, last = int(bounds[record]), int(bounds[stop])
            run = RawDocuments(
                self.read(start + first, start + last), lengths[record:stop], file=self.file
            )
            if line_ends is not None:
                low, high = line_ends.searchsorted([first, last], side="right")
                run = run.with_column(LINE_ENDS, line_ends[low:high] - first)
            yield run
            record = stop


class ArrayRange(NamedTuple):
    """Consecutive tokens of a file."""

    array: FileArray
    first: int
    stop: int
    owner: SourceFile  # the origin of the documents that start here

    @classmethod
    def whole(cls, array: FileArray) -> "ArrayRange":
        return cls(array, 0, array.length, array.file)


@dataclass(frozen=True, kw_only=True)
class TokenInput:
    """A sequence of records, which can be read from any of them on."""

    files: list[SourceFile]  # all that the records depend on; the first has their split
    read: Callable[[InputPosition], Iterator[RawDocuments]]
    end_token: EndTokenRole | None = None  # set if only that token divides documents
    unread: tuple[str, ...] = ()  # the names of columns that play no part
    ranges: Sequence[ArrayRange] = ()  # where the records' tokens lie, if they are plain arrays
    mask: SourceFile | None = None  # a byte for each of those tokens: 1 if it is scored

    @property
    def split(self) -> str:
        return self.files[0].split

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def with_end_token(documents: Documents, eos_id: int) -> Documents:
    """Add the token to each document that does not end in it."""
    ends = np.cumsum(documents.lengths)
    lacking = ends[documents.tokens[ends - 1] != eos_id]
    return documents.insert(lacking, eos_id) if len(lacking) else documents


def head(file: SourceFile, size: int) -> bytes:
    check_fetched(file)
    with file.open() as stream:
        return stream.read(size)


def check_fetched(file: SourceFile) -> None:
    if file.size < _LARGEST_PAGE:
        with file.open() as stream:
            signature_of(stream)  # which refuses a Git LFS pointer
            refuse_web_page(stream)


def check_length(file: SourceFile, tokens: int, options: ImportOptions) -> None:
    if tokens > options.max_document_tokens:
        raise refusal(
            file,
            f"it has a document of more than {options.max_document_tokens:,} tokens. If the file "
            f"and any {option('eos_id')} are right, raise {option('max_document_tokens')}",
        )


def refusal(file: SourceFile, problem: str) -> TokenmillError:
    return TokenmillError(f"Cannot import {file.location}: {problem}.")


def damaged(file: SourceFile, problem: str) -> TokenmillError:
    return refusal(file, f"{problem}. It is damaged or incomplete: copy or write it again")


def mismatched(tokens: SourceFile, index: SourceFile, problem: str) -> TokenmillError:
    return TokenmillError(
        f"Cannot import {tokens.location} with {index.location}: {problem}. One of them is "
        "damaged, or they do not belong together. Copy or write both again."
    )
