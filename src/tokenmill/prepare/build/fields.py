"""Keeping fields of the records as attributes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes.conversion import UnfitValue, as_attribute
from tokenmill.cache.attributes.staging import stage
from tokenmill.cache.attributes.types import UNTYPED
from tokenmill.cache.attributes.writer import read_origins
from tokenmill.cache.documents import ATTRIBUTES, AttributeValues, Documents
from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.prepare.build.converter import RECORDS
from tokenmill.prepare.cleaning.drops import usable_records
from tokenmill.prepare.sources.records import BadRecord, Block, Cell, Features, ReadOptions
from tokenmill.prepare.sources.values import reach
from tokenmill.storage.folder import Folder


def with_attributes(documents: Documents, fields: Mapping[str, str]) -> Iterator[Documents]:
    """The documents, with attributes in place of their records."""
    columns = dict(documents.columns)
    records = columns.pop(RECORDS).tolist()
    documents, start = replace(documents, columns=columns), 0
    for table in _tables(records, fields):
        run = documents[start : (start := start + len(table))]
        yield run.with_column(ATTRIBUTES, AttributeValues(table))


def restage(
    folder: Folder,
    commit: CommitRecord,
    batches: Iterable[Sequence[Block]],
    fields: Mapping[str, str],
) -> None:
    """Stage the attributes of written shards again, from their input, without tokenizing it."""
    origins = {split: read_origins(folder, split, shard) for split, shard in commit.shards.items()}
    tables: dict[str, list[pa.Table]] = {split: [] for split in origins}
    first = 0
    for blocks in batches:
        usable = usable_records(blocks, first)
        for split, own in origins.items():
            # A packed row of ids gives several documents, and each has the row's fields.
            kept = np.searchsorted(usable.numbers, own[np.isin(own, usable.numbers)])
            tables[split] += _tables([usable.fields[n] for n in kept], fields)
        first += sum(block.count for block in blocks)
    for each in tables.values():
        stage(folder, each)


def _tables(records: list[Any], fields: Mapping[str, str]) -> Iterator[pa.Table]:
    """The fields of some records. Those from a format that lacks types get tables of their own."""
    columns = {name: _values(records, field) for name, field in fields.items()}
    start = 0
    for count in _run_lengths(list(columns.values())):
        try:
            yield _table({name: values[start : start + count] for name, values in columns.items()})
        except UnfitValue as unfit:
            raise UnfitValue(start + unfit.row, unfit.problem) from None
        start += count


def _values(records: list[Any], field: str) -> list[Any]:
    steps, where = field.split("."), ReadOptions(text_field=field)
    values = []
    for record in records:
        value = record
        try:
            for step in steps:
                value = value[step]
        except (LookupError, TypeError):
            value = reach(record or {}, where)
            value = None if isinstance(value, BadRecord) else value
        if type(record) is Features and value is not None:
            value = _Items(value if isinstance(value, list) else [value])
        values.append(value)
    return values


class _Items(list[Any]):
    """A feature of a `tf.train.Example`, which may be a list or stand for its only item."""


def _run_lengths(columns: list[list[Any]]) -> list[int]:
    """Runs of rows in which no column mixes typed values with others."""
    kinds = [set(map(type, column)) - {type(None)} for column in columns]
    if not any(each & {Cell, _Items} and len(each) > 1 for each in kinds):
        return [len(columns[0])] if columns[0] else []
    rows = (list(map(type, row)) for row in zip(*columns, strict=True))
    return [len(list(run)) for _, run in groupby(rows)]


def _table(columns: Mapping[str, list[Any]]) -> pa.Table:
    fields, arrays = [], []
    for name, values in columns.items():
        untyped = set(map(type, values)) & {Cell, _Items}
        if Cell in untyped:
            values = [str(value) if value and not value.isspace() else None for value in values]
        elif untyped:
            values = [value and list(value) for value in values]
        arrays.append(as_attribute(name, values))
        fields.append(pa.field(name, arrays[-1].type, metadata=UNTYPED if untyped else None))
    return pa.table(arrays, schema=pa.schema(fields))
