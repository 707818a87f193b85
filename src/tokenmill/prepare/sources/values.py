"""From a parsed record to its text or ids, by the same rules in every format."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokenmill.arrays import Ints
from tokenmill.option_names import option
from tokenmill.prepare import frozen
from tokenmill.prepare.frozen import BLOCK_BYTES, ID_BYTES, PROBLEM_KEY, RECORD_BYTES
from tokenmill.prepare.sources.conversations import conversation_of
from tokenmill.prepare.sources.id_rows import IdRows
from tokenmill.prepare.sources.messages import Malformed
from tokenmill.prepare.sources.padding import PaddedIds
from tokenmill.prepare.sources.records import (
    BadFile,
    BadRecord,
    Block,
    Features,
    Fields,
    ReadOptions,
    Records,
    Value,
)
from tokenmill.prepare.sources.token_fields import UnfitField, token_fields, with_fields

# Takes NaN, lone surrogates, raw control characters and, as floats, absurdly long numbers.
TOLERANT_JSON = json.JSONDecoder(
    strict=False, parse_int=lambda n: int(n) if len(n) < 99 else float(n)
)
_IDS = re.compile(r"\[?\s*-?\d{1,18}(?:[,\s]+-?\d{1,18})*+\s*\]?", re.ASCII)
_MOST_KEPT = 2**31  # characters of kept fields in a block, which an Arrow array cannot hold
_SAMPLED = 32  # records for each whose fields are measured
_LARGE_FIELDS = 2**24  # characters in a block
_READ_MESSAGES = f", or read conversations with {option('messages_field')}"


def too_large(options: ReadOptions) -> BadRecord:
    return BadRecord(
        f"it is larger than the limit of {options.max_document_bytes:,} bytes; raise that with "
        f"{option('max_document_bytes')}",
        frozen.TAG_TOO_LARGE.format(options.max_document_bytes),
    )


def matching(wanted: str, names: Iterable[Any]) -> str | None:
    """The one of `names` that is `wanted`, or else the only one that differs in case or spaces."""
    folded = wanted.strip().casefold()
    close = [name for name in names if isinstance(name, str) and name.strip().casefold() == folded]
    if wanted in close:
        return wanted
    return close[0] if len(close) == 1 else None


def _listed(names: Iterable[Any]) -> str:
    shown = [repr(name)[:60] for name in names]
    listed = ", ".join(shown[:30]) + (", ..." if len(shown) > 30 else "")
    return f" (its fields are {listed})" if shown else ""


def missing(names: Iterable[Any], options: ReadOptions) -> BadRecord:
    names, keyword = list(names), options.field_keyword
    problem = (
        f"it has no field {options.field!r}{_listed(names)}; choose one with {option(keyword)}"
    )
    if other_messages := _has_unread_messages(names, options):
        problem += _READ_MESSAGES
    tag = frozen.field_tag(options.field, keyword, names, other_messages=other_messages)
    return BadRecord(problem, tag)


def wrong_type(
    kind: str, names: Iterable[Any], options: ReadOptions, *, holds_ids: bool
) -> BadRecord:
    wanted = "a list of whole numbers" if options.ids else "a string"
    names = list(names)
    problem = (
        f"its {options.field!r} is of type {kind}, not {wanted}{_listed(names)}; "
        f"choose another field with {option(options.field_keyword)}"
    )
    if other_ids := holds_ids and not options.ids:
        problem += f", or read token ids with {option('ids_field')}"
    if other_messages := _has_unread_messages(names, options):
        problem += _READ_MESSAGES
    tag = frozen.field_tag(
        options.field,
        options.field_keyword,
        names,
        found_type=kind,
        wants_ids=options.ids,
        other_ids=other_ids,
        other_messages=other_messages,
    )
    return BadRecord(problem, tag)


def _has_unread_messages(names: list[Any], options: ReadOptions) -> bool:
    usual = any(name in names for name in ("messages", "conversations", "conversation"))
    return usual and not options.conversations


def field_of(record: Mapping[Any, Any], options: ReadOptions) -> Any:
    """What the record holds under the field. A dot goes one level down, or is part of a name."""
    found: Any = record
    steps = options.field.split(".")
    for depth, step in enumerate(steps):
        if found is None:
            return None
        names = found if isinstance(found, Mapping) else {}
        name = step if step in names else matching(step, names)
        if name is None:
            if whole := matching(options.field, record):
                return record[whole]
            prefix = "".join(f"{parent}." for parent in steps[:depth])
            return missing([f"{prefix}{name}" for name in names] or record, options)
        found = found[name]
    return found


def unnested(record: Any, options: ReadOptions) -> list[Any]:
    """The record as plain mappings down to a dotted field: one for each element of a list.

    JSON text and Arrow's maps on the way are opened.
    """
    dotted = "." in options.field and isinstance(record, Mapping)
    if dotted and isinstance(field_of(record, options), BadRecord):
        with suppress(RecursionError):
            return list(_unnest(record, options.field.split(".")))
    return [record]


def _unnest(value: Any, steps: list[str]) -> Iterator[Any]:
    if steps and isinstance(value, str | bytes):
        with suppress(ValueError):
            parsed = TOLERANT_JSON.decode(value if isinstance(value, str) else value.decode())
            value = parsed if isinstance(parsed, dict | list | None) else value
        if isinstance(value, str | bytes) and not value.strip():  # an empty cell
            value = None
    if steps and isinstance(value, np.ndarray):  # a list in a data frame
        value = value.tolist()
    if steps and isinstance(value, list):
        if not value:
            yield None
        elif all(isinstance(item, tuple) and len(item) == 2 for item in value):
            yield from _unnest({str(key): item for key, item in value}, steps)
        else:
            yield from (each for item in value for each in _unnest(item, steps))
    elif steps and isinstance(value, Mapping) and (name := matching(steps[0], value)):
        yield from ({**value, name: each} for each in _unnest(value[name], steps[1:]))
    else:
        yield value


def reach(record: Mapping[Any, Any], options: ReadOptions) -> Any:
    """Like `field_of`, but also through JSON text, maps and lists. Several values give a list."""
    found = [field_of(each, options) for each in unnested(record, options)]
    return found[0] if len(found) == 1 else [v for v in found if not isinstance(v, BadRecord)]


def value_of(record: Any, options: ReadOptions) -> Value:
    """The text or ids of a record, which is a mapping or the bare value."""
    if options.any_field and isinstance(record, Mapping):
        return None
    value = field_of(record, options) if isinstance(record, Mapping) else record
    if value is None or isinstance(value, BadRecord):
        return value
    if options.conversations:
        return _conversation(value, record if isinstance(record, Mapping) else {}, options)
    if options.ids:
        ids = _ids(spelled_ids(value) if isinstance(value, str | bytes) else value)
        if ids is not None:
            fits = ID_BYTES * len(ids) <= options.max_document_bytes
            return _with_masks(ids, record, options) if fits else too_large(options)
    elif isinstance(value, str):
        return _text(str(value), options)
    elif isinstance(value, bytes):
        if len(value) > options.max_document_bytes:
            return too_large(options)
        text = decoded(value, options, options.encoding)
        return text if isinstance(text, BadRecord) else _text(text, options)
    names = record if isinstance(record, Mapping) else ()
    return wrong_type(type(value).__name__, names, options, holds_ids=_ids(value) is not None)


def decoded(
    data: bytes | bytearray, options: ReadOptions, encoding: str = "utf-8"
) -> str | BadRecord:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return undecodable(options)


def undecodable(options: ReadOptions) -> BadRecord:
    return BadRecord(
        f"it is not valid {options.encoding.upper()}; name the file's encoding with "
        f"{option('encoding')}, such as cp1252 or utf-16",
        frozen.TAG_UNDECODABLE.format(options.encoding.upper()),
    )


def _text(text: str, options: ReadOptions) -> str | BadRecord:
    size = len(text)
    if size <= options.max_document_bytes and not text.isascii():
        try:
            size = len(text.encode())
        except UnicodeEncodeError:  # a lone surrogate
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            size = len(text.encode())
    return too_large(options) if size > options.max_document_bytes else text


def spelled_ids(text: str | bytes) -> list[int] | None:
    """The ids of a text such as `5 6 7` or `[5, 6, 7]`, or None if it holds anything else."""
    text = (text if isinstance(text, str) else text.decode("latin-1")).strip()
    if _IDS.fullmatch(text):
        return list(map(int, text.strip("[]").replace(",", " ").split()))
    return None if text.strip("[ ]") else []


def _ids(value: Any) -> Ints | None:
    if isinstance(value, list | tuple):
        types = set(map(type, value))
        if bool in types or not all(issubclass(each, int | np.integer) for each in types):
            return None
        try:
            return np.array(value, np.int64)
        except OverflowError:
            return None
    if not hasattr(value, "__array__"):
        return None
    ids = np.asarray(value)
    return ids.astype(np.int64) if ids.ndim == 1 and ids.dtype.kind in "iu" else None


def _conversation(value: Any, record: Mapping[Any, Any], options: ReadOptions) -> Value:
    prompt = None
    if options.prompt and isinstance(prompt := reach(record, options.prompt), BadRecord):
        return BadRecord(prompt.problem.replace(option("text_field"), option("prompt_field")))
    if options.prompt and prompt is None:
        return BadRecord(f"its prompt, {options.prompt_field!r}, is null")
    parts = [decoded(v, options) if isinstance(v, bytes) else v for v in (value, prompt)]
    if bad := next((part for part in parts if isinstance(part, BadRecord)), None):
        return bad
    value, prompt = parts
    levels = [record, _beside(record, options)[0]] if "." in options.field else [record]
    beside = {
        str(name).strip().casefold(): held
        for level in levels
        for name, held in level.items()
        if held is not None and options.companions.has(name)
    }
    try:
        found = conversation_of(
            value,
            prompt,
            beside,
            prompt_field=options.prompt_field,
            templated=options.templated,
            masked=options.loss_on != "all",
        )
    except Malformed as error:
        return BadRecord(str(error))
    return found and _text(found, options)


def _beside(record: Any, options: ReadOptions) -> tuple[Mapping[Any, Any], str]:
    """The record, or the object within it, that holds the field; and the field's name there."""
    beside, name = record, options.field
    if isinstance(record, Mapping) and "." in name and not matching(name, record):
        parent, _, name = name.rpartition(".")
        beside = field_of(record, ReadOptions(text_field=parent))
    return beside if isinstance(beside, Mapping) else {}, name


