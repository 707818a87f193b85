"""The commands that look at a cache: `info` and `verify`."""

import json
import sys

from tokenmill.cli.flags import AttributesDir, CachePath, Json, StorageOptions, Where
from tokenmill.errors import TokenmillError, counted, printable


def info(
    cache: CachePath,
    as_json: Json = False,
    where: Where = None,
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
    if where is not None:
        from tokenmill.cache.reader import open_reader

        view = open_reader(cache, None, storage_options, where=where)
        counts = f"{counted(view.num_documents, 'document')}, {counted(view.num_tokens, 'token')}"
        share = f"{view.num_tokens / view.whole.num_tokens:.1%} of the {view.split} split"
        print(
            printable(f"  where {where}: {counts}, {share}"), file=sys.stderr if as_json else None
        )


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
