"""The interface of whatever makes attributes, and the job that it runs in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue, as_attribute
from tokenmill.cache.cache import open_dataset
from tokenmill.cache.commits import CommitLog
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.summary import Results
from tokenmill.prepare.jobs.executors.base import R, emit
from tokenmill.prepare.jobs.job import Job, Pass
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import NumberedDocuments, read_in_blocks
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.local import LocalFolder

# For each split, tables of one schema that together have a row for each document, in order.
Annotations: TypeAlias = Mapping[Dataset, Iterable[pa.Table]]
# Gives a list or an array for each attribute, by name.
BatchFunction: TypeAlias = Callable[[Dataset, NumberedDocuments], Mapping[str, Any]]

_LEAST_UNIT, _MOST_UNIT = 2**21, 2**26  # tokens


class Annotator(ABC):
    """Makes attributes. `annotate` checks their names and lengths, and stores them together."""

    _names: Sequence[str] = ()  # those known beforehand, so that a clash is refused before the work
    _one_pass = False  # it can run as a job array

    def _opened(self, splits: Sequence[Dataset], storage_options: StorageOptions) -> "Annotator":
        """The annotator that does the work, with any input of its own opened and checked."""
        return self

    def _identity(self, splits: Sequence[Dataset]) -> Any:
        """JSON of all that decides the result, beside the tokens. None lets no work be reused.

        It must hold the digest of any attribute that is read.
        """
        return None

    @abstractmethod
    def _annotate(self, run: "AnnotationJob") -> Annotations:
        """Do the work. The tables may be read lazily, from the spill."""

    def _summary(self, results: Results) -> str | None:
        """What was found, from the stored attributes. An earlier run may have made them."""
        return None


@dataclass(frozen=True, kw_only=True)
class AnnotationJob:
    """A running `annotate`. Its log and its spill are its own, and last until it has finished."""

    job: Job
    splits: Sequence[Dataset]  # or views of them, of one cache or several
    log: CommitLog
    spill: SpillFolder
    cleanup: ExitStack  # closed once the tables have been read
    storage_options: StorageOptions
    check_names: Callable[[Sequence[str]], None]  # refuses those that cannot be added

    def spans(self, reader: Dataset) -> list[range]:
        """A split's tokens, in units for `read_in_blocks`. They depend only on its size."""
        tokens = range(reader.num_tokens)
        step = min(max(len(tokens) // 256, _LEAST_UNIT), _MOST_UNIT)
        return [tokens[start : start + step] for start in tokens[::step]]

    def map_spans(
        self,
        label: str,
        function: Callable[[Dataset, range], R],
        kind: type[R],
        readers: Sequence[Dataset],
    ) -> list[tuple[str, Dataset, R]]:
        """A resumable pass over the units. It gives each one's name, split and JSON result."""
        work = _SpanPass(self.log, label, function, kind)
        units = [
            _Span(number, reader, span)
            for number, reader in enumerate(readers)
            for span in self.spans(reader)
        ]
        records = zip(units, self.job.run(label, work, units), strict=True)
        return [(work.key(unit), unit.reader, record) for unit, record in records]

    def map_batches(self, label: str, function: BatchFunction) -> Annotations:
        """A resumable pass that calls a function on each batch of documents, in the workers."""
        annotate = partial(_annotate_span, self.log, function, self.check_names)
        committed = self.map_spans(label, annotate, tuple[int, str], self.splits)
        runs: dict[Dataset, list[staging.StagedRun]] = {reader: [] for reader in self.splits}
        for key, reader, (first, staged) in committed:
            tables = partial(read_committed, self.log, key, staged)
            runs[reader].append(staging.StagedRun(tables, partial(place_of, reader, first)))
        schema = staging.common_schema(run for own in runs.values() for run in own)
        return {reader: staging.with_schema(own, schema) for reader, own in runs.items()}


def split_identity(reader: Dataset) -> tuple[Hashable, str]:
    """A value that is equal for two readers of one stored split, by whatever link or mount."""
    if isinstance(reader.folder, LocalFolder):
        status = os.stat(reader.location)
        return (status.st_dev, status.st_ino), reader.split
    return reader.location, reader.split


def without_copies(reader: Dataset) -> Dataset:
    """A view's documents, each once and in the cache's order, even if it repeats some."""
    if reader.num_documents == reader.distinct_documents:
        return reader
    whole = reader.whole.as_cache()
    return open_dataset(whole.without(whole.without(reader.as_cache())))


def read_committed(log: CommitLog, unit: str, staged: str) -> list[pa.Table]:
    """Tables that a unit has staged. If they are lost, the next run does the unit again."""
    try:
        return staging.read_staged(log.folder, staged)
    except staging.StagingLost:
        log.discard(unit)
        raise


def place_of(reader: Dataset, first: int, row: int) -> str:
    """A document, for a message."""
    file, record = reader.as_cache().origin(first + row)
    (document,) = reader.store.numbers(np.array([first + row]))
    return f"Document {document:,} of the {reader.split} split ({file}, record {record})"


def table_of(columns: Mapping[str, Any], reader: Dataset, first: int, count: int) -> pa.Table:
    """Lists or arrays with a value for each of `count` documents from `first` on, checked."""
    arrays = {}
    for name, values in columns.items():
        if isinstance(values, str | bytes | Mapping | set) or not _has_length(values):
            raise TokenmillError(
                f"The attribute {name!r} needs a list or an array with a value for each document, "
                f"not a value of type {type(values).__name__}."
            )
        if len(values) != count:
            raise TokenmillError(
                f"The attribute {name!r} has {len(values):,} values for {count:,} documents of "
                f"the {reader.split} split. Give one for each document, in order, or a table with "
                f"keys to join with {option('on')}. A build leaves out empty, filtered and "
                "held-out records."
            )
        try:
            arrays[name] = as_attribute(name, values)
        except UnfitValue as unfit:
            raise unfit.at(place_of(reader, first, unfit.row)) from None
    return pa.table(arrays)


def _has_length(values: Any) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0


class _Span(NamedTuple):
    number: int  # of the reader
    reader: Dataset
    tokens: range


@dataclass(frozen=True)
class _SpanPass(Pass[_Span, R]):
    """Commits what a function gives for each span of tokens."""

    records: CommitLog
    name: str
    function: Callable[[Dataset, range], R]
    kind: type[R]

    @property
    def log(self) -> CommitLog:
        return self.records

    def identity(self, unit: _Span) -> object:
        return [self.name, unit.number, unit.tokens.start, unit.tokens.stop]

    def size(self, unit: _Span) -> int:
        return len(unit.tokens) * unit.reader.vocabulary.dtype.itemsize

    def write(self, unit: _Span) -> R:
        return self.function(unit.reader, unit.tokens)

    def read(self, key: str) -> R | None:
        return self.log.read(key, self.kind)


def _annotate_span(
    log: CommitLog,
    function: BatchFunction,
    check_names: Callable[[Sequence[str]], None],
    reader: Dataset,
    span: range,
) -> tuple[int, str]:
    tables, first = list[pa.Table](), 0
    for batch in read_in_blocks(reader, span):
        columns, tokens = function(reader, batch), batch.documents.tokens
        if not tables:
            if not span.start:  # or a clash would show only after all the work
                check_names(list(columns))
            first = batch.first
        tables.append(table_of(columns, reader, batch.first, len(batch.documents)))
        emit(ProgressEvent(tokens.nbytes, len(tokens)))
    return first, staging.stage(log.folder, tables)
