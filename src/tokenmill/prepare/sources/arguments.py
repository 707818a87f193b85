"""Telling whether the caller's `source` is paths and URLs, or documents in memory."""

import difflib
import glob
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.formats.memory import OneShotIterator
from tokenmill.prepare.sources.names import type_of
from tokenmill.storage.remote import is_url

_LONGEST_PATH = 1024
_SHORT_LIST = 1000  # a longer list of strings is not tried against the disk in costlier ways
# A slash beside a name, a wildcard at the end of one, or a suffix. A sentence ends otherwise.
_PATH_SHAPE = re.compile(r"(?!.*[.!?:]$).*([^\s<][/\\](\S|$)|^/\w|\S\*$|[\w*]\.[a-z]\w{0,7}$)")


def locations_or_items(source: Any, source_id: str | None) -> tuple[list[str], Any]:
    """A source as paths and URLs, or else as an iterable of documents."""
    if isinstance(source, str | os.PathLike):
        source = (source,)
    elif isinstance(source, bytes) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise TokenmillError(
            "A source is a path, a glob, a URL, a list of those, or an iterable of documents, "
            f"not a value of type {type(source).__name__}."
        )
    elif _is_open_data_file(source):
        raise TokenmillError(
            "The source is an open data file, whose raw lines would be the documents. "
            "Pass its path."
        )
    elif isinstance(source, Set) and all(isinstance(item, str | os.PathLike) for item in source):
        source = sorted(source, key=os.fspath)  # a set's own order differs from run to run
    elif isinstance(source, Iterator):  # such as `glob.iglob` and `Path.glob` give
        first, all_paths = _leading_paths(source)
        source = tuple(first) if all_paths else OneShotIterator(itertools.chain(first, source))
    elif isinstance(source, Sequence) or getattr(source, "ndim", None) == 1:
        first, all_paths = _leading_paths(iter(source))
        source = tuple(first) if all_paths else source
    if isinstance(source, list | tuple):
        if not source:
            raise TokenmillError("The list of sources is empty.")
        named = all(isinstance(item, str | os.PathLike) for item in source)
        if named and (isinstance(source, tuple) or (source_id is None and _are_locations(source))):
            return [os.fsdecode(item).removeprefix("file://") for item in source], None
    return [], source


def _is_open_data_file(source: Any) -> bool:
    name = getattr(source, "name", "") if isinstance(source, io.IOBase) else ""
    return type_of(str(name)).format not in (None, "text")


def _leading_paths(items: Iterator[Any]) -> tuple[list[Any], bool]:
    """Take items until one is no path. Return those taken, and whether all were paths."""
    taken = []
    for item in items:
        taken.append(item)
        if not _is_path(item):
            return taken, False
    return taken, bool(taken)


def _is_path(item: Any) -> bool:
    """Whether an item is surely a path: it exists, or is one word with a data suffix."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if len(item) > _LONGEST_PATH:
        return False
    named = type_of(item)
    is_data = bool(named.format and not named.code) and len(item.split()) == 1
    return is_data or os.path.lexists(os.path.expanduser(item))


def _are_locations(items: list[Any]) -> bool:
    """Whether a list holds paths: one item names a file, or every item looks like a path."""
    if not all(isinstance(item, str) for item in items):
        return True
    lines = [item for item in items if len(item) <= _LONGEST_PATH and "\n" not in item]
    thorough = len(items) <= _SHORT_LIST
    if any(_names_a_file(line) or (thorough and _matches_a_file(line)) for line in lines):
        return True
    if all(len(item.split()) <= 1 for item in items):
        return True
    return len(lines) == len(items) and all(
        len(line.split()) <= 1 or _PATH_SHAPE.match(line) or (thorough and _is_mistyped(line))
        for line in lines
    )


def _names_a_file(item: str) -> bool:
    named = type_of(item)
    url = is_url(item) and not (" " in item and item.startswith("http"))
    return bool(named.format and not named.code) or url or os.path.lexists(os.path.expanduser(item))


def _matches_a_file(item: str) -> bool:
    """Whether an item is a glob that matches a file. It needs a slash, unlike `*`."""
    pattern = "\0" not in item and re.search(r"\w.*/|/.*\w", item)
    return bool(pattern and any(glob.iglob(os.path.expanduser(item))))


def _is_mistyped(item: str) -> bool:
    return bool(difflib.get_close_matches(item.lower(), map(str.lower, glob.glob("*")), 1, 0.85))


def files_in_memory(items: Any, source_id: str | None) -> list[SourceFile]:
    """An iterable as one file, or a `DatasetDict` as one for each split."""
    if source_id is not None and (not isinstance(source_id, str) or not source_id):
        raise TokenmillError(f"source_id must be a string that is not empty, not {source_id!r}.")
    splits = {"train": items}
    if isinstance(items, Mapping):
        if not items or not all(hasattr(value, "features") for value in items.values()):
            raise TokenmillError("A dict is not a source. Pass a list of dicts, or a DatasetDict.")
        splits = {str(name): value for name, value in items.items()}
    names = {split: f"<{split}>" if len(splits) > 1 else "<iterable>" for split in splits}
    return [
        SourceFile(names[split], names[split], 0, source_id, split=split, items=splits[split])
        for split in sorted(splits)
    ]
