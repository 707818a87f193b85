"""Reading files of attributes: Parquet or JSON Lines, as Dolma or a classifier writes them."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue, as_attribute
from tokenmill.cache.attributes.names import check_names
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.annotator import AnnotationJob
from tokenmill.prepare.sources.content import READ_BYTES, open_content
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import find, merge, report_passed_over
from tokenmill.prepare.sources.names import type_of
from tokenmill.prepare.sources.records import BadFile, ReadOptions
from tokenmill.storage.local import LocalFolder

_ROWS = 2**14


def read_side_files(
    locations: Sequence[str], run: AnnotationJob, on: Sequence[str], fields: Mapping[str, str]
) -> list[staging.StagedRun]:
    """Read the files once, and stage their tables in the spill."""
    listing = merge(
        [find(location, run.storage_options) for location in locations],
        run.storage_options,
        for_import=True,
    )
    if not listing.files:
        raise TokenmillError(f"There is no file of attributes in {', '.join(locations[:5])}.")
    report_passed_over(listing)
    spill, runs = LocalFolder(run.spill.path), []
    sources = [name for reader in run.splits for name in reader.sources.records]
    for file in listing.files:
        for numbers, found in _batches(file):
            columns = chosen(found, on, fields)
            if {*on} == {"file", "record"} and not {*on} & {*columns}:
                columns |= {"file": [_source_of(file, sources)] * len(numbers), "record": numbers}
            where = partial(_place, file, numbers)
            try:
                key = staging.stage(spill, [typed(columns)])
            except UnfitValue as unfit:
                raise unfit.at(where(unfit.row)) from None
            runs.append(staging.StagedRun(partial(staging.read_staged, spill, key), where))
    if not runs:
        raise TokenmillError(f"There is no record of attributes in {', '.join(locations[:5])}.")
    return runs


def chosen(
    columns: Mapping[str, Any], on: Sequence[str], fields: Mapping[str, str]
) -> dict[str, Any]:
    """The keys and the wanted fields, or all. Nested ones are named by their last part."""
    leaves = dict(_leaves(columns))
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
    """Some records' numbers in the file, from 1, and their columns."""
    with file.open() as stored:
        content = open_content(stored, type_of(file.name, None), ReadOptions())
        if content.format in ("json", "jsonl"):
            yield from _json_batches(content.stream)
            return
        if content.format != "parquet":
            raise BadFile("attributes are read from Parquet or JSON Lines. Save it as one of those")
        import pyarrow.parquet as pq

        parquet = pq.ParquetFile(
            content.stream,
            buffer_size=READ_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        first = 1
        for batch in parquet.iter_batches(_ROWS, use_threads=False):
            named = zip(batch.schema.names, batch.columns, strict=True)
            columns = {name: each for name, each in named if not name.startswith("__index_level_")}
            yield range(first, first + len(batch)), columns
            first += len(batch)


def _json_batches(lines: Iterable[bytes]) -> Iterator[tuple[Sequence[int], dict[str, Any]]]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    while batch := list(islice(numbered, _ROWS // 4)):
        numbers: Sequence[int] = [number for number, _ in batch]
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            numbers = range(numbers[0], numbers[-1] + 1)
        yield numbers, _by_field([_record(*each) for each in batch])


def _record(number: int, line: bytes) -> dict[str, Any]:
    try:
        record = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        try:
            record = json.loads(line, strict=False)  # takes NaN, which Python's writer gives
        except (ValueError, RecursionError):
            record = None
    if not isinstance(record, dict):
        raise BadFile(f"line {number} is not a JSON object. Save one object on each line")
    return record


def _source_of(file: SourceFile, sources: Sequence[str]) -> str:
    """The source that a file lines up with: `a/en.signals.json.gz` with `a/en.json.gz`."""

    def stem(name: str) -> str:
        folder, base = posixpath.split(name)
        return posixpath.join("/", folder, base.partition(".")[0])

    own = stem(file.location)
    found = {name for name in sources if own.endswith(stem(name))}
    found = {name for name in found if len(stem(name)) == max(len(stem(n)) for n in found)}
    if len(found) > 1:
        found = {name for name in found if file.location.endswith(name)}
    if len(found) != 1:
        raise TokenmillError(
            f"{file.location} has no fields 'file' and 'record', and its path does not end like "
            f"that of just one of the cache's sources, such as {sources[0]!r}. Add those fields, "
            "or name a kept field to join with --on."
        )
    return found.pop()
