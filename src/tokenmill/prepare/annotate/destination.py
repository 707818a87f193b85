"""Where new attributes go, and whether they may."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS, stored_attributes, with_nulls_at
from tokenmill.cache.attributes.writer import add_attributes, write_attributes
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored import attribute_index as index
from tokenmill.cache.stored.lineage import Step
from tokenmill.cache.stored.manifest import find_manifest
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import Annotations
from tokenmill.prepare.jobs.job import Output
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.storage.folder import UNFINISHED, Folder, Location
from tokenmill.storage.home import home
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import open_folder


def work_folder(split: Dataset, key: str) -> Folder:
    """Where the call with this key keeps its work until it has finished."""
    return _folder_of(split).child(f"{UNFINISHED}/annotate-{key}")


def _folder_of(split: Dataset) -> Folder:
    return split.part.attributes_folder or split.part.folder.child(index.FOLDER)


class AttributeDestination(Output[bool]):
    """The splits that one call annotates. Each cache's attributes arrive in one step.

    Leaving its `with` block deletes the call's work and spill, unless a rerun could use them.
    """

    def __init__(
        self,
        names: Mapping[Dataset, Sequence[str]],
        *,
        made_by: str,
        reusable: bool,
        overwrite: bool,
        spill_dir: Location | None,
    ) -> None:
        """`names` has each split, with those of its attributes that are known beforehand.

        `made_by` lets a rerun know its own attributes.
        """
        splits = list(names)
        self.splits, self.made_by, self.overwrite = splits, made_by, overwrite
        self._names, self._reusable = names, reusable
        self._claimed = self._finished = False
        self.kept: dict[Dataset, None] = {}  # what `lacking` has left out
        key = made_by if reusable else os.urandom(16).hex()
        # Given values find the splits that lack them only later, and the last is the likeliest.
        self._host = splits[0] if reusable else splits[-1]
        self.work = work_folder(self._host, key)
        self.spill = _spill_for(self.work, f"annotate-{key}", spill_dir)
        own: dict[str, set[str]] = {}
        for reader in splits:
            _check_unchanged(reader)
            own.setdefault(reader.location, set()).update(self._own_names(reader))
        # A call that was killed between two caches has left these in only some of them.
        self._unfinished = set.union(*own.values()) - set.intersection(*own.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._claimed and (self._finished or not self._reusable):
            self.spill.clear()
            self.work.delete(self.work.sizes())
            if isinstance(self.work, LocalFolder):
                shutil.rmtree(self.work.location, ignore_errors=True)
            _folder_of(self._host).delete([])  # removes the empty folder above the work

    def claim(self) -> bool | None:
        if self._is_done():
            return True
        for split, names in self._names.items():
            self.check(names, [split])
        self._claimed = True
        return None

    def recover(self, error: Exception) -> bool | None:
        """Another process may have made the same attributes, and swept this one's work away."""
        self._finished = self._is_done()
        return True if self._finished else None

    def _is_done(self) -> bool:
        """Whether the same call has finished, and all that it made is still there."""

        def done(reader: Dataset) -> bool:
            made = {
                each.name.lower()
                for addition in index.read_additions(_folder_of(reader), reader.part.manifest)
                for each in addition
                if (each.split, each.call) == (reader.split, self.made_by)
            }
            return bool(made) and made <= self._own_names(reader)

        return self._reusable and not self.overwrite and all(map(done, self.splits))

    def check(self, names: Sequence[str], splits: Iterable[Dataset] | None = None) -> None:
        """Refuse names that cannot be added, and a cache that is no longer the one opened."""
        check_names(names, "Give it another name.")
        for reader in self.splits if splits is None else splits:
            _check_unchanged(reader)
            self._check_folder(reader)
            taken = {name.lower() for name in reader.attributes.stored_names}
            taken -= self._unfinished & self._own_names(reader)
            for name in names:
                if name.lower() in taken and not self.overwrite:
                    raise TokenmillError(
                        f"The {reader.split} split of {reader.location} already has an attribute "
                        f"{name!r}, made from other input, settings or code, or with other "
                        f"annotators. Pass {option('overwrite', True)} to replace it, or choose "
                        "another name: an annotator takes one as in "
                        '`annotate(cache, {"v2": annotator})` or '
                        f"`--name v2`. If it is a key to join on, name it with {option('on')}."
                    )

    def lacking(self, names: Sequence[str], splits: Sequence[Dataset]) -> Sequence[Dataset]:
        """The splits that are to get some attributes: in a union, those without them, if any."""
        check_names(names, "Give it another name.")
        if not self.overwrite and len({split.location for split in splits}) > 1:
            wanted = {name.lower() for name in names}
            left = [each for each in splits if not wanted <= stored_attributes(each.part).keys()]
            if left:
                self.kept |= {each: None for each in splits if each not in left}
                splits = left
        self.check(names, splits)
        return splits

    def store(
        self,
        results: Sequence[tuple[Annotations, Callable[[Dataset], Step]]],
        models: Mapping[str, str],
    ) -> None:
        """Write each annotator's tables, and then list each cache's attributes in one step.

        The tables come with a function that gives their step in the lineage of a split.
        `models` has what to record of the model behind an attribute, by the attribute's name.
        """
        makers = {name: f"{self.made_by} {model}" for name, model in models.items() if model}
        stored: dict[Dataset, list[index.StoredAttribute]] = {}
        for annotations, step_in in results:
            schemas: list[pa.Schema] = []
            # An empty view has no table of its own, so it comes after one that shows the schema.
            for reader in sorted(annotations, key=lambda reader: not reader.num_documents):
                tables = self._checked(reader, annotations[reader], schemas)
                if reader.steps:
                    tables = _with_nulls_outside(reader, tables, schemas)
                if len(reader.parts.erased):
                    tables = _with_erased_as_null(reader, tables)
                written = write_attributes(_folder_of(reader), reader.split, tables)
                step = step_in(reader)
                recorded = (msgspec.structs.replace(each, step=step) for each in written)
                stored.setdefault(reader, []).extend(recorded)
        for own in stored.values():
            check_names([each.name for each in own], "Give its annotator another name.")
        for location in dict.fromkeys(reader.location for reader in stored):
            readers = [reader for reader in stored if reader.location == location]
            attributes = [
                msgspec.structs.replace(each, made_by=makers.get(each.name, self.made_by))
                for reader in readers
                for each in stored[reader]
            ]
            names = list(dict.fromkeys(each.name for each in attributes))
            check = partial(self.check, names, readers)
            add_attributes(_folder_of(readers[0]), readers[0].part.manifest, attributes, check)
        self._finished = True

    def _own_names(self, reader: Dataset) -> set[str]:
        """The split's attributes that this call has made, in lower case."""
        stored = stored_attributes(reader.part)
        return {name for name, each in stored.items() if each.stored.call == self.made_by}

    def _checked(
        self, reader: Dataset, tables: Iterable[pa.Table], schemas: list[pa.Schema]
    ) -> Iterator[pa.Table]:
        """The tables, if their names and their length are right. Their schema joins `schemas`."""
        rows = 0
        for table in tables:
            if not rows:
                self.check(table.column_names, [reader])
                schemas.append(table.schema)
            rows += len(table)
            if rows <= reader.num_documents:
                yield table
        if rows != reader.num_documents:
            raise TokenmillError(
                f"The new attributes have {rows:,} rows for {reader.num_documents:,} documents of "
                f"the {reader.split} split. Give one for each document, in order, or name keys to "
                f"join on with {option('on')}. A build leaves out empty, filtered and held-out "
                "records."
            )

    def _check_folder(self, reader: Dataset) -> None:
        """Refuse an `attributes_dir` of another cache, whose files have the same paths as ours."""
        if (folder := reader.part.attributes_folder) is None:
            return
        owners = {
            name.removeprefix(f"{index.ADDED}/")[:32] for name in index.addition_names(folder)
        }
        parent = Path(folder.location).parent
        is_in_a_cache = isinstance(folder, LocalFolder) and (parent / index.INDEX).exists()
        if is_in_a_cache and (manifest := find_manifest(LocalFolder(parent))):
            owners.add(manifest.checksum)
        if owners - {reader.part.manifest.checksum}:
            raise TokenmillError(
                f"{folder.location} holds the attributes of another cache, or of an earlier "
                f"build. Give each cache its own {option('attributes_dir')}, annotate their "
                "union, or delete that folder if nothing needs it."
            )


