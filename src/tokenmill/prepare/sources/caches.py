"""Telling whether the caller's `source` is caches, and not files of text."""

import fnmatch
import glob
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokenmill.cache.cache import Cache
from tokenmill.cache.stored.format import MANIFEST
from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.arguments import locations_or_items
from tokenmill.prepare.sources.names import is_cache, type_of, why_not_data
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.locations import open_folder
from tokenmill.storage.remote import is_url, is_web

_MOST_TRIED = 64  # of a list or a glob; opening them checks the rest
_MANIFEST_START = b'{\n  "format": "tokenmill"'


def names_caches(source: Any, options: ReadOptions) -> bool:
    """Whether a source is a cache, a view or a union, or the paths of such and of nothing else.

    A cache among files is no source: it may be the output, which lies beside them.
    """
    items = source[:_MOST_TRIED] if isinstance(source, list | tuple) else (source,)
    if any(isinstance(item, Cache) for item in items):
        return True
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    paths, _ = locations_or_items(items, options.source_id)  # none, if they are documents
    storage_options = options.storage_options
    matches = (match for path in paths for match in _matches(path, storage_options))
    found = False
    try:
        for match in islice(matches, _MOST_TRIED):
            if not (found := _is_cache(match, storage_options)):
                break
    except (TokenmillError, OSError, ValueError):  # listing it as files says what is wrong
        return False
    return found


def _matches(path: str, storage_options: StorageOptions) -> Iterator[str]:
    """What a glob matches, as it is asked for. A pattern that can only mean files stays whole."""
    steps = path.rstrip("/").split("/")
    first = next((number for number, step in enumerate(steps) if glob.has_magic(step)), None)
    if first is None or is_web(path) or _is_data(path) or os.path.isdir(path):
        yield path
        return
    parent, rest = "".join(f"{step}/" for step in steps[:first]), steps[first + 1 :]
    names = fnmatch.filter(open_folder(parent or ".", storage_options).entries(), steps[first])
    for name in sorted(name for name in names if not why_not_data(name)):
        match = "/".join([parent + name, *rest])
        if any(map(glob.has_magic, rest)) and not glob.has_magic(name):
            yield from _matches(match, storage_options)
        else:
            yield match


def _is_data(path: str) -> bool:
    """Whether a path is on the Hub or has a data file's suffix, so that no request is needed."""
    named = type_of(path.partition("?")[0] if is_web(path) else path)
    return hub.is_dataset(path) or bool(named.format or named.compression)


def _is_cache(path: str, storage_options: StorageOptions) -> bool:
    if not os.path.isdir(os.path.expanduser(path)) and (_is_data(path) or not is_url(path)):
        return False
    folder = open_folder(path, storage_options)
    if is_web(path):  # it cannot be listed
        return folder.read_range(MANIFEST, 0, 64).startswith(_MANIFEST_START)
    return is_cache(folder.entries())
