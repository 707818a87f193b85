"""Reading files of attributes: Parquet or JSON Lines, as Dolma or a classifier writes them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue, as_attribute
from tokenmill.cache.attributes.names import check_names
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import AnnotationJob
from tokenmill.prepare.annotate.evidence import (
    EVIDENCE,
    IDENTIFIER,
    TEXT,
    content_field,
    row_hashes,
)
from tokenmill.prepare.annotate.joining import PART, POSITION, gathered
from tokenmill.prepare.sources.content import open_content
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import find, merge, report_passed_over
from tokenmill.prepare.sources.membership.completeness import check_complete
from tokenmill.prepare.sources.names import reader_of, type_of
from tokenmill.prepare.sources.records import BadFile, BadRecord, ReadOptions
from tokenmill.prepare.sources.units import FileRange
from tokenmill.storage.folder import Folder
from tokenmill.storage.local import LocalFolder

_VECTOR_ROWS, _VECTOR_BYTES = 2048, 2**30  # DuckDB holds so many rows at once, in so much memory
_RECORDS = ReadOptions(whole_records=True, any_field=True)


class _Batch(NamedTuple):
    staged: str
    lines: Sequence[int]  # each row's number in the file, from 1


@dataclass
class SideFile:
    """A file of attributes, read and staged."""

    file: SourceFile
    argument: int  # the number of the location that it was found by
    in_folder: bool  # and not chosen by name or by a glob
    batches: list[_Batch]
    columns: set[str]
    source: str | None = None  # the one that it lines up with
    _first: int | None = None  # the first row's number, unless rows go by their lines

    @property
    def rows(self) -> int:
        return sum(len(batch.lines) for batch in self.batches)

    @property
    def last_line(self) -> int:
        return self.batches[-1].lines[-1] if self.batches else 0

    def number_rows(self, first: int) -> None:
        self._first = first

    def runs(self, spill: Folder, part: int) -> Iterator[staging.StagedRun]:
        """Its tables, with the keys that their place gives them."""
        first = self._first
        for staged, lines in self.batches:
            numbers = lines if first is None else range(first, first := first + len(lines))
            tables = partial(self._tables, spill, staged, numbers, part)
            yield staging.StagedRun(tables, partial(_place, self.file, lines))

    def _tables(
        self, spill: Folder, staged: str, numbers: Sequence[int], part: int
    ) -> list[pa.Table]:
        [table] = staging.read_staged(spill, staged)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns[PART] = pa.repeat(part, len(numbers))
        listed = np.arange(numbers[0], numbers[-1] + 1) if type(numbers) is range else numbers
        if self.source is not None:
            columns |= {"file": pa.repeat(self.source, len(numbers)), "record": listed}
        elif self._first is not None:
            columns[POSITION] = listed
        return [pa.table(columns)]


def read_side_files(
    locations: Sequence[str], run: AnnotationJob, on: Sequence[str], fields: Mapping[str, str]
) -> list[SideFile]:
    """Read the files once, and stage their tables in the spill."""
    found = [find(location, run.storage_options) for location in locations]
    listing = merge(found, run.storage_options, for_import=True)
    if not listing.files:
        raise TokenmillError(f"There is no file of attributes in {', '.join(locations[:5])}.")
    report_passed_over(listing)
    check_complete(listing.files, listing.passed_over, found)
    arguments = {file.target: number for number, each in enumerate(found) for file in each.files}
    choice = _ColumnChoice(run, on, fields)
    spill, files = LocalFolder(run.spill.path), []
    for file in listing.files:
        argument = arguments.get(file.target, 0)
        files.append(side := SideFile(file, argument, found[argument].whole, [], set()))
        rows = size = 0
        for lines, given in _batches(file):
            try:
                table = choice.table(given)
            except UnfitValue as unfit:
                raise unfit.at(_place(file, lines, unfit.row)) from None
            rows, size = rows + len(lines), size + table.nbytes
            if rows >= _VECTOR_ROWS:
                rows = size = 0
            elif size > _VECTOR_BYTES:
                largest = max(table.column_names, key=lambda name: table[name].nbytes)
                raise TokenmillError(
                    f"{_place(file, lines, -1)}: {rows:,} rows up to here hold over 1 GB, most of "
                    f"it in {largest!r}. Take only the other fields, with {option('fields')}."
                )
            side.batches.append(_Batch(staging.stage(spill, [table]), lines))
            side.columns.update(table.column_names)
    if not any(side.batches for side in files):
        raise TokenmillError(f"There is no record of attributes in {', '.join(locations[:5])}.")
    return files


class _ColumnChoice:
    """Takes the wanted columns of a file's records, and the evidence of whose they are."""

    def __init__(self, run: AnnotationJob, on: Sequence[str], fields: Mapping[str, str]) -> None:
        self._on, self._fields = on, fields
        self._overwrite = run.job.options.overwrite
        self._content = content_field(run.splits[0])
        self._identifiers = identifiers(run, on, fields)

    def table(self, given: Mapping[str, Any]) -> pa.Table:
        leaves = dict(_leaves(given))
        columns = _chosen(leaves, self._on, self._fields)
        keyed = {*(self._on or own_keys(list(columns)))}
        by_place = not keyed or (keyed == {"file", "record"} and not keyed & columns.keys())
        by_name = {path[-1]: values for path, values in leaves.items()}
        if by_place or own_keys(keyed) or not (self._fields or self._overwrite):
            columns = with_evidence(columns, by_name, self._identifiers)
        for path, values in leaves.items():
            if by_place and ".".join(path) == self._content:
                columns[TEXT] = row_hashes(values)
        return typed(columns)


