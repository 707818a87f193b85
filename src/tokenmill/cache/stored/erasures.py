"""What `erase` has changed in a cache. One file holds it all, and the manifest names that file.

The tables that the cache was built with stay as they are, so a new manifest is the whole switch.
"""

from typing import NamedTuple

import msgspec

from tokenmill.cache.stored.format import ERASED, ERASED_VERSION
from tokenmill.cache.stored.manifest import (
    Erased,
    Erasure,
    Manifest,
    checksum,
    read_listed,
    to_json,
)
from tokenmill.storage.folder import Folder


class Identity(NamedTuple):
    """What a view held, however it was spelled. No erasure changes this."""

    fingerprint: str
    documents: int


class ErasedInSplit(msgspec.Struct):
    documents: list[int] = []  # ascending
    shards: dict[int, tuple[int, ...]] = {}  # the checksums of each shard that was rewritten
    # The erased documents that views held, once for each copy, by `view_label`.
    views: dict[str, list[int]] = {}
    identities: dict[str, Identity] = {}  # of views from before any erasure, likewise
    curves: dict[str, str] = {}  # of upsampled views, as JSON, likewise. They were fitted to sums


def read_erased(folder: Folder, manifest: Manifest) -> dict[str, ErasedInSplit]:
    """What is erased, by split."""
    if manifest.erased is None:
        return {}
    data = read_listed(folder, manifest, manifest.erased.file)
    return msgspec.json.decode(data, type=dict[str, ErasedInSplit])


def with_erased(
    manifest: Manifest, splits: dict[str, ErasedInSplit], erasures: list[Erasure]
) -> tuple[Manifest, bytes]:
    """The manifest that records all this as erased, and the file that it names."""
    data = to_json(splits)
    name, earlier = ERASED.format(checksum(data)), manifest.erased and manifest.erased.file
    files = {file: value for file, value in manifest.files.items() if file != earlier}
    changed = msgspec.structs.replace(
        manifest,
        version=max(manifest.version, ERASED_VERSION),
        files=files | {name: checksum(data)},
        erased=Erased(erasures=erasures, file=name),
    )
    return changed.sealed(), data


def view_label(fingerprint: str, index_name: str, first: int) -> str:
    """Names a view of the parts with a fingerprint, for the part that starts at `first` there."""
    return checksum(to_json([fingerprint, index_name, first]))
