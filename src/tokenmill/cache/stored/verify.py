"""Finding the damaged files of a cache."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import xxhash

from tokenmill.cache.stored import attribute_index as index
from tokenmill.cache.stored.attribute_index import INDEX, DamagedAttribute, StoredAttribute
from tokenmill.cache.stored.lineage import read_lineage
from tokenmill.cache.stored.manifest import DamagedCache, Manifest, checksum
from tokenmill.cache.stored.shards import ShardFile, ShardTable, table_name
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
    try:
        if thorough:
            read_lineage(folder, manifest)
    except DamagedCache as error:
        damage[error.name] = error.problem
    if INDEX not in damage:
        damage |= _damaged_attributes(folder, manifest, elsewhere, thorough=thorough, added=added)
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


def _damaged_attributes(
    cache: Folder, manifest: Manifest, elsewhere: Folder | None, *, thorough: bool, added: bool
) -> dict[str, str]:
    """Each damaged file with its problem. Those that `annotate` wrote count only if `added`."""
    found: dict[str, str] = {}
    if not added and index.INDEX not in manifest.files:
        return found
    try:
        attributes = list(index.read_index(cache, manifest, elsewhere).values())
    except DamagedAttribute as damage:
        attributes, found = [], {damage.location: damage.problem} if added else {}
    own = index.read_own(cache, manifest)
    if not added:
        attributes = [each for each in attributes if each.stored in own]
    elif not found:
        for folder in filter(None, (cache.child(index.FOLDER), elsewhere)):
            found |= _lost_lists(folder, manifest, own)
    for folder in dict.fromkeys(folder for folder, _ in attributes):
        files = dict(path for at in attributes if at.folder is folder for path in at.stored.paths())
        sizes = {} if thorough else folder.sizes_of(files)
        for name, file in files.items():
            try:
                if sizes.get(name) != file.size:
                    index.read_file(folder, name, file)
            except DamagedAttribute as damage:
                found[damage.location] = damage.problem
    return {name.removeprefix(cache.locate("")): problem for name, problem in found.items()}


def _lost_lists(
    folder: Folder, manifest: Manifest, listed: list[StoredAttribute]
) -> dict[str, str]:
    """The traces of a lost list: a gap in the numbers, or a whole attribute that none names."""
    if not folder.entries():  # or it cannot be listed, as on a web server
        return {}
    names = index.addition_names(folder)
    own = [name for name in names if manifest.checksum in name]
    expected = (index.addition_name(manifest, number) for number in range(len(own)))
    found = {folder.locate(name): "is missing" for name in expected if name not in own}
    for name in names:
        with suppress(DamagedAttribute):  # another cache's list, or else reported already
            listed = listed + (index.read_addition(folder, name) or [])
    known = {index.column_folder(each.split, each.name).lower() for each in listed}
    stored = sorted(name for name in folder.sizes() if index.OURS.fullmatch(name))
    last_files = {name.rpartition("/")[0]: name for name in stored if name.endswith(".parquet")}
    for column, name in last_files.items():
        if f"{column}/".lower() not in known and _ends_a_split(folder, name, manifest):
            found[folder.locate(name)] = (
                f"holds an attribute whose list is missing from {index.ADDED}/ (if the attribute "
                "is not wanted, delete its folder)"
            )
    return found


def _ends_a_split(folder: Folder, name: str, manifest: Manifest) -> bool:
    """Whether a file reaches its split's last document, unlike those of a stopped `annotate`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    split, _, file = name.split("/")
    try:
        rows: int = pq.read_metadata(pa.BufferReader(folder.read(name) or b"")).num_rows
    except (pa.ArrowException, OSError):
        return False
    first = int(file.partition("-")[0])
    return split in manifest.splits and first + rows == manifest.splits[split].documents
