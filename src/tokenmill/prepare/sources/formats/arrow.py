"""Reading Arrow files and streams, and turning Arrow batches from any source into records."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.prepare.frozen import ID_BYTES
from tokenmill.prepare.sources.content import (
    READ_BYTES,
    Content,
    IteratorFile,
    head_of,
    read_exactly,
)
from tokenmill.prepare.sources.id_rows import IdRows
from tokenmill.prepare.sources.records import BadFile, Block, ReadOptions
from tokenmill.prepare.sources.values import (
    TOLERANT_JSON,
    gather_runs,
    id_fields,
    matching,
    missing,
    too_large,
    with_unread,
    wrong_type,
)

_MOST_ROWS = 256  # decoded at once
_MOST_ID_ROWS = 4096  # as plain ids need no Python objects
_MOST_BYTES = 2**27  # decoded at once, even if every row repeats the longest value
_FEW_ROWS = 64  # are decoded at once only if some values are large
_PLAIN = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())
_FILE_MARK = b"ARROW1\0\0"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    names: set[str] = set()
    records = records_of(_batches(content.stream, options, names), options)
    return with_unread(gather_runs(records, options, "row"), names, options)


def _batches(
    stream: BufferedReader, options: ReadOptions, names: set[str]
) -> Iterator[pa.RecordBatch]:
    """The file's batches, with only the needed columns. All columns' names are added to `names`."""
    if head_of(stream).startswith(_FILE_MARK) and not isinstance(stream.raw, IteratorFile):
        file = pa.ipc.open_file(stream, options=_ONE_THREAD)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        if head_of(stream).startswith(_FILE_MARK):  # a file is a stream between a mark and a footer
            stream.read(len(_FILE_MARK))
        # With short reads, pyarrow would take a stream cut between two batches for a whole one.
        source = SimpleNamespace(read=partial(read_exactly, stream), closed=False)
        file = batches = pa.ipc.open_stream(pa.PythonFile(source, mode="r"), options=_ONE_THREAD)
    numbers = needed_columns(file.schema, options)
    names.update(file.schema.names)
    for batch in batches:
        needed = batch.select(numbers)
        _validate(needed)
        yield needed
    if file is batches and head_of(stream).startswith(_MESSAGE_MARK):  # streams joined by `cat`
        yield from _batches(stream, options, names)


def _validate(batch: pa.RecordBatch) -> None:
    """Check the offsets, which pyarrow trusts even where they lead outside its buffers."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "Invalid UTF8" not in str(error):  # checked last, and only one record's fault
                raise


def column_path(schema: pa.Schema, options: ReadOptions) -> list[str]:
    """The names that lead to the field, as this file spells them.

    They end early at JSON text, a map or a list, which only each row can lead on from.
    """
    if options.any_field and schema.names:
        return [schema.names[0]]
    path: list[str] = []
    kind = pa.null()
    level = {field.name: field.type for field in schema}
    whole = matching(options.field, level)
    for step in [whole] if whole else options.field.split("."):
        if _may_nest(kind):
            return path
        name = matching(step, level)
        if name is None:
            names = [".".join([*path, name]) for name in level] or schema.names
            raise BadFile(missing(names, options).problem)
        if not path and schema.names.count(name) > 1:
            raise BadFile(f"it has more than one column {name!r}. Rename one")
        path.append(name)
        kind = level[name]
        level = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_list = hasattr(kind, "value_type")
    fits = kind in (*_PLAIN, *_VIEWS) or (options.ids and is_list)
    if not fits and not options.conversations and not pa.types.is_null(kind):
        ids = is_list and pa.types.is_integer(kind.value_type)
        raise BadFile(wrong_type(str(kind), schema.names, options, holds_ids=ids).problem)
    return path


