"""Opening a path or a URL as a `Folder`, and a glob as several."""

import fnmatch
import os
import re
from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.local import LocalFolder

_WILDCARD = re.compile(r"[*?\[]")


def open_folder(location: Location, storage_options: StorageOptions = None) -> Folder:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise TokenmillError(f"A cache is named by a path or a URL, not {location!r}.")
    path = os.fspath(location).removeprefix("file://")
    if "://" not in path:
        return LocalFolder(path, storage_options)
    from tokenmill.storage.bucket import Bucket

    return Bucket(path, storage_options)


def matching_folders(location: Location, storage_options: StorageOptions = None) -> list[Folder]:
    """The folders that a glob matches, by name with numbers in order; or the one that a path names.

    A folder whose own name has a wildcard's character, such as `web[v2]`, is taken as it is.
    """
    folder, pattern = open_folder(location, storage_options), os.fspath(location)
    if not _WILDCARD.search(pattern) or re.search(r"(^|::)https?://", pattern):
        return [folder]
    if isinstance(folder, LocalFolder):
        pattern = folder.location
    names = pattern.rstrip("/").split("/")
    first = next(number for number, name in enumerate(names) if _WILDCARD.search(name))
    found = [open_folder("/".join(names[:first]) or "/", storage_options)]
    for name in names[first:]:
        found = [each for parent in found for each in _matching_children(parent, name)]
    if not found:
        raise TokenmillError(f"No folder matches {folder.location}. Check the pattern.")
    return found


def _matching_children(parent: Folder, pattern: str) -> list[Folder]:
    names = _entries(parent)
    if pattern in names:
        names = [pattern]
    else:
        names = [name for name in fnmatch.filter(names, pattern) if not name.startswith(".")]
    children = (parent.child(name) for name in sorted(names, key=_with_numbers))
    return [child for child in children if _entries(child)]


def _entries(folder: Folder) -> list[str]:
    """What a folder holds. A file holds nothing."""
    with suppress(NotADirectoryError):
        return folder.entries()
    return []


def _with_numbers(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `crawl-9` before `crawl-10`, so that a new one comes last."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name
