"""`Cache`, the public face of a dataset, and opening one. Reading takes no lock."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.joined import origin_at
from tokenmill.cache.opening import open_members, with_attributes_in
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.format import MASK
from tokenmill.cache.stored.manifest import read_manifest
from tokenmill.cache.stored.origins import Origin
from tokenmill.cache.views import steps
from tokenmill.cache.views.formulas import Formula
from tokenmill.cache.views.nested_steps import Draw, earlier_repeats, sample_draws
from tokenmill.cache.views.sample_keys import SampleKey
from tokenmill.cache.views.steps import ViewStep
from tokenmill.cache.views.upsampling import DROP, MAX_REPEATS
from tokenmill.errors import TokenmillError, share, warn, whole_number
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import matching_folders, open_folder

if TYPE_CHECKING:
    import pyarrow as pa


class Cache:
    """One split of a cache: a sequence of documents, each an array of ids.

    Get one from `open_cache` or `build`. It pickles as a reference to its folder. A view of some
    of its documents is a `Cache` too, and so is a union of several caches. Those copy no tokens,
    and go wherever a cache goes.

    Attributes:
        split (str): This split's name.
        splits (tuple[str, ...]): The names of all the cache's splits.
        vocab_size (int): One more than the vocabulary's largest id.
        bos_id (int | None): The start token, if the vocabulary has one.
        eos_id (int | None): The end token, likewise.
        pad_id (int | None): The padding token, likewise.
        mask_id (int | None): The mask token, likewise.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.split, self.splits = dataset.split, dataset.parts.splits
        vocabulary = dataset.vocabulary
        self.vocab_size = vocabulary.size
        self.bos_id, self.eos_id = vocabulary.bos_id, vocabulary.eos_id
        self.pad_id, self.mask_id = vocabulary.pad_id, vocabulary.mask_id

    @property
    def num_tokens(self) -> int:
        """All its tokens, special ones included."""
        return self._dataset.num_tokens

    @property
    def fingerprint(self) -> str:
        """A hash of its content, whatever its shards or location."""
        return self._dataset.fingerprint

    @cached_property
    def documents(self) -> Ints:
        """Each document's number in the cache. A view keeps the cache's order."""
        numbers = self._dataset.store.numbers(np.arange(len(self)))
        numbers.flags.writeable = False
        return numbers

    @property
    def erased(self) -> Ints:
        """The numbers of the documents that `erase` has removed from the whole split."""
        return self._dataset.parts.erased.copy()

    def __len__(self) -> int:
        return self._dataset.num_documents

    def __getitem__(self, index: int) -> Tokens:
        """One document's ids, special tokens included. An erased one is all padding."""
        starts, ends = self._dataset.store.spans(self._checked(index))
        ids = self._dataset.store.read(int(starts[0]), int(ends[0]))
        return (
            np.full_like(ids, self._dataset.vocabulary.padding) if self._is_erased(index) else ids
        )

    def __iter__(self) -> Iterator[Tokens]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._dataset,)

    def __repr__(self) -> str:
        dataset = self._dataset
        kind, view = ("View of", f", {dataset}") if dataset.steps else ("Cache", "")
        return (
            f"<{kind} {dataset.location!r}, split {self.split!r}: "
            f"{len(self):,} documents, {self.num_tokens:,} tokens{view}>"
        )

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        """For each of a document's tokens, whether it is scored. With no stored mask, all are."""
        starts, ends = self._dataset.store.spans(self._checked(index))
        mask = self._dataset.store.read(int(starts[0]), int(ends[0]), MASK).astype(bool)
        return np.zeros_like(mask) if self._is_erased(index) else mask

    def origin(self, index: int, *, token: int = 0) -> Origin:
        """The source file of a document, and its line or row there, from 1.

        If it is joined from several, this is the origin of the one that holds the token with
        this index.
        """
        number = self._dataset.store.numbers(self._checked(index))[0]
        return origin_at(self._dataset, int(number), whole_number("token", token, least=0))

    def attributes(self, names: str | Sequence[str] | None = None) -> "pa.Table":
        """The named attributes, or all, as a `pyarrow.Table` with a row for each document."""
        attributes = self._dataset.attributes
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
        return self._dataset.tokenizer.decode(array.astype(np.int64))

    def where(self, condition: str) -> "Cache":
        """A view of the documents for which an SQL expression over their attributes is true.

        Three things differ from plain DuckDB. NaN is null, whether it is stored or computed. A
        float32 equals the constant that it prints as, so a stored 0.7 passes `score >= 0.7`.
        `list_distinct` and `list_intersect` give sorted lists.

        A view reads the attributes as they were when it was made. Its documents are worked out on
        first use, and kept as an index of 24 bytes for each.
        """
        return self._then(steps.Where(self._formula(condition, "BOOLEAN")))

    def select(self, documents: Iterable[int]) -> "Cache":
        """A view of the documents with these numbers in the cache."""
        return self._then(steps.Select.of(documents, self._dataset.parts.num_documents))

    def sample(
        self, fraction: float, *, seed: int | None = None, key: str | Sequence[str] | None = None
    ) -> "Cache":
        """A view of a random share of the documents. Smaller shares of one view are subsets.

        With no seed, it is independent of the samples that this view was made with. With a `key`,
        such as `"id"` or `"file, record"`, the choice follows those attributes and not the
        documents' numbers. It is then the same in any cache, and equal values go together.

        A key is text or whole numbers, and 7 is the same key as "7". A seed that you give always
        favours the same documents.
        """
        by = None if key is None else SampleKey(key, self._dataset.whole.attributes)
        names = by.names if by else ()
        fraction, used = share("fraction", fraction), sample_draws(self._dataset.steps)
        if seed is None:
            draw = next(n for n in itertools.count() if Draw(0, n, names) not in used)
            return self._then(steps.Sample(fraction, 0, draw, by))
        seed = whole_number("seed", seed, least=0)
        if Draw(seed, 0, names) in used:
            warn(
                f"This view has already used sample with seed={seed}, and one seed always favours "
                f"the same documents. To get {fraction} of what is left, pass another seed or none."
            )
        return self._then(steps.Sample(fraction, seed, 0, by))

    def without(self, other: "Cache") -> "Cache":
        """A view of the documents that another view of the same cache does not hold.

        In a union, the other may also be a member, or a view of any union that shares a member.
        """
        parts = self._dataset.parts
        if not isinstance(other, Cache) or not parts.overlaps(other._dataset.parts):
            raise TokenmillError(
                f"without takes a view of the same cache and split, not {other!r:.200}. For a list "
                "of documents, pass cache.select(numbers)."
            )
        return Cache(self._dataset.without(other._dataset))

    def repeat(self, times: float | str, *, seed: int = 0) -> "Cache":
        """A view that holds each document some number of times, or as often as an expression says.

        The seed decides which documents get the extra copy that a fraction stands for.

        The copies lie apart: in each block of 262,144 of the cache's documents, all first copies
        come first, then all second copies, and so on. A document may have 10,000 copies, and a
        block 16,777,216.
        """
        given = self._formula(times, "DOUBLE") if isinstance(times, str) else times
        earlier = earlier_repeats(self._dataset.steps)
        return self._then(steps.Repeat(given, whole_number("seed", seed, least=0), earlier))

    def upsample(
        self,
        percentile: str,
        *,
        tokens: int | float | str,
        drop: float = DROP,
        max_repeats: int = MAX_REPEATS,
        seed: int = 0,
    ) -> "Cache":
        """A view of about so many tokens, in which better documents come more often.

        The copies follow OLMo 3's curve. A document whose percentile is null is left out.

        To keep to the cap, the factor in the curve's exponential is lowered first, and then its
        power. With the largest budget, every document that is not dropped has `max_repeats` copies.

        Args:
            percentile: An attribute from 0 to 1, as `Percentile` makes, or an SQL expression.
            tokens: The budget, such as `"2T"`. The view holds this, or slightly more.
            drop: Documents below this percentile are left out.
            max_repeats: The most copies of any document.
            seed: Decides which documents get the copy that a fraction stands for.
        """
        settings: dict[str, Any] = {"drop": drop, "max_repeats": max_repeats, "seed": seed}
        return Cache(self._dataset.upsample(percentile, tokens, **settings))

    def groups(self, by: str) -> "dict[str, Cache]":
        """A view for each value of an attribute or an SQL expression, by that value as text.

        One pass makes them all, and a `Mixture` takes them. A null is in no group.
        """
        return {name: Cache(view) for name, view in self._dataset.groups(by).items()}

    def _formula(self, text: str, kind: str) -> Formula:
        return Formula(text, self._dataset.whole.attributes, kind)

    def _then(self, step: ViewStep) -> "Cache":
        return Cache(self._dataset.then(step))

    def _is_erased(self, index: int) -> bool:
        parts, store = self._dataset.parts, self._dataset.store
        return bool(len(parts.erased) and parts.is_erased(store.numbers(self._checked(index)))[0])

    def _checked(self, index: int) -> Any:
        self._dataset.require_documents()
        if not -len(self) <= operator.index(index) < len(self):
            raise _NoSuchDocument(f"There is no document {index}: the split has {len(self):,}.")
        return np.array([operator.index(index) % len(self)])


