"""Dividing a group of linked documents into clusters, each of one that stays and its duplicates.

The members are taken from the most wanted to the least. Each is compared with the documents that
stay by then and share a key with it: the first for each key. It is a duplicate of the most similar,
if that reaches the threshold, and stays otherwise. So a document costs at most one comparison for
each band, and groups can be judged side by side.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of, starts_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.cache.parts.store import TokenStore
from tokenmill.cache.stored.format import MASK
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.prepare.annotators.duplicates.similarity import (
    ComparedText,
    compared_texts,
    has_prompts,
)
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
from tokenmill.randomness import Hashes

# A document gives way to one of a lower rank, whatever its score. Only the last two are judged:
# references are just read, and the old members of a union keep the verdicts that they have.
REFERENCE, OLD_HELD_OUT, OLD_TRAINING, HELD_OUT, TRAINING = range(5)

_BATCH_DOCUMENTS = 2**12
_REMEMBERED_SHINGLES = 2**22  # the texts of other documents are read again when needed
_SHINGLES_FOR_AN_ENTRY = 64  # what a document's arrays take beside its shingles


class Members(NamedTuple):
    """Whole groups. Documents are numbered through all the splits."""

    documents: Ints
    groups: Ints
    ranks: NDArray[np.int8]
    scores: NDArray[np.float64]
    clusters: Ints  # an old document's cluster, or the number that any other's would have alone
    old_duplicates: NDArray[np.bool_]
    shared_keys: Hashes  # bit `n % 64` is set if another document has its nth key
    keys: Hashes  # a row for each. The last key is a hash of the whole text

    def take(self, places: NDArray[Any]) -> "Members":
        return Members._make(column[places] for column in self)


class Verdicts(NamedTuple):
    documents: Ints
    duplicate: NDArray[np.bool_]
    cluster: Ints
    cluster_size: Ints
    similarity: NDArray[np.float64]  # NaN if none was measured


MEMBER_TYPES = np.int64, np.int64, np.int8, np.float64, np.int64, np.bool_, np.uint64, np.uint64
VERDICT_TYPES = np.int64, np.bool_, np.int64, np.int64, np.float64


@dataclass(frozen=True)
class Clusterer:
    """Judges groups of the documents of some splits."""

    readers: Sequence[Dataset]
    minhash: MinHash
    threshold: float | None  # None makes each group one cluster, unchecked

    @cached_property
    def firsts(self) -> Ints:
        """The number of each reader's first document, and then the total."""
        return bounds_of(np.array([reader.num_documents for reader in self.readers]))

    def judge(self, members: Members) -> Verdicts:
        """The verdicts of the members that need one. Every group must have such a member."""
        order = np.lexsort((members.documents, -members.scores, members.ranks, members.groups))
        members = members.take(order)
        if self.threshold is None:
            keepers, similarity = _first_in_group(members), np.full(len(order), np.nan)
        else:
            keepers, similarity = self._checked(members, self.threshold)
        least = members.clusters.copy()
        np.minimum.at(least, keepers, members.clusters)
        clusters, duplicate = least[keepers], keepers != np.arange(len(order))
        # Old members that were annotated apart may use one number for clusters of other groups.
        labels = members.groups.searchsorted(members.groups) * len(order)
        labels += np.unique(clusters, return_inverse=True)[1]
        _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        columns = members.documents, duplicate, clusters, sizes[labels], similarity
        return Verdicts._make(column[members.ranks >= HELD_OUT] for column in columns)

    def _checked(self, members: Members, threshold: float) -> tuple[Ints, NDArray[np.float64]]:
        """For each member, the place of the one that stays for it, and their similarity."""
        keepers, similarities = np.arange(len(members.ranks)), np.full(len(members.ranks), np.nan)
        bits = np.uint64(1) << (np.arange(self.minhash.bands + 1, dtype=np.uint64) % np.uint64(64))
        is_shared = members.shared_keys[:, None] & bits != 0
        texts = _MemberTexts(self, members)
        first_with_key: dict[int, int] = {}
        # A held-out duplicate is still evaluated on, so training documents must be checked with it.
        held_out_with_key: dict[int, int] = {}
        for place, rank in enumerate(members.ranks.tolist()):
            if place and members.groups[place] != members.groups[place - 1]:
                first_with_key, held_out_with_key = {}, {}
                texts.forget()
            texts.advance_to(place)
            keys = members.keys[place][is_shared[place]].tolist()
            candidates = set()
            if rank >= HELD_OUT:
                candidates |= {first_with_key[key] for key in keys if key in first_with_key}
            if rank == TRAINING and held_out_with_key:
                candidates |= {held_out_with_key[key] for key in keys if key in held_out_with_key}
            best = 0.0
            for other in sorted(candidates):
                similarity = texts.similarity(place, other)
                if similarity >= threshold and similarity > best:
                    keepers[place], similarities[place] = keepers[other], similarity
                    best = similarity
            stays = not best and not members.old_duplicates[place]
            if stays or rank in (OLD_HELD_OUT, HELD_OUT):
                table = first_with_key if stays else held_out_with_key
                for key in keys:
                    table.setdefault(key, place)
        return keepers, similarities

    def read(self, documents: Ints) -> Iterator[ComparedText]:
        """The documents' texts, in the order given."""
        for start in range(0, len(documents), _BATCH_DOCUMENTS):
            batch = documents[start : start + _BATCH_DOCUMENTS]
            owners = self.firsts.searchsorted(batch, "right") - 1
            stores = {n: self.readers[n].open_store() for n in np.unique(owners).tolist()}
            spans = np.empty((2, len(batch)), np.int64)
            for n, store in stores.items():
                spans[:, owners == n] = store.spans(batch[owners == n] - self.firsts[n])
            parts = starts_of(spans[1] - spans[0]) // BATCH_TOKENS
            for part in np.unique(parts):
                texts: dict[int, ComparedText] = {}
                for n, store in stores.items():
                    if len(places := np.flatnonzero((parts == part) & (owners == n))):
                        found = _documents_at(self.readers[n], store, *spans[:, places])
                        compared = compared_texts(self.minhash, self.readers[n], found)
                        texts.update(zip(places.tolist(), compared, strict=True))
                yield from (texts.pop(place) for place in sorted(texts))


