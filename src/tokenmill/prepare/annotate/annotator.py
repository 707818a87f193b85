"""The interface of whatever makes attributes: `Annotator` for users, and more for our own."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import UnfitValue, as_attribute
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import Documents
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.attribute_index import LocatedAttribute
from tokenmill.cache.stored.commits import CommitLog
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.arguments import recorded_arguments
from tokenmill.prepare.annotate.summary import Results
from tokenmill.prepare.annotate.texts import Texts, decode, without_unknown
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.local import LocalFolder

# For each split, tables of one schema that together have a row for each document, in order.
Annotations: TypeAlias = Mapping[Dataset, Iterable[pa.Table]]


class DocumentBatch:
    """Consecutive documents of a split. They are decoded once, when an annotator first asks."""

    def __init__(self, split: Dataset, documents: Documents, first: int) -> None:
        self.split, self.documents = split, documents
        self.first = first  # the first document's place in the split or view

    def __len__(self) -> int:
        return len(self.documents)

    @property
    def tokens(self) -> Tokens:
        """All the documents' ids, one after another. Annotators share them, so it is read-only."""
        tokens = self.documents.tokens.view()
        tokens.flags.writeable = False
        return tokens

    @property
    def lengths(self) -> Ints:
        """The number of tokens in each document."""
        return self.documents.lengths.copy()

    @property
    def texts(self) -> list[str]:
        """Each document's text, without the special tokens around it."""
        return list(self._strings)

    @cached_property
    def utf8(self) -> Texts:
        """The same texts, for kernels."""
        return decode(self.split, self.documents)

    @cached_property
    def known_utf8(self) -> Texts:
        """Those, with a space for each unknown token."""
        return without_unknown(self.split, self.documents, self.utf8)

    @cached_property
    def _strings(self) -> list[str]:
        return self.utf8.strings()


class Annotator(ABC):
    """Makes attributes from batches of documents. Subclass it, and pass an instance to `annotate`.

    It is copied to each worker, so open a model or a file on the first call, and not before.

    Attributes:
        names: The attributes that it makes.
        version: Your name for its behaviour. While that, its code and its fields stay the same, an
            interrupted run is continued and a finished one is reused. A job array needs one.
    """

    names: Sequence[str] = ()
    version: str | int | None = None

    @abstractmethod
    def annotate(self, batch: DocumentBatch) -> Mapping[str, Any]:
        """For each of `names`, a list or an array with a value for each document of the batch.

        Args:
            batch: It has `texts`, a list of strings; `tokens`, all the ids in one array; and
                `lengths`, the tokens in each document. A document's values must not depend on
                which others are in its batch.
        """


@dataclass(frozen=True, kw_only=True)
class AnnotationInputs:
    """What an annotator is opened for."""

    splits: Sequence[Dataset]  # to annotate: splits or views of them, each of one part
    annotated: Sequence[Dataset]  # the other members of a union, which have the attributes already
    stored_name: Callable[[str], str]  # of an attribute, under the user's name for the annotator
    storage_options: StorageOptions
    progress: bool


@dataclass(frozen=True, kw_only=True)
class StagedFile:
    """What the shared pass has kept of one annotator's tables, for some consecutive documents."""

    log: CommitLog
    unit: str  # the key of the commit record that lists it
    name: str
    first: int  # the first document's place in the split or view
    documents: int

    def tables(self) -> list[pa.Table]:
        """The tables. If they are lost, the next run does their unit again."""
        try:
            return staging.read_staged(self.log.folder, self.name)
        except staging.StagingLost:
            self.log.discard(self.unit)
            raise


@dataclass(frozen=True, kw_only=True)
class AnnotationJob:
    """One annotator's part of a running `annotate`. Its spill lasts until that has finished."""

    job: Job
    splits: Sequence[Dataset]  # to annotate
    main_splits: Sequence[Dataset]  # that `document` and values in order run through
    staged: Mapping[Dataset, Sequence[StagedFile]]  # in order, for each split that it reads
    spill: SpillFolder
    cleanup: ExitStack  # closed once the tables have been read
    storage_options: StorageOptions
    # For attributes that were not known beforehand: those of some splits that are to get them. It
    # refuses names that cannot be added.
    lacking: Callable[[Sequence[str], Sequence[Dataset]], Sequence[Dataset]]


