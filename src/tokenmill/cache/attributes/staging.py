"""Attributes between the units that make them and the files that keep them.

A unit knows neither its documents' numbers nor the types that other units find. So it stages its
tables as they are, and whoever finishes the job gives them all one schema.

Some formats lack types. CSV's cells are numbers or booleans if all of a column's spell them. The
lists of a `tf.train.Example` stand for their only items if none has more.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import pyarrow as pa

from tokenmill.cache.attributes.conversion import UnfitValue, cast, widened
from tokenmill.cache.attributes.types import UNTYPED, wider_type
from tokenmill.cache.documents import AttributeValues
from tokenmill.cache.stored.attribute_index import staged_name
from tokenmill.cache.stored.manifest import checksum
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder

# With a leading zero, or too many digits for a float, it is a code and stays a string.
_SPELLINGS = [
    (pa.bool_(), "true|false"),
    (pa.int64(), r"-?(0|[1-9]\d*)"),
    (pa.float64(), r"-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|nan|-?inf"),
]


class StagingLost(TokenmillError):
    """A staged file is missing or damaged."""


class StagedRun(NamedTuple):
    """Tables of consecutive rows."""

    tables: Callable[[], Iterable[pa.Table]]
    where: Callable[[int], str]  # the place that a row came from, for a message


def stage(folder: Folder, tables: Sequence[pa.Table]) -> str:
    """Store tables until the job ends, and return their checksum, which names them."""
    data = msgspec.msgpack.encode([AttributeValues(table).to_bytes("lz4") for table in tables])
    folder.write(staged_name(key := checksum(data)), data)
    return key


def read_staged(folder: Folder, key: str) -> list[pa.Table]:
    data = folder.read(name := staged_name(key))
    if data is None or checksum(data) != key:
        raise StagingLost(
            f"{folder.locate(name)} is missing or damaged. Run the same command again to redo it.",
        )
    return [AttributeValues.from_bytes(each).table for each in msgspec.msgpack.decode(data)]


def common_schema(runs: Iterable[StagedRun]) -> pa.Schema:
    """The narrowest type of each attribute that holds all its values."""
    typed: dict[str, pa.DataType] = {}
    guessed: dict[str, pa.DataType] = {}
    declared: dict[str, pa.DataType] = {}  # for those with nothing but nulls
    for run, first, table in _numbered(runs):
        for field, values in zip(table.schema, table.columns, strict=True):
            name = field.name
            typed.setdefault(name, pa.null())
            if field.metadata == UNTYPED and field.type != pa.null():
                guessed[name] = _guessed_type(guessed.get(name, pa.null()), values)
            elif field.type != pa.null():
                declared.setdefault(name, field.type)
                with _reported(run, first):
                    typed[name] = widened(name, typed[name], values)
    for name, kind in typed.items():
        both = wider_type(kind, guessed.get(name, pa.null()))
        if both is not None:  # or else the cells must spell the others' type
            typed[name] = declared.get(name, both) if both == pa.null() else both
    return pa.schema(typed)


def with_schema(runs: Iterable[StagedRun], schema: pa.Schema) -> Iterator[pa.Table]:
    """The tables, cast to a schema. A column that one lacks is null there."""
    for run, first, table in _numbered(runs):
        found = dict(zip(table.column_names, table.columns, strict=True))
        for field in (field for field in table.schema if field.metadata == UNTYPED):
            found[field.name] = _shaped_for(found[field.name], schema.field(field.name).type)
        with _reported(run, first):
            columns = [
                cast(f.name, found.get(f.name, pa.nulls(len(table))), f.type) for f in schema
            ]
        yield pa.table(columns, schema=schema)


def _numbered(runs: Iterable[StagedRun]) -> Iterator[tuple[StagedRun, int, pa.Table]]:
    """Each table, after its run and the number of its first row there."""
    for run in runs:
        first = 0
        for table in run.tables():
            yield run, first, table
            first += len(table)


@contextmanager
def _reported(run: StagedRun, first: int) -> Iterator[None]:
    try:
        yield
    except UnfitValue as unfit:
        raise unfit.at(run.where(first + unfit.row)) from None


def _guessed_type(earlier: pa.DataType, values: pa.ChunkedArray) -> pa.DataType:
    """The narrowest type for some values, and for earlier ones that had a given guess."""
    one, other = earlier, _narrowest(values)
    if pa.types.is_list(one) != pa.types.is_list(other):
        one, other = (kind if pa.types.is_list(kind) else pa.list_(kind) for kind in (one, other))
    return wider_type(one, other) or pa.string()


def _shaped_for(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """The values, ready to be cast to a type."""
    import pyarrow.compute as pc  # slow to import, and most builds do without it

    if values.type == pa.string() and kind != pa.string():
        return pc.utf8_trim_whitespace(values)
    is_wrapped = (
        pa.types.is_list(values.type) and not pa.types.is_list(kind) and _all_have_one_item(values)
    )
    return pc.list_element(values, 0) if is_wrapped else values


def _all_have_one_item(lists: pa.ChunkedArray) -> bool:
    import pyarrow.compute as pc

    return bool(pc.all(pc.equal(pc.list_value_length(lists), 1)).as_py())


def _narrowest(values: pa.ChunkedArray) -> pa.DataType:
    import pyarrow.compute as pc

    if pa.types.is_list(values.type):
        return values.type.value_type if _all_have_one_item(values) else values.type
    cells = pc.utf8_trim_whitespace(values)
    for kind, pattern in _SPELLINGS:
        if pc.all(pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)).as_py():
            try:
                return cells.cast(kind).type
            except pa.ArrowInvalid:  # a whole number of more than 64 bits
                break
    return pa.string()