class _NoSuchDocument(TokenmillError, IndexError):
    pass


CacheSource: TypeAlias = Cache | Location | Sequence[Cache | Location]


def open_cache(
    path: CacheSource,
    split: str | None = None,
    *,
    attributes_dir: Location | None = None,
    storage_options: StorageOptions = None,
    verify_checksums: bool = True,
) -> Cache:
    """Open a split of a cache, or of a union of caches: by default `train`, or else the only one.

    A union has the fingerprint of one cache of all its documents, unless some members store 16-bit
    ids and others 32-bit ones. Members without a tokenizer must agree in their vocabulary's size
    and end token.

    Args:
        path: The cache's folder or URL. For a union, a glob, or a list of folders, URLs, globs,
            caches and views. It reads as one cache of all their documents, in that order.
        split: The split to read.
        attributes_dir: A folder or URL where `annotate` has put more of its attributes.
        storage_options: fsspec's options for a URL.
        verify_checksums: Check each page of tokens as it is read. False is faster on a large local
            cache, and serves damaged tokens without a word.
    """
    if not isinstance(verify_checksums, bool):
        raise TokenmillError(f"verify_checksums must be True or False, not {verify_checksums!r}.")
    if not isinstance(split, str | None):
        raise TokenmillError(f"split must be a string, not {split!r}.")
    return Cache(open_dataset(path, split, storage_options, attributes_dir, None, verify_checksums))


