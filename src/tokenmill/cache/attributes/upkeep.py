"""Finding the damaged files of attributes, and deleting those of an earlier build."""

from tokenmill.cache.attributes import index
from tokenmill.cache.attributes.index import DamagedAttribute, StoredAttribute
from tokenmill.cache.manifest import Manifest
from tokenmill.errors import warn
from tokenmill.storage.folder import Folder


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
    if not added:
        own = index.read_own(cache, manifest)
        attributes = [each for each in attributes if each.stored in own]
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


def delete_stale(cache: Folder, manifest: Manifest, own: list[StoredAttribute]) -> None:
    """Before a manifest is written, delete the attributes that belong to any other."""
    folder = cache.child(index.FOLDER)
    if not (names := {name for name in folder.sizes() if index.OURS.fullmatch(name)}):
        return
    additions = list(index.read_additions(folder, manifest))
    current = index.located(folder, [*own, *(each for added in additions for each in added)])
    names -= {name for _, stored in current.values() for name, _ in stored.paths()}
    names -= {index.addition_name(manifest, number) for number in range(len(additions))}
    folder.delete(names)
    cache.delete([] if own else [index.INDEX])
    if any(name.endswith(".json") for name in names):
        warn(
            f"The attributes that `tokenmill annotate` had added to {cache.location} were those "
            "of the earlier cache, and are deleted. Annotate it again."
        )
