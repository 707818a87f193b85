"""JSON Lines, a JSON array of records, indented objects one after another, or a data frame."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from io import BufferedReader
from itertools import chain, islice
from operator import attrgetter, itemgetter, sub
from typing import Any

import msgspec
import numpy as np

from tokenmill.arrays import Ints
from tokenmill.option_names import option
from tokenmill.prepare import frozen
from tokenmill.prepare.sources.content import READ_BYTES, Content, head_of
from tokenmill.prepare.sources.formats import frames
from tokenmill.prepare.sources.lines import (
    count_line_ends,
    line_blocks,
    line_chunks,
    numbered_lines,
)
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, ReadOptions, Records, Value
from tokenmill.prepare.sources.values import (
    TOLERANT_JSON,
    decoded,
    fields_of,
    gather,
    id_fields,
    reach,
    too_large,
    undecodable,
    unnested,
    unread_fields,
    value_of,
)

_NAMES = msgspec.json.Decoder(dict[str, msgspec.Raw])
_WHOLE = msgspec.json.Decoder(dict[str, Any])
_QUOTE = ord('"')
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_ARRAY_OR_INDENTED = re.compile(rb'\s*((?P<array>\[)\s*([{\["]|null|\]\s*$|$)|\{\s*[\r\n]\s*")')


def has_lines(content: Content, options: ReadOptions) -> bool:
    return not _ARRAY_OR_INDENTED.match(head_of(content.stream))


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    head = head_of(content.stream)
    may_be_frame = not content.start and frames.START.match(head)
    if content.stop is None and (shape := _ARRAY_OR_INDENTED.match(head)):
        found = _elements(content.stream, options.max_document_bytes, array=bool(shape["array"]))
        records = (too_large(options) if data is None else _record(data, options) for data in found)
        return gather(_or_frame(records, options) if may_be_frame else records, options)
    chunks = line_chunks(content, options.max_document_bytes)
    if may_be_frame and (first := next(chunks, None)):
        if first[0] and _is_whole_file(first[0], content.stream):
            rows = frames.rows_of(_record(first[0], options), options)
            if rows is not None:
                return gather(rows, options)
        chunks = chain([first], chunks)
    blocks = line_blocks(chunks, options, _parse_lines)
    return map(_renumbered, blocks) if "." in options.field else blocks


def _is_whole_file(chunk: bytes, rest: BufferedReader) -> bool:
    """Whether a file's first chunk is its only line."""
    return not count_line_ends(chunk.strip()) and not head_of(rest).strip()


def _or_frame(records: Iterator[Any], options: ReadOptions) -> Iterator[Any]:
    """The records, or the rows of the only one if that is a data frame."""
    first = next(records)
    if (rows := frames.rows_of(first, options)) is None:
        return chain([first], records)
    others = list(islice(records, 1))
    return chain([first], others, records) if others else rows


def _renumbered(block: Block) -> Block:
    """The block with a number for each record, where a line held a list of them."""
    records = block.records()
    extra = np.cumsum(np.diff(np.array(records.numbers, int), prepend=-1) == 0)
    if not extra.any():
        return replace(block, content=records)
    records = replace(records, numbers=(extra + records.numbers).tolist())
    return replace(block, count=block.count + int(extra[-1]), content=records, noun="record")


@cache
def _strict(field: str, ids: bool) -> tuple[Callable[[bytes], Any], Callable[[Any], Any]]:
    """A decoder that builds only the wanted field, and the way to that field."""
    kind: Any = (list[int] if ids else str) | None
    steps = field.split(".")
    for step in reversed(steps):
        kind = msgspec.defstruct("Record", [("value", kind)], rename={"value": step}, gc=False)
    return msgspec.json.Decoder(kind).decode, attrgetter(".".join(["value"] * len(steps)))


def _parse_lines(data: bytes, options: ReadOptions) -> Records:
    values: list[Value] = []
    numbers = []
    fields = []
    names: set[str] = set()
    # msgspec cannot name a field that needs escapes.
    quick = not re.search(r'[\\"\x00-\x1f]', options.field)
    decode, wanted = _strict(options.field if quick else "", options.ids)
    if with_fields := options.with_fields:
        quick = not options.ids and "." not in options.field
        quick &= not options.any_field
        decode, wanted = _WHOLE.decode, itemgetter(options.field)
    quick = quick and not options.conversations and not (options.ids and "." in options.field)
    longest, shallow = options.max_document_bytes, 2 * options.max_depth
    lines = numbered_lines(data)
    if quick and not options.ids and not with_fields and len(data) <= longest:
        lines = list(lines)
        if plain := _plain_texts(lines, decode, wanted, options.max_depth):
            return plain
    for number, line in lines:
        if quick and len(line) <= longest:
            try:
                if options.ids:
                    names.update(beside := _NAMES.decode(line))
                    if len(beside) > 1 and id_fields(options.field, beside, options):
                        raise ValueError
                value = wanted(parsed := decode(line))
                if with_fields and type(value) is not str:
                    raise ValueError
            except (ValueError, KeyError, RecursionError):
                pass
            else:
                rest = len(line) - (len(value) if value else 0)
                if rest <= shallow or not _deeper_than(line, options.max_depth, rest):
                    values.append(value)
                    numbers.append(number)
                    if with_fields:
                        fields.append(parsed)
                    continue
        line = line.removeprefix(b"\xef\xbb\xbf").strip()  # joined files have marks in between
        if line:
            record = too_large(options) if len(line) > longest else _record(line, options)
            if not isinstance(record, dict | BadRecord):
                record = BadRecord('it is not a JSON object such as {"text": "..."}')
            if isinstance(record, dict):
                names.update(record)
            for each in unnested(record, options):
                values.append(value_of(each, options))
                numbers.append(number)
                if with_fields:
                    fields.append(fields_of(each, values[-1], options))
    unread = unread_fields(names, options)
    return Records(values, numbers, fields if with_fields else None, unread=unread)


