"""JSON Lines, a JSON array of records, indented objects one after another, or a data frame."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from io import BufferedReader
from itertools import chain, islice
from operator import attrgetter, itemgetter, sub
from typing import Any, TypeAlias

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
from tokenmill.prepare.sources.records import (
    BadFile,
    BadRecord,
    Block,
    Fields,
    ReadOptions,
    Records,
    Row,
    Value,
)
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
_Scalar: TypeAlias = str | int | float | bool | None
_SHALLOW = msgspec.json.Decoder(dict[str, _Scalar | dict[str, _Scalar | dict[str, _Scalar]]])
_SHALLOW_DEPTH = 3
_NEEDS_ESCAPES = re.compile(r'[\\"\x00-\x1f]')  # msgspec cannot name such a field
# What the quick ways of parsing raise for a line that needs the general way.
_NOT_PLAIN = (ValueError, TypeError, KeyError, RecursionError)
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
def _field_decoder(field: str, ids: bool) -> tuple[Callable[[bytes], Any], Callable[[Any], Any]]:
    """A strict decoder that builds only one field, and a function from its result to that field."""
    kind: Any = (list[int] if ids else str) | None
    steps = field.split(".")
    for step in reversed(steps):
        kind = msgspec.defstruct("Record", [("value", kind)], rename={"value": step}, gc=False)
    return msgspec.json.Decoder(kind).decode, attrgetter(".".join(["value"] * len(steps)))


def _parse_lines(data: bytes, count: int, options: ReadOptions) -> Records:
    """A block's records. The quick parser takes all its lines, or else each one that it can."""
    line_numbers, lines = numbered_lines(data, count)
    if len(data) <= options.max_document_bytes or _longest(lines) <= options.max_document_bytes:
        with suppress(*_NOT_PLAIN):
            if options.any_field and options.whole_records:
                return Records([None] * len(lines), line_numbers, _plain_objects(lines, options))
            if _has_plain_field(options) and not options.ids and not options.with_fields:
                return Records(_plain_texts(lines, options), line_numbers)
    rows: list[Row] = []
    names: set[str] = set()
    may_be_plain = _has_plain_field(options)
    for number, line in zip(line_numbers, lines, strict=True):
        if may_be_plain and len(line) <= options.max_document_bytes:
            try:
                rows.append((number, *_plain_line(line, options, names)))
                continue
            except _NOT_PLAIN:
                pass
        rows += ((number, value, fields) for value, fields in _any_line(line, options, names))
    return Records(
        values=[value for _, value, _ in rows],
        numbers=[number for number, _, _ in rows],
        fields=[fields for _, _, fields in rows] if options.with_fields else None,
        unread=unread_fields(names, options),
    )


def _longest(lines: list[bytes]) -> int:
    return max(map(len, lines), default=0)


def _has_plain_field(options: ReadOptions) -> bool:
    """Whether msgspec's strict decoders can give the field's value just as `value_of` would."""
    if options.conversations or options.any_field or _NEEDS_ESCAPES.search(options.field):
        return False
    if options.ids and options.with_fields:
        return False
    return "." not in options.field or not (options.ids or options.with_fields)


def _plain_texts(lines: list[bytes], options: ReadOptions) -> list[str]:
    """The texts of lines that are all strict JSON with a text, with no loop in Python."""
    if "." not in options.field and options.max_depth >= _SHALLOW_DEPTH:
        with suppress(ValueError):  # records of this shape need no costly check of their depth
            texts: list[Any] = list(map(itemgetter(options.field), map(_SHALLOW.decode, lines)))
            if set(map(type, texts)) == {str}:
                return texts
    decode, field_of = _field_decoder(options.field, False)
    texts = list(map(field_of, map(decode, lines)))
    _check_depths(lines, list(map(sub, map(len, lines), map(len, texts))), options.max_depth)
    return texts


def _plain_objects(lines: list[bytes], options: ReadOptions) -> list[Any]:
    """The objects of lines that are all strict JSON."""
    _check_depths(lines, list(map(len, lines)), options.max_depth)
    return list(map(_WHOLE.decode, lines))


def _check_depths(lines: list[bytes], other_bytes: list[int], limit: int) -> None:
    """Raise if a line nests too deeply. `other_bytes` counts each one's bytes outside its text."""
    for index in np.flatnonzero(np.array(other_bytes) > 2 * limit).tolist():
        if _deeper_than(lines[index], limit, other_bytes[index]):
            raise RecursionError


def _plain_line(line: bytes, options: ReadOptions, names: set[str]) -> tuple[Value, Fields]:
    """The value and fields of a line of strict JSON. The names beside ids are added to `names`."""
    if options.ids:
        names.update(beside := _NAMES.decode(line))
        if len(beside) > 1 and id_fields(options.field, beside, options):
            raise ValueError
    fields = None
    if options.with_fields:
        fields = _WHOLE.decode(line)
        if type(value := fields[options.field]) is not str:
            raise TypeError
    else:
        decode, field_of = _field_decoder(options.field, options.ids)
        value = field_of(decode(line))
    other_bytes = len(line) - len(value or ())
    if other_bytes > 2 * options.max_depth and _deeper_than(line, options.max_depth, other_bytes):
        raise RecursionError
    return value, fields


def _any_line(line: bytes, options: ReadOptions, names: set[str]) -> Iterator[tuple[Value, Fields]]:
    """The value and fields of each record in a line. Its field names are added to `names`."""
    line = line.removeprefix(codecs.BOM_UTF8).strip()  # joined files have marks in between
    if not line:
        return
    record = (
        too_large(options) if len(line) > options.max_document_bytes else _record(line, options)
    )
    if isinstance(record, dict):
        names.update(record)
    elif not isinstance(record, BadRecord):
        record = BadRecord('it is not a JSON object such as {"text": "..."}')
    for each in unnested(record, options):
        value = value_of(each, options)
        yield value, fields_of(each, value, options) if options.with_fields else None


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
                yield data[start : end if array else end + 1], True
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