def open_dataset(
    cache: "CacheSource | Dataset",
    split: str | None = None,
    storage_options: StorageOptions = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    verify_checksums: bool = True,
) -> Dataset:
    """The dataset of whatever a user gave. Without `split`, an open cache keeps its own."""
    dataset = open_members(_listed(cache), split, storage_options, verify_checksums)
    if attributes_dir is not None:
        if dataset.steps:
            raise TokenmillError(
                "A view belongs to one split and its attributes. Pass attributes_dir= to "
                "open_cache, and make the view from that."
            )
        dataset = with_attributes_in(dataset, open_folder(attributes_dir, storage_options))
    return dataset if where is None else Cache(dataset).where(where)._dataset


def open_splits(caches: "CacheSource | None", storage_options: StorageOptions) -> list[Dataset]:
    """The splits of any number of caches. A path stands for all, and a `Cache` for its own."""
    splits = []
    for each in [] if caches is None else _listed(caches):
        if isinstance(each, Dataset):
            splits.append(each)
            continue
        for folder in matching_folders(each, storage_options):
            manifest = read_manifest(folder)
            splits += [Dataset.of(Part(folder, manifest, name)) for name in manifest.splits]
    return splits


def open_caches(caches: CacheSource, storage_options: StorageOptions) -> list[Part]:
    """One part of each stored cache that is named, for a change to all its splits."""
    splits = open_splits(caches, storage_options)
    return list({part.location: part for each in splits for part in each.parts.members}.values())


def _listed(given: Any) -> list[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    return [each._dataset if isinstance(each, Cache) else each for each in items]
