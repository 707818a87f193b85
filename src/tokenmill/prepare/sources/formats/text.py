"""Plain text, with a document for each file, line or paragraph. Every line end reads as LF."""

from collections.abc import Iterator

from tokenmill.prepare.sources.content import Stream
from tokenmill.prepare.sources.lines import byte_ranges, each_line, line_blocks
from tokenmill.prepare.sources.records import (
    Bad,
    Block,
    Damage,
    Place,
    ReadOptions,
    Records,
    Span,
    Value,
    too_large,
)
from tokenmill.prepare.sources.values import decoded, fields_of, gather, gather_numbered


def cut(stream: Stream, size: int, unit_bytes: int, options: ReadOptions) -> list[Span] | None:
    by_line = options.documents == "line" and options.encoding == "utf-8"
    return byte_ranges(size, unit_bytes) if by_line else None


def read(stream: Stream, place: Place, options: ReadOptions) -> Iterator[Block]:
    if options.ids:
        raise Damage("plain text has no field of ids. Leave out --ids-field, or pass --format")
    if options.documents == "line":
        return line_blocks(stream, place, options, _parse_lines)
    if options.documents == "paragraph":
        return gather_numbered(_paragraphs(stream, place, options), options, "line")
    return gather([_whole(stream, options)], options)


def _whole(stream: Stream, options: ReadOptions) -> str | Bad:
    data = bytearray()
    while piece := stream.read1():
        data += piece
        if len(data) > options.max_document_bytes:
            return too_large(options)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return decoded(data, options)


def _parse_lines(lines: list[bytes], options: ReadOptions) -> Records:
    values: list[Value] = []
    numbers = []
    for number, line in enumerate(lines):
        if line := line.rstrip(b"\r\n"):
            fits = len(line) <= options.max_document_bytes
            values.append(decoded(line, options) if fits else too_large(options))
            numbers.append(number)
    if not options.whole_records:
        return Records(values, numbers)
    return Records(values, numbers, [fields_of(value, value, options) for value in values])


def _paragraphs(
    stream: Stream, place: Place, options: ReadOptions
) -> Iterator[tuple[int, str | Bad]]:
    """Each run of lines between blank ones, under the number of its first line."""
    held = bytearray()
    first = 0
    refused = False
    for number, line in enumerate(each_line(stream, place, options.max_document_bytes)):
        if line is not None and line.isspace():
            if held:
                yield first, decoded(held[1:], options)
            held, refused = bytearray(), False
        elif not refused:
            first = first if held else number
            held += b"\n" + (line or b"").rstrip(b"\r\n")
            if line is None or len(held) - 1 > options.max_document_bytes:
                held, refused = bytearray(), True
                yield first, too_large(options)
    if held:
        yield first, decoded(held[1:], options)
