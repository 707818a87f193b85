"""Dividing a group of linked documents into clusters, each of one that stays and its duplicates.

The members are taken from the most wanted to the least. Each is compared with the documents that
stay by then and share a key with it: the first for each key. It is a duplicate of the most similar,
if that reaches the threshold, and stays otherwise. So a document costs at most one comparison for
each band, and groups can be judged side by side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of, starts_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.cache.format import MASK
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.prepare.annotators.duplicates.similarity import ComparedText, compared_texts
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
from tokenmill.randomness import Hashes

# A document gives way to one of a lower rank, whatever its score.
REFERENCE, HELD_OUT, TRAINING = range(3)

_BATCH_DOCUMENTS = 2**12
_REMEMBERED_SHINGLES = 2**23  # of documents that stay; the others are read again when needed
_SHINGLES_FOR_AN_ENTRY = 64  # what a document's arrays take beside its shingles


class Members(NamedTuple):
    """Whole groups. Documents are numbered through all the splits."""

    documents: Ints
    groups: Ints
    scores: NDArray[np.float64]
    shared_keys: Hashes  # bit `n % 64` is set if another document has its nth key


class Verdicts(NamedTuple):
    documents: Ints
    duplicate: NDArray[np.bool_]
    cluster: Ints
    cluster_size: Ints
    similarity: NDArray[np.float64]  # NaN if none was measured


MEMBER_TYPES = np.int64, np.int64, np.float64, np.uint64
VERDICT_TYPES = np.int64, np.bool_, np.int64, np.int64, np.float64


@dataclass(frozen=True)
class Clusterer:
    readers: Sequence[Dataset]
    ranks: Sequence[int]  # of each reader
    minhash: MinHash
    threshold: float | None  # None makes each group one cluster, unchecked

    @cached_property
    def firsts(self) -> Ints:
        """The number of each reader's first document, and then the total."""
        return bounds_of(np.array([reader.num_documents for reader in self.readers]))

    def judge(self, members: Members) -> Verdicts:
        ranks = np.array(self.ranks)[self._readers_of(members.documents)]
        order = np.lexsort((members.documents, -members.scores, ranks, members.groups))
        members = Members(*(column[order] for column in members))  # type: ignore[arg-type]
        if self.threshold is None:
            keepers = members.groups.searchsorted(members.groups)
            similarity = np.full(len(order), np.nan)
        else:
            keepers, similarity = self._checked(members, ranks[order], self.threshold)
        numbers = self._cluster_numbers(members.documents)
        first = numbers.copy()
        np.minimum.at(first, keepers, numbers)
        duplicate, sizes = keepers != np.arange(len(order)), np.bincount(keepers)
        return Verdicts(members.documents, duplicate, first[keepers], sizes[keepers], similarity)

    def _cluster_numbers(self, documents: Ints) -> Ints:
        """The documents' numbers if each view were its whole split."""
        numbers, owners = np.empty_like(documents), self._readers_of(documents)
        for owner in np.unique(owners).tolist():
            own = owners == owner
            numbers[own] = self.numbers_in_splits(owner, documents[own] - self.firsts[owner])
        return numbers

    def numbers_in_splits(self, owner: int, documents: Ints) -> Ints:
        """The same, for documents that are numbered within one reader."""
        before = sum(reader.whole.num_documents for reader in self.readers[:owner])
        return before + self.readers[owner].store.numbers(documents)

    def _checked(
        self, members: Members, ranks: Ints, threshold: float
    ) -> tuple[Ints, NDArray[np.float64]]:
        """For each member, the place of the one that stays for it, and their similarity."""
        keepers, similarities = np.arange(len(ranks)), np.full(len(ranks), np.nan)
        bits = np.uint64(1) << (np.arange(self.minhash.bands + 1, dtype=np.uint64) % np.uint64(64))
        remembered = _RememberedTexts()
        first_with_key: dict[int, int] = {}
        # A held-out duplicate is still evaluated on, so training documents must be checked with it.
        held_out_with_key: dict[int, int] = {}
        for place, text in enumerate(self._read(members.documents)):
            if place and members.groups[place] != members.groups[place - 1]:
                first_with_key, held_out_with_key, remembered = {}, {}, _RememberedTexts()
            keys = text.keys[members.shared_keys[place] & bits != 0].tolist()
            tables = {HELD_OUT: [first_with_key], TRAINING: [first_with_key, held_out_with_key]}
            candidates = {
                table[key] for table in tables.get(ranks[place], []) for key in keys if key in table
            }
            best = 0.0
            for other in sorted(candidates):
                if other not in remembered.texts:
                    remembered.add(other, next(self._read(members.documents[other : other + 1])))
                similarity = text.similarity(remembered.texts[other])
                if similarity >= threshold and similarity > best:
                    keepers[place], similarities[place] = keepers[other], similarity
                    best = similarity
            stays = keepers[place] == place
            if stays or ranks[place] == HELD_OUT:
                table = first_with_key if stays else held_out_with_key
                for key in keys:
                    table.setdefault(key, place)
                remembered.add(place, text)
        return keepers, similarities

    def _readers_of(self, documents: Ints) -> Ints:
        return self.firsts.searchsorted(documents, "right") - 1

    def _read(self, documents: Ints) -> Iterator[ComparedText]:
        """The documents' texts, in the order given."""
        for start in range(0, len(documents), _BATCH_DOCUMENTS):
            batch = documents[start : start + _BATCH_DOCUMENTS]
            owners, spans = self._readers_of(batch), np.empty((2, len(batch)), np.int64)
            # The pages that a copy of a reader keeps leave memory with it.
            readers = {n: self.readers[n].reopened() for n in np.unique(owners).tolist()}
            for n, reader in readers.items():
                spans[:, owners == n] = reader.store.spans(batch[owners == n] - self.firsts[n])
            parts = starts_of(spans[1] - spans[0]) // BATCH_TOKENS
            for part in np.unique(parts):
                texts: dict[int, ComparedText] = {}
                for n, reader in readers.items():
                    if len(places := np.flatnonzero((parts == part) & (owners == n))):
                        found = _documents_at(reader, *spans[:, places])
                        compared = compared_texts(self.minhash, reader, found)
                        texts.update(zip(places.tolist(), compared, strict=True))
                yield from (texts[place] for place in sorted(texts))


class _RememberedTexts:
    """Texts by their place. It starts again when it is full, which bounds a huge group's memory."""

    def __init__(self) -> None:
        self.texts: dict[int, ComparedText] = {}
        self._shingles = 0

    def add(self, place: int, text: ComparedText) -> None:
        if self._shingles > _REMEMBERED_SHINGLES:
            self.texts, self._shingles = {}, 0
        self.texts[place] = text
        self._shingles += len(text.whole) + _SHINGLES_FOR_AN_ENTRY


def _documents_at(reader: Dataset, starts: Ints, ends: Ints) -> Documents:
    lengths = ends - starts
    tokens: Tokens = np.empty(lengths.sum(), reader.store.dtype)
    reader.store.copy(starts, lengths, tokens, starts_of(lengths))
    if LOSS_MASK not in reader.columns:
        return Documents(tokens, lengths)
    mask: Tokens = np.empty(len(tokens), np.uint8)
    reader.store.copy(starts, lengths, mask, starts_of(lengths), MASK)
    return Documents(tokens, lengths, {LOSS_MASK: mask})
