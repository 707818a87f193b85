"""`Dataset`: a split as the rest of tokenmill reads it."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.format import SOURCES, TOKENIZER
from tokenmill.cache.manifest import DamagedCache, Manifest, read_listed
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.shards import ShardTable
from tokenmill.cache.store import TokenStore
from tokenmill.cache.verify import find_damage
from tokenmill.cache.views.steps import ViewStep
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import Folder

if TYPE_CHECKING:
    from tokenmill.cache.cache import Cache
    from tokenmill.tokenization.tokenizer import Tokenizer


class Dataset:
    """One split as the rest of tokenmill reads it. Each part loads on first use.

    A function that takes a user's `Cache` or path calls `open_dataset` once, and passes readers on.
    """

    steps: tuple[ViewStep, ...] = ()  # that make a view of `whole`

    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        split: str,
        verify_checksums: bool = True,
        attributes_folder: Folder | None = None,
    ) -> None:
        if split not in manifest.splits:
            raise TokenmillError(
                f"The cache at {folder.location} has no split {split!r}. "
                f"Its splits are: {', '.join(manifest.splits)}."
            )
        self.location = folder.location
        self.verify_checksums = verify_checksums
        self.columns = manifest.columns
        self.folder = folder
        self.attributes_folder = attributes_folder  # holds more attributes, outside the cache
        self.manifest = manifest
        self.split = split
        self.vocabulary = manifest.vocabulary
        self.num_documents = manifest.splits[split].documents
        self.num_tokens = manifest.splits[split].tokens
        self.fingerprint = manifest.splits[split].fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.verify_checksums, self.attributes_folder
        return Dataset, (self.folder, self.manifest, self.split, *options)

    @property
    def whole(self) -> "Dataset":
        """The split that this is a view of, or else itself."""
        return self

    @property
    def distinct_documents(self) -> int:
        """The documents held, without counting a view's copies."""
        return self.num_documents

    def indexed_in(self, index_dir: Path | None, ranks: int) -> "Dataset":
        """This reader, with any index of its own kept in a loader's folder."""
        return self

    def require_documents(self) -> None:
        """Refuse a view that is empty, and say why it is."""

    def with_split(self, split: str) -> "Dataset":
        options = self.verify_checksums, self.attributes_folder
        return Dataset(self.folder, self.manifest, split, *options)

    def with_attributes_folder(self, folder: Folder) -> "Dataset":
        return Dataset(self.folder, self.manifest, self.split, self.verify_checksums, folder)

    def other_splits(self) -> list["Dataset"]:
        return [self.with_split(name) for name in self.manifest.splits if name != self.split]

    def as_cache(self) -> "Cache":
        from tokenmill.cache.cache import Cache

        return Cache(*self.__reduce__()[1])

    def verify(self) -> None:
        """Read every file of every split, and raise an error for the first damaged one."""
        for name, problem in find_damage(self.folder, self.manifest, thorough=True).items():
            raise DamagedCache(self.folder, name, problem)

    @property
    def attributes(self) -> AttributeReader:
        """The attributes as they are now. Each use looks for new ones, so hold on to the result."""
        return AttributeReader(self)

    @cached_property
    def store(self) -> TokenStore:
        table = ShardTable.read(self.folder, self.manifest, self.split)
        return TokenStore.open(self.folder, table, verify=self.verify_checksums)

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
                f"This needs a tokenizer, and the cache at {self.location} holds only ids. Make "
                f"it again with {option('tokenizer')}."
            )
        return Tokenizer(files=self.tokenizer_files, vocabulary=self.vocabulary)
