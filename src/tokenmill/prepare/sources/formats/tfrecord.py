"""TFRecord. Each record is a u64 length, its checksum, the data and the data's checksum."""

import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c

from tokenmill.prepare.sources.content import Stream
from tokenmill.prepare.sources.formats.examples import parse_example
from tokenmill.prepare.sources.records import (
    BLOCK_BYTES,
    Block,
    Damage,
    Place,
    ReadOptions,
    too_large,
)
from tokenmill.prepare.sources.values import gather


def read(stream: Stream, place: Place, options: ReadOptions) -> Iterator[Block]:
    return gather(_records(stream, options), options)


def _records(stream: Stream, options: ReadOptions) -> Iterator[Any]:
    number = 0
    while stream.peek(1):
        number += 1
        header = _exactly(stream, 8)
        _check(stream, google_crc32c.value(header), number)
        (length,) = struct.unpack("<Q", header)
        fits = length <= options.max_document_bytes
        if not fits:
            yield too_large(options)
        pieces, checksum = [], 0
        for start in range(0, length, BLOCK_BYTES):
            piece = _exactly(stream, min(BLOCK_BYTES, length - start))
            checksum = google_crc32c.extend(checksum, piece)
            if fits:
                pieces.append(piece)
        _check(stream, checksum, number)
        if fits:
            yield parse_example(b"".join(pieces), options)


def _exactly(stream: Stream, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _check(stream: Stream, checksum: int, number: int) -> None:
    masked = ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
    if _exactly(stream, 4) != struct.pack("<I", masked):
        raise Damage(
            f"record {number} fails its checksum, so the file is damaged or not TFRecord. "
            "Fetch it again, or name its format with --format"
        )
