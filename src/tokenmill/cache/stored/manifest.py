"""`manifest.json`: small, written last, and the root of every checksum in a cache."""

from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import msgspec
import xxhash

from tokenmill.cache.documents import ORIGINS, Column
from tokenmill.cache.stored import format as frozen
from tokenmill.cache.stored.format import FORMAT, MANIFEST, RECEIPTS, TOKENIZER
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import UNFINISHED, Folder
from tokenmill.tokenization.vocabulary import Vocabulary

# No stored name can leave the folder: at most two parts, and neither starts with a dot.
SPLIT_NAME = r"\w[\w.+-]*"
_SplitName = Annotated[str, msgspec.Meta(pattern=rf"\A{SPLIT_NAME}\Z")]
_FileName = Annotated[str, msgspec.Meta(pattern=rf"\A{SPLIT_NAME}(/{SPLIT_NAME})?\Z")]
_TokenizerFile = Annotated[str, msgspec.Meta(pattern=rf"\A{TOKENIZER}{SPLIT_NAME}\Z")]


class Split(msgspec.Struct, frozen=True, kw_only=True):
    documents: int
    tokens: int
    shards: int
    fingerprint: str


class SkippedRecord(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    record: int
    problem: str


class Erasure(msgspec.Struct, frozen=True, kw_only=True):
    time: str  # in UTC, as ISO 8601 writes it
    documents: int
    tokens: int


class Erased(msgspec.Struct, frozen=True, kw_only=True):
    erasures: list[Erasure]
    file: _FileName  # has the documents' numbers
    checksum: str = ""  # of the whole manifest, with this field empty


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = 1
    settings: dict[str, Any]
    vocabulary: Vocabulary
    line_ends: bool
    splits: dict[_SplitName, Split]
    dropped: dict[str, int]  # by reason
    skipped: list[SkippedRecord]  # the first few bad records
    files: dict[_FileName, str]  # the checksum of each file that is not a shard's
    checksum: str = ""  # of this record as built, with this field empty; it names the cache
    loss_mask: bool = False
    in_place: bool = False  # tokens and masks lie in another tool's files
    erased: Erased | None = None

    @property
    def erasures(self) -> list[Erasure]:
        return self.erased.erasures if self.erased else []

    @property
    def columns(self) -> tuple[Column, ...]:
        """What the cache stores beside the tokens."""
        columns = (stored.column for stored in frozen.stored_columns(self.version))
        return tuple(c for c in columns if c and (c is ORIGINS or getattr(self, c.name, False)))

    def encode(self) -> bytes:
        return msgspec.json.format(to_json(self)) + b"\n"

    def history(self) -> list[dict[str, Any]]:
        """The settings of the command that made the cache, and of each one back to the build.

        Where a command read a union, the history of each member follows it in turn.
        """
        return _history(self.settings)

    def builds(self) -> list[dict[str, Any]]:
        """The settings of each build or import that the cache's documents go back to."""
        return [settings for settings in self.history() if "input_settings" not in settings]

    def is_from_text(self) -> bool:
        """Whether each document is one text that `build` has tokenized."""
        return _is_from_text(self.settings)

    def cleanings(self) -> list[tuple[str, ...]]:
        """For each of `builds`, all the cleaning steps that its documents have been through."""
        return _cleanings(self.settings)

    def tokenizer_files(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self.files.items()
            if name.startswith(TOKENIZER) and not name.endswith(f"/{frozen.SHARD_TABLE}")
        }

    def sealed(self) -> "Manifest":
        """This manifest with the right checksum. An erasure leaves the first one as it was."""
        replace = msgspec.structs.replace
        if self.erased is None:
            return replace(self, checksum=checksum(to_json(replace(self, checksum=""))))
        unsealed = replace(self, erased=replace(self.erased, checksum=""))
        return replace(self, erased=replace(self.erased, checksum=checksum(to_json(unsealed))))


class AttachedTokenizer(msgspec.Struct, frozen=True, kw_only=True):
    """A tokenizer that a cache of ids was given later. Its manifest stays as it was."""

    manifest: str  # the checksum of that manifest
    kind: str
    files: dict[_TokenizerFile, str]


def _history(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [settings, *(earlier for each in input_settings(settings) for earlier in _history(each))]


def _is_from_text(settings: dict[str, Any]) -> bool:
    if not (inputs := input_settings(settings)):
        return "text_field" in settings
    if settings.get("command") == "build":
        return True
    return not settings.keys() & {"seq_len", "join"} and all(map(_is_from_text, inputs))


def _cleanings(settings: dict[str, Any]) -> list[tuple[str, ...]]:
    earlier = [steps for each in input_settings(settings) for steps in _cleanings(each)]
    return [(*steps, *map(str, settings.get("clean", ()))) for steps in earlier or [()]]


def input_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The distinct settings of the caches that a command read. Files and imports have none."""
    if "input_settings" not in settings:
        return []
    return [settings["input_settings"], *settings.get("other_input_settings", ())]


class _Header(msgspec.Struct):
    format: str
    version: int


class DamagedCache(TokenmillError):
    def __init__(self, folder: Folder, name: str, problem: str) -> None:
        super().__init__(
            f"{folder.locate(name)} {problem}. The cache is damaged, or was overwritten after it "
            f"was opened. Copy it again, or repeat its build with {option('overwrite', True)}. If "
            "documents were erased from it meanwhile, just open it again."
        )
        self.folder, self.name, self.problem = folder, name, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenmillError, (self.message,)


def to_json(value: Any) -> bytes:
    """Canonical JSON, which stays the same when a record gains a field that has a default."""
    return msgspec.json.encode(_canonical(value))


def _canonical(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = ((name, getattr(value, name), omit) for name, omit in _fields(type(value)))
        return {name: _canonical(held) for name, held, omit in fields if held != omit}
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, str) else _canonical(item) for item in value]
    return msgspec.to_builtins(value, order="deterministic")


@cache
def _fields(record: type[msgspec.Struct]) -> list[tuple[str, Any]]:
    """A record's fields in their stored order, each with the value for which it is left out."""
    listed = {Manifest: frozen.MANIFEST_FIELDS, Vocabulary: frozen.VOCABULARY_FIELDS}
    always = next((names for kind, names in listed.items() if issubclass(record, kind)), ())
    return [(name, msgspec.NODEFAULT) for name in always] + [
        (f.name, f.default if f.default_factory is msgspec.NODEFAULT else f.default_factory())
        for f in msgspec.structs.fields(record)
        if f.name not in always
    ]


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
        if header.format == FORMAT and header.version > frozen.VERSION:
            raise TokenmillError(
                f"The cache at {folder.location} has format version {header.version}, and this "
                f"tokenmill reads up to version {frozen.VERSION}. Upgrade tokenmill."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if RECEIPTS not in folder.entries():
            return None
        raise DamagedCache(folder, MANIFEST, f"cannot be parsed ({error})") from None
    if manifest != manifest.sealed():
        raise DamagedCache(folder, MANIFEST, "does not match its checksum")
    return manifest


def read_manifest(folder: Folder) -> Manifest:
    """A cache's manifest as readers see it, which lists an attached tokenizer as its own."""
    if manifest := find_manifest(folder):
        return with_attached(folder, manifest)
    try:
        entries = folder.entries()
    except NotADirectoryError:
        entries = []
    if frozen.MEMBER_LIST in entries:
        raise TokenmillError(
            f"{folder.location} holds a cache for each folder of a recipe's glob. Name one of "
            f"them, or all as '{folder.location.rstrip('/')}/*'."
        )
    if UNFINISHED in entries:
        raise TokenmillError(
            f"The cache at {folder.location} is not finished. Run the command that makes it "
            "again: the work that is done will be kept."
        )
    raise TokenmillError(
        f"There is no cache at {folder.location}: it has no {MANIFEST} of tokenmill's. "
        "Check the path, or make one with `tokenmill build`."
    )


def find_attached(folder: Folder) -> AttachedTokenizer | None:
    """The record of an attached tokenizer. It may belong to a cache that has been replaced."""
    data = None
    with suppress(TokenmillError):  # a store that forbids listing calls an absent file forbidden
        data = folder.read(frozen.ATTACHED_TOKENIZER)
    try:
        return None if data is None else msgspec.json.decode(data, type=AttachedTokenizer)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TokenmillError(
            f"{folder.locate(frozen.ATTACHED_TOKENIZER)} is damaged. Delete it, and attach the "
            "tokenizer again."
        ) from None


def with_attached(folder: Folder, manifest: Manifest) -> Manifest:
    """A manifest that also lists the tokenizer that was attached to its cache, if any."""
    attached = None if manifest.vocabulary.kind else find_attached(folder)
    if attached is None or attached.manifest != manifest.checksum:
        return manifest
    vocabulary = msgspec.structs.replace(manifest.vocabulary, kind=attached.kind)
    files = attached.files | manifest.files
    return msgspec.structs.replace(manifest, vocabulary=vocabulary, files=files)


def read_listed(folder: Folder, manifest: Manifest, name: str) -> bytes:
    """Read one of the files that the manifest lists, and check it."""
    data = folder.read(name)
    if data is None:
        raise DamagedCache(folder, name, "is missing")
    if checksum(data) != manifest.files.get(name):
        raise DamagedCache(folder, name, "does not match its checksum")
    return data
