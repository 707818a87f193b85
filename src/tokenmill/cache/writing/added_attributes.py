"""What becomes of attributes when their cache is replaced.

Those that `annotate` added may have cost more than the cache, so no rebuild deletes them. They
pass to a new cache of the same documents, and any other is refused.
"""

from collections.abc import Sequence
from contextlib import suppress

from tokenmill.cache.stored import attribute_index as index
from tokenmill.cache.stored.attribute_index import DamagedAttribute, StoredAttribute
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import Folder


class AttributesAtRisk(TokenmillError):
    """Replacing a cache would lose its added attributes."""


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
