"""Opening a finished cache. Reading takes no lock and writes nothing."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.attributes.index import read_additions
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.format import MASK
from tokenmill.cache.manifest import Manifest, read_manifest
from tokenmill.cache.origins import Origin
from tokenmill.cache.views import steps
from tokenmill.cache.views.steps import ViewStep
from tokenmill.errors import TokenmillError, check_types, share, warn, whole_number
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder

if TYPE_CHECKING:
    import pyarrow as pa


class Cache:
    """One split of a cache: a sequence of documents, each an array of ids.

    Get one from `open_cache` or `build`. It pickles as a reference to its folder. A view of some
    of its documents is a `Cache` too: it copies no tokens, and goes wherever a cache goes.

    Attributes:
        split (str): This split's name.
        splits (tuple[str, ...]): The names of all the cache's splits.
        vocab_size (int): One more than the vocabulary's largest id.
        bos_id (int | None): The start token, if the vocabulary has one.
        eos_id (int | None): The end token, likewise.
        pad_id (int | None): The padding token, likewise.
        mask_id (int | None): The mask token, likewise.
    """

    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        split: str,
        verify_checksums: bool = True,
        attributes_folder: Folder | None = None,
    ) -> None:
        self._reader = Dataset(folder, manifest, split, verify_checksums, attributes_folder)
        self.split = split
        self.splits = tuple(manifest.splits)
        self.vocab_size = manifest.vocabulary.size
        self.bos_id = manifest.vocabulary.bos_id
        self.eos_id = manifest.vocabulary.eos_id
        self.pad_id = manifest.vocabulary.pad_id
        self.mask_id = manifest.vocabulary.mask_id

    @property
    def num_tokens(self) -> int:
        """All its tokens, special ones included."""
        return self._reader.num_tokens

    @property
    def fingerprint(self) -> str:
        """A hash of its content, whatever its shards or location."""
        return self._reader.fingerprint

    @cached_property
    def documents(self) -> Ints:
        """Each document's number in the cache. A view keeps the cache's order."""
        numbers = self._reader.store.numbers(np.arange(len(self)))
        numbers.flags.writeable = False
        return numbers

    def __len__(self) -> int:
        return self._reader.num_documents

    def __getitem__(self, index: int) -> Tokens:
        """One document's ids, special tokens included."""
        starts, ends = self._reader.store.spans(self._checked(index))
        return self._reader.store.read(int(starts[0]), int(ends[0]))

    def __iter__(self) -> Iterator[Tokens]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, self._reader.__reduce__()[1]

    def __repr__(self) -> str:
        return (
            f"<Cache {self._reader.location!r}, split {self.split!r}: "
            f"{len(self):,} documents, {self.num_tokens:,} tokens>"
        )

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        """For each of a document's tokens, whether it is scored. With no stored mask, all are."""
        starts, ends = self._reader.store.spans(self._checked(index))
        return self._reader.store.read(int(starts[0]), int(ends[0]), MASK).astype(bool)

    def origin(self, index: int) -> Origin:
        """The source file of a document, and its line or row there, from 1."""
        number = self._reader.store.origins(self._checked(index))[0]
        return self._reader.sources.origin(int(number))

    def attributes(self, names: str | Sequence[str] | None = None) -> "pa.Table":
        """The named attributes, or all, as a `pyarrow.Table` with a row for each document."""
        attributes = self._reader.attributes
        names = attributes.names if names is None else [names] if isinstance(names, str) else names
        return attributes.read(names, 0, len(self))

    def decode(self, ids: ArrayLike) -> str:
        """The text of some ids, including that of special tokens."""
        array = np.asarray(ids).ravel()
        if array.size and (
            array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= self.vocab_size
        ):
            raise TokenmillError(
                f"Only whole numbers from 0 to {self.vocab_size - 1:,} can be decoded. "
                "From labels, take out the ignored positions first: labels[labels >= 0]."
            )
        return self._reader.tokenizer.decode(array.astype(np.int64))

    def where(self, condition: str) -> "Cache":
        """A view of the documents for which an SQL expression over their attributes is true."""
        return self._then(steps.Where(self._formula(condition, "BOOLEAN")))

    def select(self, documents: Iterable[int]) -> "Cache":
        """A view of the documents with these numbers in the cache."""
        return self._then(steps.Select.of(documents, self._reader.whole.num_documents))

    def sample(self, fraction: float, *, seed: int | None = None) -> "Cache":
        """A view of a random share of the documents. Smaller shares of one view are subsets.

        With no seed, it is independent of the samples that this view was made with.
        """
        fraction, used = share("fraction", fraction), steps.sample_draws(self._reader.steps)
        if seed is None:
            draw = next(n for n in itertools.count() if (0, n) not in used)
            return self._then(steps.Sample(fraction, 0, draw))
        seed = whole_number("seed", seed, least=0)
        if (seed, 0) in used:
            warn(
                f"This view has already used sample with seed={seed}, and one seed always favours "
                f"the same documents. To get {fraction} of what is left, pass another seed or none."
            )
        return self._then(steps.Sample(fraction, seed))

    def without(self, other: "Cache") -> "Cache":
        """A view of the documents that another view of the same cache does not hold."""
        whole = self._reader.whole
        if not isinstance(other, Cache) or other._reader.whole.fingerprint != whole.fingerprint:
            raise TokenmillError(
                f"without takes a view of the same cache and split, not {other!r:.200}. For a list "
                "of documents, pass cache.select(numbers)."
            )
        return self._then(steps.Without.of(other._reader.steps, self._reader.steps))

    def repeat(self, times: float | str, *, seed: int = 0) -> "Cache":
        """A view that holds each document some number of times, or as often as an expression says.

        The seed decides which documents get the extra copy that a fraction stands for.
        """
        given = self._formula(times, "DOUBLE") if isinstance(times, str) else times
        earlier = sum(isinstance(step, steps.Repeat) for step in self._reader.steps)
        return self._then(steps.Repeat(given, whole_number("seed", seed, least=0), earlier))

    def _formula(self, text: str, kind: str) -> steps.Formula:
        return steps.Formula(text, self._reader.whole.attributes, kind)

    def _then(self, step: ViewStep) -> "Cache":
        from tokenmill.cache.views.view import ViewReader

        return ViewReader(self._reader.whole, (*self._reader.steps, step)).as_cache()

    def _checked(self, index: int) -> Any:
        self._reader.require_documents()
        if not -len(self) <= operator.index(index) < len(self):
            raise _NoSuchDocument(f"There is no document {index}: the split has {len(self):,}.")
        return np.array([operator.index(index) % len(self)])


