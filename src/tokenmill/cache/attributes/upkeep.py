"""Looking after stored attributes: finding damaged files, and replacing their cache.

Those that `annotate` added may have cost more than the cache, so no rebuild deletes them. They
pass to a new cache of the same documents, and any other is refused.
"""

from collections.abc import Sequence
from contextlib import suppress

from tokenmill.cache.attributes import index
from tokenmill.cache.attributes.index import DamagedAttribute, StoredAttribute
from tokenmill.cache.manifest import Manifest
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import Folder


class AttributesAtRisk(TokenmillError):
    """Replacing a cache would lose its added attributes."""


def damaged_attributes(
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


def refuse_if_added(cache: Folder, differences: Sequence[str]) -> None:
    """Refuse to replace a cache with one that differs, if attributes were added to it."""
    folder = cache.child(index.FOLDER)
    if not differences or not (lists := index.addition_names(folder)):
        return
    names: set[str] = set()
    for name in lists:
        with suppress(DamagedAttribute):
            names |= {each.name for each in index.read_addition(folder, name) or []}
    shown = ", ".join(map(repr, sorted(names)[:8])) + (", ..." if len(names) > 8 else "")
    raise AttributesAtRisk(
        f"Replacing {cache.location} would lose the attributes that `tokenmill annotate` added "
        f"({shown}): {'; '.join(differences)}. Choose another {option('out')}. To give them up, "
        f"delete {folder.locate(index.ADDED)} and run this again."
    )


def carry_over(
    cache: Folder, old: Manifest | None, new: Manifest, own: list[StoredAttribute]
) -> None:
    """List the old cache's added attributes under the new manifest, or refuse."""
    folder = cache.child(index.FOLDER)
    if all(new.checksum in name for name in index.addition_names(folder)):
        return
    if old is None or _fingerprints(old) != _fingerprints(new):
        refuse_if_added(cache, ["the new cache holds other documents"])
        return
    additions = list(index.read_additions(folder, old))
    added = index.located(folder, [each for addition in additions for each in addition])
    clashes = sorted({name for _, name in added.keys() & index.located(folder, own).keys()})
    refuse_if_added(cache, [f"the new cache has its own {name!r}" for name in clashes])
    for number, attributes in enumerate(additions):
        folder.write(index.addition_name(new, number), index.encode_addition(attributes))


def delete_stale(cache: Folder, manifest: Manifest, own: list[StoredAttribute]) -> None:
    """Before a manifest is written, delete the attributes' files that it does not use."""
    folder = cache.child(index.FOLDER)
    if not (names := {name for name in folder.sizes() if index.OURS.fullmatch(name)}):
        return
    additions = list(index.read_additions(folder, manifest))
    current = index.located(folder, [*own, *(each for added in additions for each in added)])
    names -= {name for _, stored in current.values() for name, _ in stored.paths()}
    names -= {index.addition_name(manifest, number) for number in range(len(additions))}
    folder.delete(sorted(names))
    cache.delete([] if own else [index.INDEX])


def _fingerprints(manifest: Manifest) -> dict[str, str]:
    return {name: split.fingerprint for name, split in manifest.splits.items()}
