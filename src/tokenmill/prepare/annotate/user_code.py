"""Users' own annotators and functions, as `annotate` runs them."""

import copy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.attribute_index import LocatedAttribute
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    Annotator,
    BuiltInAnnotator,
    DocumentBatch,
)
from tokenmill.prepare.annotate.arguments import recorded
from tokenmill.prepare.annotate.given import columns_of
from tokenmill.prepare.cleaning.code_digest import data_digest
from tokenmill.prepare.cleaning.function import digest_of
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions


class UserAnnotator(BuiltInAnnotator):
    """A subclass of `Annotator`, with its results checked and its errors placed."""

    kind = "Annotator"
    step_name = "annotator"

    def __init__(self, annotator: Annotator) -> None:
        # A copy, so that a model that it loads does not become one of the user's fields.
        self._annotator, self._title = copy.copy(annotator), type(annotator).__name__
        names = annotator.names
        if not isinstance(names, list | tuple) or not names:
            raise TokenmillError(
                f"{self._title}.names must be a list of the attributes that it makes, such as "
                f'["score"], not {names!r:.60}.'
            )
        self.names, self.version = names, annotator.version
        self._fields = None if self.version is None else data_digest(annotator)

    def settings(self) -> dict[str, Any]:
        """Its fields are left out, since one may be a credential."""
        return recorded({"class": self._title, "version": self.version})

    def identity(self, splits: Sequence[Dataset]) -> Any:
        if self.version is None:
            return None
        return [list(self.names), str(self.version), digest_of(type(self._annotator)), self._fields]

    def compile(self, sample: DocumentBatch) -> None:
        if sample.split.tokenizer_files:
            _ = sample.utf8

    def annotate(self, batch: DocumentBatch) -> Mapping[str, Any]:
        with _placing_errors(f"{self._title}.annotate", "the batch", batch):
            result = self._annotator.annotate(batch)
        columns = columns_of(result)
        if columns is None or columns.keys() != set(self.names):
            found = f"a {type(result).__name__}" if columns is None else f"one with {list(columns)}"
            raise TokenmillError(
                f"{self._title}.annotate must return a dict with the keys in its `names`, "
                f"{list(self.names)}, not {found}."
            )
        return {name: columns[name] for name in self.names}


class TextFunction(BuiltInAnnotator):
    """A function from a list of texts to one attribute, by its name, or to a dict of several."""

    kind = "TextFunctions"
    step_name = "function"

    def __init__(
        self, name: str, function: Callable[[list[str]], Any], version: str | int | None
    ) -> None:
        self._name, self._function, self.version = name, function, version

    def settings(self) -> dict[str, Any]:
        return recorded({"name": self._name, "version": self.version})

    def names_for(
        self, stored: Mapping[Dataset, Mapping[str, LocatedAttribute]], options: JobOptions
    ) -> Sequence[str]:
        """Its own name, unless it returns a dict. Where that matters, one document shows it."""
        histories = {
            frozenset((name, each.stored.made_by) for name, each in own.items())
            for own in stored.values()
        }
        if len(histories) == 1 or any(self._name.lower() in own for own in stored.values()):
            return [self._name]
        filled = (split for split in reversed(list(stored)) if split.num_documents)
        split = min(filled, key=lambda split: len(stored[split]))
        batch = DocumentBatch(split, split.store.documents(0, 1, split.columns), 0)
        # In a worker, as any other call is, since it may load a model.
        with Job(replace(options, progress=False), most_workers=2) as job:
            ((_, table),) = job.map("", self.table, [batch], len)
        return list(table.column_names)

    def opened(self, inputs: AnnotationInputs) -> Self:
        for split in inputs.splits:
            _ = split.tokenizer  # refuses a cache that has none
        return self

    def identity(self, splits: Sequence[Dataset]) -> Any:
        if self.version is None:
            return None
        return [[self._name], str(self.version), digest_of(self._function)]

    def compile(self, sample: DocumentBatch) -> None:
        _ = sample.utf8

    def annotate(self, batch: DocumentBatch) -> Mapping[str, Any]:
        texts = batch.texts
        with _placing_errors(f"The function {self._name!r}", "the list of the texts", batch):
            result = self._function(texts)
        if (several := columns_of(result)) is not None:
            return several
        if self._name == "<lambda>":
            raise TokenmillError('Name the attribute: annotate(cache, {"name": function}).')
        return {self._name: result}


@contextmanager
def _placing_errors(who: str, given: str, batch: DocumentBatch) -> Iterator[None]:
    """Turn an error in a user's code into one that says where, and for which documents."""
    try:
        yield
    except (MemoryError, TokenmillError):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise TokenmillError(
            f"{who} raised {error!r:.300} at {Path(frame.filename).name}:{frame.lineno}, for "
            f"{given} of documents {batch.first:,} to {batch.first + len(batch) - 1:,} of the "
            f"{batch.split.split} split of {batch.split.location}."
        ) from error