class _NoSuchDocument(TokenmillError, IndexError):
    pass


def open_dataset(
    cache: Cache | Dataset | Location,
    split: str | None = None,
    storage_options: StorageOptions = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
) -> Dataset:
    """The reader of whatever a user gave. Without `split`, an open cache keeps its own."""
    if not isinstance(cache, Cache | Dataset):
        cache = open_cache(cache, split, storage_options=storage_options)
    reader = cache._reader if isinstance(cache, Cache) else cache
    if reader.steps and (split not in (None, reader.split) or attributes_dir is not None):
        raise TokenmillError(
            "A view belongs to one split and its attributes. Pass split= and attributes_dir= to "
            "open_cache, and make the view from that."
        )
    if attributes_dir is not None:
        elsewhere = open_folder(attributes_dir, storage_options)
        if next(read_additions(elsewhere, reader.manifest), None) is None:
            raise TokenmillError(
                f"{elsewhere.location} holds no attributes of the cache at {reader.location}. "
                "Check the path. If the cache was rebuilt since, annotate it again."
            )
        reader = reader.with_attributes_folder(elsewhere)
    reader = reader if split is None or split == reader.split else reader.with_split(split)
    return reader if where is None else reader.as_cache().where(where)._reader


def open_splits(
    caches: Cache | Location | Sequence[Cache | Location] | None, storage_options: StorageOptions
) -> list[Dataset]:
    """The splits of any number of caches. A path stands for all, and a `Cache` for its own."""
    several = isinstance(caches, Sequence) and not isinstance(caches, str)
    given: Any = caches if several else [caches]
    splits = []
    for each in given:
        if isinstance(each, Cache):
            splits.append(each._reader)
        elif each is not None:
            manifest = read_manifest(folder := open_folder(each, storage_options))
            splits += [Dataset(folder, manifest, name) for name in manifest.splits]
    return splits


def open_cache(
    path: Location,
    split: str | None = None,
    *,
    attributes_dir: Location | None = None,
    storage_options: StorageOptions = None,
    verify_checksums: bool = True,
) -> Cache:
    """Open a split of the cache at a path or URL: by default `train`, or else the only one.

    Args:
        path: The cache's folder or URL.
        split: The split to read.
        attributes_dir: A folder or URL where `annotate` has put more of its attributes.
        storage_options: fsspec's options for a URL.
        verify_checksums: Check each page of tokens as it is read. False is faster on a large local
            cache, and serves damaged tokens without a word.
    """
    if not isinstance(verify_checksums, bool):
        raise TokenmillError(f"verify_checksums must be True or False, not {verify_checksums!r}.")
    check_types(open_cache, {"split": split})
    folder = open_folder(path, storage_options)
    manifest = read_manifest(folder)
    if split is None:
        split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
    reader = Dataset(folder, manifest, split, verify_checksums)
    return open_dataset(reader, None, storage_options, attributes_dir).as_cache()
