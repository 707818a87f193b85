"""From what a user names, such as a path, a glob or a list, to a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import Parts, listed_locations
from tokenmill.cache.stored.attribute_index import MEMBERS, read_additions
from tokenmill.cache.stored.manifest import Manifest, read_manifest
from tokenmill.cache.views.nested_steps import Member, Members
from tokenmill.errors import TokenmillError, warn
from tokenmill.storage.bucket import concurrently
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import matching_folders


def open_members(
    given: Sequence[Dataset | Location],
    split: str | None,
    storage_options: StorageOptions,
    verify_checksums: bool,
) -> Dataset:
    """The union of some datasets and of the caches that some paths or globs name.

    Without a `split`, a path stands for `train`, unless all the paths have one and the same split.
    """
    if not given:
        raise TokenmillError("A union needs at least one cache, and the list is empty.")
    named = [each for item in given for each in _expanded(item, storage_options)]
    folders = [each for each in named if isinstance(each, Folder)]
    manifests = dict(zip(folders, _read_manifests(folders), strict=True))
    held = {name for manifest in manifests.values() for name in manifest.splits}
    usual = split or (held.pop() if len(held) == 1 else "train")
    members = []
    for each in named:
        if isinstance(each, Folder):
            manifest = manifests[each]
            # A member that lacks the split that was asked for is passed over further on.
            own = next(iter(manifest.splits)) if split and split not in manifest.splits else usual
            each = Dataset.of(Part(each, manifest, own, verify_checksums))
        members.append(each)
    return _union(members, split)


def with_attributes_in(dataset: Dataset, folder: Folder) -> Dataset:
    """All of a dataset's parts, with the attributes that `annotate` has put in another folder."""
    members = dataset.parts.members
    changed = dict(zip(members, members_with_attributes_in(members, folder), strict=True))
    return Dataset(dataset.parts.replaced(changed.__getitem__))


def members_with_attributes_in(members: Sequence[Part], folder: Folder) -> list[Part]:
    """The same for some caches. The folder must hold attributes of at least one."""
    folders = attributes_folders(members, folder)
    if not any(_has_additions(own, member) for member, own in folders.items()):
        raise TokenmillError(
            f"{folder.location} holds no attributes of the cache at {listed_locations(members)}. "
            "Check the path. If the cache was rebuilt since, annotate it again."
        )
    return [replace(member, attributes_folder=folders[member]) for member in members]


def attributes_folders(members: Sequence[Part], folder: Folder) -> dict[Part, Folder]:
    """Each cache's place in an `attributes_dir`: a folder of its own, unless it has the top."""

    def place(member: Part) -> Folder:
        if _has_additions(folder, member):
            return folder
        return folder.child(f"{MEMBERS}/{member.manifest.checksum}")

    if isinstance(folder, LocalFolder):
        return {member: place(member) for member in members}
    return dict(zip(members, concurrently(place, members), strict=True))


def _has_additions(folder: Folder, member: Part) -> bool:
    return next(read_additions(folder, member.manifest), None) is not None


def _expanded(item: Dataset | Location, options: StorageOptions) -> Sequence[Dataset | Folder]:
    return [item] if isinstance(item, Dataset) else matching_folders(item, options)


def _read_manifests(folders: Sequence[Folder]) -> list[Manifest]:
    if all(isinstance(folder, LocalFolder) for folder in folders):
        return [read_manifest(folder) for folder in folders]
    return concurrently(read_manifest, folders)


def _union(members: Sequence[Dataset], split: str | None) -> Dataset:
    for each in members:
        if each.steps and not _is_in(each, split):
            raise TokenmillError(
                f"The view of {each.location} belongs to its {each.split} split. Pass "
                f"split={split!r} to open_cache, and make the view from that."
            )
    if len(members) == 1 and _is_in(members[0], split):
        return members[0]
    splits = {part.split for each in members for part in each.parts}
    if split is None and len(splits) > 1:
        parts = Parts(part for each in members for part in each.parts)
    else:
        split = split or splits.pop()
        parts = Parts((part for each in members for part in each.parts.members), split)
        members = [
            each if _is_in(each, split) else each.with_split(split)
            for each in members
            if split in each.parts.splits
        ]
    _check_repeats(members)
    if not any(each.steps for each in members):
        return Dataset(parts)
    return Dataset(parts, (Members(tuple(Member(each.parts, each.steps) for each in members)),))


def _is_in(dataset: Dataset, split: str | None) -> bool:
    return all(split in (None, part.split) for part in dataset.parts)


def _check_repeats(members: Sequence[Dataset]) -> None:
    """Refuse members that hold the same documents of one cache, and warn of equal caches."""
    readers: dict[str, dict[str, list[Dataset]]] = {}
    for member in members:
        for part in dict.fromkeys((part.fingerprint, part.location) for part in member.parts):
            readers.setdefault(part[0], {}).setdefault(part[1], []).append(member)
    for by_location in readers.values():
        for location, one, other in _pairs(by_location):
            if one.without(other).distinct_documents < one.distinct_documents:
                raise TokenmillError(
                    f"Two members of the union hold the same documents of {location}. List each "
                    "cache once. To serve documents more often, use repeat() or a Mixture."
                )
    if equal := next((list(each) for each in readers.values() if len(each) > 1), None):
        warn(
            f"The caches at {equal[0]} and {equal[1]} are equal, so their union holds each of "
            "those documents twice. If one is a copy of the other, leave it out."
        )


def _pairs(by_location: dict[str, list[Dataset]]) -> Iterator[tuple[str, Dataset, Dataset]]:
    for location, members in by_location.items():
        for one, other in combinations(members, 2):
            yield location, one, other
