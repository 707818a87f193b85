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

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.storage.remote import is_url

_END_BYTES = 2**16  # a gzip file ends in a checksum of all that it holds
_SAMPLED_FILES = 32
_LOCAL_FILES = 2**13
_LOCAL_BYTES = 2**30
_READERS = 16


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    settings: dict[str, Any]
    files: int
    size: int
    digests: dict[str, str]  # of whatever the files' location allows
    revision: str | None

    @classmethod
    def of(
        cls, files: Sequence[SourceFile], settings: dict[str, Any], revision: str | None
    ) -> "Identity":
        size = sum(file.size for file in files)
        digests = {"sizes": _hash([file.size for file in files])}
        if not any(file.in_memory for file in files):
            digests["sample"] = _content(_some(files, _SAMPLED_FILES), whole=False)
            if not any(is_url(file.address) for file in files):
                whole = size <= _LOCAL_BYTES and len(files) <= _LOCAL_FILES
                digests["local"] = _content(_some(files, _LOCAL_FILES), whole=whole)
            if all(hub.is_dataset(file.address) for file in files):  # stamped by content
                digests["hub"] = _hash([file.stamp for file in files])
        return cls(
            settings=settings, files=len(files), size=size, digests=digests, revision=revision
        )

    def check(self, now: "Identity") -> None:
        """Raise unless a state that was saved with this identity can go on with that one."""
        differences = [
            f"{name} was {self.settings.get(name)!r} and is now {now.settings.get(name)!r}"
            for name in sorted({*self.settings, *now.settings})
            if self.settings.get(name) != now.settings.get(name)
        ]
        if differences:
            raise TokenmillError(
                f"The state was saved from another stream: {'; '.join(differences)}. "
                "Use the settings that the run began with, or start without this state."
            )
        if any(now.digests.get(name, digest) != digest for name, digest in self.digests.items()):
            change = "its files have the same total size and other content"
            if (self.files, self.size) != (now.files, now.size):
                change = (
                    f"it had {self.files:,} files of {self.size:,} bytes in all, "
                    f"and has {now.files:,} of {now.size:,}"
                )
            remedy = "Use the files that the run began with, or a copy"
            if self.revision not in (None, now.revision):
                remedy = f"Pass revision={self.revision!r}, which the run began with"
            raise TokenmillError(
                f"The source has changed since the state was saved: {change}. "
                f"{remedy}, or start without this state."
            )


def _some(files: Sequence[SourceFile], most: int) -> Sequence[SourceFile]:
    return files[:: -(-len(files) // most)]


def _content(files: Sequence[SourceFile], *, whole: bool) -> str:
    with ThreadPoolExecutor(_READERS) as pool:
        return _hash(list(pool.map(partial(_file_hash, whole=whole), files)))


def _file_hash(file: SourceFile, *, whole: bool) -> str:
    digest = xxhash.xxh3_64()
    with file.open() as stored:
        if not whole and file.size > 2 * _END_BYTES:
            digest.update(stored.read(_END_BYTES))
            stored.seek(file.size - _END_BYTES)
        while data := stored.read(2**20):
            digest.update(data)
        file.check_unchanged()  # or a state would vouch for text that the run has not read
    return digest.hexdigest()


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value))
