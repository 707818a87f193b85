"""Documents in a stream of tokens that has no index."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tokenmill.convert.inputs import (
    BLOCK_TOKENS,
    FileArray,
    Ids,
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    check_length,
)
from tokenmill.prepare.sources.files import SourceFile


class _ArrayRange(NamedTuple):
    owner: SourceFile  # of the documents that start in it
    array: FileArray
    first: int
    stop: int


def whole_file(array: FileArray, options: ImportOptions) -> TokenInput:
    def read(start: InputPosition) -> Iterator[RawDocuments]:
        return array.runs(0, np.array([array.length])[start.records :], options)

    return TokenInput([array.file], read)


def ended_by_eos(
    arrays: Sequence[FileArray], options: ImportOptions, *, rotate: bool
) -> TokenInput:
    """Each end token ends a document, and so does the end of the last array.

    With `rotate`, the stream's first token is read last.
    """
    spans = [_ArrayRange(array.file, array, 0, array.length) for array in arrays]
    if rotate:
        spans = [
            spans[0]._replace(first=1),
            *spans[1:],
            _ArrayRange(arrays[-1].file, arrays[0], 0, 1),
        ]
    return TokenInput([array.file for array in arrays], partial(_read, spans, options))


def _read(
    spans: list[_ArrayRange], options: ImportOptions, start: InputPosition
) -> Iterator[RawDocuments]:
    held: list[Ids] = []  # a document that has not ended yet
    owner = spans[0].owner  # where it starts
    for file, block in _blocks(spans, start.tokens):
        ends = np.flatnonzero(block == options.eos_id) + 1
        taken = 0
        if held:
            taken = int(ends[0]) if len(ends) else len(block)
            held.append(block[:taken])
            check_length(owner, sum(map(len, held)), options)
            if len(ends):
                yield _joined(owner, held)
                held, ends = [], ends[1:]
        if len(ends):
            lengths = np.diff(ends, prepend=taken)
            check_length(file, int(lengths.max()), options)
            yield RawDocuments(block[taken : ends[-1]], lengths, file=file)
            taken = int(ends[-1])
        if taken < len(block):
            check_length(file, len(block) - taken, options)
            held, owner = [block[taken:]], file
    if held:
        yield _joined(owner, held)


def _blocks(spans: list[_ArrayRange], skip: int) -> Iterator[tuple[SourceFile, Ids]]:
    for file, array, first, stop in spans:
        for start in range(first + skip, stop, BLOCK_TOKENS):
            yield file, array.read(start, min(start + BLOCK_TOKENS, stop))
        skip = max(skip - (stop - first), 0)


def _joined(file: SourceFile, blocks: list[Ids]) -> RawDocuments:
    tokens = np.concatenate(blocks)
    return RawDocuments(tokens, np.array([len(tokens)]), file=file)
