"""JSON Lines, a JSON array of records, or indented objects one after another."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec

from tokenmill.prepare.sources.content import Stream, head_of
from tokenmill.prepare.sources.formats.json_outline import deeper_than, elements
from tokenmill.prepare.sources.lines import byte_ranges, line_blocks
from tokenmill.prepare.sources.records import (
    Bad,
    Block,
    Place,
    ReadOptions,
    Records,
    Span,
    Value,
    too_large,
)
from tokenmill.prepare.sources.values import (
    decoded,
    field_of,
    fields_of,
    gather,
    undecodable,
    value_of,
)

_ARRAY = re.compile(rb'\s*\[\s*([{\["]|null|\]\s*$|$)')
_INDENTED_OBJECT = re.compile(rb'\s*\{\s*[\r\n]\s*"')
# Takes NaN, lone surrogates, raw control characters and, as floats, absurdly long numbers.
_TOLERANT = json.JSONDecoder(strict=False, parse_int=lambda n: int(n) if len(n) < 99 else float(n))


def cut(stream: Stream, size: int, unit_bytes: int, options: ReadOptions) -> list[Span] | None:
    head = head_of(stream)
    if options.encoding != "utf-8" or _ARRAY.match(head) or _INDENTED_OBJECT.match(head):
        return None
    return byte_ranges(size, unit_bytes)


def read(stream: Stream, place: Place, options: ReadOptions) -> Iterator[Block]:
    head = head_of(stream) if place.stop is None else b""
    if _ARRAY.match(head) or _INDENTED_OBJECT.match(head):
        found = elements(stream, options.max_document_bytes, array=bool(_ARRAY.match(head)))
        records = (too_large(options) if data is None else _record(data, options) for data in found)
        return gather(records, options)
    return line_blocks(stream, place, options, _parse_lines)


@cache
def _strict(field: str, ids: bool) -> tuple[Callable[[bytes], Any], Callable[[Any], Any]]:
    """A decoder that builds only the wanted field, and the way to that field."""
    kind: Any = (list[int] if ids else str) | None
    steps = field.split(".")
    for step in reversed(steps):
        kind = msgspec.defstruct("Record", [("value", kind)], rename={"value": step}, gc=False)
    return msgspec.json.Decoder(kind).decode, attrgetter(".".join(["value"] * len(steps)))


def _parse_lines(lines: list[bytes], options: ReadOptions) -> Records:
    values: list[Value] = []
    numbers = []
    fields = []
    # msgspec cannot name a field that needs escapes.
    quick = not options.whole_records and not re.search(r'[\\"\x00-\x1f]', options.field)
    decode, wanted = _strict(options.field if quick else "", options.ids)
    longest, shallow = options.max_document_bytes, 2 * options.max_depth
    for number, line in enumerate(lines):
        if quick and len(line) <= longest:
            try:
                value = wanted(decode(line))
            except (ValueError, RecursionError):
                pass
            else:
                rest = len(line) - (len(value) if value else 0)
                if rest <= shallow or not deeper_than(line, options.max_depth, rest):
                    values.append(value)
                    numbers.append(number)
                    continue
        line = line.removeprefix(b"\xef\xbb\xbf").strip()  # joined files have marks in between
        if line:
            record = too_large(options) if len(line) > longest else _record(line, options)
            if not isinstance(record, dict | Bad):
                record = Bad('it is not a JSON object such as {"text": "..."}')
            values.append(value_of(record, options))
            numbers.append(number)
            if options.whole_records:
                fields.append(fields_of(record, values[-1], options))
    return Records(values, numbers, fields if options.whole_records else None)


def _record(data: bytes, options: ReadOptions) -> Any:
    if deeper_than(data, options.max_depth, len(data)):
        return Bad(f"it nests deeper than the limit of {options.max_depth}; raise --max-depth")
    try:
        return msgspec.json.decode(data)
    except ValueError:
        text = decoded(data, options)
    try:
        if isinstance(text, str):
            return _TOLERANT.decode(text)
        # Invalid bytes matter only in the wanted field, which then depends on how they are read.
        one, other = (_TOLERANT.decode(data.decode(errors=how)) for how in ("replace", "ignore"))
        if isinstance(one, dict) and field_of(one, options) == field_of(other, options):
            return one
        return text
    except json.JSONDecodeError as error:
        if isinstance(text, Bad) or b"\0" in data[:2]:
            return undecodable(options)
        reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        near = text[max(error.pos - 10, 0) : error.pos + 10]
        return Bad(f"it is not valid JSON ({reason} at character {error.pos + 1}, near {near!r})")
