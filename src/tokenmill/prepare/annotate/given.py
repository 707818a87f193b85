"""Attributes that the user has already: arrays and tables, in memory or in files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue
from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.commits import key_of
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate import lining_up
from tokenmill.prepare.annotate.annotator import (
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
    check_length,
    table_of,
)
from tokenmill.prepare.annotate.arguments import recorded
from tokenmill.prepare.annotate.evidence import EVIDENCE
from tokenmill.prepare.annotate.joining import POSITION, Join
from tokenmill.prepare.annotate.side_files import (
    SideFile,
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
    describes_text = False  # as far as anyone here can tell
    _digest = ""  # of what was taken from the files

    @property
    def step_name(self) -> str:
        return "files" if self.columns is None else "values"

    def settings(self) -> dict[str, Any]:
        given = {"files": self.files, "on": self.on, "fields": self.fields}
        return recorded({name: value or None for name, value in given.items()})

    def files_read(self) -> dict[str, str]:
        return {"files": self._digest} if self._digest else {}

    def documents_of(self, splits: Iterable[Dataset]) -> list[Dataset]:
        """Values in order have a place for an erased document too."""
        return list(splits)

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        return []

    def finish(self, run: AnnotationJob) -> Annotations:
        if self.columns is None:
            return self._from_files(run)
        columns = chosen(self.columns, self.on, self.fields)
        keys = self.on or own_keys(columns)
        _check_numbering(run, keys)
        first, known = run.main_splits[0], identifiers(run, self.on, self.fields) & columns.keys()
        has_evidence = (known or keys) and not self.on and columns.keys() - {*keys, *known}
        if not keys and (has_evidence or len(run.main_splits) > 1):
            _check_lengths(run, columns)
            rows = sum(split.num_documents for split in run.main_splits)
            keys, columns = [POSITION], columns | {POSITION: np.arange(rows)}
        if has_evidence:
            columns = with_evidence(columns, columns, known)
        if keys:
            runs = [_in_memory(columns)]
            schema = self._schema(runs)
            return Join(run, staging.with_schema(runs, schema), schema, keys).annotations()
        run.lacking(list(columns), [first])
        table = table_of(columns, first, 0, first.num_documents)
        self._check_fields(table.schema)
        return {first: [table]}

    def _from_files(self, run: AnnotationJob) -> Annotations:
        files = read_side_files(self.files, run, self.on, self.fields)
        self._digest = key_of([batch.staged for file in files for batch in file.batches])
        caches = lining_up.sources_of(run.splits)
        names = {name for file in files for name in file.columns}
        keys = self.on or own_keys(names)
        _check_numbering(run, keys)
        if not keys or "document" in keys:
            for split in run.main_splits:
                lining_up.check_split(files, split)
        if not keys:
            files, keys, first = _in_document_order(run, files, caches), [POSITION], 0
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
        has_evidence = any(name.startswith(EVIDENCE) for name in names)
        if keys == [POSITION] and not has_evidence and len(run.main_splits) == 1:
            wanted = [name for name in schema.names if name in names]
            run.lacking(wanted, run.main_splits)
            return {run.main_splits[0]: (table.select(wanted) for table in tables)}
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


def _check_numbering(run: AnnotationJob, keys: Sequence[str]) -> None:
    """For rows that go by order or by `document`, refuse splits that give them no numbers."""
    if keys and "document" not in keys:
        return
    if not any(split.num_documents for split in run.main_splits):
        run.main_splits[0].require_documents()
    if len(set(run.main_splits)) < len(run.main_splits):
        raise TokenmillError(
            "One cache is in the union twice, so its documents have two numbers. Annotate that "
            f"cache or one view of it, or name keys to join on with {option('on')}."
        )


def _check_lengths(run: AnnotationJob, columns: Mapping[str, Any]) -> None:
    rows = sum(split.num_documents for split in run.main_splits)
    for name, values in columns.items():
        check_length(name, values, rows, run.main_splits[0].split)


def _in_document_order(
    run: AnnotationJob, files: list[SideFile], caches: Sequence[lining_up.CacheSources]
) -> list[SideFile]:
    if len(run.main_splits) == 1:
        return lining_up.in_document_order(files, caches[0])
    documents = sum(split.num_documents for split in run.main_splits)
    named_after_source = any(cache.source_of(files[0]) for cache in caches)
    if len(files) > 1 or files[0].rows != documents or named_after_source:
        raise TokenmillError(
            f"Without keys, a union takes one file with a row for each of its {documents:,} "
            "documents, which is not named after a source. Annotate the members one at a time, or "
            f"name keys to join on with {option('on')}."
        )
    return files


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
