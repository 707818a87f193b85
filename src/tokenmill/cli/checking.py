"""The commands that look at stored caches: `info` and `verify`."""

import json
from typing import Annotated

from tokenmill.cli.flags import (
    AttributesDir,
    CachePaths,
    IndexDir,
    Json,
    StorageOptions,
    Where,
    flag,
    switch,
)


def info(
    caches: CachePaths,
    attribute: Annotated[
        list[str] | None,
        flag("Summarize this attribute, or those that match. May be repeated.", "NAME"),
    ] = None,
    full: Annotated[
        bool, switch("--full", "Shorten nothing, and summarize every attribute.")
    ] = False,
    as_json: Json = False,
    attributes_dir: AttributesDir = None,
    where: Where = None,
    storage_options: StorageOptions = None,
) -> None:
    """Describe a cache, or each member of a union.

    This lists its splits, what was dropped and why, its tokenizer, and the steps that made it and
    its attributes. If those are few, it also summarizes their values.

    \b
    Examples:
      tokenmill info caches/web
      tokenmill info caches/web --attribute score --attribute 'gopher*'
    """
    from tokenmill.report.stored_caches import StoredCaches

    stored = StoredCaches(caches, attributes_dir, storage_options)
    if as_json:
        print(json.dumps(stored.as_json(where, attribute or ()), indent=2))
    else:
        for line in stored.describe(where, attribute or (), full=full):
            print(line)


def verify(
    caches: CachePaths,
    attributes_dir: AttributesDir = None,
    index_dir: IndexDir = None,
    storage_options: StorageOptions = None,
) -> None:
    """Check every file of a cache and its indexes.

    If any are damaged, this names them and exits with status 1.

    \b
    Example:
      tokenmill verify caches/web
    """
    from tokenmill.report.stored_caches import StoredCaches

    for line in StoredCaches(caches, attributes_dir, storage_options).verify(index_dir):
        print(line)
