"""Attributes that the user has already: arrays and tables, in memory or in files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue
from tokenmill.cache.attributes.names import check_names
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations, Annotator, table_of
from tokenmill.prepare.annotate.joining import join
from tokenmill.prepare.annotate.side_files import chosen, read_side_files, typed


def columns_of(table: Any) -> dict[Any, Any] | None:
    """The columns of a dict, of a list of dicts, or of a table of Arrow, pandas or Polars."""
    if isinstance(table, Mapping):
        return dict(table)
    if isinstance(table, list) and table and all(isinstance(row, Mapping) for row in table):
        names = list(dict.fromkeys(name for row in table for name in row))
        return {name: [row.get(name) for row in table] for name in names}
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        table = table.reset_index() if any(table.index.names) else table
        names, columns = list(table.columns), [values for _, values in table.items()]
    elif hasattr(table, "__arrow_c_stream__") and hasattr(table, "columns"):
        table = pa.table(table)
        names, columns = table.column_names, table.columns
    else:
        return None
    if len(set(names)) < len(names):
        check_names([name for name in names if names.count(name) > 1], "Rename one.")
    return dict(zip(names, columns, strict=True))


@dataclass
class GivenValues(Annotator):
    """Columns in memory, or else files. They are joined if they have keys, or else in order."""

    columns: Mapping[str, Any] | None
    files: Any
    on: Sequence[str]
    fields: Mapping[str, str]

    def _annotate(self, run: AnnotationJob) -> Annotations:
        reader = run.splits[0]
        if self.columns is None:
            runs = read_side_files(self.files, run, self.on, self.fields)
        else:
            columns = chosen(self.columns, self.on, self.fields)
            if not (self.on or self.fields or _own_keys(list(columns))):
                run.check_names(list(columns))
                return {reader: [table_of(columns, reader, 0, reader.num_documents)]}
            runs = [_in_memory(columns)]
        schema = staging.common_schema(runs)
        for name, field in self.fields.items():
            if name not in schema.names or schema.field(name).type == pa.null():
                raise TokenmillError(f"The new attributes have no field {field!r} with a value.")
        tables = staging.with_schema(runs, schema)
        if keys := self.on or _own_keys(schema.names):
            return join(run, tables, schema, keys)
        run.check_names(schema.names)
        return {reader: tables}


def _own_keys(names: Sequence[str]) -> list[str]:
    """The keys that need no `on`, since they cannot be new attributes."""
    return next((keys for keys in (["document"], ["file", "record"]) if {*keys} <= {*names}), [])


def _in_memory(columns: Mapping[str, Any]) -> staging.StagedRun:
    def where(row: int) -> str:
        return f"Row {row:,} of the table"

    lengths = {name: len(v) if hasattr(v, "__len__") else None for name, v in columns.items()}
    if len(set(lengths.values())) > 1 or None in lengths.values():
        raise TokenmillError(f"The columns must be lists or arrays of one length, not {lengths}.")
    try:
        table = typed(columns)
    except UnfitValue as unfit:
        raise unfit.at(where(unfit.row)) from None
    return staging.StagedRun(lambda: [table], where)