def _plain_texts(
    numbered: list[tuple[int, bytes]],
    decode: Callable[[bytes], Any],
    wanted: Callable[[Any], Any],
    max_depth: int,
) -> Records | None:
    """The usual block, with no loop in Python: each line is strict JSON with a text."""
    lines = list(map(itemgetter(1), numbered))
    try:
        texts = list(map(wanted, map(decode, lines)))
        rests = np.array(list(map(sub, map(len, lines), map(len, texts))))
    except (ValueError, TypeError, RecursionError):  # a null has no length
        return None
    doubtful = np.flatnonzero(rests > 2 * max_depth).tolist()
    if any(_deeper_than(lines[n], max_depth, int(rests[n])) for n in doubtful):
        return None
    return Records(texts, list(map(itemgetter(0), numbered)))


def _record(data: bytes, options: ReadOptions) -> Any:
    if _deeper_than(data, options.max_depth, len(data)):
        return BadRecord(
            f"it nests deeper than the limit of {options.max_depth}; raise {option('max_depth')}",
            frozen.TAG_TOO_DEEP.format(options.max_depth),
        )
    try:
        return msgspec.json.decode(data)
    except ValueError:
        text = decoded(data, options)
    try:
        if isinstance(text, str):
            return TOLERANT_JSON.decode(text)
        # Invalid bytes matter only in the wanted field, which then depends on how they are read.
        one, other = (
            TOLERANT_JSON.decode(data.decode(errors=how)) for how in ("replace", "ignore")
        )
        others_unread = isinstance(one, dict) and not options.any_field
        wanted = value_of if options.conversations else reach
        if others_unread and wanted(one, options) == wanted(other, options):
            return one
        return text
    except json.JSONDecodeError as error:
        if isinstance(text, BadRecord) or b"\0" in data[:2]:
            return undecodable(options)
        reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        near = text[max(error.pos - 10, 0) : error.pos + 10]
        return BadRecord(
            f"it is not valid JSON ({reason} at character {error.pos + 1}, near {near!r})",
            frozen.TAG_INVALID_JSON.format(reason, error.pos + 1, near),
        )


class _Outline:
    """Follows strings and brackets through consecutive pieces of JSON, without parsing it.

    ijson cannot do this job. It gives up the whole file at NaN, a raw tab, invalid bytes in another
    field or one broken element, it reads a lone surrogate as "?", and it holds strings of any size.
    """

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def scan(self, piece: bytes) -> tuple[Ints, Ints, Ints]:
        """Each bracket and comma outside strings: its offset, its step, and the depth after it."""
        if self._escaped:
            piece = b"_" + piece[1:]
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = piece.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(piece.translate(_IS_MARK), bool))
        marks = np.frombuffer(piece, np.uint8)[offsets]
        quotes = marks == _QUOTE
        outside = ~quotes & (np.logical_xor.accumulate(quotes) == self._in_string)
        steps = _STEP[marks[outside]]
        depths = self.depth + np.cumsum(steps)
        self._in_string ^= bool(np.count_nonzero(quotes) % 2)
        self.depth += int(steps.sum())
        return offsets[outside], steps, depths


def _deeper_than(data: bytes, limit: int, rest: int) -> bool:
    """Whether a record nests past the limit. `rest` counts its bytes outside the text or ids."""
    # Wherever the text is, the other bytes are among the first and the last `rest`.
    edges = data[:rest] + data[-rest:] if 2 * rest < len(data) else data
    if edges.count(b"[") + edges.count(b"{") <= limit:
        return False
    outline = _Outline()
    return any(
        outline.scan(data[start : start + READ_BYTES])[2].max(initial=0) > limit
        for start in range(0, len(data), READ_BYTES)
    )


def _elements(stream: BufferedReader, limit: int, *, array: bool) -> Iterator[bytes | None]:
    """Each element of an array, or each outermost object. None stands for one past the limit."""
    held: list[bytes] = []
    size = 0
    for piece, ends in _pieces(stream, array):
        if size <= limit:
            held.append(piece if size else piece.lstrip())
            size += len(held[-1])
            if size > limit:
                held = []
                yield None
        if ends:
            if 0 < size <= limit:
                yield b"".join(held)
            held, size = [], 0
    if size:
        raise EOFError


def _pieces(stream: BufferedReader, array: bool) -> Iterator[tuple[bytes, bool]]:
    """Consecutive pieces of the elements, each with whether it ends one."""
    outline = _Outline()
    while data := stream.read(READ_BYTES):
        offsets, steps, depths = outline.scan(data)
        # An array's own brackets and commas lie between its elements. An object's brace ends it.
        borders = ((depths == 1) & (steps >= 0)) | (depths == 0) if array else depths <= 0
        start = 0
        for end, step in zip(offsets[borders].tolist(), steps[borders].tolist(), strict=True):
            if step <= 0 or not array:
                yield data[start : end + (not array)], True
            start = end + 1
            if array and step < 0:
                if any(map(bytes.strip, chain([data[start:]], iter(stream.read1, b"")))):
                    raise BadFile(
                        "more follows its JSON array. Save one array, or one object a line"
                    )
                return
        yield data[start:], False
    if array:
        raise EOFError