class BuiltInAnnotator(Annotator):
    """An annotator as `annotate` runs it. The methods are in the order in which they are called.

    One that judges each document alone needs only `annotate`. One that compares documents stages
    what it needs of each in `table`, and works on all of that in `finish`. `names` has those that
    are known beforehand, so that a clash is refused before the work.
    """

    kind: str  # stored attributes are recognized by this and `identity`, so it never changes
    runs_in_arrays = True
    model_record = ""  # a model's digest and settings, which are stored with its attributes
    uses_gpus = False  # if there are any, each gets a worker
    slowness = 1  # so many times fewer tokens are worth a worker and a unit of their own
    describes_text = True  # so a build that edits the text renames its attributes
    _arguments: dict[str, Any]

    def __new__(cls, *given: Any, **named: Any) -> Self:
        annotator = super().__new__(cls)
        annotator._arguments = recorded_arguments(cls, given, named)
        return annotator

    def settings(self) -> dict[str, Any]:
        """What the lineage records of it. By default, the arguments that it was made with."""
        return self._arguments

    @property
    def step_name(self) -> str:
        """Its name in the lineage, which is also its name in a recipe."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def files_read(self) -> dict[str, str]:
        """Once it has finished: fingerprints of any input that its `identity` does not cover."""
        return {}

    def documents_of(self, splits: Iterable[Dataset]) -> list[Dataset]:
        """What it makes values for, of the splits that are annotated. The others get nulls."""
        return [split.without_erased for split in splits]

    def names_for(
        self, stored: Mapping[Dataset, Mapping[str, LocatedAttribute]], options: JobOptions
    ) -> Sequence[str]:
        """The attributes by which a member of a union is known to need no work."""
        return self.names

    def opened(self, inputs: AnnotationInputs) -> "BuiltInAnnotator":
        """The annotator that does the work, with any input of its own opened and checked."""
        return self

    def identity(self, splits: Sequence[Dataset]) -> Any:
        """JSON of all that decides the result, beside the tokens. None lets no work be reused.

        It must hold the digest of any attribute that is read.
        """
        return None

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        """The splits whose batches it is given."""
        return splits

    def compile(self, sample: DocumentBatch) -> None:
        """Call its kernels on a tiny batch, before the workers start."""
        self.annotate(sample)

    def annotate(self, batch: DocumentBatch) -> Mapping[str, Any]:
        raise NotImplementedError

    def table(self, batch: DocumentBatch) -> pa.Table:
        """What is staged for a batch. This runs in the workers."""
        return table_of(self.annotate(batch), batch.split, batch.first, len(batch))

    def finish(self, run: AnnotationJob) -> Annotations:
        """The attributes. By default they are the staged tables, with one type for each column."""
        runs = {
            split: [
                staging.StagedRun(file.tables, partial(place_of, split, file.first))
                for file in run.staged[split]
            ]
            for split in run.splits
        }
        schema = staging.common_schema(each for own in runs.values() for each in own)
        return {split: staging.with_schema(own, schema) for split, own in runs.items()}

    def summary(self, results: Results) -> str | None:
        """What was found, from the stored attributes. An earlier run may have made them."""
        return None


def split_identity(reader: Dataset) -> tuple[Hashable, str]:
    """A value that is equal for two readers of one stored split, by whatever link or mount."""
    return part_identity(reader.part)


def part_identity(part: Part) -> tuple[Hashable, str]:
    if isinstance(part.folder, LocalFolder):
        status = os.stat(part.location)
        return (status.st_dev, status.st_ino), part.split
    return part.location, part.split


def without_copies(reader: Dataset) -> Dataset:
    """A view's documents, each once and in the cache's order, even if it repeats some."""
    if reader.num_documents == reader.distinct_documents:
        return reader
    return reader.whole.without(reader.whole.without(reader))


def place_of(reader: Dataset, first: int, row: int) -> str:
    """A document, for a message."""
    (document,) = reader.store.numbers(np.array([first + row])).tolist()
    file, record = reader.parts.origin(document)
    return f"Document {document:,} of the {reader.split} split ({file}, record {record})"


def table_of(columns: Mapping[str, Any], reader: Dataset, first: int, count: int) -> pa.Table:
    """Lists or arrays with a value for each of `count` documents from `first` on, checked."""
    arrays = {}
    for name, values in columns.items():
        check_length(name, values, count, reader.split)
        try:
            arrays[name] = as_attribute(name, values)
        except UnfitValue as unfit:
            raise unfit.at(place_of(reader, first, unfit.row)) from None
    return pa.table(arrays)


def check_length(name: str, values: Any, count: int, split: str) -> None:
    """Refuse anything but a list or an array with a value for each of `count` documents."""
    if isinstance(values, str | bytes | Mapping | set) or not _has_length(values):
        raise TokenmillError(
            f"The attribute {name!r} needs a list or an array with a value for each document, "
            f"not a value of type {type(values).__name__}."
        )
    if len(values) != count:
        raise TokenmillError(
            f"The attribute {name!r} has {len(values):,} values for {count:,} documents of "
            f"the {split} split. Give one for each document, in order, or a table with "
            f"keys to join with {option('on')}. A build leaves out empty, filtered and "
            "held-out records."
        )


def _has_length(values: Any) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
