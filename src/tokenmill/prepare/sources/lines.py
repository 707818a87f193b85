"""Whole lines in chunks of about 1 MB, from a file or a byte range of it."""

import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from io import BufferedReader

import numpy as np
import xxhash

from tokenmill.prepare.frozen import BLOCK_BYTES
from tokenmill.prepare.sources.content import READ_BYTES, Content
from tokenmill.prepare.sources.records import Block, ReadOptions, Records
from tokenmill.prepare.sources.values import gather, too_large

# A run of blank lines, and the line after it. Spaces are text only where each line is a document.
_AFTER_EMPTY = re.compile(rb"([\r\n]*)([^\r\n]*)")
_AFTER_BLANK = re.compile(rb"(\s*[\r\n]|)([^\r\n]*)")
_SHORT_LINE = 8  # bytes; where lines are shorter on average, most are probably blank


def count_line_ends(data: bytes | bytearray) -> int:
    """The number of LFs, CRLFs and CRs."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _count(data: bytes) -> int:
    if b"\r" in data:
        ends = count_line_ends(data)
    else:  # for a whole chunk NumPy is several times as fast as `bytes.count`
        ends = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return ends if data.endswith((b"\n", b"\r")) else ends + 1


def numbered_lines(
    data: bytes, count: int, *, keep_spaces: bool = False
) -> tuple[Sequence[int], list[bytes]]:
    """The numbers and the lines of a chunk that has `count` lines.

    Blank lines and line ends may be left out.
    """
    if count * _SHORT_LINE > len(data):
        return _filled_lines(data, _AFTER_EMPTY if keep_spaces else _AFTER_BLANK)
    # `readlines` is much faster, but knows only LF.
    lines = data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()
    return range(len(lines)), lines


def _filled_lines(data: bytes, pattern: re.Pattern[bytes]) -> tuple[list[int], list[bytes]]:
    numbers, lines = [], []
    number = 0
    for gap, line in pattern.findall(data):
        number += 1 if len(gap) == 1 else count_line_ends(gap)
        if line:
            numbers.append(number)
            lines.append(line)
    return numbers, lines


def line_chunks(content: Content, limit: int) -> Iterator[tuple[bytes | None, int]]:
    """Chunks of the lines that start in the content's range, each with its number of lines.

    A line that is longer than `limit` comes as None.
    """
    stream, left = content.stream, sys.maxsize
    if content.stop is not None:
        if content.start:
            stream.seek(content.start - 1)
            _skip_line(stream, content.stop - content.start + 1)
        left = content.stop - stream.tell()
    while left > 0 and (data := stream.read(min(left, BLOCK_BYTES))):
        start = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # of an unfinished line
        pieces, size = [data], len(data) - start
        while not pieces[-1].endswith(b"\n") and size <= limit + 1:
            if not (piece := stream.readline(min(BLOCK_BYTES, limit + 2))):
                break
            pieces.append(piece)
            size += len(piece)
        left -= start + size
        whole = pieces[-1].endswith(b"\n") or size <= limit + 1
        data = b"".join(pieces) if whole else data[:start]
        pieces.clear()
        if data:
            yield data, _count(data)
        if whole:
            continue
        yield None, 1  # before the rest is read: most callers stop here
        left -= _skip_line(stream, left)


def _skip_line(stream: BufferedReader, most: int) -> int:
    skipped = 0
    while skipped < most and (piece := stream.readline(min(READ_BYTES, most - skipped))):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped


def line_blocks(
    chunks: Iterable[tuple[bytes | None, int]],
    options: ReadOptions,
    parse: Callable[[bytes, int, ReadOptions], Records],
) -> Iterator[Block]:
    """Blocks of `line_chunks`, with a record for each line, parsed only when they are asked for."""
    for data, count in chunks:
        if data is None:
            yield from gather([too_large(options)], options, "line")
        else:
            digest = xxhash.xxh3_128_digest(data)
            yield Block(count, len(data), digest, partial(parse, data, count, options), "line")
