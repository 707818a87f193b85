"""The files that an import's sources stand for."""

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenmill.convert.inputs import refusal
from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources import local, urls
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.splits import EVERYTHING, choose_split, label_splits
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.remote import display, is_url

# What may lie among token files without being worth a warning.
_EXPECTED = re.compile(r"(.*/)?(tokenizer/.*|readme[^/]*|[^/]*\.ds\.metadata)", re.IGNORECASE)


class TokenFiles:
    """A format takes its main files from here, and then asks for their companions."""

    def __init__(
        self, source: Any, split: str | None, storage_options: StorageOptions, *, implied: str = ""
    ) -> None:
        """A source that names nothing is tried again with the suffix `implied`."""
        self._sources = _locations(source)
        self._split = split
        self._storage_options = storage_options
        found = [self._find_source(location, implied) for location in self._sources]
        self._all_named = all(each.named for each in found)
        parent = posixpath.commonpath([each.root for each in found])
        entries = {entry.identity: entry for each in found for entry in each.entries}
        files = [self._file(e, posixpath.relpath(e.path, parent)) for e in entries.values()]
        self._files: dict[str, SourceFile] = {}
        for file in sorted(files, key=lambda file: _natural(file.name)):
            if self._files.setdefault(file.name, file) is not file:
                raise refusal(file, f"another source is called {file.name} too. Rename one")
        self._folded = {name.lower(): file for name, file in self._files.items()}
        self._unread = {
            posixpath.relpath(path, parent): reason
            for each in found
            for path, reason in each.passed_over.items()
            if reason != "hidden"
        } | dict.fromkeys(self._files, "not one of this format's files")

    def take(self, *endings: str) -> list[SourceFile]:
        """The files with such names, each with its split. Files named outright may have any."""
        for name, reason in self._unread.items():
            if name not in self._files and name.lower().endswith(endings):
                raise TokenmillError(f"Cannot import {name}: it is {reason}. Repair or remove it.")
        files = [file for file in self._files.values() if file.name.lower().endswith(endings)]
        if not files and self._all_named:
            files = list(self._files.values())
        if not files:
            others = f", only such files as {min(self._files)}" if self._files else ""
            raise TokenmillError(
                f"There is no {' or '.join(endings)} file in "
                f"{', '.join(map(display, self._sources[:5]))}{others}. Check --format and the "
                "path, or name the files themselves."
            )
        for file in files:
            del self._unread[file.name]
        if self._split != EVERYTHING:
            files = label_splits(files, (), None)
        return choose_split(files, self._split)

    def beside(self, file: SourceFile, name: str) -> SourceFile | None:
        """The file of this name in the same folder as another, listed or not."""
        full = posixpath.join(posixpath.dirname(file.name), name)
        other = self._files.get(full) or self._folded.get(full.lower())
        if other is None:
            location = posixpath.join(posixpath.dirname(file.address), name)
            try:
                found = self._find(location)
            except TokenmillError:
                return None
            if not found.named:
                return None
            other = self._file(found.entries[0], full)
        self._unread.pop(other.name, None)
        return replace(other, split=file.split)

    def passed_over(self) -> dict[str, str]:
        """What no one asked for. With one split chosen, the others' files are no surprise."""
        if self._split not in (None, EVERYTHING):
            return {}
        return {name: why for name, why in self._unread.items() if not _EXPECTED.fullmatch(name)}

    def _find_source(self, location: str, implied: str) -> local.Found:
        try:
            return self._find(location)
        except TokenmillError as error:
            try:
                return self._find(location + implied)
            except TokenmillError:
                raise error from None

    def _find(self, location: str) -> local.Found:
        if is_url(location):
            return urls.find(location, self._storage_options, judge=_hidden)
        return local.find(location, judge=_hidden)

    def _file(self, entry: local.Entry, name: str) -> SourceFile:
        return SourceFile(
            name=os.fsencode(name).decode(errors="backslashreplace"),
            location=display(entry.url) if entry.url else entry.path,
            size=entry.size,
            stamp=entry.stamp,
            address=entry.url or entry.path,
            storage_options=self._storage_options if entry.url else None,
        )


def base_name(file: SourceFile) -> str:
    return posixpath.basename(file.name)


def _locations(source: Any) -> list[str]:
    several = isinstance(source, Iterable) and not isinstance(source, str)
    items = list(source) if several else [source]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise TokenmillError("An import's source is a path, a glob or a URL, or a list of those.")
    return [os.fsdecode(item).removeprefix("file://") for item in items]


def _hidden(path: str) -> str | None:
    return "hidden" if any(name.startswith(".") for name in path.split("/")) else None


def _natural(name: str) -> list[Any]:
    """Orders part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
