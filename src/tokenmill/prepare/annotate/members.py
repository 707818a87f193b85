"""From what a user gives `annotate` to the splits of single caches, which hold attributes."""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.opening import attributes_folders
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import SharedRange
from tokenmill.cache.stored import attribute_index
from tokenmill.cache.views.nested_steps import Shared
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import part_identity, split_identity, without_copies
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder


@dataclass(frozen=True)
class Targets:
    """What one call annotates."""

    given: Sequence[Dataset]  # each cache, view or union that the user named, in its main split
    splits: Sequence[Dataset]  # of one part each, in order, and each once
    main_splits: Sequence[Dataset]  # the one for each part of `given`, so some may come twice

    @property
    def is_union(self) -> bool:
        return len({split.location for split in self.splits}) > 1


def open_targets(
    caches: Sequence[Cache | Location],
    split: str | None,
    where: str | None,
    attributes_dir: Location | None,
    storage_options: StorageOptions,
) -> Targets:
    """A list's items are opened one by one, since their tokenizers may differ."""
    if not caches:
        raise TokenmillError("Name a cache to annotate. The list is empty.")
    opened = [open_dataset(each, split, storage_options) for each in caches]
    if attributes_dir is not None:
        opened = _writing_to(opened, open_folder(attributes_dir, storage_options))
    given, splits = [], dict[Hashable, Dataset]()
    for named, main in zip(caches, opened, strict=True):
        given.append(open_dataset(main, where=where))
        datasets = [given[-1]]
        if split is None and isinstance(named, str | os.PathLike):
            datasets += [open_dataset(other, where=where) for other in main.other_splits()]
        for member in (member for dataset in datasets for member in members_of(dataset)):
            if splits.setdefault(split_identity(member), member).fingerprint != member.fingerprint:
                raise TokenmillError(
                    f"The {member.split} split of {member.location} is given twice, with other "
                    "documents. Give one view that holds them all."
                )
    if not any(each.num_documents for each in splits.values()):
        given[0].require_documents()

    # A cache's splits stay together, so a glob gives the order that a list of its matches does.
    by_cache: dict[str, list[Dataset]] = {}
    for each in splits.values():
        by_cache.setdefault(each.location, []).append(each)
    return Targets(
        given,
        [each for own in by_cache.values() for each in own],
        [splits[part_identity(part)] for dataset in given for part in dataset.parts],
    )


def members_of(dataset: Dataset) -> Iterator[Dataset]:
    """What a dataset holds of each of its caches, without copies and in the cache's own numbers."""
    if len(dataset.parts) == 1:
        yield without_copies(dataset)
        return
    places: dict[Hashable, tuple[Part, list[SharedRange]]] = {}
    for part, first in zip(dataset.parts, dataset.parts.firsts, strict=False):
        _, ranges = places.setdefault(part_identity(part), (part, []))
        ranges.append(SharedRange(0, first, part.num_documents))
    for part, ranges in places.values():
        member = Dataset.of(part)
        if dataset.steps:
            member = without_copies(member.then(Shared(dataset.parts, dataset.steps, ranges)))
        yield member


def _writing_to(datasets: Sequence[Dataset], folder: Folder) -> list[Dataset]:
    """The datasets, with new attributes going to a folder that their caches may share."""
    members = [member for each in datasets for member in each.parts.members]
    caches: dict[str, Part] = {}
    for member in members:
        first = caches.setdefault(member.manifest.checksum, member)
        if part_identity(first) != part_identity(member.with_split(first.split)):
            raise TokenmillError(
                f"The caches at {first.location} and {member.location} are equal, so one "
                f"{option('attributes_dir')} cannot tell them apart. Leave one of them out."
            )
    if len(caches) == 1 and not folder.child(attribute_index.MEMBERS).entries():
        folders = dict.fromkeys(members, folder)
    else:
        folders = attributes_folders(members, folder)

    def writing(member: Part) -> Part:
        return replace(member, attributes_folder=folders[member])

    return [Dataset(each.parts.replaced(writing), each.steps) for each in datasets]
