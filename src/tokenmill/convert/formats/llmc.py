"""llm.c's shards: 256 int32 (magic, version, number of tokens, zeros), and then the tokens.

llm.c puts the end token before each document, and a cache puts it after. The two streams differ
only in one end token, which an import moves from the front to the back and an export moves back.
llm.c cuts shards at a fixed size, so a document may run on into the next file.
"""

import re
import struct

import numpy as np

from tokenmill.convert.formats import delimited
from tokenmill.convert.inputs import (
    FileArray,
    Ids,
    ImportOptions,
    TokenInput,
    damaged,
    head,
    refusal,
)
from tokenmill.convert.listing import TokenFiles
from tokenmill.convert.outputs import ExportFormat, ExportUnit, last_tokens
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile

_HEADER = struct.Struct("<8si1012x")
_MARKS = {"<u2": struct.pack("<2i", 20240520, 1), "<u4": struct.pack("<2i", 20240801, 7)}
_NUMBERED = re.compile(r"(.*?)([0-9]+)(-of-[0-9]+)?([^0-9]*)", re.DOTALL)


def token_type(start: bytes) -> str | None:
    """The type of the tokens, if a file that starts so is llm.c's."""
    return next((name for name, mark in _MARKS.items() if start.startswith(mark)), None)


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    arrays = [_open(file) for file in files.take(".bin")]
    streams: list[list[FileArray]] = []
    for array in arrays:
        if streams and _follows(streams[-1][-1], array):
            streams[-1].append(array)
        else:
            streams.append([array])
    return delimited.divided(streams, options, rotate=True)


def _open(file: SourceFile) -> FileArray:
    header = head(file, _HEADER.size)
    if (name := token_type(header)) is None:
        raise refusal(
            file,
            "it lacks the header of llm.c's training data. For bare tokens, pass "
            f"{option('format', 'raw')}",
        )
    if len(header) < _HEADER.size:
        raise damaged(file, "it ends within its header")
    array = FileArray(file, np.dtype(name), _HEADER.size, _HEADER.unpack(header)[1])
    size = _HEADER.size + array.length * array.dtype.itemsize
    if file.size != size:
        raise damaged(file, f"it has {file.size:,} bytes, and its header needs {size:,}")
    return array


def _follows(earlier: FileArray, later: FileArray) -> bool:
    """Whether two shards are neighbours, by their numbers. Across a gap, nothing is joined."""
    a, b = (_NUMBERED.fullmatch(array.file.name) for array in (earlier, later))
    alike = earlier.dtype == later.dtype and earlier.file.split == later.file.split
    return bool(alike and a and b and (a[1], int(a[2]) + 1, a[4]) == (b[1], int(b[2]), b[4]))


def write(unit: ExportUnit) -> None:
    mark = next(mark for name, mark in _MARKS.items() if unit.dtype == name)
    held, count = _token_before(unit), 0  # the token that is written next
    with unit.create() as file:
        file.seek(_HEADER.size)
        for run in unit.blocks():
            if (count := count + len(run.tokens)) >= 2**31:
                raise TokenmillError(
                    "An llm.c file holds fewer than 2^31 tokens. Give a folder as "
                    f"{option('out')}, and no more than that as {option('file_tokens')}."
                )
            stop = len(run.tokens) - len(held)
            file.write(held.data)
            file.write(run.tokens[:stop].data)
            held = run.tokens[stop:].copy()
        file.seek(0)
        file.write(_HEADER.pack(mark, count))


def _token_before(unit: ExportUnit) -> Ids:
    """The token that moving the last end token to the front pushes into this file, if any."""
    if unit.add_eos:
        return np.array([unit.eos_id], unit.dtype)
    start = unit.span.start or unit.reader.num_documents
    before, last = last_tokens(unit.reader, np.array([start, unit.reader.num_documents]) - 1)
    return np.array([before] if last == unit.eos_id else [], unit.dtype)


EXPORT = ExportFormat(
    write=write,
    name="{short}_{number}",
    suffixes=(".bin",),
    types=("uint16", "uint32"),
    file_tokens=10**8,
    indexed=False,
)