def _with_masks(ids: Ints, record: Any, options: ReadOptions) -> Value:
    """The ids with what the fields beside them say of padding, loss and documents."""
    beside, name = _beside(record, options)
    named = id_fields(name, beside, options).items()
    fields = {usual: held for usual, own in named if (held := _unspelled(beside[own])) is not None}
    try:
        return with_fields(ids, fields) if fields else ids
    except UnfitField as unfit:
        advice = f"; to ignore them, pass {option('loss_on', 'all')}" if unfit.is_loss else ""
        return BadRecord(f"{unfit}{advice}")


def _unspelled(value: Any) -> Any:
    """Parse a mask or labels that are written as text, as in a CSV cell. None if it is empty."""
    if not isinstance(value, str | bytes):
        return value
    text = (value if isinstance(value, str) else value.decode("latin-1")).lower()
    if (numbers := spelled_ids(text.replace("false", "0").replace("true", "1"))) is None:
        return value
    return numbers if value.strip() else None


def id_fields(name: str, beside: Collection[Any], options: ReadOptions) -> dict[str, Any]:
    """The fields that describe the ids of this name, by their usual names."""
    return token_fields(name, beside, masked=options.reads_labels)


def unread_fields(names: Collection[Any], options: ReadOptions) -> list[str]:
    """Which top-level fields beside conversations or ids play no part in the documents."""
    if not options.ids and not options.conversations:
        return []
    own = (options.field, options.field.partition(".")[0])
    read = {*options.named, *options.companions.read, *(name.strip().casefold() for name in own)}
    described = id_fields(options.field, names, options).values() if options.ids else ()
    others = (str(name) for name in names if name not in described)
    return [name for name in others if name.strip().casefold() not in read]


