"""The commands that look at stored caches: `info` and `verify`."""

import json

from tokenmill.cli.flags import AttributesDir, CachePaths, IndexDir, Json, StorageOptions, Where


def info(
    caches: CachePaths,
    as_json: Json = False,
    attributes_dir: AttributesDir = None,
    where: Where = None,
    storage_options: StorageOptions = None,
) -> None:
    """Describe a cache, or each member of a union.

    This lists its splits, what was dropped and why, its tokenizer, settings and attributes.

    \b
    Example:
      tokenmill info caches/web
    """
    from tokenmill.report.stored_caches import StoredCaches

    stored = StoredCaches(caches, attributes_dir, storage_options)
    if as_json:
        print(json.dumps(stored.as_json(where), indent=2))
    else:
        for line in stored.describe(where):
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
