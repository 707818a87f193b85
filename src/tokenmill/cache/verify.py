"""Finding the damaged files of a cache."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import xxhash

from tokenmill.cache.attributes.index import INDEX
from tokenmill.cache.attributes.upkeep import damaged_attributes
from tokenmill.cache.manifest import Manifest, checksum
from tokenmill.cache.shards import ShardFile, ShardTable, table_name
from tokenmill.storage.folder import Folder

_READERS = 8
_READ_BYTES = 4 * 2**20


def find_damage(
    folder: Folder,
    manifest: Manifest,
    *,
    thorough: bool,
    added: bool = False,
    elsewhere: Folder | None = None,
) -> dict[str, str]:
    """Each damaged file with its problem. Shards are read only if `thorough`; else sizes do.

    With `added`, this covers what `annotate` wrote, in the cache and in the folder `elsewhere`.
    """
    damage = {}
    for name, expected in manifest.files.items():
        if (data := folder.read(name)) is None:
            damage[name] = "is missing"
        elif checksum(data) != expected:
            damage[name] = "does not match its checksum"
    if INDEX not in damage:
        damage |= damaged_attributes(folder, manifest, elsewhere, thorough=thorough, added=added)
    splits = [split for split in manifest.splits if table_name(split) not in damage]
    return damage | damaged_shards(folder, shard_files(folder, manifest, splits), thorough=thorough)


def shard_files(folder: Folder, manifest: Manifest, splits: Iterable[str]) -> Iterator[ShardFile]:
    for split in splits:
        yield from ShardTable.read(folder, manifest, split).files(in_place=manifest.in_place)


def damaged_shards(folder: Folder, files: Iterable[ShardFile], *, thorough: bool) -> dict[str, str]:
    files = list(files)
    sizes = folder.sizes_of([file.name for file in files])
    damage, whole = {}, []
    for file in files:
        if file.name not in sizes:
            damage[file.name] = "is missing"
        elif sizes[file.name] != file.size:
            damage[file.name] = f"has {sizes[file.name]:,} bytes and should have {file.size:,}"
        elif thorough:
            whole.append(file)
    with ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(lambda file: _read_checksum(folder, file), whole)
        for file, value in zip(whole, found, strict=True):
            if value != file.checksum:
                damage[file.name] = "does not match its checksum"
    return damage


def _read_checksum(folder: Folder, file: ShardFile) -> int:
    digest = xxhash.xxh3_64()
    for start in range(0, file.size, _READ_BYTES):
        digest.update(folder.read_range(file.name, start, min(start + _READ_BYTES, file.size)))
    return digest.intdigest()
