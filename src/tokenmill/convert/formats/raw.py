"""Bare tokens with the end token after each document, as nanoGPT and OLMo keep them.

OLMo calls such files `.npy`. Those that NumPy really wrote, with its header, are read too. Beside
NAME.npy, OLMo's NAME.csv.gz has a row for each document, which begins with its start and its end.
"""

import csv
import gzip
import math
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile, islice

import numpy as np

from tokenmill.convert.formats import delimited, llmc, megatron
from tokenmill.convert.inputs import (
    BLOCK_RECORDS,
    ArrayRange,
    FileArray,
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    check_fetched,
    damaged,
    head,
    mismatched,
    refusal,
)
from tokenmill.convert.listing import TokenFiles, base_name
from tokenmill.convert.outputs import ExportFormat, ExportUnit
from tokenmill.errors import warn
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.names import type_of

TYPES = ("uint16", "uint32", "int32", "int64")


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    arrays = [_open(file, options) for file in files.take(".bin", ".npy", ".ds")]
    may_be_listed = options.documents in (None, "eos")
    indexes = [_index(files, array.file) if may_be_listed else None for array in arrays]
    bare = [[array] for array, index in zip(arrays, indexes, strict=True) if not index]
    others = iter(delimited.divided(bare, options))
    return [
        _indexed(array, index, options) if index else next(others)
        for array, index in zip(arrays, indexes, strict=True)
    ]


def _indexed(array: FileArray, index: SourceFile, options: ImportOptions) -> TokenInput:
    return TokenInput(
        files=[array.file, index],
        read=partial(_read_indexed, array, index, options),
        ranges=[ArrayRange.whole(array)],
    )


def _index(files: TokenFiles, file: SourceFile) -> SourceFile | None:
    """OLMo's list of the file's documents, if it has one."""
    index = files.beside(file, base_name(file).rpartition(".")[0] + ".csv.gz")
    if index is None or all(row[0].isdigit() for row in islice(_rows(index), 1)):
        return index
    warn(f"Passed over {index.name!r}: its rows do not begin with a document's start and end.")
    return None


def _rows(index: SourceFile) -> Iterator[list[str]]:
    check_fetched(index)
    with index.open() as stored:
        try:
            with gzip.open(
                stored, "rt", encoding="utf-8-sig", errors="replace", newline=""
            ) as text:
                rows = filter(None, csv.reader(text))
                yield from dropwhile(lambda row: row[:2] == ["start", "end"], rows)
        except (gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
            raise damaged(index, f"it is not a gzipped CSV file ({error})") from None


def _read_indexed(
    array: FileArray, index: SourceFile, options: ImportOptions, start: InputPosition
) -> Iterator[RawDocuments]:
    rows, token = islice(_rows(index), start.records, None), start.tokens
    while block := [row[:2] for row in islice(rows, BLOCK_RECORDS)]:
        try:
            starts, ends = np.array(block, np.int64).T
        except (ValueError, OverflowError):
            raise damaged(index, "a row does not begin with two whole numbers") from None
        if (starts != np.append(token, ends[:-1])).any() or (ends < starts).any():
            raise damaged(index, "its documents do not follow each other")
        first, token = token, int(ends[-1])
        if token <= array.length:
            yield from array.runs(first, ends - starts, options)
    if token != array.length:
        problem = f"the list has {token:,} tokens, not {array.length:,} of {array.dtype.name}"
        raise mismatched(array.file, index, f"{problem} (check {option('dtype')})")


def _open(file: SourceFile, options: ImportOptions) -> FileArray:
    start = head(file, 16)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _open_numpy(file, options)
    if start.startswith(megatron.MAGIC):
        raise refusal(file, f"it is Megatron's index. Pass {option('format', 'megatron')}")
    if llmc.token_type(start):
        raise refusal(file, f"it starts with llm.c's header. Pass {option('format', 'llmc')}")
    kind = type_of(file.name)
    if kind.compression:
        raise refusal(file, f"it is compressed with {kind.compression}. Decompress it")
    if kind.format not in (None, "text") or file.name.lower().endswith(".txt"):
        raise refusal(
            file,
            f"its name says {kind.format}, not bare tokens. Pass {option('format', 'parquet')}, "
            "use `tokenmill build`, or rename it to .bin",
        )
    if not file.size:
        raise damaged(file, "it is empty")
    name = options.dtype or ("uint16" if options.least_vocab_size <= 2**16 else "uint32")
    dtype = np.dtype(name).newbyteorder("<")
    if file.size % dtype.itemsize:
        raise refusal(
            file,
            f"its {file.size:,} bytes are no whole number of {name}. It is cut short, or needs "
            f"another {option('dtype')}",
        )
    array = FileArray(file, dtype, 0, file.size // dtype.itemsize)
    if wider := array.wider_type():
        raise refusal(
            file,
            f"its ids look like {wider}: read as {name}, every second one is 0 or nearly so. Pass "
            f"{option('dtype', wider)}. If they are {name}, save them with numpy.save, whose "
            "header says so",
        )
    return array


def _open_numpy(file: SourceFile, options: ImportOptions) -> FileArray:
    with file.open() as stream:
        if np.lib.format.read_magic(stream) != (1, 0):  # later versions are for long dtypes
            raise refusal(file, "its NumPy header is not that of a plain array of ids")
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        offset = stream.tell()
    if dtype.kind not in "iu" or (by_column and len(shape) > 1):
        order = " in Fortran order" if by_column else ""
        raise refusal(file, f"it holds {dtype.name}{order}, not a stream of whole numbers")
    if options.dtype not in (None, dtype.name):
        raise refusal(file, f"its header says {dtype.name}. Leave out {option('dtype')}")
    size = offset + math.prod(shape) * dtype.itemsize
    if file.size != size:
        raise damaged(file, f"it has {file.size:,} bytes, and its header needs {size:,}")
    return FileArray(file, dtype, offset, math.prod(shape))


def write(unit: ExportUnit) -> None:
    with unit.create() as file:
        for run in unit.blocks():
            file.write(run.tokens.data)


EXPORT = ExportFormat(
    write=write, name="{short}", suffixes=(".bin", ".npy"), types=TYPES, indexed=False
)
