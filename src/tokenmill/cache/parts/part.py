"""`Part`: one split of one stored cache."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from tokenmill.cache.parts.in_place import (
    ChangedTokenFile,
    InPlaceFiles,
    file_sizes,
    read_ranges,
    read_token_folder,
    resolved,
    wrong_sizes,
)
from tokenmill.cache.parts.shard_files import ShardFiles
from tokenmill.cache.stored.commits import read_commits
from tokenmill.cache.stored.erasures import ErasedInSplit, read_erased
from tokenmill.cache.stored.format import OWN_VOCABULARY, SOURCES, TOKENIZER
from tokenmill.cache.stored.manifest import DamagedCache, Manifest, read_listed
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.stored.shards import ShardTable, polynomial
from tokenmill.cache.stored.verify import find_damage
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder
from tokenmill.storage.home import remembered
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer

_MANY_SHARDS = 64  # the receipts of fewer are read faster than a memo is written


@dataclass(frozen=True, eq=False)
class Part:
    """Tokens, document ends, columns and attributes that never change. Each loads on first use."""

    folder: Folder
    manifest: Manifest
    split: str
    verify_checksums: bool = True
    attributes_folder: Folder | None = None  # holds more attributes, outside the cache

    def __post_init__(self) -> None:
        if self.split not in self.manifest.splits:
            raise TokenmillError(
                f"The cache at {self.location} has no split {self.split!r}. "
                f"Its splits are: {', '.join(self.manifest.splits)}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.verify_checksums, self.attributes_folder
        return Part, (self.folder, self.manifest, self.split, *options)

    @property
    def location(self) -> str:
        return self.folder.location

    @property
    def vocabulary(self) -> Vocabulary:
        return self.manifest.vocabulary

    @property
    def num_documents(self) -> int:
        return self.manifest.splits[self.split].documents

    @property
    def num_tokens(self) -> int:
        return self.manifest.splits[self.split].tokens

    @property
    def fingerprint(self) -> str:
        return self.manifest.splits[self.split].fingerprint

    def with_split(self, split: str) -> "Part":
        return self if split == self.split else replace(self, split=split)

    def open_files(self) -> ShardFiles:
        table = ShardTable.read(self.folder, self.manifest, self.split)
        if self.manifest.in_place:
            return InPlaceFiles(self.folder, self.manifest, table, self.verify_checksums)
        return ShardFiles(self.folder, table, self.verify_checksums)

    def polynomial(self) -> int:
        """Its documents' term in the fingerprint of a union."""

        def from_receipts() -> str:
            commits = read_commits(self.folder, self.manifest)
            shards = [each.shards[self.split] for each in commits if self.split in each.shards]
            return f"{polynomial(shards):x}"

        if self.manifest.splits[self.split].shards < _MANY_SHARDS:
            return int(from_receipts(), 16)
        return int(remembered("polynomials", self.fingerprint, from_receipts), 16)

    def verify(self) -> None:
        """Read every file of every split, and raise an error for the first damaged one."""
        for name, problem in find_damage(self.folder, self.manifest, thorough=True).items():
            raise DamagedCache(self.folder, name, problem)
        for name, problem in self.changed_token_files().items():
            raise ChangedTokenFile(self.folder, [name], problem)

    def token_files(self) -> list[str]:
        """The other tool's files that it reads in place, if any, with links resolved."""
        if not self.manifest.in_place:
            return []
        folder = read_token_folder(self.folder)
        names = file_sizes(read_ranges(self.folder, self.manifest))
        return [resolved(folder, name) for name in names]

    def changed_token_files(self) -> dict[str, str]:
        """Read the files of a cache in place, and return each that has changed, with how."""
        if not self.manifest.in_place:
            return {}
        changed: dict[str, str] = {}
        for split in self.manifest.splits:
            table = ShardTable.read(self.folder, self.manifest, split)
            changed |= InPlaceFiles(self.folder, self.manifest, table, True).changed_files()
        ranges = read_ranges(self.folder, self.manifest)
        return wrong_sizes(read_token_folder(self.folder), ranges) | changed

    @cached_property
    def erased(self) -> ErasedInSplit:
        return read_erased(self.folder, self.manifest).get(self.split, ErasedInSplit())

    @cached_property
    def sources(self) -> SourceTable:
        return SourceTable.decode(read_listed(self.folder, self.manifest, SOURCES))

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        return {
            name.removeprefix(TOKENIZER): read_listed(self.folder, self.manifest, name)
            for name in self.manifest.tokenizer_files()
        }

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from tokenmill.tokenization.tokenizer import Tokenizer

        if not self.tokenizer_files:
            raise TokenmillError(
                f"This needs a tokenizer, and the cache at {self.location} holds only ids. Give "
                "it one with `tokenmill attach-tokenizer`."
            )
        files, vocabulary = dict(self.tokenizer_files), self.vocabulary
        if own := files.pop(OWN_VOCABULARY, None):  # an attached one has its own special ids
            vocabulary = msgspec.json.decode(own, type=Vocabulary)
        return Tokenizer(files=files, vocabulary=vocabulary)
