"""How often a view holds each erased document, once the values that decided it are gone.

`erase` records that in the cache for the views whose indexes it finds. For any other view, it is
worked out from a loader's state: from the state's sketch, or for a few documents from its totals.
An answer counts only if it gives the view the fingerprint that the state has.

A sketch is an erasure code. Each set bit of each document's count adds a 64-bit hash, by XOR, to
one of a few words. The other documents' counts are known, so each word gives 64 linear equations.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index
from tokenmill.cache.parts.store import TokenStore
from tokenmill.cache.views.group_index import GroupIndex
from tokenmill.cache.views.selection import digest_of, fingerprint_of, in_passes
from tokenmill.randomness import Hashes, hashes, key_for

# Frozen, since states hold sketches. A prime, so that no regular pattern falls into one word.
SKETCH_WORDS = 31
_COUNT_BITS = 24  # a block holds no more copies than this can count
_MOST_BRANCHES = 2**21  # of the search by totals, which then gives up
_MOST_HASHED = 2**28  # documents that it goes through to try its answers, likewise


class SavedView(NamedTuple):
    """What a loader's state says of a view."""

    fingerprint: str
    documents: int
    tokens: int
    sketch: str | None


def occurrences(documents: Ints, ascending: Ints) -> Ints:
    """How often each document is among some ascending numbers."""
    return ascending.searchsorted(documents, "right") - ascending.searchsorted(documents)


def copies_in(view: Index, documents: Ints) -> Ints:
    """How often a view's index holds each of some ascending documents. It reads only near them."""
    numbers, bounds = view.columns["documents"], _block_bounds(view)
    counts = np.zeros(len(documents), np.int64)
    if len(bounds) == 1:
        return counts
    # A block begins with its least document.
    edges = np.append(documents.searchsorted(numbers[bounds[:-1]]), len(documents))
    for block in np.flatnonzero(np.diff(edges)):
        held, own = np.sort(numbers[bounds[block] : bounds[block + 1]]), slice(*edges[block:][:2])
        counts[own] = occurrences(documents[own], held)
    return counts


def sketch_of(view: Index) -> bytes:
    """A view's sketch. It takes one pass over the numbers in its index."""
    words = np.zeros(SKETCH_WORDS, "<u8")
    for low, high in pairwise(_block_bounds(view).tolist()):
        documents = view.columns["documents"][low:high]
        _add_terms(words, documents, np.zeros_like(documents))
    return base64.b64encode(words.tobytes())


def group_sketches(groups: GroupIndex) -> bytes:
    """The sketches of all a view's groups from one pass, a line for each in the names' order."""
    words = np.zeros((len(groups.numbers), SKETCH_WORDS), "<u8")
    for documents, numbers in groups.blocks():
        _add_terms(words.ravel(), documents, numbers)
    return b"\n".join(base64.b64encode(own.tobytes()) for own in words)


def _add_terms(words: Hashes, documents: Ints, sketches: Ints) -> None:
    """Add a block's pieces, each to the sketch in `words` that has its number."""
    first = int(documents.min())
    counts = np.bincount(documents - first)
    places = np.zeros_like(counts)
    places[documents - first] = sketches * SKETCH_WORDS + documents % SKETCH_WORDS
    for bit in range(int(counts.max()).bit_length()):
        held = np.flatnonzero(counts >> bit & 1)
        np.bitwise_xor.at(words, places[held], _terms(first + held, bit))


def _block_bounds(view: Index) -> Ints:
    """Where the pieces of each block that has any begin, and where the last end."""
    return np.unique(np.append(0, view.columns["block_ends"][:]))