def with_unread(
    blocks: Iterable[Block], names: Collection[Any], options: ReadOptions
) -> Iterator[Block]:
    """A table's blocks, with its unread columns. Reading the blocks may add to `names`."""
    for block in blocks:
        if unread := unread_fields(names, options):
            block = replace(block, content=replace(block.records(), unread=unread))
        yield block


def fields_of(record: Any, value: Value, options: ReadOptions) -> Fields:
    if isinstance(value, BadRecord):
        return None
    fields = record if isinstance(record, Mapping) else {options.field: value}
    kept = {name: held for name, held in fields.items() if options.keeps(name)}
    return Features(kept) if type(record) is Features else kept


def gather(
    records: Iterable[Any], options: ReadOptions, noun: str = "record", *, numbered: bool = False
) -> Iterator[Block]:
    """Group records into blocks. If `numbered`, they come as pairs of a number and a record."""
    values: list[Value] = []
    numbers: list[int] = []
    fields: list[Fields] = []
    first = size = kept = 0
    names: set[Any] = set()
    lists_unread = options.ids or options.conversations
    oversized = too_large(options)
    if "." in options.field and not numbered:
        records = (each for record in records for each in unnested(record, options))
    for number, record in records if numbered else enumerate(records):
        value = value_of(record, options)
        values.append(value)
        numbers.append(number - first)
        if lists_unread and isinstance(record, Mapping):
            names.update(record)
        if options.with_fields:
            fields.append(fields_of(record, value, options))
            if not len(fields) % _SAMPLED and not options.whole_records:
                kept = _kept_text(fields, kept, options)
        size += RECORD_BYTES
        refused = isinstance(value, BadRecord) and value == oversized
        if refused:
            size += options.max_document_bytes
        elif value is not None and not isinstance(value, BadRecord):
            size += len(value) * (ID_BYTES if options.ids else 1)
        if size >= BLOCK_BYTES or refused:
            unread = unread_fields(names, options)
            yield _block_of(Records(values, numbers, fields or None, unread=unread), size, noun)
            names, kept = set(), 0
            values, numbers, fields, first, size = [], [], [], number + 1, 0
    if values:
        unread = unread_fields(names, options)
        yield _block_of(Records(values, numbers, fields or None, unread=unread), size, noun)


