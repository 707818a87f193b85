"""`lineage.json`: the steps that made a cache and the attributes that it was made with.

It is for people, and decides no token. The manifest does not list it, so that a cache has the same
checksum whichever release made it. It names the manifest instead, and counts only beside that one.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from tokenmill.cache.stored.format import LINEAGE
from tokenmill.cache.stored.manifest import DamagedCache, Manifest, checksum, to_json
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """One command that made a cache or some attributes. It holds no path and no credential.

    The fields are frozen, since a checksum covers them. A new fact is a new setting or input.
    """

    name: str  # such as "build", "dedup" or "near_duplicates"
    settings: dict[str, Any] = {}
    inputs: dict[str, str] = {}  # the fingerprint of each thing that it read
    version: str = ""  # tokenmill's; empty for a release that kept no record
    # Of a step that made a cache:
    outputs: dict[str, str] = {}  # each split's fingerprint
    documents: int | None = None
    tokens: int | None = None
    dropped: dict[str, int] = {}  # by this step alone, by reason
    edits: dict[str, dict[str, int]] = {}  # what each cleaning step counted
    # Of a step that made attributes:
    attributes: list[str] = []
    describes_text: bool = False  # so its values do not hold for edited text


class Lineage(msgspec.Struct, frozen=True):
    steps: list[Step] = []  # that made the tokens, oldest first
    attributes: list[Step] = []


class _Stored(msgspec.Struct, frozen=True):
    manifest: str  # its checksum
    lineage: Lineage
    checksum: str


def write_lineage(folder: Folder, manifest: Manifest, lineage: Lineage) -> None:
    stored = _Stored(manifest.checksum, lineage, checksum(to_json([manifest.checksum, lineage])))
    folder.write(LINEAGE, msgspec.json.format(to_json(stored)) + b"\n")


def read_lineage(folder: Folder, manifest: Manifest) -> Lineage | None:
    """A cache's record, or None if an earlier release made the cache."""
    data = None
    with suppress(TokenmillError):  # a store that forbids listing calls an absent file forbidden
        data = folder.read(LINEAGE)
    if data is None:
        return None
    try:
        stored = msgspec.json.decode(data, type=_Stored)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedCache(folder, LINEAGE, "cannot be parsed") from None
    if stored.checksum != checksum(to_json([stored.manifest, stored.lineage])):
        raise DamagedCache(folder, LINEAGE, "does not match its checksum")
    return stored.lineage if stored.manifest == manifest.checksum else None


def step_of(settings: Mapping[str, Any]) -> Step:
    """What a manifest's settings tell of the step that made its cache."""
    name = settings.get("command", "import" if "imported_from" in settings else "build")
    inputs = dict(settings.get("input_fingerprints", {}))
    if "input_view" in settings:
        inputs["view"] = settings["input_view"]
    own = {key: value for key, value in settings.items() if not _is_bookkeeping(key)}
    return Step(name=name, settings=own, inputs=inputs)


def _is_bookkeeping(setting: str) -> bool:
    internal = ("command", "other_input_settings", "view_of_other_splits", "keeps_clusters")
    return setting in internal or setting.startswith("input_")


def public_name(location: str) -> str:
    """A path or a URL as its last part, which tells nothing of a machine or an account.

    Any other string stays as it is, such as a name on the Hub.
    """
    from tokenmill.storage.remote import display, is_url

    if location.startswith("hf://"):
        return display(location)
    if is_url(location) or location.startswith(("/", "~", "file://")) or os.path.exists(location):
        return display(location).rstrip("/").rpartition("/")[2]
    return display(location)
