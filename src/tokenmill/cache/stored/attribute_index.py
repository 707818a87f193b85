"""Which attributes a cache has, and which files hold them.

    attributes.json                                    those that the cache was made with
    attributes/SPLIT/NAME/FIRST-CHECKSUM.parquet       `document` and NAME, from document FIRST on
    attributes/added/MANIFEST-NUMBER.json              what each `annotate` added or replaced
    attributes/band-keys/SPLIT/NAME/                   what `NearDuplicates` keeps for later caches

The manifest lists the first. The additions are named by the manifest's checksum, so a rebuilt cache
never finds an earlier one's. They are numbered from 0 and created only if absent, so columns arrive
together, writers need no lock, and readers no listing. `attributes/` may be any other folder too.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec

from tokenmill.cache.stored.lineage import Step
from tokenmill.cache.stored.manifest import Manifest, checksum, read_listed, to_json
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import UNFINISHED, Folder

INDEX = "attributes.json"
FOLDER = "attributes"
ADDED = "added"
STAMPS = f"{FOLDER}/prepared"  # what `prepare` records of its steps
BAND_KEYS = "band-keys"
MEMBERS = "members"  # in a folder that several caches share, it has a folder for each
BUILT_IN = {"document": "int64", "tokens": "int64", "file": "string", "record": "int64"}
# A joined document's lists of its files' origins, and of the places of their first tokens.
JOINED_FILES, JOINED_RECORDS, JOINED_STARTS = "joined_files", "joined_records", "joined_starts"
OURS = re.compile(
    rf"{ADDED}/[0-9a-f]{{32}}-\d+\.json"
    r"|[^/]+/[^/]+/\d{12}-[0-9a-f]{32}\.parquet"
    rf"|{BAND_KEYS}/[^/]+/[^/]+/(keys\.json|[0-9a-f]{{32}}\.keys)"
)


class AttributeFile(msgspec.Struct, frozen=True):
    documents: int
    size: int
    checksum: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class StoredAttribute(msgspec.Struct, frozen=True):
    """One attribute of one split."""

    split: str
    name: str
    type: str  # as `types.type_name` writes it
    files: list[AttributeFile]
    made_by: str = ""  # `call`, and after a space any `model`

    @property
    def call(self) -> str:
        """A hash of the annotators and their input, by which a rerun finds its result."""
        return self.made_by.partition(" ")[0]

    @property
    def model(self) -> str:
        """The digest and the settings of the model that gave the values, if one did."""
        return self.made_by.partition(" ")[2]

    erasures: int = 0  # how many the cache had had when `erase` last rewrote these files
    first_digest: str = ""  # its digest before that
    step: Step | None = None  # what `annotate` made it with

    @property
    def digest(self) -> str:
        """Names the values. Erasing some leaves it as it was, and so the names of views too."""
        return self.first_digest or checksum(to_json(self.files))

    def paths(self) -> Iterator[tuple[str, AttributeFile]]:
        first = 0
        for file in self.files:
            yield file_name(self.split, self.name, first, file.checksum), file
            first += file.documents


class _Addition(msgspec.Struct, frozen=True):
    attributes: list[StoredAttribute]
    checksum: str  # of the attributes without their steps, which is how earlier releases read them
    steps_checksum: str = ""


class LocatedAttribute(NamedTuple):
    folder: Folder
    stored: StoredAttribute


# By split and by name in lower case, since SQL and some file systems ignore letter case.
AttributeIndex: TypeAlias = dict[tuple[str, str], LocatedAttribute]
# Gives a split's final tables of attributes, from its name and a way to read the staged ones.
Revision: TypeAlias = Callable[[str, Callable[[], Iterable[Any]]], Iterable[Any]]


class DamagedAttribute(TokenmillError):
    def __init__(self, folder: Folder, name: str, problem: str) -> None:
        super().__init__(
            f"{folder.locate(name)} {problem}. The attribute is damaged, or was replaced while it "
            "was read. Copy the file again, or repeat the command that made it with "
            f"{option('overwrite', True)}."
        )
        self.location, self.problem = folder.locate(name), problem

    def __reduce__(self) -> tuple[object, ...]:
        return TokenmillError, (self.message,)


def column_folder(split: str, name: str) -> str:
    plain = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:100]
    return f"{split}/{plain if plain == name else f'{plain}-{checksum(name.encode())[:8]}'}/"


def file_name(split: str, name: str, first: int, file_checksum: str) -> str:
    return f"{column_folder(split, name)}{first:012}-{file_checksum}.parquet"


def staged_name(key: str) -> str:
    return f"{UNFINISHED}/{key}.attributes"


def addition_name(manifest: Manifest, number: int) -> str:
    return f"{ADDED}/{manifest.checksum}-{number}.json"


def encode_addition(attributes: list[StoredAttribute]) -> bytes:
    return to_json(_checked_addition(attributes))


def _checked_addition(attributes: list[StoredAttribute]) -> _Addition:
    bare = [msgspec.structs.replace(each, step=None) for each in attributes]
    steps = [each.step for each in attributes]
    of_steps = checksum(to_json(steps)) if any(steps) else ""
    return _Addition(attributes, checksum(to_json(bare)), of_steps)


def read_additions(folder: Folder, manifest: Manifest) -> Iterator[list[StoredAttribute]]:
    """What has been added to this cache in a folder of attributes, oldest first."""
    for number in itertools.count():
        if (attributes := read_addition(folder, addition_name(manifest, number))) is None:
            return
        yield attributes


def read_addition(folder: Folder, name: str) -> list[StoredAttribute] | None:
    """What one `annotate` added, or None if there is no such list."""
    if (data := folder.read(name)) is None:
        return None
    try:
        addition = msgspec.json.decode(data, type=_Addition)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedAttribute(folder, name, "cannot be parsed") from None
    if addition != _checked_addition(addition.attributes):
        raise DamagedAttribute(folder, name, "does not match its checksum")
    return addition.attributes


def addition_names(folder: Folder) -> list[str]:
    """The lists of added attributes in a folder, whichever caches they belong to."""
    names = (f"{ADDED}/{name}" for name in folder.child(ADDED).sizes())
    return sorted(filter(OURS.fullmatch, names))


def located(folder: Folder, attributes: list[StoredAttribute]) -> AttributeIndex:
    return {(each.split, each.name.lower()): LocatedAttribute(folder, each) for each in attributes}


def read_own(cache: Folder, manifest: Manifest) -> list[StoredAttribute]:
    """The attributes that a cache was made with."""
    data = read_listed(cache, manifest, INDEX) if INDEX in manifest.files else b"[]"
    return msgspec.json.decode(data, type=list[StoredAttribute])


def read_index(
    cache: Folder, manifest: Manifest, elsewhere: Folder | None = None
) -> AttributeIndex:
    """The stored attributes of every split. A later one hides an earlier one of the same name."""
    own = cache.child(FOLDER)
    index = located(own, read_own(cache, manifest))
    for folder in filter(None, (own, elsewhere)):
        for attributes in read_additions(folder, manifest):
            index |= located(folder, attributes)
    if any(each.stored.erasures > len(manifest.erasures) for each in index.values()):
        raise TokenmillError(
            f"Documents were erased from {cache.location} after it was opened. Open it again. If "
            "it is a copy that shares its attributes, erase them from it too."
        )
    return index


def read_file(folder: Folder, name: str, file: AttributeFile) -> bytes:
    """A whole file, checked. Parquet's own checksums leave out its headers and its footer."""
    if (data := folder.read(name)) is None:
        raise DamagedAttribute(folder, name, "is missing")
    if checksum(data) != file.checksum:
        raise DamagedAttribute(folder, name, "does not match its checksum")
    return data
