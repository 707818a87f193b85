"""The commands that look at a cache: `info` and `verify`."""

import json
from pathlib import Path
from typing import Any

from tokenmill.cli.flags import AttributesDir, CachePath, IndexDir, Json, StorageOptions, Where
from tokenmill.errors import TokenmillError, counted, printable


def info(
    cache: CachePath,
    as_json: Json = False,
    attributes_dir: AttributesDir = None,
    where: Where = None,
    storage_options: StorageOptions = None,
) -> None:
    """Describe a cache.

    This lists its splits, what was dropped and why, its tokenizer, settings and attributes.

    \b
    Example:
      tokenmill info caches/web
    """
    import msgspec

    from tokenmill.cache.cache import open_dataset
    from tokenmill.cache.commits import readable_commits
    from tokenmill.cache.dataset import Dataset
    from tokenmill.cache.manifest import read_manifest
    from tokenmill.cache.parts.part import Part
    from tokenmill.cache.summary import summarize, unread_fields
    from tokenmill.storage.locations import open_folder

    folder = open_folder(cache, storage_options)
    manifest = read_manifest(folder)
    first = Dataset.of(Part(folder, manifest, next(iter(manifest.splits))))
    first = open_dataset(first, None, storage_options, attributes_dir)
    readers, more = [first, *first.other_splits()], dict[str, Any]()
    if where is not None:
        readers = [view := open_dataset(cache, None, storage_options, attributes_dir, where)]
        more["view"] = {"documents": view.num_documents, "tokens": view.num_tokens}
    annotated = [each for each in readers if each.attributes.stored_names and each.num_documents]
    if annotated:
        from tokenmill.report.attributes import summarize_attributes, summary_lines
    commits = readable_commits(folder, manifest)
    if as_json:
        more |= {"unread_fields": unread} if (unread := unread_fields(commits)) else {}
        found = {each.split: summarize_attributes(each) for each in annotated}
        more |= {"attributes": json.loads(msgspec.json.encode(found))} if found else {}
        print(json.dumps(json.loads(manifest.encode()) | more, indent=2))
        return
    print(summarize(folder.location, manifest, details=True, commits=commits))
    if where is not None:
        counts = f"{counted(view.num_documents, 'document')}, {counted(view.num_tokens, 'token')}"
        share = f"{view.num_tokens / view.parts.num_tokens:.1%} of the {view.split} split's tokens"
        print(printable(f"  where {where}: {counts}, {share}"))
    for each in annotated:
        whose = each.split if where is None else "those"
        print(f"  attributes of {whose}:", *summary_lines(each), sep="\n    ")


def verify(
    cache: CachePath,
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
    from tokenmill.cache.cache import open_dataset
    from tokenmill.cache.dataset import Dataset
    from tokenmill.cache.index import damaged_indexes, index_folder
    from tokenmill.cache.manifest import read_manifest
    from tokenmill.cache.parts.part import Part
    from tokenmill.cache.verify import find_damage
    from tokenmill.storage.locations import open_folder

    folder = open_folder(cache, storage_options)
    manifest, elsewhere = read_manifest(folder), None
    if attributes_dir is not None:
        reader = Dataset.of(Part(folder, manifest, next(iter(manifest.splits))))
        elsewhere = open_dataset(reader, None, storage_options, attributes_dir).attributes_folder
    if damage := find_damage(folder, manifest, thorough=True, added=True, elsewhere=elsewhere):
        lines = "".join(f"\n  {name} {problem}" for name, problem in damage.items())
        raise TokenmillError(
            f"The cache at {folder.location} is damaged:{lines}\nCopy these files again, or "
            "repeat the build with --overwrite, which redoes only the damaged shards."
            + " For an attribute that was added, repeat `tokenmill annotate --overwrite`."
            * any(name.endswith(".parquet") or "added/" in name for name in damage)
        )
    indexes = Path(index_dir).expanduser().absolute() if index_dir else None
    fingerprints = {
        Dataset.of(Part(folder, manifest, split)).fingerprint for split in manifest.splits
    }
    if lines := "".join(
        f"\n  {path} {problem}"
        for each in sorted(fingerprints)
        for path, problem in damaged_indexes(index_folder(indexes, each)).items()
    ):
        raise TokenmillError(
            f"The cache at {folder.location} is sound, but its indexes are damaged:{lines}\nNo "
            "batch is affected, since a loader rebuilds what it finds damaged. Those files' "
            "folders are safe to delete."
        )
    print(printable(f"{folder.location} is sound: every file matches its checksum."))