def _may_nest(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return kind in (*_PLAIN, *_VIEWS) or hasattr(kind, "value_type") or pa.types.is_map(kind)


def _ends_early(path: list[str], options: ReadOptions) -> bool:
    return ".".join(path).count(".") < options.field.count(".")


def needed_paths(schema: pa.Schema, options: ReadOptions) -> list[list[str]]:
    """The path of the field, and those of the fields beside it that bear on it."""
    *parents, name = path = column_path(schema, options)
    if not (options.ids or options.conversations) or _ends_early(path, options):
        return [path]
    level = schema
    for parent in parents:
        level = level.field(parent).type
    beside = [field.name for field in level]
    others = [other for other in beside if options.companions.has(other)]
    others += id_fields(name, beside, options).values() if options.ids else ()
    return [path, *([*parents, other] for other in others)]


def needed_columns(schema: pa.Schema, options: ReadOptions) -> list[int]:
    """The numbers of the columns that hold the field, its mask and any other that is read."""
    own = {path[0] for path in needed_paths(schema, options)}
    return [n for n, name in enumerate(schema.names) if name in own or options.reads(name)]


def rows_at_once(average: int, longest: int, *, ids: bool = False) -> int:
    """How many rows to decode together, given the bytes of a usual one and the most that one has.

    A value that is stored once may be repeated in any number of rows.
    """
    most = _MOST_ID_ROWS if ids else _MOST_ROWS
    return max(1, min(most, READ_BYTES // max(average, 1), _MOST_BYTES // max(longest, 1)))


def _longest_shared(column: pa.Array) -> int:
    """A bound on the bytes of a value that several rows can share."""
    if column.type in _VIEWS and len(column):  # each view of 16 bytes starts with its length
        views = np.frombuffer(column.buffers()[1], "i4", 4 * len(column), 16 * column.offset)
        return int(views[::4].max())
    shares = re.search("dictionary|view|run_end", str(column.type))
    return int(column.get_total_buffer_size()) if shares else 0


class _SharedValues:
    """Keeps one copy of each recent value, as a block holds rows with fields of any size."""

    def __init__(self) -> None:
        self._known: dict[str | bytes, str | bytes] = {}
        self._size = 0

    def once(self, values: list[Any]) -> list[Any]:
        for number, value in enumerate(values):
            if isinstance(value, str | bytes):
                if self._size > _MOST_BYTES:
                    self._known, self._size = {}, 0
                self._size += 0 if value in self._known else len(value) + 64
                values[number] = self._known.setdefault(value, value)
            elif isinstance(value, list):
                self.once(value)
            elif isinstance(value, dict):
                value.update(zip(list(value), self.once(list(value.values())), strict=True))
        return values


def records_of(batches: Iterable[pa.RecordBatch], options: ReadOptions) -> Iterator[Any]:
    """The field's bare value in each row, or a dict if more of the row is needed.

    Plain ids come many rows at a time, as `IdRows`.
    """
    schema, paths, needed, shared = None, [], [], _SharedValues()
    for batch in batches:
        if batch.schema != schema:
            schema, paths = batch.schema, needed_paths(batch.schema, options)
            needed = needed_columns(schema, options)
        column = _column(batch, paths[0])
        masks = [_column(batch, path) for path in paths[1:]] if options.ids else []
        if (
            as_dicts := options.with_fields
            or options.conversations
            or _ends_early(paths[0], options)
        ):
            batch = batch.select(needed)
        decoded = batch.columns if as_dicts else [column]
        average = sum(each.nbytes for each in decoded) // max(len(column), 1)
        rows = rows_at_once(average, sum(map(_longest_shared, decoded)))
        if options.ids and not as_dicts and not masks and (plain := _id_rows(column, options)):
            yield from plain
            continue
        for start in range(0, len(column), rows):
            if as_dicts:
                read = _json_values if options.conversations else _python_values
                columns = map(read, batch.slice(start, rows).columns)
                if rows < _FEW_ROWS:
                    columns = map(shared.once, columns)
                names = batch.schema.names
                for row in zip(*columns, strict=True):
                    yield dict(zip(names, row, strict=True))
            elif masks:
                keys = [path[-1] for path in paths]
                values = (_values(each.slice(start, rows), options) for each in (column, *masks))
                for row in zip(*values, strict=True):
                    record = dict(zip(keys, row, strict=True))
                    for parent in reversed(paths[0][:-1]):
                        record = {parent: record}
                    yield record
            else:
                yield from _values(column.slice(start, rows), options)


def _id_rows(column: pa.Array, options: ReadOptions) -> Iterator[IdRows] | None:
    """A column of lists of integers as `IdRows`. None if it has a null or an oversized row."""
    if not isinstance(column, pa.ListArray | pa.LargeListArray) or column.null_count:
        return None
    if not len(column) or not pa.types.is_integer(column.type.value_type):
        return None
    bounds = _integers(column.offsets).astype(np.int64)
    lengths, values = np.diff(bounds), column.values.slice(bounds[0], bounds[-1] - bounds[0])
    if values.null_count or not 0 < ID_BYTES * lengths.max() <= options.max_document_bytes:
        return None
    ids, bounds = _integers(values), bounds - bounds[0]
    firsts = np.flatnonzero(np.diff(bounds[:-1] // READ_BYTES, prepend=-1)).tolist()
    return (
        IdRows(ids[bounds[low] : bounds[high]].astype(np.int64), lengths[low:high])
        for low, high in pairwise([*firsts, len(lengths)])
    )


def _integers(array: pa.Array) -> Any:
    """An array that has no nulls, in NumPy. `to_numpy` would import pandas if it is installed."""
    dtype = np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _column(batch: pa.RecordBatch, path: list[str]) -> pa.Array:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _values(column: pa.Array, options: ReadOptions) -> Iterator[Any]:
    kind = column.type
    if pa.types.is_dictionary(kind):
        # One at a time, so that an oversized value is never copied.
        for index in column.indices.to_pylist():
            yield from (
                [None] if index is None else _values(column.dictionary.slice(index, 1), options)
            )
    elif options.ids and pa.types.is_integer(getattr(kind, "value_type", pa.null())):
        for row in column:
            whole = row.is_valid and not row.values.null_count
            yield row.values.to_numpy() if whole else row.as_py()
    elif kind in _PLAIN and len(column) == 1 and column.nbytes > options.max_document_bytes + 32:
        yield too_large(options)  # without a copy
    else:
        yield from _python_values(column)


def _json_values(column: pa.Array) -> list[Any]:
    """The values as JSON would hold them, without the nulls that give all structs the same keys."""
    plain = _as_json(column.type)
    return [None if value is None else plain(value) for value in _python_values(column)]


def _as_json(kind: pa.DataType) -> Callable[[Any], Any]:
    if getattr(kind, "extension_name", None) == "arrow.json":  # `datasets` uses it for mixed types
        return _parsed_json
    if pa.types.is_struct(kind):
        fields = {field.name: _as_json(field.type) for field in kind}
        return lambda row: {k: fields[k](v) for k, v in row.items() if v is not None}
    if pa.types.is_map(kind):
        item = _as_json(kind.item_type)
        return lambda pairs: {k: v and item(v) for k, v in pairs}
    if hasattr(kind, "value_field"):
        item = _as_json(kind.value_type)
        return lambda items: [v and item(v) for v in items]
    return lambda value: value


def _parsed_json(text: str) -> Any:
    try:
        return TOLERANT_JSON.decode(text)
    except (ValueError, RecursionError):
        return text


def _python_values(column: pa.Array) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return [_python_value(value) for value in column]


def _python_value(value: pa.Scalar) -> Any:
    try:
        return value.as_py()
    except UnicodeDecodeError:  # such a string is passed on as bytes, and judged alone
        return value.as_buffer().to_pybytes() if hasattr(value, "as_buffer") else None
    except (ValueError, OverflowError):  # a time that Python's own types cannot hold
        return None