@cache
def _field_options(field: str) -> ReadOptions:
    return ReadOptions(text_field=field)


def _kept_text(fields: list[Fields], earlier: int, options: ReadOptions) -> int:
    """Estimate the text in a block's kept fields, and refuse too much before more is read.

    A small file can repeat one large value in any number of rows.
    """

    def length(value: Any) -> int:
        if isinstance(value, list):
            return sum(map(length, value))
        return len(value) if isinstance(value, str | bytes) else 0

    wanted = list(map(_field_options, options.also_read))

    def size(records: list[Fields]) -> int:
        return sum(length(reach(r or {}, each)) for r in records for each in wanted)

    estimate = earlier + _SAMPLED * size(fields[-1:])
    if estimate >= _MOST_KEPT and (estimate := size(fields)) >= _MOST_KEPT:
        raise BadFile(
            f"{len(fields):,} records in a row hold over 2 GB of text in "
            f"{', '.join(map(repr, options.also_read))}. Leave the large one out of "
            f"{option('fields')}"
        )
    return estimate


def gather_runs(
    records: Iterable[Any], options: ReadOptions, noun: str = "record"
) -> Iterator[Block]:
    """The blocks that `gather` gives, where a run of records may come as one `IdRows`."""
    records, size = iter(records), 0
    waiting: list[IdRows] = []
    for record in records:
        if not isinstance(record, IdRows):
            rest = chain(waiting, [record], records)
            singly = (one for each in rest for one in (each if type(each) is IdRows else [each]))
            yield from gather(singly if options.ids else rest, options, noun)
            return
        while len(record):
            sizes = size + (RECORD_BYTES + ID_BYTES * record.lengths).cumsum()
            head, record = record.split(int(sizes.searchsorted(BLOCK_BYTES)) + 1)
            waiting.append(head)
            if (size := int(sizes[len(head) - 1])) >= BLOCK_BYTES:
                yield _block_of_runs(waiting, size, noun)
                waiting, size = [], 0
    if waiting:
        yield _block_of_runs(waiting, size, noun)


def _block_of_runs(runs: list[IdRows], size: int, noun: str) -> Block:
    rows = IdRows.concatenate(runs)
    return _block_of(Records(rows, range(len(rows))), size, noun)


def _block_of(records: Records, size: int, noun: str = "record") -> Block:
    """A block of records that are parsed already."""
    numbers = list(records.numbers)
    values: Sequence[Any] = records.values
    other_faults = False
    if isinstance(values, IdRows):
        values = values.as_bytes()
    else:
        other_faults = any(isinstance(v, BadRecord) and v.tag == frozen.TAG_OTHER for v in values)
        values = [{PROBLEM_KEY: v.tag} if isinstance(v, BadRecord) else v for v in values]
        values = [_parts_of(v) if isinstance(v, PaddedIds) else v for v in values]
    # The digest is frozen: that of [values, numbers, ascii(fields), passed_over] in MessagePack.
    pack = partial(msgspec.msgpack.encode, enc_hook=lambda ids: ids.astype("<i8").tobytes())
    digest = xxhash.xxh3_128(b"\x94")
    for part in chain(map(pack, (values, numbers)), _packed_fields(records.fields)):
        digest.update(part)
    digest.update(pack(records.passed_over))
    count = numbers[-1] + 1 if numbers else 0
    return Block(count, size, digest.digest(), records, noun, other_faults=other_faults)


def _packed_fields(fields: Sequence[Any] | None) -> Iterator[bytes]:
    """The records' fields as MessagePack for a block's digest, in pieces if they are large."""
    parts, size = [], 0
    for each in fields or ():
        size += len(text := ascii(each)) + 2
        parts += [text] if size < _LARGE_FIELDS else []
    if not fields or size < _LARGE_FIELDS:
        yield msgspec.msgpack.encode(f"[{', '.join(parts)}]" if fields else ascii(fields))
        return
    yield b"\xdb" + (size % 2**32).to_bytes(4, "big")
    for number, each in enumerate(fields):
        yield f"{', ' if number else '['}{each!a}".encode()
    yield b"]"


def _parts_of(value: PaddedIds) -> list[Any]:
    parts = [value.ids, value.padding] + ([] if value.scored is None else [value.scored])
    return parts if value.starts is None else [*parts, None, value.starts]


def empty_block(options: ReadOptions, *, passed_over: int = 0) -> Block:
    return _block_of(Records([], [], [] if options.with_fields else None, passed_over), 0)
