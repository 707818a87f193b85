"""Whole lines in chunks of about 1 MB, from a file or a byte range of it."""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader

import xxhash

from tokenmill.prepare.frozen import BLOCK_BYTES
from tokenmill.prepare.sources.content import READ_BYTES, Content
from tokenmill.prepare.sources.records import Block, ReadOptions, Records
from tokenmill.prepare.sources.values import gather, too_large


def _split(data: bytes) -> list[bytes]:
    """The lines, with their LF, CRLF or CR. `readlines` is much faster, but knows only LF."""
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


def line_chunks(content: Content, limit: int) -> Iterator[list[bytes] | None]:
    """The lines that start in the range. None stands for one that was too long to hold."""
    stream, left = content.stream, sys.maxsize
    if content.stop is not None:
        if content.start:
            stream.seek(content.start - 1)
            _skip_line(stream, content.stop - content.start + 1)
        left = content.stop - stream.tell()
    while left > 0 and (data := stream.read(min(left, BLOCK_BYTES))):
        lines = _split(data)
        last = [lines.pop()]  # in pieces, until it ends or is too long
        size = len(last[0])
        while not last[-1].endswith(b"\n") and size <= limit + 1:
            if not (piece := stream.readline(min(BLOCK_BYTES, limit + 2))):
                break
            last.append(piece)
            size += len(piece)
        left -= len(data) - len(last[0]) + size
        if last[-1].endswith(b"\n") or size <= limit + 1:
            lines += _split(b"".join(last))
            last.clear()
            yield lines
            continue
        last.clear()
        if lines:
            yield lines
        yield None  # before the rest is read: most callers stop here
        left -= _skip_line(stream, left)


def _skip_line(stream: BufferedReader, most: int) -> int:
    skipped = 0
    while skipped < most and (piece := stream.readline(min(READ_BYTES, most - skipped))):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped


def line_blocks(
    content: Content,
    options: ReadOptions,
    parse: Callable[[list[bytes], ReadOptions], Records],
) -> Iterator[Block]:
    """Blocks with a record for each line, parsed only when they are asked for."""
    for lines in line_chunks(content, options.max_document_bytes):
        if lines is None:
            yield from gather([too_large(options)], options, "line")
            continue
        checksum = xxhash.xxh3_128()
        for line in lines:
            checksum.update(line)
        size = sum(map(len, lines))
        yield Block(len(lines), size, checksum.digest(), partial(parse, lines, options), "line")
