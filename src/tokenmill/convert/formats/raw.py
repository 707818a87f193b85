"""Bare tokens with the end token after each document, as nanoGPT and OLMo keep them.

OLMo calls such files `.npy`. Those that NumPy really wrote, with its header, are read too.
"""

import math

import numpy as np

from tokenmill.convert.formats import delimited, llmc, megatron
from tokenmill.convert.inputs import FileArray, ImportOptions, TokenInput, damaged, head, refusal
from tokenmill.convert.listing import TokenFiles
from tokenmill.convert.outputs import ExportFormat, ExportUnit
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.names import type_of

TYPES = ("uint16", "uint32", "int32", "int64")


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    arrays = [_open(file, options) for file in files.take(".bin", ".npy", ".ds")]
    if options.whole_files:
        return [delimited.whole_file(array, options) for array in arrays]
    return [delimited.ended_by_eos([array], options, rotate=False) for array in arrays]


def _open(file: SourceFile, options: ImportOptions) -> FileArray:
    start = head(file, 16)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _open_numpy(file, options)
    if start.startswith(megatron.MAGIC):
        raise refusal(file, "it is Megatron's index. Pass --format megatron")
    if llmc.token_type(start):
        raise refusal(file, "it starts with llm.c's header. Pass --format llmc")
    kind = type_of(file.name)
    if kind.compression:
        raise refusal(file, f"it is compressed with {kind.compression}. Decompress it")
    if kind.format not in (None, "text") or file.name.lower().endswith(".txt"):
        raise refusal(
            file,
            f"its name says {kind.format}, not bare tokens. Pass --format parquet, use "
            "`tokenmill build`, or rename it to .bin",
        )
    if not file.size:
        raise damaged(file, "it is empty")
    name = options.dtype or ("uint16" if options.least_vocab_size <= 2**16 else "uint32")
    dtype = np.dtype(name).newbyteorder("<")
    if file.size % dtype.itemsize:
        raise refusal(
            file,
            f"its {file.size:,} bytes are no whole number of {name}. It is cut short, or needs "
            "another --dtype",
        )
    array = FileArray(file, dtype, 0, file.size // dtype.itemsize)
    if options.dtype is None and array.looks_wider():
        raise refusal(
            file, "its ids look like uint32. Say which they are: --dtype uint32 or --dtype uint16"
        )
    return array


def _open_numpy(file: SourceFile, options: ImportOptions) -> FileArray:
    with file.open() as stream:
        if np.lib.format.read_magic(stream) != (1, 0):  # later versions are for long dtypes
            raise refusal(file, "its NumPy header is not that of a plain array of ids")
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        offset = stream.tell()
    if dtype.kind not in "iu" or (by_column and len(shape) > 1):
        order = " in Fortran order" * by_column
        raise refusal(file, f"it holds {dtype.name}{order}, not a stream of whole numbers")
    if options.dtype not in (None, dtype.name):
        raise refusal(file, f"its header says {dtype.name}. Leave out --dtype")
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
