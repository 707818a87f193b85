"""The one pass over the documents that all the annotators of a call share.

A unit is a range of a split's tokens. It reads and decodes each batch once, gives it to every
annotator that reads the split, stages their tables, and commits one record that lists the files.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes import staging
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.commits import CommitLog
from tokenmill.prepare.annotate.annotator import BuiltInAnnotator, DocumentBatch, StagedFile
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job, Pass
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import read_in_blocks
from tokenmill.prepare.kernels import compiling
from tokenmill.storage.folder import Folder

_LEAST_UNIT, _MOST_UNIT = 2**21, 2**26  # tokens
_USUAL_UNITS = 64  # each costs a few writes that wait for the disk
_BATCH_DOCUMENTS = 2**12
_STAGED_BYTES = 2**21  # a file is written once its tables are this large
_SAMPLE_TOKENS = 64

# For each annotator of a unit, its files: each one's name, first document and number of documents.
_Record: TypeAlias = list[list[tuple[str, int, int]]]
# Takes a split and the attributes that each annotator, by its number, has turned out to make there.
NameCheck: TypeAlias = Callable[[Dataset, dict[int, Sequence[str]]], None]


class _Unit(NamedTuple):
    place: int  # of the split, among those that are read
    split: Dataset
    span: range
    annotators: list[int]  # the numbers of those that read the split


def run_shared_pass(
    job: Job,
    log: CommitLog,
    annotators: Sequence[BuiltInAnnotator],
    reads: Sequence[Sequence[Dataset]],
    check_names: NameCheck,
) -> list[dict[Dataset, list[StagedFile]]]:
    """For each annotator, the staged files of each split that it `reads`. It can be resumed."""
    readers: dict[Dataset, list[int]] = {}
    for number, own in enumerate(reads):
        for split in own:
            readers.setdefault(split, []).append(number)
    units = [
        _Unit(place, split, span, numbers)
        for place, (split, numbers) in enumerate(readers.items())
        for span in _spans(split, max(annotators[number].slowness for number in numbers))
    ]
    staged = [{split: list[StagedFile]() for split in own} for own in reads]
    if not units:
        return staged
    with compiling(progress=job.options.progress):
        for annotator, own in zip(annotators, reads, strict=True):
            for sample in _samples(own):
                annotator.compile(sample)
    work = _SharedPass(log, annotators, check_names)
    for unit, record in zip(units, job.run("Annotating", work, units), strict=True):
        key = work.key(unit)
        for number, files in zip(unit.annotators, record, strict=True):
            staged[number][unit.split] += [
                StagedFile(log=log, unit=key, name=name, first=first, documents=documents)
                for name, first, documents in files
            ]
    return staged


def _spans(split: Dataset, slowness: int) -> list[range]:
    """A split's tokens, in units. They do not depend on the workers."""
    tokens = range(split.num_tokens)
    step = min(max(len(tokens) // _USUAL_UNITS, _LEAST_UNIT // slowness, 1), _MOST_UNIT)
    return [tokens[start : start + step] for start in tokens[::step]]


def _samples(splits: Sequence[Dataset]) -> Iterator[DocumentBatch]:
    """A tiny batch for each type of id, since kernels are compiled for each."""
    by_type = {split.vocabulary.dtype: split for split in splits if split.num_tokens}
    for split in by_type.values():
        bounds = np.array([0, min(split.num_tokens, _SAMPLE_TOKENS)])
        # A store that stayed open would keep the workers from being forked.
        yield DocumentBatch(split, split.open_store().between(bounds, split.columns), 0)


class _SharedPass(Pass[_Unit, _Record]):
    def __init__(
        self, log: CommitLog, annotators: Sequence[BuiltInAnnotator], check_names: NameCheck
    ) -> None:
        self._log, self._annotators, self._check_names = log, annotators, check_names

    @property
    def log(self) -> CommitLog:
        return self._log

    def identity(self, unit: _Unit) -> object:
        # What is read can change between two runs, as when a reference has stored keys by then.
        split = [unit.place, unit.split.part.manifest.checksum, unit.split.fingerprint]
        return ["shared pass", split, unit.annotators, unit.span.start, unit.span.stop]

    def size(self, unit: _Unit) -> int:
        return len(unit.span) * unit.split.vocabulary.dtype.itemsize

    def read(self, key: str) -> _Record | None:
        return self.log.read(key, _Record)

    def write(self, unit: _Unit) -> _Record:
        annotators = {number: self._annotators[number] for number in unit.annotators}
        stagers = {number: _Stager(self.log.folder) for number in annotators}
        for batch in _batches(unit.split, unit.span):
            tables = {number: each.table(batch) for number, each in annotators.items()}
            if batch.first == 0:  # or a clash would show only after all the work
                names = {n: each.names or tables[n].column_names for n, each in annotators.items()}
                self._check_names(unit.split, names)
            for number, table in tables.items():
                stagers[number].add(batch, table)
            emit(ProgressEvent(batch.tokens.nbytes, len(batch.tokens)))
        for stager in stagers.values():
            stager.flush()
        return [stager.files for stager in stagers.values()]


def _batches(split: Dataset, span: range) -> Iterator[DocumentBatch]:
    for documents, first, _ in read_in_blocks(split, span):
        for start in range(0, len(documents), _BATCH_DOCUMENTS):
            yield DocumentBatch(split, documents[start : start + _BATCH_DOCUMENTS], first + start)


class _Stager:
    """Writes one annotator's tables in files of a bounded size."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.files: list[tuple[str, int, int]] = []
        self.held: list[pa.Table] = []
        self.first = self.documents = 0  # the documents that the held tables are for

    def add(self, batch: DocumentBatch, table: pa.Table) -> None:
        if not self.held:
            self.first, self.documents = batch.first, 0
        self.held.append(table)
        self.documents += len(batch)
        if sum(each.get_total_buffer_size() for each in self.held) >= _STAGED_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.held:
            self.files.append((staging.stage(self.folder, self.held), self.first, self.documents))
            self.held.clear()
