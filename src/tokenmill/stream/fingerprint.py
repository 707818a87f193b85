"""Recognizing a stream's source and settings, wherever the files have moved.

Reading a large source just to hash it would defeat a stream. So the sizes of all files are
compared, with as much of their content as is cheap to get. The rest is checked as it is read again.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import xxhash

from tokenmill.errors import TokenmillError, differences
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.storage.remote import is_url
from tokenmill.stream import frozen
from tokenmill.stream.frozen import StreamFingerprint

_READERS = 16


def fingerprint_of(
    files: Sequence[SourceFile], settings: dict[str, Any], revision: str | None
) -> StreamFingerprint:
    size = sum(file.size for file in files)
    digests = {"sizes": _hash([file.size for file in files])}
    if not any(file.in_memory for file in files):
        digests["sample"] = _content(files, frozen.SAMPLED_FILES, whole=False)
        if not any(is_url(file.address) for file in files):
            whole = size <= frozen.LOCAL_BYTES and len(files) <= frozen.LOCAL_FILES
            digests["local"] = _content(files, frozen.LOCAL_FILES, whole=whole)
        if all(hub.is_dataset(file.address) for file in files):  # their versions are hashes
            digests["hub"] = _hash([file.version for file in files])
    return StreamFingerprint(
        settings=settings, files=len(files), size=size, digests=digests, revision=revision
    )


def check_same_stream(saved: StreamFingerprint, now: StreamFingerprint) -> None:
    """Refuse to resume with other settings or another source."""
    if changed := differences(saved.settings, now.settings):
        raise TokenmillError(
            f"The state was saved from another stream: {'; '.join(changed)}. "
            "Use the settings that the run began with, or start without this state."
        )
    if any(now.digests.get(name, digest) != digest for name, digest in saved.digests.items()):
        change = "its files have the same total size and other content"
        if (saved.files, saved.size) != (now.files, now.size):
            change = (
                f"it had {saved.files:,} files of {saved.size:,} bytes in all, "
                f"and has {now.files:,} of {now.size:,}"
            )
        remedy = "Use the files that the run began with, or a copy"
        if saved.revision not in (None, now.revision):
            remedy = f"Pass revision={saved.revision!r}, which the run began with"
        raise TokenmillError(
            f"The source has changed since the state was saved: {change}. "
            f"{remedy}, or start without this state."
        )


def _content(files: Sequence[SourceFile], most: int, *, whole: bool) -> str:
    """A hash of at most so many files, evenly spaced: of all their bytes, or of their ends."""
    sample = files[:: -(-len(files) // most)]
    with ThreadPoolExecutor(_READERS) as pool:
        return _hash(list(pool.map(partial(_file_hash, whole=whole), sample)))


def _file_hash(file: SourceFile, *, whole: bool) -> str:
    digest = xxhash.xxh3_64()
    with file.open() as stored:
        if not whole and file.size > 2 * frozen.END_BYTES:
            digest.update(stored.read(frozen.END_BYTES))
            stored.seek(file.size - frozen.END_BYTES)
        while data := stored.read(2**20):
            digest.update(data)
        file.check_unchanged()  # or a state would vouch for text that the run has not read
    return digest.hexdigest()


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value))
