"""The commands that look at a cache: `info` and `verify`."""

import json

from tokenmill.cli.flags import AttributesDir, CachePath, Json, StorageOptions
from tokenmill.errors import TokenmillError, printable


def info(
    cache: CachePath,
    as_json: Json = False,
    storage_options: StorageOptions = None,
) -> None:
    """Describe a cache.

    This lists its splits, what was dropped and why, its tokenizer and its settings.

    \b
    Example:
      tokenmill info caches/web
    """
    from tokenmill.cache.commits import recorded_engines
    from tokenmill.cache.manifest import read_manifest
    from tokenmill.cache.summary import summarize
    from tokenmill.storage.locations import open_folder

    folder = open_folder(cache, storage_options)
    manifest = read_manifest(folder)
    if as_json:
        print(json.dumps(json.loads(manifest.encode()), indent=2))
    else:
        engines = recorded_engines(folder, manifest)
        print(summarize(folder.location, manifest, details=True, engines=engines))


def verify(
    cache: CachePath, attributes_dir: AttributesDir = None, storage_options: StorageOptions = None
) -> None:
    """Check every file of a cache against its checksum.

    If any are damaged, this names them and exits with status 1.

    \b
    Example:
      tokenmill verify caches/web
    """
    from tokenmill.cache.manifest import read_manifest
    from tokenmill.cache.reader import CacheReader, open_reader
    from tokenmill.cache.verify import find_damage
    from tokenmill.storage.locations import open_folder

    folder = open_folder(cache, storage_options)
    manifest, elsewhere = read_manifest(folder), None
    if attributes_dir is not None:
        reader = CacheReader(folder, manifest, next(iter(manifest.splits)))
        elsewhere = open_reader(reader, None, storage_options, attributes_dir).attributes_folder
    if damage := find_damage(folder, manifest, thorough=True, added=True, elsewhere=elsewhere):
        lines = "".join(f"\n  {name} {problem}" for name, problem in damage.items())
        raise TokenmillError(
            f"The cache at {folder.location} is damaged:{lines}\nCopy these files again, or "
            "repeat the build with --overwrite, which redoes only the damaged shards."
            + " For an attribute that was added, repeat `tokenmill annotate --overwrite`."
            * any(name.endswith(".parquet") for name in damage)
        )
    print(printable(f"{folder.location} is sound: every file matches its checksum."))
