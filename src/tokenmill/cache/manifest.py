"""`manifest.json`: small, written last, and the root of every checksum in a cache."""

from typing import Annotated, Any

import msgspec
import xxhash

from tokenmill.cache.documents import LINE_ENDS, ORIGINS, Column
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import UNFINISHED, Folder
from tokenmill.tokenization.vocabulary import Vocabulary

FORMAT = "tokenmill"
VERSION = 1
MANIFEST = "manifest.json"
SOURCES = "sources.json"
RECEIPTS = "receipts.json"
TOKENIZER = "tokenizer/"

# No stored name can leave the folder: at most two parts, and neither starts with a dot.
SPLIT_NAME = r"\w[\w.+-]*"
_SplitName = Annotated[str, msgspec.Meta(pattern=rf"\A{SPLIT_NAME}\Z")]
_FileName = Annotated[str, msgspec.Meta(pattern=rf"\A{SPLIT_NAME}(/{SPLIT_NAME})?\Z")]


class Split(msgspec.Struct, frozen=True, kw_only=True):
    documents: int
    tokens: int
    shards: int
    fingerprint: str


class SkippedRecord(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    record: int
    problem: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    settings: dict[str, Any]
    vocabulary: Vocabulary
    line_ends: bool
    splits: dict[_SplitName, Split]
    dropped: dict[str, int]  # by reason
    skipped: list[SkippedRecord]  # the first few bad records
    files: dict[_FileName, str]  # the checksum of each file that is not a shard's
    checksum: str = ""  # of this record, with this field empty

    @property
    def columns(self) -> tuple[Column, ...]:
        """What the cache stores beside the tokens."""
        return (ORIGINS, LINE_ENDS) if self.line_ends else (ORIGINS,)

    def encode(self) -> bytes:
        return msgspec.json.format(to_json(self)) + b"\n"

    def tokenizer_files(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self.files.items()
            if name.startswith(TOKENIZER) and not name.endswith("/shards.bin")
        }

    def own_checksum(self) -> str:
        return checksum(to_json(msgspec.structs.replace(self, checksum="")))


class _Header(msgspec.Struct):
    format: str
    version: int


class DamagedCache(TokenmillError):
    def __init__(self, folder: Folder, name: str, problem: str) -> None:
        super().__init__(
            f"{folder.locate(name)} {problem}. The cache is damaged, or was overwritten after it "
            "was opened. Copy it again, or repeat its build with --overwrite."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenmillError, self.args


def to_json(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def find_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest, or None if it holds none of tokenmill's."""
    try:
        data = folder.read(MANIFEST)
    except OSError as error:
        raise TokenmillError(f"Cannot read {folder.locate(MANIFEST)}: {error}") from None
    if data is None:
        return None
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format == FORMAT and header.version > VERSION:
            raise TokenmillError(
                f"The cache at {folder.location} has format version {header.version}, and this "
                f"tokenmill reads up to version {VERSION}. Upgrade tokenmill."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if RECEIPTS not in folder.entries():
            return None
        raise DamagedCache(folder, MANIFEST, f"cannot be parsed ({error})") from None
    if manifest.checksum != manifest.own_checksum():
        raise DamagedCache(folder, MANIFEST, "does not match its checksum")
    return manifest


def read_manifest(folder: Folder) -> Manifest:
    if manifest := find_manifest(folder):
        return manifest
    try:
        unfinished = UNFINISHED in folder.entries()
    except NotADirectoryError:
        unfinished = False
    if unfinished:
        raise TokenmillError(
            f"The cache at {folder.location} is not finished. Run the command that makes it "
            "again: the work that is done will be kept."
        )
    raise TokenmillError(
        f"There is no cache at {folder.location}: it has no {MANIFEST} of tokenmill's. "
        "Check the path, or make one with `tokenmill build`."
    )


def read_listed(folder: Folder, manifest: Manifest, name: str) -> bytes:
    """Read one of the files that the manifest lists, and check it."""
    data = folder.read(name)
    if data is None:
        raise DamagedCache(folder, name, "is missing")
    if checksum(data) != manifest.files.get(name):
        raise DamagedCache(folder, name, "does not match its checksum")
    return data
