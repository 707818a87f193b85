"""Describing and verifying stored caches, one or a union of several: `info` and `verify`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.cache.cache import open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.index import damaged_indexes, index_folder
from tokenmill.cache.lineage import lineage_of
from tokenmill.cache.opening import members_with_attributes_in
from tokenmill.cache.parts.in_place import repair_advice
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.stored.commits import edit_counts, readable_commits
from tokenmill.cache.stored.format import TOKENS
from tokenmill.cache.stored.manifest import read_manifest
from tokenmill.cache.stored.verify import find_damage
from tokenmill.cache.summary import summarize, unread_fields
from tokenmill.cache.writing.cache_writer import unused_files
from tokenmill.errors import TokenmillError, counted, message_of, printable
from tokenmill.option_names import as_flags
from tokenmill.report.lineage import lineage_lines
from tokenmill.storage.folder import Folder, StorageOptions
from tokenmill.storage.locations import matching_folders, open_folder

_MOST_SUMMARIES = 8  # of attributes in splits, unless they are asked for; more fill the screen


class StoredCaches:
    """The caches that some paths, URLs or globs name. Each is a member, with all its splits."""

    def __init__(
        self, paths: Sequence[str], attributes_dir: str | None, storage_options: StorageOptions
    ) -> None:
        self._paths, self._storage_options = list(paths), storage_options
        self._attributes_dir = attributes_dir
        self._folders = [each for path in paths for each in matching_folders(path, storage_options)]
        # A glob is a union even if it matches one cache, so that the output keeps its shape.
        named = [open_folder(paths[0], storage_options).location]
        self._is_union = [folder.location for folder in self._folders] != named

    def describe(self, where: str | None, patterns: Sequence[str], *, full: bool) -> Iterator[str]:
        """The lines of `info`: each member, and then their union.

        `patterns` choose the attributes whose values are summarized.
        """
        view = None if where is None else self._open(where=where)
        members = self._members()
        _check_patterns(members, patterns)
        for member in members:
            yield from _member_lines(member, view, where, patterns, full)
        if not self._is_union:
            return
        try:
            splits = self._union_splits(members)
        except TokenmillError as error:
            yield printable(f"These cannot be read as one union. {as_flags(message_of(error))}")
            return
        yield f"The union of {counted(len(members), 'cache')}"
        for each in splits:
            yield printable(f"  {each.split}: {_size(each)}")
            yield f"    fingerprint {each.fingerprint}"
        if view is not None:
            yield _view_line(view, where)

    def as_json(self, where: str | None, patterns: Sequence[str]) -> dict[str, Any]:
        """One cache's manifest, with more keys. A union has one such for each of its `members`."""
        view = None if where is None else self._open(where=where)
        members = self._members()
        _check_patterns(members, patterns)
        if not self._is_union:
            return _member_json(members[0], view, where, patterns)
        found: dict[str, Any] = {
            "members": [
                {"location": member.location} | _member_json(member, view, where, patterns)
                for member in members
            ]
        }
        try:
            found["splits"] = {
                each.split: _size_json(each) | {"fingerprint": each.fingerprint}
                for each in self._union_splits(members)
            }
        except TokenmillError as error:
            found["problem"] = as_flags(message_of(error))
        if view is not None:
            found["view"] = _size_json(view)
        return found

    def verify(self, index_dir: str | None) -> Iterator[str]:
        """A line for each sound member. The others are named in one error, after all are read."""
        indexes = Path(index_dir).expanduser().absolute() if index_dir else None
        members, problems = [], []
        for folder in self._folders:
            try:
                members.append(_first_split(folder))
            except TokenmillError as error:
                problems.append(message_of(error))
        for member in self._with_attributes(members) if members else []:
            if problem := _damage(member) or _index_damage([member], indexes):
                problems.append(problem)
            else:
                yield printable(f"{member.location} is sound: every file matches its checksum.")
        if not problems and len(members) > 1 and (problem := _index_damage(members, indexes)):
            problems.append(problem)
        if problems:
            raise TokenmillError("\n".join(problems))

    def _open(self, split: str | None = None, where: str | None = None) -> Dataset:
        return open_dataset(self._paths, split, self._storage_options, self._attributes_dir, where)

    def _members(self) -> list[Part]:
        return self._with_attributes([_first_split(folder) for folder in self._folders])

    def _with_attributes(self, members: list[Part]) -> list[Part]:
        """The members, with their attributes from the attributes folder, if one was named."""
        if self._attributes_dir is None:
            return members
        folder = open_folder(self._attributes_dir, self._storage_options)
        return members_with_attributes_in(members, folder)

    def _union_splits(self, members: Sequence[Part]) -> list[Dataset]:
        return [self._open(split) for split in _split_names(members)]


def _first_split(folder: Folder) -> Part:
    manifest = read_manifest(folder)
    return Part(folder, manifest, next(iter(manifest.splits)))


def _split_names(members: Sequence[Part]) -> list[str]:
    return list(dict.fromkeys(name for each in members for name in each.manifest.splits))


def _described(member: Part, view: Dataset | None, where: str | None) -> list[Dataset]:
    """Each split of a member or, under a condition, its share of the union's view."""
    if view is None:
        return [Dataset.of(member.with_split(name)) for name in member.manifest.splits]
    return [open_dataset(Dataset.of(member.with_split(view.split)), where=where)]


