"""Megatron's indexed data set. A document is one or more sequences.

NAME.bin  the tokens
NAME.idx  `_HEADER`, with S sequences and D documents plus one; then int32[S] lengths, int64[S]
          byte offsets, and int64[D]: each document's first sequence, and S
"""

import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.documents import LINE_ENDS, Documents
from tokenmill.convert.inputs import (
    BLOCK_RECORDS,
    ArrayRange,
    FileArray,
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    check_fetched,
    check_length,
    damaged,
    head,
    mismatched,
    refusal,
)
from tokenmill.convert.listing import TokenFiles, base_name
from tokenmill.convert.outputs import ExportFormat, ExportUnit
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, S, D
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    found = {}
    for file in files.take(".bin", ".idx"):
        stem, _, suffix = base_name(file).rpartition(".")
        if suffix.lower() not in ("bin", "idx"):
            raise refusal(file, f"Megatron's files end in .bin and .idx. Check {option('format')}")
        is_index = suffix.lower() == "idx"
        name = f"{stem}.{'bin' if is_index else 'idx'}"
        if (other := files.beside(file, name)) is None:
            advice = (
                ""
                if is_index
                else f", or pass {option('format', 'raw')} or llmc if it never had one"
            )
            raise refusal(file, f"there is no {name} beside it. Copy that too{advice}")
        tokens, index = (other, file) if is_index else (file, other)
        if tokens.name not in found:
            dataset = _IndexedDataset.open(tokens, index, options)
            found[tokens.name] = TokenInput(
                files=[tokens, index], read=dataset.read, ranges=[ArrayRange.whole(dataset.tokens)]
            )
    return list(found.values())


@dataclass(frozen=True)
class _IndexedDataset:
    tokens: FileArray
    lengths: FileArray
    offsets: FileArray
    firsts: FileArray
    options: ImportOptions

    @classmethod
    def open(cls, data: SourceFile, index: SourceFile, options: ImportOptions) -> "_IndexedDataset":
        header = head(index, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise damaged(index, "it lacks the header of Megatron's mmap index, MMIDIDX")
        _, version, code, sequences, marks = _HEADER.unpack(header)
        if version != 1:
            raise damaged(index, f"its version is {version}, not 1")
        if code not in _TYPES:
            raise damaged(index, f"its type, {code}, is none of Megatron's types for tokens")
        size = _HEADER.size + 12 * sequences + 8 * marks
        if sequences and index.size == size + sequences:
            raise refusal(index, "it is multimodal, and a cache holds only tokens")
        if index.size != size or not marks:
            raise damaged(index, f"it has {index.size:,} bytes, and its header needs {size:,}")

        dtype = np.dtype(_TYPES[code])
        lengths = FileArray(index, _INT32, _HEADER.size, sequences)
        offsets = FileArray(index, _INT64, _HEADER.size + 4 * sequences, sequences)
        firsts = FileArray(index, _INT64, _HEADER.size + 12 * sequences, marks)
        if firsts.at(0) or (marks > 1 and firsts.at(marks - 1) != sequences):
            raise damaged(index, "its documents do not cover its sequences")
        last = sequences - 1
        size = offsets.at(last) + lengths.at(last) * dtype.itemsize if sequences else 0
        if data.size != size:
            check_fetched(data)
            raise mismatched(data, index, f"the index lists {size:,} bytes, not {data.size:,}")
        return cls(
            FileArray(data, dtype, 0, size // dtype.itemsize), lengths, offsets, firsts, options
        )

    def read(self, start: InputPosition) -> Iterator[RawDocuments]:
        document, token = start
        while len(firsts := self._firsts(document)) > 1:
            first, last = int(firsts[0]), int(firsts[-1])
            lengths = self.lengths.read(first, last)
            bounds = bounds_of(lengths)
            offsets = (token + bounds[:-1]) * self.tokens.dtype.itemsize
            if (
                lengths.min(initial=0) < 0
                or token + bounds[-1] > self.tokens.length
                or not np.array_equal(self.offsets.read(first, last), offsets)
            ):
                raise damaged(self.lengths.file, "its sequences do not follow each other")
            lines = bounds[1:][lengths > 0] if self.options.line_ends else None
            yield from self.tokens.runs(token, np.diff(bounds[firsts - first]), self.options, lines)
            document, token = document + len(firsts) - 1, token + int(bounds[-1])

    def _firsts(self, document: int) -> Ints:
        """The first sequences of a block of documents, and of the document after them."""
        sequences, stop = self.lengths.length, document + BLOCK_RECORDS + 1
        if self.firsts.length == 1:  # its writer never ended a document: each sequence is one
            return np.arange(document, min(stop, sequences + 1))
        firsts = self.firsts.read(document, stop).astype(np.int64)
        if (firsts[1:] < firsts[:-1]).any() or firsts[-1] > sequences:
            raise damaged(self.firsts.file, "its documents are out of order")
        check_length(self.tokens.file, int(np.diff(firsts).max(initial=0)), self.options)
        return firsts[: max(int(firsts.searchsorted(firsts[0] + BLOCK_RECORDS)), 2)]


def write(unit: ExportUnit) -> None:
    with ExitStack() as stack:
        with unit.create() as data:
            # The index has its three columns one after another, and their lengths are not known.
            scratch = Path(data.name).parent
            columns = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(3)]
            sequences = _write_columns(unit, data, *columns)
        code = next(code for code, name in _TYPES.items() if unit.dtype == name)
        with unit.create(".idx") as index:
            index.write(_HEADER.pack(MAGIC, 1, code, sequences, len(unit.span) + 1))
            for column in columns:
                column.seek(0)
                shutil.copyfileobj(column, index)


def _write_columns(
    unit: ExportUnit, data: IO[bytes], lengths: IO[bytes], offsets: IO[bytes], firsts: IO[bytes]
) -> int:
    """Return the number of sequences."""
    sequences = tokens = 0
    firsts.write(bytes(_INT64.itemsize))
    for run in unit.blocks():
        ends = _sequence_ends(run)
        sizes = np.diff(ends, prepend=0)
        if sizes.max() >= 2**31:
            raise TokenmillError(
                "A document has 2^31 tokens or more, which Megatron cannot index. Choose another "
                f"{option('format')}."
            )
        data.write(run.tokens.data)
        lengths.write(sizes.astype(_INT32).data)
        offsets.write(((tokens + ends - sizes) * unit.dtype.itemsize).astype(_INT64).data)
        following = ends.searchsorted(run.lengths.cumsum(), side="right")
        firsts.write((sequences + following).astype(_INT64).data)
        sequences, tokens = sequences + len(ends), tokens + len(run.tokens)
    return sequences


def _sequence_ends(run: Documents) -> Ints:
    """A document's last line takes the end token with it."""
    ends = run.lengths.cumsum()
    if (lines := run.columns.get(LINE_ENDS)) is None:
        return ends
    owners = ends.searchsorted(lines)
    return np.union1d(lines[:-1][owners[:-1] == owners[1:]], ends)


EXPORT = ExportFormat(
    write=write,
    name="{split}",
    suffixes=(".bin", ".idx"),
    companions=(".idx",),
    types=("uint16", "int32", "int64"),
)
