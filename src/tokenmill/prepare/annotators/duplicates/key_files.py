"""A split's MinHash keys, kept beside its attributes so that later caches can be compared with it.

    attributes/band-keys/SPLIT/NAME/keys.json        what the keys are of, and their files in order
    attributes/band-keys/SPLIT/NAME/CHECKSUM.keys    a row of little-endian uint64 for each document

NAME is that of the attribute `duplicate`. The keys only save time, so they are safe to delete.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored import attribute_index as index
from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.annotator import StagedFile
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.randomness import Hashes
from tokenmill.storage.folder import Folder

KEYS_COLUMN = "keys"  # of a staged table, with one document's keys after another's
_LIST = "keys.json"
_FILE_BYTES = 2**21


class StoredKeys(NamedTuple):
    """A file of the keys of consecutive documents, from an earlier call."""

    folder: Folder
    checksum: str
    documents: int


KeyFile: TypeAlias = StagedFile | StoredKeys


class _KeyList(msgspec.Struct, frozen=True):
    made_from: str
    files: list[index.AttributeFile]
    checksum: str


def read_keys(file: KeyFile) -> Hashes:
    """A row of keys for each document."""
    if isinstance(file, StagedFile):
        keys = np.concatenate([table[KEYS_COLUMN].to_numpy() for table in file.tables()])
        return keys.reshape(file.documents, -1)
    data = file.folder.read(name := f"{file.checksum}.keys")
    if data is None or checksum(data) != file.checksum:
        raise TokenmillError(
            f"{file.folder.locate(name)} is missing or damaged. Delete {file.folder.location} and "
            "run the command again, which then hashes that cache's text anew."
        )
    return np.frombuffer(data, "<u8").reshape(file.documents, -1)


def find_keys(reader: Dataset, name: str, minhash: MinHash) -> list[StoredKeys] | None:
    """The stored keys of just these documents under these hash functions, if there are any."""
    for folder in _folders(reader, name):
        try:
            listed = msgspec.json.decode(folder.read(_LIST) or b"", type=_KeyList)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        is_whole = listed.checksum == key_of(listed.files)
        if is_whole and listed.made_from == _made_from(reader, minhash):
            return [StoredKeys(folder, each.checksum, each.documents) for each in listed.files]
    return None


def store_keys(reader: Dataset, name: str, minhash: MinHash, files: Sequence[KeyFile]) -> None:
    """Keep a split's or a view's keys, in place of any that the split has under this name."""
    folder, listed = _folders(reader, name)[0], []
    for keys in _joined(files):
        data = keys.astype("<u8").tobytes()
        listed.append(index.AttributeFile(len(keys), len(data), checksum(data)))
        folder.write(f"{listed[-1].checksum}.keys", data)
    folder.write(_LIST, to_json(_KeyList(_made_from(reader, minhash), listed, key_of(listed))))
    used = {f"{each.checksum}.keys" for each in listed}
    folder.delete(each for each in folder.sizes().keys() - used if each.endswith(".keys"))


def _joined(files: Sequence[KeyFile]) -> Iterator[Hashes]:
    """The files' keys in fewer and larger arrays, since each file that is stored must be synced."""
    held: list[Hashes] = []
    for number, file in enumerate(files, 1):
        held.append(read_keys(file))
        if number == len(files) or sum(each.nbytes for each in held) >= _FILE_BYTES:
            yield np.concatenate(held)
            held.clear()


def _folders(reader: Dataset, name: str) -> list[Folder]:
    """Where a split's keys may be. New ones go in the first."""
    part, path = reader.part, index.column_folder(reader.split, name).rstrip("/")
    parents = [part.attributes_folder, part.folder.child(index.FOLDER)]
    return [parent.child(f"{index.BAND_KEYS}/{path}") for parent in parents if parent is not None]


def _made_from(reader: Dataset, minhash: MinHash) -> str:
    settings = list(map(str, astuple(minhash)))
    return key_of([reader.part.manifest.checksum, reader.fingerprint, settings])