def identifiers(run: AnnotationJob, on: Sequence[str], fields: Mapping[str, str]) -> set[str]:
    """The cache's attributes that can show whose a row is, if the row has them too."""
    kept = set.intersection(*({*reader.attributes.stored_names} for reader in run.splits))
    if run.job.options.overwrite:  # an added one, such as `label_id`, is about to be replaced
        for built in run.splits[0].part.manifest.builds():
            kept &= {*built.get("fields", ())}
    # Dolma's rows repeat their document's `source`.
    return {
        name for name in kept if IDENTIFIER.fullmatch(name) or (name == "source" and not fields)
    } - {*on, *fields, *fields.values()}


def with_evidence(
    columns: Mapping[str, Any], given: Mapping[str, Any], names: set[str]
) -> dict[str, Any]:
    """The columns, in which the given ones of these names are to be compared and not stored."""
    if "document" in columns:  # as in a table that `Cache.attributes` gave
        names = names | ({"file", "record", "tokens"} & columns.keys())
    result = {name: values for name, values in columns.items() if name not in names}
    for name in sorted(names & given.keys()):
        with suppress(UnfitValue, pa.ArrowException):  # then it identifies nothing
            result[EVIDENCE + name] = as_attribute(name, given[name]).cast(pa.string())
    return result


def own_keys(names: Collection[str]) -> list[str]:
    """The keys that need no `on`, since they cannot be new attributes."""
    return next((keys for keys in (["document"], ["file", "record"]) if {*keys} <= {*names}), [])


def chosen(
    columns: Mapping[str, Any], on: Sequence[str], fields: Mapping[str, str]
) -> dict[str, Any]:
    """The keys and the wanted fields, or all. Nested ones are named by their last part."""
    return _chosen(dict(_leaves(columns)), on, fields)


def _chosen(
    leaves: Mapping[tuple[str, ...], Any], on: Sequence[str], fields: Mapping[str, str]
) -> dict[str, Any]:
    named = [(path[-1], values) for path, values in leaves.items()]
    if fields:
        by_field = {".".join(map(str, path)): values for path, values in leaves.items()}
        by_field = dict(named) | by_field
        keys = on or ("document", "file", "record")
        rows = len(named[0][1]) if named else 0
        named = [(key, by_field[key]) for key in keys if key in by_field and key not in fields]
        named += [(name, by_field.get(field, pa.nulls(rows))) for name, field in fields.items()]
    names = [name for name, _ in named]
    check_names(name for name in names if names.count(name) > 1 or not isinstance(name, str))
    return dict(named)


def typed(columns: Mapping[str, Any]) -> pa.Table:
    return pa.table({name: as_attribute(name, values) for name, values in columns.items()})


def _leaves(columns: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for name, values in columns.items():
        if isinstance(values, pa.Array | pa.ChunkedArray) and pa.types.is_struct(values.type):
            inner = dict(zip(values.type.names, values.flatten(), strict=True))
            yield from _leaves(inner, (*path, name))
        elif _holds_objects(values):
            yield from _leaves(_by_field(list(values)), (*path, name))
        else:
            yield (*path, name), values


def _holds_objects(values: Any) -> bool:
    in_python = isinstance(values, list) or str(getattr(values, "dtype", "")) == "object"
    return in_python and set(map(type, values)) - {type(None)} == {dict}


def _by_field(records: list[Any]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records if record for name in record)
    return {name: [record.get(name) if record else None for record in records] for name in names}


def _place(file: SourceFile, numbers: Sequence[int], row: int) -> str:
    return f"{file.location}, record {numbers[row]}"


def _batches(file: SourceFile) -> Iterator[tuple[Sequence[int], dict[str, Any]]]:
    """A file's records in batches: their numbers in the file, from 1, and their columns."""
    is_json = type_of(file.name).format in ("json", "jsonl")
    return _json_batches(file) if is_json else _parquet_batches(file)


def _json_batches(file: SourceFile) -> Iterator[tuple[Sequence[int], dict[str, Any]]]:
    """JSON is parsed, and its records are numbered, as in a build."""
    first = 1
    for block in FileRange(file, 0, None, file.size).blocks(_RECORDS):
        records = block.records()
        for number, value, _ in records.rows():
            if value is not None:
                problem = value.problem if isinstance(value, BadRecord) else "it is not an object"
                raise TokenmillError(f"{file.location}, {block.noun} {first + number}: {problem}.")
        numbers: Sequence[int] = range(first, first + block.count)
        if len(records.numbers) < block.count:  # some lines are blank
            numbers = [first + number for number in records.numbers]
        if records.fields:
            yield numbers, _by_field(records.fields)
        first += block.count


def _parquet_batches(file: SourceFile) -> Iterator[tuple[Sequence[int], dict[str, Any]]]:
    """Parquet's columns stay Arrow arrays, which keep their types."""
    with file.open() as stored:
        content = open_content(stored, type_of(file.name), _RECORDS)
        if content.format != "parquet":
            raise BadFile("attributes are read from Parquet or JSON. Save it as one of those")
        first = 1
        for batch in gathered(map(pa.table, reader_of("parquet").whole_rows(content))):
            named = zip(batch.schema.names, batch.columns, strict=True)
            columns = {name: each for name, each in named if not name.startswith("__index_level_")}
            yield range(first, first + len(batch)), columns
            first += len(batch)
