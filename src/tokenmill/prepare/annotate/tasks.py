"""Which splits each annotator of a call does. In a union, those that lack its attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tokenmill
from tokenmill.cache.attributes.reader import stored_attributes
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.attribute_index import LocatedAttribute
from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.stored.lineage import Step
from tokenmill.prepare.annotate.annotator import AnnotationInputs, BuiltInAnnotator
from tokenmill.prepare.annotate.destination import work_folder
from tokenmill.prepare.annotate.members import Targets
from tokenmill.prepare.annotate.named import NamedAnnotator
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.storage.folder import StorageOptions


@dataclass(frozen=True, kw_only=True)
class Task(NamedAnnotator):
    """An opened annotator, and the splits that get its attributes."""

    splits: Sequence[Dataset]
    stored_names: Sequence[str]  # those that are known beforehand
    identity: Any  # the annotator's; None if no work can be reused
    given: BuiltInAnnotator  # as it was before it was opened

    def step(self, reader: Dataset) -> Step:
        """The record of its attributes in a split, once it has made them."""
        own = [each for each in self.splits if each.location == reader.location]
        inputs = {each.split: each.fingerprint for each in own} | self.annotator.files_read()
        if len(together := [each.part for each in self.splits if each.split == own[0].split]) > 1:
            inputs["union"] = key_of([part.fingerprint for part in together])
        if self.identity is not None:
            inputs["annotator"] = key_of(self.identity)
        view = next((str(each) for each in own if each.steps), None)
        return Step(
            name=self.given.step_name,
            settings=self.given.settings() | ({"view": view} if view else {}),
            inputs=inputs,
            version=tokenmill.__version__,
            describes_text=self.given.describes_text,
        )

    @property
    def documents(self) -> list[Dataset]:
        """What the annotator makes values for, of each split."""
        return self.annotator.documents_of(self.splits)


def key_of_tasks(tasks: Sequence[Task]) -> str:
    """A hash of a call's input and annotators. It is stored with the attributes, as `made_by`."""
    parts: list[Any] = []
    for task in tasks:
        parts += [[task.annotator.kind, list(map(_input_key, task.splits))], task.identity]
        if task.name is not None:
            parts.append(task.name)
    return key_of(parts)


def _input_key(split: Dataset) -> list[str]:
    key = [split.part.manifest.checksum, split.split]
    if split.steps:
        key.append(split.fingerprint)
    return key


def plan_tasks(
    given: Sequence[NamedAnnotator],
    targets: Targets,
    options: JobOptions,
    storage_options: StorageOptions,
) -> list[Task]:
    """A task for each annotator that has splits to do.

    A rerun gets the tasks of the call that it repeats, so that it can find that call's work or
    its result. If no split lacks anything and this is no rerun, the tasks have all the splits, and
    are refused as they are on one cache.
    """
    splits = targets.splits
    names = [list(map(each.stored_name, each.annotator.names)) for each in given]
    # For each annotator: the splits that have its attributes, and the key of the call behind them.
    makers: list[dict[Dataset, str]] = [{} for _ in given]

    def tasks_without(kept: Sequence[Mapping[Dataset, str]]) -> list[Task]:
        tasks = []
        for each, own_names, own_kept in zip(given, names, kept, strict=True):
            if left := [split for split in splits if split not in own_kept]:
                inputs = AnnotationInputs(
                    splits=left,
                    annotated=list(own_kept),
                    stored_name=each.stored_name,
                    storage_options=storage_options,
                    progress=options.progress,
                )
                opened = each.annotator.opened(inputs)
                identity = opened.identity(left)  # an erasure leaves it, so a rerun does nothing
                if any(len(split.parts.erased) for split in splits):
                    read, annotated = opened.documents_of(left), opened.documents_of(own_kept)
                    opened = each.annotator.opened(
                        replace(inputs, splits=read, annotated=annotated)
                    )
                tasks.append(
                    Task(
                        opened,
                        each.name,
                        splits=left,
                        stored_names=own_names,
                        identity=identity,
                        given=each.annotator,
                    )
                )
        return tasks

    if options.overwrite or not targets.is_union:
        return tasks_without(makers)

    stored = {split: stored_attributes(split.part) for split in splits}
    for number, each in enumerate(given):
        names[number] = list(map(each.stored_name, each.annotator.names_for(stored, options)))
        makers[number] = _makers(stored, names[number])
    nothing_lacks = all(len(own) == len(splits) for own in makers)
    for latest in dict.fromkeys(list(own.values())[-1] for own in makers if own):
        first = next(s for s in splits if any(own.get(s) == latest for own in makers))
        if latest and (nothing_lacks or work_folder(first, latest).entries()):
            earlier = [{s: key for s, key in own.items() if key != latest} for own in makers]
            if key_of_tasks(tasks := tasks_without(earlier)) == latest:
                return tasks
    return tasks_without([{} for _ in given] if nothing_lacks else makers)


def _makers(
    stored: Mapping[Dataset, Mapping[str, LocatedAttribute]], names: Sequence[str]
) -> dict[Dataset, str]:
    """The splits that have all of some attributes, each with the `made_by` of the first."""
    keys = [name.lower() for name in names]
    return {
        split: own[keys[0]].stored.call
        for split, own in stored.items()
        if keys and own.keys() >= {*keys}
    }
