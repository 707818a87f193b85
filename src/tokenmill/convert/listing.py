"""An import's files: those of its format, and their companions, such as an index."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.sources.arguments import locations_or_items
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import find, merge
from tokenmill.prepare.sources.local import UNREADABLE, Matches
from tokenmill.prepare.sources.membership.completeness import check_complete, check_not_empty
from tokenmill.prepare.sources.names import TOOL_FOLDERS, without_codec
from tokenmill.prepare.sources.splits import EVERYTHING, assign_splits
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.remote import display

# What may lie among token files without being worth a warning.
_EXPECTED = re.compile(r"(.*/)?(tokenizer/.*|readme[^/]*|[^/]*\.ds\.metadata)", re.IGNORECASE)


class TokenFiles:
    """The listed files. A format takes its main files, and then asks for their companions."""

    def __init__(
        self, source: Any, split: str | None, storage_options: StorageOptions, *, implied: str = ""
    ) -> None:
        """A source that names nothing is tried again with the suffix `implied`."""
        several = isinstance(source, Iterable) and not isinstance(source, str)
        items = tuple(source) if several else (source,)
        if not items or not all(isinstance(item, str | os.PathLike) for item in items):
            raise TokenmillError("An import reads a path, a glob or a URL, or a list of those.")
        self._sources, _ = locations_or_items(items, None)
        self._split = split
        self._storage_options = storage_options
        self._found = [self._find(location, implied) for location in self._sources]
        files, passed_over, _ = merge(self._found, storage_options, for_import=True)
        self._files = {file.name: file for file in files}
        self._folded = {name.lower(): file for name, file in self._files.items()}
        self._unread = {name: why for name, why in passed_over.items() if why != "hidden"}
        self._unread |= dict.fromkeys(self._files, "not one of this format's files")

    def take(self, *endings: str) -> list[SourceFile]:
        """The files with such names, each with its split. Files named outright may have any."""
        for name, reason in self._unread.items():
            if reason in UNREADABLE and name.lower().endswith(endings):
                raise TokenmillError(f"Cannot import {name}: it is {reason}. Repair or remove it.")
        files = [
            f for name, f in self._files.items() if without_codec(name).lower().endswith(endings)
        ]
        if not files and all(each.named for each in self._found):
            files = list(self._files.values())
        if not files:
            others = f", only such files as {min(self._files)}" if self._files else ""
            raise TokenmillError(
                f"There is no {' or '.join(endings)} file in "
                f"{', '.join(map(display, self._sources[:5]))}{others}. Check {option('format')} "
                "and the path, or name the files themselves."
            )
        for file in files:
            del self._unread[file.name]
        files = assign_splits(files, self._split, (), None)
        check_complete(files, {}, self._found)
        # An index beside a file says whether it should be empty, as that of an idle rank is.
        if not any(name.lower().endswith((".idx", ".index")) for name in self._files):
            check_not_empty(files, None)
        return files

    def beside(self, file: SourceFile, name: str) -> SourceFile | None:
        """The file of this name in the same folder as another, listed or not."""
        full = posixpath.join(posixpath.dirname(file.name), name)
        other = self._files.get(full) or self._folded.get(full.lower())
        if other is None:
            location = posixpath.join(posixpath.dirname(file.address), name)
            with suppress(TokenmillError):
                found = find(location, self._storage_options, _hidden)
                other = replace(found.files[0], name=full) if found.named else None
        if other is None:
            return None
        self._unread.pop(other.name, None)
        return replace(other, split=file.split)

    def passed_over(self) -> dict[str, str]:
        """The files that no format took. With one split chosen, the others' are expected."""
        if self._split not in (None, EVERYTHING):
            return {}
        return {name: why for name, why in self._unread.items() if not _EXPECTED.fullmatch(name)}

    def _find(self, location: str, implied: str) -> Matches:
        try:
            return find(location, self._storage_options, _hidden)
        except TokenmillError:
            with suppress(TokenmillError):
                return find(location + implied, self._storage_options, _hidden)
            raise


def base_name(file: SourceFile) -> str:
    return posixpath.basename(file.name)


def _hidden(path: str) -> str | None:
    *folders, _ = steps = path.lower().split("/")
    hidden = any(step.startswith(".") for step in steps) or not TOOL_FOLDERS.isdisjoint(folders)
    return "hidden" if hidden else None
