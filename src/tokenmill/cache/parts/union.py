"""`Parts`: parts one after another, with documents numbered through them all.

One cache is the case of one part. Nothing is stored for a union: its fingerprint is worked out from
its parts, and is that of one cache of the same documents.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.documents import LINE_ENDS, Column
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.store import ShardStore
from tokenmill.cache.stored.origins import Origin, SourceTable
from tokenmill.cache.stored.shards import extended, fingerprint_of
from tokenmill.errors import TokenmillError
from tokenmill.storage.bucket import concurrently
from tokenmill.storage.local import LocalFolder
from tokenmill.tokenization.agreement import NamedVocabulary, breadth, widest

T = TypeVar("T")


class SharedRange(NamedTuple):
    """Documents that two lists of parts both hold, and the first one's number in each."""

    here: int
    there: int
    documents: int

    def clipped(self, first: int, stop: int) -> "SharedRange":
        """Those of its documents that lie from `first` to `stop` here."""
        low, high = max(first, self.here), min(stop, self.here + self.documents)
        return SharedRange(low, self.there + low - self.here, max(high - low, 0))


class Parts:
    """The parts of a dataset, in order, and what is true of them all."""

    def __init__(self, members: Iterable[Part], split: str | None = None) -> None:
        """With a `split`, the parts are that split of each member that has it."""
        self.members, self._asked = tuple(members), split
        # A snapshot need not hold anything out, but one with nothing to train on is a mistake.
        self._held = [
            number
            for number, member in enumerate(self.members)
            if split in (None, "train", *member.manifest.splits)
        ] or [0]
        held = (self.members[number] for number in self._held)
        self._parts = tuple(member.with_split(split or member.split) for member in held)
        self.split = self._parts[0].split
        self.firsts = list(accumulate((part.num_documents for part in self), initial=0))
        self.num_documents = self.firsts[-1]
        self.num_tokens = sum(part.num_tokens for part in self)
        self.widest = max(self, key=lambda part: breadth(part.vocabulary))
        self.vocabulary = self.widest.vocabulary
        self._check_vocabularies()

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.members, self._asked)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> Part:
        return self._parts[index]

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts)

    @property
    def location(self) -> str:
        """Where the parts are, for messages."""
        return listed_locations(self._parts)

    @property
    def name(self) -> str:
        """A short name, with no folder above the caches in it."""
        names = [*self._short_names.values()] or [self[0].location.rpartition("/")[2]]
        return "+".join(names) if len(names) <= 3 else f"{names[0]}+…+{names[-1]}"

    @property
    def dropped(self) -> dict[str, int]:
        """What the members' builds dropped, by reason."""
        counts = Counter[str]()
        for manifest in {member.location: member.manifest for member in self.members}.values():
            counts.update(manifest.dropped)
        return dict(counts)

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the members' splits. A union of different splits has no others."""
        if any(part.split != self.split for part in self):
            return (self.split,)
        return tuple(dict.fromkeys(name for each in self.members for name in each.manifest.splits))

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """What is stored beside the tokens. Line ends count only if every part has them."""
        counts = Counter(column for part in self for column in part.manifest.columns)
        return tuple(c for c, count in counts.items() if c is not LINE_ENDS or count == len(self))

    @cached_property
    def has_known_ends(self) -> bool:
        """Whether each document is a text between just the vocabulary's `before` and `after`.

        Ids that were imported, conversations and packed rows may have ends of their own.
        """
        return all(part.manifest.is_from_text() for part in self)

    @property
    def fingerprint(self) -> str:
        return self._prefix_fingerprints[-1]

    @cached_property
    def erased(self) -> Ints:
        """The numbers of the erased documents, ascending. Padding is stored in their places."""
        pairs = zip(self, self.firsts, strict=False)
        return np.concatenate([np.array(p.erased.documents, np.int64) + at for p, at in pairs])

    def erased_within(self, start: int, stop: int) -> Ints:
        return self.erased[slice(*self.erased.searchsorted([start, stop]))]

    def is_erased(self, documents: Ints) -> NDArray[np.bool_]:
        return self.erased.searchsorted(documents, "right") > self.erased.searchsorted(documents)

    @cached_property
    def store(self) -> ShardStore:
        return self.open_store()

    @cached_property
    def sources(self) -> SourceTable:
        """All the members' source files. A name that an earlier one has gets a folder before it."""
        if len(self.members) == 1:
            return self.members[0].sources
        records: dict[str, int] = {}
        for number, table in enumerate((member.sources for member in self.members), 1):
            prefix = ""
            while any(prefix + name in records for name in table.records):
                prefix += f"member-{number}/"
            records |= {prefix + name: count for name, count in table.records.items()}
        return SourceTable(records.items())

    def open_store(self) -> ShardStore:
        """A new store. The pages that it keeps in memory are freed with it."""
        first_records = partial(_first_records, self.members, self._held)
        return ShardStore.open(self.map(Part.open_files), self.vocabulary.dtype, first_records)

    def map(self, read: Callable[[Part], T]) -> list[T]:
        """Read something of each part: many at once, if any is in a bucket."""
        if all(isinstance(part.folder, LocalFolder) for part in self):
            return [read(part) for part in self]
        return concurrently(read, self._parts)

    def with_split(self, split: str) -> "Parts":
        return Parts(self.members, split)

    def replaced(self, change: Callable[[Part], Part]) -> "Parts":
        """The same parts, with each member opened in another way."""
        return Parts(map(change, self.members), self._asked)

    def locate(self, document: int) -> tuple[Part, int]:
        """The part that holds a document, and the document's number in that part."""
        index = bisect_right(self.firsts, document) - 1
        return self[index], document - self.firsts[index]

    def origin(self, document: int) -> Origin:
        """A document's file and record, as its own part names them."""
        part, _ = self.locate(document)
        return part.sources.origin(int(self.store.own_origins(np.array([document]))[0]))

    def member_of(self, document: int) -> str | None:
        """A short name of the cache that holds a document, or None if there is only one."""
        return self._short_names.get(self.locate(document)[0].location)

    def named(self, fingerprint: str) -> "Parts | None":
        """The first few parts, or the one part, that has a fingerprint."""
        if fingerprint == self.fingerprint:
            return self
        if fingerprint in self._prefix_fingerprints:
            return Parts(self._parts[: self._prefix_fingerprints.index(fingerprint) + 1])
        return next((Parts([part]) for part in self if part.fingerprint == fingerprint), None)

    def shared_with(self, other: "Parts") -> list[SharedRange]:
        """The documents that both hold, because they share parts or one begins with the other."""
        found = [
            SharedRange(here, there, count)
            for identity in self._places.keys() & other._places.keys()
            for here, count in self._places[identity]
            for there, _ in other._places[identity]
        ]
        joined: list[SharedRange] = []
        for each in sorted(found, key=lambda each: (each.there - each.here, each.here)):
            last = joined[-1] if joined else None
            aligned = last and last.there - last.here == each.there - each.here
            if last and aligned and each.here <= last.here + last.documents:
                count = max(last.documents, each.here + each.documents - last.here)
                joined[-1] = last._replace(documents=count)
            else:
                joined.append(each)
        return sorted(joined)

    def overlaps(self, other: "Parts") -> bool:
        """Whether `shared_with` finds anything. It is quicker."""
        return not self._places.keys().isdisjoint(other._places.keys())

    def renumbered(self, documents: Ints, other: "Parts") -> Ints:
        """The numbers here, ascending, of those of another's documents that these parts hold."""
        found = [documents[:0]]
        for here, there, count in self.shared_with(other):
            inside = (there <= documents) & (documents < there + count)
            found.append(documents[inside] + (here - there))
        return np.unique(np.concatenate(found))

    def begins_with(self, other: "Parts") -> bool:
        return SharedRange(0, 0, other.num_documents) in self.shared_with(other)

    @cached_property
    def _short_names(self) -> dict[str, str]:
        names = short_names(self)
        return names if len(names) > 1 else {}

    @cached_property
    def _prefix_fingerprints(self) -> list[str]:
        """The fingerprint of the first part, of the first two, and so on."""
        if len(self) == 1:
            return [self[0].fingerprint]
        found, whole, vocabulary = [], 0, self[0].vocabulary
        terms = self.map(Part.polynomial)
        for part, term, documents in zip(self, terms, self.firsts[1:], strict=True):
            whole = extended(whole, term, part.num_documents)
            vocabulary = max(vocabulary, part.vocabulary, key=breadth)
            found.append(fingerprint_of(whole, documents, vocabulary))
        return found

    @cached_property
    def _places(self) -> dict[tuple[str, int], list[tuple[int, int]]]:
        """The first document and the count of each part, and of each run from the first part on.

        They are keyed by fingerprint. Equal caches in different folders hold different documents,
        so those are numbered too. Views of one cache put its part in several places.
        """
        places: dict[tuple[str, int], list[tuple[int, int]]] = {}
        folders: dict[str, dict[str, int]] = {}
        for part, first in zip(self, self.firsts, strict=False):
            equals = folders.setdefault(part.fingerprint, {})
            identity = part.fingerprint, equals.setdefault(part.location, len(equals))
            places.setdefault(identity, []).append((first, part.num_documents))
        for fingerprint, count in zip(self._prefix_fingerprints[1:], self.firsts[2:], strict=True):
            places.setdefault((fingerprint, 0), []).append((0, count))
        return places

    def _check_vocabularies(self) -> None:
        named = [
            NamedVocabulary(part.location, part.vocabulary, partial(getattr, part, "tokenizer"))
            for part in self
        ]
        widest("caches", named)
        # Packings cut documents by these ids, so they must be the same for every document.
        ids = self.vocabulary
        for part in self:
            own = part.vocabulary
            if (own.before, own.after) != (ids.before, ids.after):
                raise TokenmillError(
                    f"The documents of {part.location} have the ids {list(own.before)} before and "
                    f"{list(own.after)} after them, and those of {self.widest.location} have "
                    f"{list(ids.before)} and {list(ids.after)}. A union needs the same in all. "
                    "Build or import them with the same tokenizer and end token, or give them to "
                    "a Mixture as separate sources."
                )


def covering_parts(candidates: Sequence[Parts]) -> Parts | None:
    """The one that begins with each of the others, so that its numbers hold in them all."""
    largest = max(candidates, key=lambda parts: parts.num_documents)
    return largest if all(map(largest.begins_with, candidates)) else None


def short_names(parts: Iterable[Part]) -> dict[str, str]:
    """Each location's last folders: as few as tell them apart, since reports are passed on."""
    paths = {part.location: part.location.split("/") for part in parts}
    for depth in range(1, max(map(len, paths.values())) + 1):
        names = {location: "/".join(path[-depth:]) for location, path in paths.items()}
        if len(set(names.values())) == len(paths):
            break
    return names


def listed_locations(parts: Sequence[Part], most: int = 3) -> str:
    """The locations of the first few parts, as a phrase."""
    names = [part.location for part in parts[:most]]
    if len(parts) > most:
        names.append(f"{len(parts) - most:,} more")
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _first_records(members: Sequence[Part], held: Sequence[int]) -> list[int]:
    """The number that some members' first records have among the records of them all."""
    counts = (sum(member.sources.records.values()) for member in members[:-1])
    firsts = list(accumulate(counts, initial=0))
    return [firsts[number] for number in held]
