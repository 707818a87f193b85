"""Plain text, with a document for each file, line or paragraph. Every line end reads as LF."""

from collections.abc import Iterator
from io import BufferedReader

from tokenmill.option_names import option
from tokenmill.prepare.sources.content import Content, read_up_to
from tokenmill.prepare.sources.lines import line_blocks, line_chunks, numbered_lines
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, ReadOptions, Records, Value
from tokenmill.prepare.sources.values import decoded, fields_of, gather, too_large


def has_lines(content: Content, options: ReadOptions) -> bool:
    return options.documents == "line"


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    if options.ids:
        raise BadFile(
            f"plain text has no field of ids. Leave out {option('ids_field')}, or pass "
            f"{option('format')}"
        )
    if options.conversations:
        raise BadFile(f"plain text has no fields to make conversations of. Pass {option('format')}")
    if options.documents == "line":
        return line_blocks(line_chunks(content, options.max_document_bytes), options, _parse_lines)
    if options.documents == "paragraph":
        return gather(_paragraphs(content, options), options, "line", numbered=True)
    return gather([_whole(content.stream, options)], options)


def _whole(stream: BufferedReader, options: ReadOptions) -> str | BadRecord:
    if len(data := read_up_to(stream, options.max_document_bytes + 1)) > options.max_document_bytes:
        return too_large(options)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return decoded(data, options)


def _parse_lines(data: bytes, count: int, options: ReadOptions) -> Records:
    values: list[Value] = []
    numbers = []
    for number, line in zip(*numbered_lines(data, count, keep_spaces=True), strict=True):
        if line := line.rstrip(b"\r\n"):
            fits = len(line) <= options.max_document_bytes
            values.append(decoded(line, options) if fits else too_large(options))
            numbers.append(number)
    fields = [fields_of(v, v, options) for v in values] if options.with_fields else None
    return Records(values, numbers, fields)


def _paragraphs(content: Content, options: ReadOptions) -> Iterator[tuple[int, str | BadRecord]]:
    """Each run of lines between blank ones, under the number of its first line."""
    held = bytearray()
    first = after = 0
    refused = False
    for number, line in _lines_with_text(content, options):
        if number > after:
            if held:
                yield first, decoded(held[1:], options)
            held, refused = bytearray(), False
        after = number + 1
        if not refused:
            first = first if held else number
            held += b"\n" + (line or b"").rstrip(b"\r\n")
            if line is None or len(held) - 1 > options.max_document_bytes:
                held, refused = bytearray(), True
                yield first, too_large(options)
    if held:
        yield first, decoded(held[1:], options)


def _lines_with_text(content: Content, options: ReadOptions) -> Iterator[tuple[int, bytes | None]]:
    first = 0
    for data, count in line_chunks(content, options.max_document_bytes):
        if data is None:
            yield first, None
        else:
            numbered = zip(*numbered_lines(data, count), strict=True)
            yield from ((first + n, line) for n, line in numbered if not line.isspace())
        first += count
