"""Attributes that the user has already: arrays and tables, in memory or in files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue
from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate import lining_up
from tokenmill.prepare.annotate.annotator import (
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
    table_of,
)
from tokenmill.prepare.annotate.evidence import EVIDENCE
from tokenmill.prepare.annotate.joining import POSITION, Join
from tokenmill.prepare.annotate.side_files import (
    chosen,
    identifiers,
    own_keys,
    read_side_files,
    typed,
    with_evidence,
)
from tokenmill.storage.local import LocalFolder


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
class GivenValues(BuiltInAnnotator):
    """Columns in memory, or else files. They are joined if they have keys, or else in order."""

    columns: Mapping[str, Any] | None
    files: Any
    on: Sequence[str]
    fields: Mapping[str, str]

    kind = "GivenValues"
    runs_in_arrays = False

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        return []

    def finish(self, run: AnnotationJob) -> Annotations:
        if self.columns is None:
            return self._from_files(run)
        columns = chosen(self.columns, self.on, self.fields)
        keys = self.on or own_keys(columns)
        _check_one_cache(run, keys)
        rows = run.splits[0].num_documents
        known = identifiers(run, self.on, self.fields) & columns.keys()
        if (known or keys) and not self.on and columns.keys() - {*keys, *known}:
            if not keys:
                table_of(columns, run.splits[0], 0, rows)  # refuses another length
                keys, columns = [POSITION], columns | {POSITION: np.arange(rows)}
            columns = with_evidence(columns, columns, known)
        if keys:
            runs = [_in_memory(columns)]
            schema = self._schema(runs)
            return Join(run, staging.with_schema(runs, schema), schema, keys).annotations()
        run.check_names(list(columns))
        table = table_of(columns, run.splits[0], 0, rows)
        self._check_fields(table.schema)
        return {run.splits[0]: [table]}

    def _from_files(self, run: AnnotationJob) -> Annotations:
        files = read_side_files(self.files, run, self.on, self.fields)
        caches = lining_up.sources_of(run.splits)
        names = {name for file in files for name in file.columns}
        keys = self.on or own_keys(names)
        _check_one_cache(run, keys)
        if not keys or "document" in keys:
            lining_up.check_split(files, run.splits[0])
        if not keys:
            files, keys, first = lining_up.in_document_order(files, caches[0]), [POSITION], 0
            for file in files:
                file.number_rows(first)
                first += file.rows
        elif {*keys} == {"file", "record"} and not {*keys} & names:
            lining_up.line_up(files, caches)
        if len(files) > 1 and keys != [POSITION]:
            lining_up.check_complete(files, caches)
        spill = LocalFolder(run.spill.path)
        runs = [each for part, file in enumerate(files) for each in file.runs(spill, part)]
        schema = self._schema(runs)
        tables = staging.with_schema(runs, schema)
        if keys == [POSITION] and not any(name.startswith(EVIDENCE) for name in names):
            run.check_names(wanted := [name for name in schema.names if name in names])
            return {run.splits[0]: (table.select(wanted) for table in tables)}
        join = Join(run, tables, schema, keys)
        for found in join.text_mismatches():
            lining_up.check_texts(files[found.part], found, caches)
        return join.annotations()

    def _schema(self, runs: Sequence[staging.StagedRun]) -> pa.Schema:
        self._check_fields(schema := staging.common_schema(runs))
        return schema

    def _check_fields(self, schema: pa.Schema) -> None:
        for name, field in self.fields.items():
            if name not in schema.names or schema.field(name).type == pa.null():
                raise TokenmillError(f"The new attributes have no field {field!r} with a value.")


def _check_one_cache(run: AnnotationJob, keys: Sequence[str]) -> None:
    if keys and "document" not in keys:
        return
    run.splits[0].require_documents()
    if len({each.location for each in run.splits}) > 1:
        raise TokenmillError(
            "Each cache numbers its own documents. Annotate one at a time, or name keys to join "
            f"on with {option('on')}."
        )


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