def _with_nulls_outside(
    view: Dataset, tables: Iterable[pa.Table], schemas: Sequence[pa.Schema]
) -> Iterator[pa.Table]:
    """From a row for each document of a view, a row for each document of its split."""

    def spread(table: pa.Table, numbers: Ints, start: int, stop: int) -> Iterator[pa.Table]:
        for first in range(start, stop, BLOCK_DOCUMENTS):
            rows = np.full(min(BLOCK_DOCUMENTS, stop - first), -1)
            held = np.arange(*numbers.searchsorted([first, first + len(rows)]))
            rows[numbers[held] - first] = held
            yield table.take(pa.array(rows, mask=rows < 0))

    read = written = 0
    for table in tables:
        if len(table):
            numbers = view.store.numbers(np.arange(read, read + len(table)))
            yield from spread(table, numbers, written, int(numbers[-1]) + 1)
            read, written = read + len(table), int(numbers[-1]) + 1
    rest = schemas[-1].empty_table()
    yield from spread(rest, np.empty(0, np.int64), written, view.whole.num_documents)


def _with_erased_as_null(reader: Dataset, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    first = 0
    for table in tables:
        erased = reader.parts.erased_within(first, first + len(table)) - first
        yield pa.table([with_nulls_at(each, erased) for each in table.columns], schema=table.schema)
        first += len(table)


def _check_unchanged(reader: Dataset) -> None:
    stored = find_manifest(reader.part.folder)
    if stored and stored.erased != reader.part.manifest.erased:
        raise TokenmillError(
            f"Documents were erased from {reader.location} while it was open. Open it again."
        )
    if stored is None or stored.checksum != reader.part.manifest.checksum:
        raise TokenmillError(
            f"The cache at {reader.location} was rebuilt while open. Open it again."
        )


def _spill_for(work: Folder, own: str, spill_dir: Location | None) -> SpillFolder:
    if spill_dir is None and isinstance(work, LocalFolder):
        return SpillFolder(Path(work.locate("spill")))
    parent = open_folder(home() if spill_dir is None else spill_dir)
    if not isinstance(parent, LocalFolder):
        raise TokenmillError(
            f"{option('spill_dir')} must be a folder on this machine, not {parent.location}."
        )
    return SpillFolder(Path(parent.location, f"tokenmill-{own}"))
