"""The runs of words that stand for evaluation items, and finding them in batches of texts.

A pattern matches by its letters alone, from the start of a word to the end of one. So the words
in between may be divided in any way, and a text's patterns cannot be listed by counting words.
Each pattern is known by its first letters, its anchor, and by its length. A text's anchors are
looked up at every word, and only the few that are known are checked against the whole pattern.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, ranges
from tokenmill.prepare.annotators.array_words import Words, in_windows
from tokenmill.randomness import GOLDEN, Hashes, hashes, mix

_WIDTHS = 8, 16, 32  # bytes in an anchor: the most of these that the pattern has
_FILTER_BITS = 32  # for each anchor
_CANDIDATES = 2**19  # checked at a time


class Patterns(NamedTuple):
    """Runs of words, each with the text that it is from."""

    starts: Ints
    stops: Ints
    texts: Ints


def choose_patterns(
    words: Words, owners: Ints, *, ngram: int, min_words: int, max_shared: int
) -> Patterns:
    """What to look for: n-grams, whole texts, and the stretches between a text's boilerplate.

    Boilerplate is any run of `min_words` that more than `max_shared` different items share.
    """
    starts, stops = words.bounds[:-1], words.bounds[1:]
    wholes = words.hashes(starts, stops)
    contents = np.zeros(owners.max(initial=0) + 1, np.uint64)  # copies of an item count once
    np.add.at(contents, owners, wholes)

    firsts, counts = words.ngrams(min_words)
    runs = words.hashes(firsts, firsts + min_words)
    shared = firsts[_are_shared(runs, contents[owners].repeat(counts), max_shared)]
    depth = np.zeros(words.bounds[-1] + 1, np.int32)
    depth[shared] += 1
    depth[shared + min_words] -= 1
    is_own = np.cumsum(depth[:-1]) == 0
    own_before = bounds_of(is_own)

    firsts, _ = words.ngrams(ngram)
    firsts = firsts[own_before[firsts + ngram] - own_before[firsts] >= min_words]
    whole = ~_are_shared(wholes, contents[owners], max_shared)
    cuts = np.union1d(np.flatnonzero(is_own[1:] != is_own[:-1]) + 1, words.bounds)
    own = is_own[cuts[:-1]]
    starts = np.concatenate([firsts, starts[whole], cuts[:-1][own]])
    stops = np.concatenate([firsts + ngram, stops[whole], cuts[1:][own]])
    long = stops - starts >= min_words
    return Patterns(starts[long], stops[long], words.bounds.searchsorted(starts[long], "right") - 1)


def _are_shared(values: Hashes, holders: Hashes, most: int) -> NDArray[np.bool_]:
    _, distinct = np.unique(hashes(values, holders), return_index=True)
    held, counts = np.unique(values[distinct], return_counts=True)
    return np.isin(values, held[counts > most])


class PatternIndex:
    """Some patterns, and the items that they stand for."""

    def __init__(self, words: Words, starts: Ints, stops: Ints, items: Ints) -> None:
        self._items = _Multimap(words.hashes(starts, stops), items)
        offsets = words.offsets[starts]
        lengths = words.offsets[stops] - offsets
        self._narrowest = int(lengths.min(initial=_WIDTHS[0]))
        self._longest = int(lengths.max(initial=0))
        tiers = np.searchsorted(_WIDTHS[1:], lengths, "right")
        self._lengths = {
            tier: _Multimap(anchors[tiers == tier], lengths[tiers == tier])
            for tier, anchors in enumerate(self._anchors(words, offsets))
            if (tiers == tier).any()
        }

    def find(self, texts: Sequence[str]) -> tuple[Ints, Ints]:
        """A text's number and an item, for each of the item's patterns that is in the text."""
        found = [np.empty((2, 0), np.int64)]
        for owners, words in in_windows(texts, letters=self._longest):
            for starts, lengths in self._candidates(words):
                holders = words.bounds.searchsorted(starts, "right") - 1
                ends = words.offsets[starts] + lengths
                stops = np.minimum(words.offsets.searchsorted(ends), words.bounds[holders + 1])
                fits = words.offsets[stops] == ends
                known, patterns = self._items.places(words.hashes(starts[fits], stops[fits]))
                found.append(_distinct(owners[holders[fits][known]], patterns))
        return self._items.expand(*_distinct(*np.hstack(found)))

    def _candidates(self, words: Words) -> Iterator[tuple[Ints, Ints]]:
        """Words at which a pattern may start, each with that pattern's length in bytes."""
        for tier, anchors in enumerate(self._anchors(words, words.offsets[:-1])):
            if lengths := self._lengths.get(tier):
                starts, places = lengths.places(anchors)
                totals = np.cumsum(lengths.counts(places))
                cuts = np.flatnonzero(np.diff(totals // _CANDIDATES)) + 1
                yield from map(lengths.expand, np.split(starts, cuts), np.split(places, cuts))

    def _anchors(self, words: Words, offsets: Ints) -> Iterator[Hashes]:
        """For each width, a hash of that many bytes of the letters from each offset on."""
        padded = words.letters + bytes(_WIDTHS[-1])
        eights: Hashes = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
        anchors = eights[offsets]
        yield (anchors & np.uint64(2 ** (8 * self._narrowest) - 1)) * np.uint64(GOLDEN)
        for width in range(8, _WIDTHS[-1], 8):
            anchors *= np.uint64(GOLDEN)
            anchors ^= anchors >> np.uint64(32)
            anchors += eights[width:][offsets]
            if width + 8 in _WIDTHS:
                yield anchors * np.uint64(GOLDEN)


class _Multimap:
    """The distinct values of each of some hashes. A bit for each hash turns most others away."""

    def __init__(self, keys: Hashes, values: Ints) -> None:
        _, distinct = np.unique(hashes(mix(keys.copy()), values), return_index=True)
        order = distinct[keys[distinct].argsort()]
        self._keys, counts = np.unique(keys[order], return_counts=True)
        self._values, self._bounds = values[order].astype(np.int32), bounds_of(counts)
        bits = max((len(self._keys) * _FILTER_BITS).bit_length(), 16)
        self._shift, self._filter = np.uint64(67 - bits), np.zeros(2**bits // 8, np.uint8)
        np.bitwise_or.at(self._filter, *self._bits(self._keys))

    def places(self, keys: Hashes) -> tuple[Ints, Ints]:
        """Which of some hashes are known, and their places here."""
        slots, bits = self._bits(keys)
        likely = np.flatnonzero((self._filter.take(slots) & bits) != 0)
        places = self._keys.searchsorted(keys[likely])
        known = self._keys.take(places, mode="clip") == keys[likely]
        return likely[known], places[known]

    def counts(self, places: Ints) -> Ints:
        return self._bounds[places + 1] - self._bounds[places]

    def expand(self, labels: Ints, places: Ints) -> tuple[Ints, Ints]:
        """Each value at the places, beside its place's label."""
        counts = self.counts(places)
        values = self._values[ranges(self._bounds[places], counts)]
        return labels.repeat(counts), values.astype(np.int64)

    def _bits(self, keys: Hashes) -> tuple[Ints, NDArray[np.uint8]]:
        spare = (keys >> (self._shift - np.uint64(3))).astype(np.uint8) & np.uint8(7)
        return (keys >> self._shift).view(np.int64), np.uint8(1) << spare


def _distinct(ones: Ints, others: Ints) -> Ints:
    """The distinct pairs of numbers below 2**31, as two rows."""
    return np.array(np.divmod(np.unique(ones << 31 | others), 2**31))
