"""Arrow files and streams, and any Arrow batches as records: also Parquet's and a table's."""

from collections.abc import Iterable, Iterator
from functools import partial
from io import BufferedReader
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from tokenmill.prepare.sources.content import (
    READ_BYTES,
    Content,
    IteratorFile,
    head_of,
    read_exactly,
)
from tokenmill.prepare.sources.padding import mask_name
from tokenmill.prepare.sources.records import BadFile, Block, ReadOptions
from tokenmill.prepare.sources.values import gather, matching, missing, too_large, wrong_type

MOST_ROWS = 256  # turned into Python objects at once; sizes say little where values repeat
_PLAIN = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_FILE_MARK = b"ARROW1\0\0"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    return gather(records_of(_batches(content.stream, options), options), options, "row")


def _batches(stream: BufferedReader, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    if head_of(stream).startswith(_FILE_MARK) and not isinstance(stream.raw, IteratorFile):
        file = pa.ipc.open_file(stream, options=_ONE_THREAD)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        if head_of(stream).startswith(_FILE_MARK):  # a file is a stream between a mark and a footer
            stream.read(len(_FILE_MARK))
        # With short reads, pyarrow would take a stream cut between two batches for a whole one.
        source = SimpleNamespace(read=partial(read_exactly, stream), closed=False)
        file = batches = pa.ipc.open_stream(pa.PythonFile(source, mode="r"), options=_ONE_THREAD)
    names = list({path[0] for path in needed_paths(file.schema, options)})
    for batch in batches:
        needed = batch if options.whole_records else batch.select(names)
        _validate(needed)
        yield needed
    if file is batches and head_of(stream).startswith(_MESSAGE_MARK):  # streams joined by `cat`
        yield from _batches(stream, options)


def _validate(batch: pa.RecordBatch) -> None:
    """Check the offsets, which pyarrow trusts even where they lead outside its buffers."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "Invalid UTF8" not in str(error):  # checked last, and only one record's fault
                raise


def column_path(schema: pa.Schema, options: ReadOptions) -> list[str]:
    """The names that lead to the field, as this file spells them."""
    path: list[str] = []
    level = {field.name: field.type for field in schema}
    whole = matching(options.field, level)
    for step in [whole] if whole else options.field.split("."):
        name = matching(step, level)
        if name is None:
            names = [".".join([*path, name]) for name in level] or schema.names
            raise BadFile(missing(names, options).problem)
        path.append(name)
        kind = level[name]
        level = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    if schema.names.count(path[0]) > 1:
        raise BadFile(f"it has more than one column {path[0]!r}. Rename one")
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_list = hasattr(kind, "value_type")
    fits = is_list if options.ids else kind in (*_PLAIN, pa.string_view(), pa.binary_view())
    if not fits and not pa.types.is_null(kind):
        ids = is_list and pa.types.is_integer(kind.value_type)
        raise BadFile(wrong_type(str(kind), schema.names, options, holds_ids=ids).problem)
    return path


def needed_paths(schema: pa.Schema, options: ReadOptions) -> list[list[str]]:
    """The path of the field and, for ids that have one, that of their attention mask."""
    *parents, name = path = column_path(schema, options)
    if not options.ids:
        return [path]
    level = schema
    for parent in parents:
        level = level.field(parent).type
    beside = [field.name for field in level]
    mask = mask_name(name, beside)
    return [path, [*parents, mask]] if mask and mask in beside else [path]


def records_of(batches: Iterable[pa.RecordBatch], options: ReadOptions) -> Iterator[Any]:
    """The field's bare value in each row, or with `whole_records` the row as a dict."""
    for batch in batches:
        column, *masks = (_column(batch, path) for path in needed_paths(batch.schema, options))
        rows = max(1, min(MOST_ROWS, len(column) * READ_BYTES // max(column.nbytes, 1)))
        for start in range(0, len(column), rows):
            if options.whole_records:
                columns = map(_python_values, batch.slice(start, rows).columns)
                for row in zip(*columns, strict=True):
                    yield dict(zip(batch.schema.names, row, strict=True))
            elif masks:
                both = (_values(each.slice(start, rows), options) for each in (column, *masks))
                for ids, mask in zip(*both, strict=True):
                    yield {options.field: ids, mask_name(options.field): mask}
            else:
                yield from _values(column.slice(start, rows), options)


def _column(batch: pa.RecordBatch, path: list[str]) -> pa.Array:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _values(column: pa.Array, options: ReadOptions) -> Iterator[Any]:
    kind = column.type
    if pa.types.is_dictionary(kind):
        # One at a time, since a long value may be repeated any number of times.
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
