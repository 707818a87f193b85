"""Stamps: a cache's record that a step of a recipe, with these settings, made what it holds.

A job can tell whether its output is current only by loading a tokenizer and reading the sources.
A stamp lets `prepare` pass over a step at once, and lets a loader refuse a cache that its recipe no
longer describes. It holds only while the cache's manifest and the step's attributes stay the same.
"""

import os
import re
from functools import cached_property
from typing import Any

import msgspec

from tokenmill.cache.stored.attribute_index import (
    FOLDER,
    STAMPS,
    addition_names,
    read_additions,
    read_index,
)
from tokenmill.cache.stored.manifest import Manifest, checksum, find_manifest, to_json
from tokenmill.errors import TokenmillError, differences
from tokenmill.recipe.caches import Caches, CacheTable, Step
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.locations import matching_folders, open_folder


class Stamp(msgspec.Struct, frozen=True):
    key: str  # the step's
    command: str
    settings: dict[str, Any]  # to say what has changed; with no whole path or URL
    manifest: str  # its checksum
    attributes: dict[str, str]  # what the step added, as in `StampedCache.attributes`
    inputs: dict[str, str]  # a hash of each cache and attribute that it read
    side_files: str | None  # a hash of their bytes


class StampedCache:
    """A cache's folder as it is at one moment."""

    def __init__(self, out: str, storage_options: StorageOptions) -> None:
        self.folder = open_folder(out, storage_options)
        self.manifest: Manifest | None = find_manifest(self.folder)
        self._stamps = self.folder.child(STAMPS)

    @cached_property
    def attributes(self) -> dict[str, str]:
        """By lower-case name, a hash of each attribute's values and of what made them."""
        index = read_index(self.folder, self.manifest, None) if self.manifest else {}
        makers: dict[str, list[str]] = {}
        for (split, name), located in sorted(index.items()):
            stored = located.stored
            makers.setdefault(name, []).append(f"{split} {stored.digest} {stored.made_by}")
        return {name: checksum(to_json(each)) for name, each in makers.items()}

    @property
    def documents(self) -> str:
        """A hash of its documents, which an erasure changes."""
        return checksum(to_json(self.manifest and [self.manifest.checksum, self.manifest.erased]))

    def stamp_of(self, step: Step) -> Stamp | None:
        return self._read(f"{step.key}.json")

    def stamps(self) -> list[Stamp]:
        """Those that still hold."""
        return [stamp for name in self._names() if (stamp := self._read(name))]

    def add_stamp(
        self, step: Step, attributes: set[str], inputs: dict[str, str], side_files: str | None
    ) -> None:
        assert self.manifest is not None
        made = {name: self.attributes[name] for name in attributes & self.attributes.keys()}
        settings = without_paths(step.decisive)
        stamp = Stamp(
            step.key, step.command, settings, self.manifest.checksum, made, inputs, side_files
        )
        self._stamps.write(f"{step.key}.json", to_json(stamp))
        self._stamps.delete([name for name in self._names() if self._read(name) is None])

    def delete_stamped_attributes(self) -> bool:
        """Delete the attributes that were added, unless one was not made by a recipe."""
        folder = self.folder.child(FOLDER)
        additions = read_additions(folder, self.manifest) if self.manifest else ()
        added = {each.name.lower() for addition in additions for each in addition}
        if not added or added.difference(*(stamp.attributes for stamp in self.stamps())):
            return False
        folder.delete(addition_names(folder))
        return True

    def _names(self) -> list[str]:
        return sorted(name for name in self._stamps.entries() if name.endswith(".json"))

    def _read(self, name: str) -> Stamp | None:
        if self.manifest is None or (data := self._stamps.read(name)) is None:
            return None
        try:
            stamp = msgspec.json.decode(data, type=Stamp)
        except msgspec.DecodeError:  # the job will compare
            return None
        is_current = stamp.attributes.items() <= self.attributes.items()
        return stamp if is_current and stamp.manifest == self.manifest.checksum else None


def caches_at(location: str, storage_options: StorageOptions) -> list[StampedCache]:
    """The caches that a path or a glob names. It is empty if they are files of text, or absent."""
    if location.startswith(("hf:", "http:", "https:")):
        return []
    try:
        folders = matching_folders(location, storage_options)
        caches = [StampedCache(each.location, storage_options) for each in folders]
    except TokenmillError:
        return []
    return [each for each in caches if each.manifest]


def changed_settings(step: Step, stamp: Stamp) -> str:
    """How a step differs from the one that left a stamp."""
    old = stamp.settings | {"command": stamp.command}
    new = without_paths(step.decisive) | {"command": step.command}
    if changes := differences(old, new, "not set"):
        return "; ".join(changes)
    if step.reads:
        return f"the settings of {' or '.join(table.where for table in step.reads)} have changed"
    return "a path has changed"


def without_paths(value: Any) -> Any:
    """Settings in which each whole path or URL is cut to its last name."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if isinstance(value, str) and "://" in value and " " not in value:
        return os.path.basename(value.partition("?")[0].rpartition("@")[2].rstrip("/"))
    if isinstance(value, str):
        return re.sub(r"(^|:)[/~][^:]*/(?=[^:/])", r"\1", value)
    return value if isinstance(value, int | float) else str(value)


def require_prepared(caches: Caches, used: dict[str, CacheTable]) -> None:
    """Refuse to read these folders unless every step of their tables has been done."""
    for table in dict.fromkeys(used.values()):
        found = {
            out: StampedCache(out, table.storage_options) for out in table.outs() if out in used
        }
        for step in table.steps:
            for cache in (found[out] for out in step.outs if out in found):
                if cache.stamp_of(step):
                    continue
                problem = f"{step.label} has not been made"
                if step.command == "annotate" and cache.manifest:
                    problem += " with its present settings"
                elif earlier := [each for each in cache.stamps() if each.command != "annotate"]:
                    problem = f"{step.label} is stale: {changed_settings(step, earlier[0])}"
                elif cache.manifest:
                    problem = f"{step.label} has not been compared with the cache that is there"
                raise caches.unprepared(problem)