class Recovery:
    """Finds the counts of some documents that turn a view into a saved one."""

    def __init__(
        self,
        view: TokenStore,
        index: Index,
        block_starts: Sequence[int],
        whole_fingerprint: str,
        documents: Ints,
    ) -> None:
        self._view, self._index, self._whole = view, index, whole_fingerprint
        self._documents, self._counts = documents, copies_in(index, documents)
        starts, ends = view.whole.spans(documents)
        self._lengths = ends - starts
        blocks = pairwise([*block_starts, view.whole.num_documents])
        self._blocks = [block for block in blocks if np.ptp(documents.searchsorted(block))]
        self._copies: dict[int, Ints] = {}
        self._other_blocks = index.totals["digest"] - self._digest(self._counts)

    def counts(self, saved: SavedView, own_sketch: str, known: Iterable[Ints]) -> Ints | None:
        """The counts, or None if none are found. Those of `known` views are tried too."""
        copies = saved.documents - self._view.num_documents + int(self._counts.sum())
        tokens = saved.tokens - self._view.num_tokens + int(self._counts @ self._lengths)
        if saved.fingerprint == self._whole:  # it held every document once
            return np.ones_like(self._counts)
        if copies < 0 or tokens < copies:
            return None
        for counts in chain(self._from_sketch(saved.sketch, own_sketch), known):
            if counts.sum() == copies and self.fingerprint(counts) == saved.fingerprint:
                return counts
        tries = _MOST_HASHED // sum(stop - start + 2**11 for start, stop in self._blocks) + 2
        found = chain(*(_with_totals(self._lengths, copies, tokens, most) for most in (1, 64)))
        for _, counts in zip(range(tries), found, strict=False):
            if self.fingerprint(counts) == saved.fingerprint:
                return counts
        return None

    def _from_sketch(self, saved: str | None, own: str) -> Iterator[Ints]:
        """The counts that give the saved sketch, if they differ from these in 1 bit, 2 bits..."""
        if saved is None or len(saved) != len(own):
            return
        ours, theirs = (np.frombuffer(base64.b64decode(each), "<u8") for each in (own, saved))
        places = [np.flatnonzero(self._documents % SKETCH_WORDS == n) for n in range(SKETCH_WORDS)]
        for bits in range(1, min(_COUNT_BITS, 64 // max(map(len, places))) + 1):
            counts = self._counts.copy()
            for own_places, difference in zip(places, (ours ^ theirs).tolist(), strict=True):
                terms = _terms(self._documents[own_places, None], np.arange(bits))
                if (chosen := _xor_subset(terms.ravel().tolist(), difference)) is None:
                    break
                for number, place in enumerate(own_places):
                    counts[place] ^= chosen >> number * bits & (1 << bits) - 1
            else:
                yield counts

    def fingerprint(self, counts: Ints) -> str:
        """The view's fingerprint, if it held the documents so often."""
        pieces = self._view.num_documents + int(counts.sum() - self._counts.sum())
        totals = {"pieces": pieces, "digest": self._other_blocks + self._digest(counts)}
        return fingerprint_of(Index({}, totals), self._whole)

    def _digest(self, counts: Ints) -> int:
        """What the blocks with these documents add to the view's digest."""
        digest = 0
        for start, stop in self._blocks:
            if start not in self._copies:
                self._copies = {start: self._view.copies(start, stop)}
            copies, own = self._copies[start], slice(*self._documents.searchsorted([start, stop]))
            copies[self._documents[own] - start] = counts[own]
            digest += digest_of(start + in_passes(copies)[0])
        return digest


def _terms(documents: Ints, bits: Ints | int) -> Hashes:
    return hashes(key_for(0, "sketch"), documents * _COUNT_BITS + bits)


def _xor_subset(terms: list[int], wanted: int) -> int | None:
    """A bit for each term, set for some whose XOR is `wanted`. This is Gaussian elimination."""
    basis: dict[int, tuple[int, int]] = {}  # by highest bit: a value, and the terms that give it

    def reduced(value: int, chosen: int) -> tuple[int, int]:
        while pivot := basis.get(value.bit_length()):
            value, chosen = value ^ pivot[0], chosen ^ pivot[1]
        return value, chosen

    for number, term in enumerate(terms):
        value, chosen = reduced(term, 1 << number)
        if value:
            basis[value.bit_length()] = value, chosen
    rest, chosen = reduced(wanted, 0)
    return None if rest else chosen


def _with_totals(lengths: Ints, copies: int, tokens: int, most: int) -> Iterator[Ints]:
    """Counts of up to `most` for each length that add up to so many copies and tokens."""
    if copies % len(lengths) == 0:  # a takedown often took documents that the view treated alike
        yield np.full(len(lengths), copies // len(lengths))
    order = np.argsort(-lengths, kind="stable")
    falling, counts = lengths[order].tolist(), np.zeros(len(lengths), np.int64)
    sums = list(accumulate(falling, initial=0))
    path = [0] * (len(falling) + 1)  # the counts so far, from its second place on
    waiting = [(0, 0, copies, tokens)]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return
        done, count, copies, tokens = waiting.pop()
        path[done] = count
        if not copies and not tokens:
            counts[:] = 0
            counts[order[:done]] = path[1 : done + 1]
            yield counts.copy()
        elif 0 < copies <= most * (len(falling) - done):
            least, longest = copies * falling[-1], copies * falling[done]
            if most == 1:
                least, longest = sums[-1] - sums[-1 - copies], sums[done + copies] - sums[done]
            if least <= tokens <= longest:
                for count in range(min(most, copies), -1, -1):
                    waiting.append(
                        (done + 1, count, copies - count, tokens - count * falling[done])
                    )