def _annotated(datasets: Sequence[Dataset], patterns: Sequence[str]) -> dict[Dataset, list[str]]:
    """Each one's attributes that match any pattern, or all of them if there is none."""
    found = {each: _matching(each.attributes.stored_names, patterns or ["*"]) for each in datasets}
    return {each: names for each, names in found.items() if names and each.num_documents}


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    lowered = [pattern.lower() for pattern in patterns]
    return [
        name
        for name in names
        if name.lower() in lowered or any(fnmatchcase(name.lower(), each) for each in lowered)
    ]


def _check_patterns(members: Sequence[Part], patterns: Sequence[str]) -> None:
    if not patterns:
        return
    splits = [each for member in members for each in _described(member, None, None)]
    names = [name for each in splits for name in each.attributes.stored_names]
    for pattern in patterns:
        if not _matching(names, [pattern]):
            splits[0].attributes.resolve(pattern)  # it suggests the nearest name


def _member_lines(
    member: Part, view: Dataset | None, where: str | None, patterns: Sequence[str], full: bool
) -> Iterator[str]:
    commits = readable_commits(member.folder, member.manifest)
    yield summarize(member.location, member.manifest, details=True, commits=commits)
    yield from (printable(f"  {line}") for line in lineage_lines(lineage_of(member), full=full))
    datasets = _described(member, view, where)
    if view is not None:
        yield _view_line(datasets[0], where)
    annotated = _annotated(datasets, patterns)
    if not (full or patterns) and sum(map(len, annotated.values())) > _MOST_SUMMARIES:
        yield "  For their values, pass --attribute NAME, which may have wildcards, or --full."
        return
    for each, names in annotated.items():
        from tokenmill.report.attributes import summary_lines  # slow to import

        yield f"  attributes of {each.split if view is None else 'those'}:"
        yield from (f"    {line}" for line in summary_lines(each, names))


def _member_json(
    member: Part, view: Dataset | None, where: str | None, patterns: Sequence[str]
) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(member.manifest.encode())
    datasets = _described(member, view, where)
    if view is not None:
        found["view"] = _size_json(datasets[0])
    commits = readable_commits(member.folder, member.manifest)
    if unread := unread_fields(commits):
        found["unread_fields"] = unread
    if edits := edit_counts(commits):
        found["edits"] = edits
    found["lineage"] = msgspec.to_builtins(lineage_of(member))
    if annotated := _annotated(datasets, patterns):
        from tokenmill.report.attributes import summarize_attributes  # slow to import

        summaries = {each.split: summarize_attributes(each, own) for each, own in annotated.items()}
        found["attributes"] = json.loads(msgspec.json.encode(summaries))
    return found


def _size(dataset: Dataset) -> str:
    return f"{counted(dataset.num_documents, 'document')}, {counted(dataset.num_tokens, 'token')}"


def _size_json(dataset: Dataset) -> dict[str, Any]:
    return {"documents": dataset.num_documents, "tokens": dataset.num_tokens}


def _view_line(view: Dataset, where: str | None) -> str:
    share = f"{view.num_tokens / view.parts.num_tokens:.1%} of the {view.split} split's tokens"
    return printable(f"  where {where}: {_size(view)}, {share}")


def _damage(member: Part) -> str | None:
    """The message for a cache's damaged files, if it has any."""
    folder, elsewhere = member.folder, member.attributes_folder
    damage = find_damage(folder, member.manifest, thorough=True, added=True, elsewhere=elsewhere)
    if not damage:
        return _unfinished_erasure(member) or _changed_tokens(member)
    lines = [
        f"The cache at {member.location} is damaged:",
        *(f"  {name} {problem}" for name, problem in damage.items()),
        "Copy these files again, or repeat the build with --overwrite, which redoes only the "
        "damaged shards.",
    ]
    if member.manifest.erased:
        lines[-1] = "Copy these files again. A build would bring back the erased documents."
    if any(name.endswith(".parquet") or "added/" in name for name in damage):
        lines[-1] += " For an attribute that was added, repeat `tokenmill annotate --overwrite`."
    return "\n".join(lines)


def _unfinished_erasure(member: Part) -> str | None:
    if not member.manifest.erased:
        return None
    if not any(
        name.endswith(TOKENS.suffix) for name in unused_files(member.folder, member.manifest)
    ):
        return None
    return (
        f"An erasure from {member.location} was stopped, and its text is still in the folder. "
        "Run that `tokenmill erase` again."
    )


def _changed_tokens(member: Part) -> str | None:
    """The message for the files that a cache reads in place, if any has changed."""
    lines = [f"{name} {problem}." for name, problem in member.changed_token_files().items()]
    return "\n".join([*lines, repair_advice(member.folder)]) if lines else None


def _index_damage(members: Sequence[Part], index_dir: Path | None) -> str | None:
    """The message for the damaged indexes of one cache or of a union, if it has any."""
    damage: dict[Path, str] = {}
    for split in _split_names(members):
        with suppress(TokenmillError):  # caches that make no union have no index together
            damage |= damaged_indexes(index_folder(index_dir, Parts(members, split).fingerprint))
    if not damage:
        return None
    what = f"The cache at {members[0].location}" if len(members) == 1 else "The union"
    lines = [
        f"{what} is sound, but its indexes are damaged:",
        *(f"  {path} {problem}" for path, problem in damage.items()),
        "No batch is affected, since a loader rebuilds what it finds damaged. Those files' "
        "folders are safe to delete.",
    ]
    return "\n".join(lines)
