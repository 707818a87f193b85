"""Telling whether the caller's `source` is caches, and not files of text."""

import os
from contextlib import suppress
from typing import Any

from tokenmill.cache.cache import Cache
from tokenmill.cache.stored.format import MANIFEST, RECEIPTS
from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.names import type_of
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import matching_folders
from tokenmill.storage.remote import is_url

_MOST_TRIED = 16  # of a list, which may hold a million files or documents
_LONGEST_PATH = 1024


def names_caches(source: Any, storage_options: StorageOptions) -> bool:
    """Whether a source is a cache, a view or a union, or the paths of such.

    One cache in a list is enough, so that opening the list refuses whatever else it holds.
    """
    items = source if isinstance(source, list | tuple) else [source]
    if any(isinstance(item, Cache) for item in items):
        return True
    paths = [item for item in items[:_MOST_TRIED] if isinstance(item, str | os.PathLike)]
    return any(_is_cache(path, storage_options) for path in paths)


def _is_cache(location: Location, storage_options: StorageOptions) -> bool:
    path = os.fsdecode(location).removeprefix("file://")
    if not path or len(path) > _LONGEST_PATH or "\0" in path or "\n" in path:
        return False
    named = type_of(path)
    if (named.format or named.compression) and not os.path.isdir(path):
        return False
    if is_url(path) and (hub.is_dataset(path) or " " in path):
        return False
    with suppress(TokenmillError, OSError):  # listing it as files says what is wrong
        for folder in matching_folders(path, storage_options)[:_MOST_TRIED]:
            if folder.sizes_of([RECEIPTS, MANIFEST]).keys() >= {RECEIPTS, MANIFEST}:
                return True
    return False
