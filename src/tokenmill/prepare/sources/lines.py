"""Whole lines in chunks of about 1 MB, from a file or a byte range of it."""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial

import xxhash

from tokenmill.prepare.sources.content import Stream
from tokenmill.prepare.sources.records import (
    BLOCK_BYTES,
    Block,
    Place,
    ReadOptions,
    Records,
    Span,
    too_large,
)
from tokenmill.prepare.sources.values import gather

_SHORTEST_RANGE = 16  # longer than a byte order mark


def byte_ranges(size: int, unit_bytes: int) -> list[Span]:
    """Ranges at fixed offsets, so that an edit leaves those before it as they were."""
    step = max(unit_bytes, _SHORTEST_RANGE)
    starts = range(0, max(size - step // 4, 1), step)
    stops = [*starts[1:], size]
    return [Span(a, b, b - a, b - a) for a, b in zip(starts, stops, strict=True)]


def _split(data: bytes) -> list[bytes]:
    """Lines with their ends: LF, CRLF or CR. Without a CR there is a much faster way."""
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


def _chunks(stream: Stream, place: Place, limit: int) -> Iterator[list[bytes] | None]:
    """The lines that start in the range. None stands for one that was too long to hold."""
    left = sys.maxsize
    if place.stop is not None:
        if place.start:
            stream.seek(place.start - 1)
            _skip_line(stream, place.stop - place.start + 1)
        left = place.stop - stream.tell()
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


def _skip_line(stream: Stream, most: int) -> int:
    skipped = 0
    while skipped < most and (piece := stream.readline(min(BLOCK_BYTES, most - skipped))):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped


def each_line(stream: Stream, place: Place, limit: int) -> Iterator[bytes | None]:
    for lines in _chunks(stream, place, limit):
        yield from lines or (None,)


def line_blocks(
    stream: Stream,
    place: Place,
    options: ReadOptions,
    parse: Callable[[list[bytes], ReadOptions], Records],
) -> Iterator[Block]:
    """Blocks with a record for each line, parsed only when they are asked for."""
    for lines in _chunks(stream, place, options.max_document_bytes):
        if lines is None:
            yield from gather([too_large(options)], options, "line")
            continue
        checksum = xxhash.xxh3_128()
        for line in lines:
            checksum.update(line)
        size = sum(map(len, lines))
        yield Block(len(lines), size, checksum.digest(), partial(parse, lines, options), "line")