def _first_in_group(members: Members) -> Ints:
    """For each member, the place of the one that stays for it if no match is checked."""
    may_stay = np.flatnonzero(~members.old_duplicates)
    firsts = may_stay[members.groups[may_stay].searchsorted(members.groups)]
    is_old = np.isin(members.ranks, (OLD_HELD_OUT, OLD_TRAINING))
    return np.where(is_old, np.arange(len(firsts)), firsts)


class _MemberTexts:
    """The texts of members, by their places. Only those that may be compared are ever read.

    They are read in batches as the judging advances. The latest used are remembered, which bounds
    the memory of a huge group, and any other is read again.
    """

    def __init__(self, clusterer: Clusterer, members: Members) -> None:
        self._clusterer, self._documents = clusterer, members.documents
        self._hashes = members.keys[:, -1]
        _, firsts, labels = np.unique(self._hashes, return_index=True, return_inverse=True)
        # Equal texts are read once, as the first. Equal conversations may differ in their masks.
        self._originals = firsts[labels]
        if any(map(has_prompts, clusterer.readers)):
            self._originals = np.arange(len(labels))
        self._is_read = np.zeros(len(labels), bool)
        self._is_read[self._originals[_may_be_compared(members)]] = True
        self._stream = clusterer.read(members.documents[self._is_read])
        self.forget()

    def forget(self) -> None:
        self._remembered: OrderedDict[int, ComparedText] = OrderedDict()
        self._shingles = 0

    def advance_to(self, place: int) -> None:
        """Call this for each member in turn."""
        if self._is_read[place]:
            self._remember(place, next(self._stream))

    def similarity(self, one: int, other: int) -> float:
        if self._hashes[one] == self._hashes[other]:
            return 1.0
        return self._text(one).similarity(self._text(other))

    def _text(self, place: int) -> ComparedText:
        place = int(self._originals[place])
        if place not in self._remembered:
            self._remember(place, next(self._clusterer.read(self._documents[place : place + 1])))
        self._remembered.move_to_end(place)
        return self._remembered[place]

    def _remember(self, place: int, text: ComparedText) -> None:
        while self._shingles > _REMEMBERED_SHINGLES and len(self._remembered) > 1:
            _, oldest = self._remembered.popitem(last=False)
            self._shingles -= len(oldest.whole) + _SHINGLES_FOR_AN_ENTRY
        self._remembered[place] = text
        self._shingles += len(text.whole) + _SHINGLES_FOR_AN_ENTRY


def _may_be_compared(members: Members) -> NDArray[np.bool_]:
    """Whether each member's text may be needed. In a group of equal texts, none is."""
    hashes = members.keys[:, -1]
    differs = hashes != hashes[members.groups.searchsorted(members.groups)]
    needed = np.isin(members.groups, members.groups[differs])
    if len(unjudged := np.flatnonzero(members.ranks < HELD_OUT)):
        judged_keys = members.keys[members.ranks >= HELD_OUT]
        needed[unjudged] &= np.isin(members.keys[unjudged], judged_keys).any(axis=1)
    needed[members.old_duplicates & (members.ranks == OLD_TRAINING)] = False
    return needed


def _documents_at(reader: Dataset, store: TokenStore, starts: Ints, ends: Ints) -> Documents:
    lengths = ends - starts
    tokens: Tokens = np.empty(lengths.sum(), store.dtype)
    store.copy(starts, lengths, tokens, starts_of(lengths))
    if LOSS_MASK not in reader.columns:
        return Documents(tokens, lengths)
    mask: Tokens = np.empty(len(tokens), np.uint8)
    store.copy(starts, lengths, mask, starts_of(lengths), MASK)
    return Documents(tokens, lengths, {LOSS_MASK: mask})
