"""An index of the patterns of evaluation items, and finding them in batches of texts.

A pattern matches by its letters alone, from the start of a word to the end of one. So the words in
between may be divided in any way, and a text's patterns cannot be listed by counting words:

1. At every word, the next letters are hashed as an anchor, which a Bloom filter mostly turns away.
2. A table gives the lengths of the patterns that start with that anchor.
3. Where such a length ends at the end of a word, another table gives the items for those letters.

Anchors have a few widths, each with a filter. Nearly all are wide, and those share a first filter,
the gate, so that most words are tested once.

The index is a few plain arrays, about 27 bytes for each pattern, so that workers can share it.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, distinct, ranges
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.words import Words, in_windows
from tokenmill.prepare.kernels import Bytes, drop_repeats, eight_bytes, inline, kernel, mixed
from tokenmill.randomness import Hashes, mix

Int32s: TypeAlias = NDArray[np.int32]

_WIDTHS = 32, 16, 8, 4, 2, 1  # bytes in an anchor. A pattern has the first that it fills
_GATE_WIDTH = 16
_ANCHORS_FOR_A_FILTER_WORD, _ANCHORS_FOR_A_GATE_WORD = 4, 6
_KEYS_FOR_A_BUCKET = 4
_LENGTH_MASK = np.uint64(2**31 - 1)  # the bits of an anchor that hold its pattern's length instead
_FACTORS = mix(np.arange(1, 5, dtype=np.uint64)) | np.uint64(1)
_32 = np.uint64(32)


class PatternIndex(NamedTuple):
    """`anchors` and `hashes` ascend. Their buckets tell where to start looking for a value."""

    gate: Hashes  # a Bloom filter of the start of every pattern of `_GATE_WIDTH` bytes or more
    filters: dict[int, Hashes]  # one for each width of anchor that occurs
    longest: int  # the bytes of the longest pattern
    anchors: Hashes
    anchor_buckets: Int32s
    hashes: Hashes  # of each pattern's letters, once for each item that has it
    hash_buckets: Int32s
    items: Int32s

    @staticmethod
    def of(words: Words, starts: Int32s, stops: Int32s, items: Int32s) -> "PatternIndex":
        """The index of some runs of words, each of which stands for an item."""
        hashes = hash_runs(words, starts, stops)
        items = items[hashes.argsort()]
        hashes.sort()
        count = _drop_repeated_items(hashes, items, int(items.max(initial=0)) + 1)
        hashes, items = hashes[:count], items[:count]

        widths, longest = _widths(words.offsets, starts, stops)
        gate = _filter(words, starts[widths >= _GATE_WIDTH], _GATE_WIDTH, _ANCHORS_FOR_A_GATE_WORD)
        filters = {}
        for width in _WIDTHS:
            if len(own := starts[widths == width]):
                filters[width] = _filter(words, own, width, _ANCHORS_FOR_A_FILTER_WORD)
        anchors = _anchors(words, starts, stops, widths)
        anchors.sort()
        anchors = anchors[: drop_repeats(anchors)]
        tables = anchors, _buckets(anchors), hashes, _buckets(hashes), items
        shared: list[NDArray[Any]] = [gate, *filters.values(), *tables]
        for table in shared:
            table.flags.writeable = False  # so that workers share it
        return PatternIndex(gate, filters, longest, *tables)

    def find(self, texts: Texts) -> tuple[Ints, Ints]:
        """A text's number and an item, for each of the item's patterns that is in the text."""
        found = [np.empty(0, np.int64)]
        tables = self.anchors, self.anchor_buckets, self.hashes, self.hash_buckets
        for first, words in in_windows(texts, letters=self.longest):
            every = np.arange(words.bounds[-1])
            gated = _passing(words, every, _GATE_WIDTH, self.gate)
            for width, bloom in self.filters.items():
                likely = _passing(words, gated if width >= _GATE_WIDTH else every, width, bloom)
                if len(matches := _matches(words, likely, width, *tables)):
                    found.append(distinct(matches) + (first << 32))
        numbers, places = np.divmod(distinct(np.concatenate(found)), 2**32)
        counts = self.hashes.searchsorted(self.hashes[places], "right") - places
        return numbers.repeat(counts), self.items[ranges(places, counts)].astype(np.int64)


def hash_runs(words: Words, starts: Int32s, stops: Int32s) -> Hashes:
    """A hash of the letters of each run of words. It is 0 for no letters."""
    return _hash_runs(words.letters, words.offsets, starts, stops)


@kernel
def _hash_runs(letters: Bytes, offsets: Ints, starts: Int32s, stops: Int32s) -> Hashes:
    hashes = np.empty(len(starts), np.uint64)
    for run in range(len(starts)):
        hashes[run] = _hash(letters, offsets[starts[run]], offsets[stops[run]])
    return hashes


@inline
def _hash(letters: Bytes, start: int, stop: int) -> np.uint64:
    value = np.uint64(0)
    while stop - start >= 8:
        value = mixed(value + eight_bytes(letters, start))
        start += 8
    return mixed(value + (eight_bytes(letters, start) & _mask(stop - start)))


@inline
def _anchor(letters: Bytes, start: int, width: int) -> np.uint64:
    """A quick hash of the `width` bytes from `start` on. Two anchors may share one."""
    value = eight_bytes(letters, start)
    if width < 8:
        value &= _mask(width)
    value = _turned(value * _FACTORS[0])
    if width >= 16:
        value += eight_bytes(letters, start + 8)
    if width >= 32:
        value += _turned(eight_bytes(letters, start + 16) * _FACTORS[1])
        value = _turned(value * _FACTORS[2]) + eight_bytes(letters, start + 24)
    return np.uint64(value * _FACTORS[3])


@inline
def _turned(value: np.uint64) -> np.uint64:
    """A number with its halves swapped, since only a product's upper half is well mixed."""
    return value << _32 | value >> _32


@inline
def _mask(size: int) -> np.uint64:
    """The bits of the first `size` of eight bytes, for a size below eight."""
    return (np.uint64(1) << np.uint64(8 * size)) - np.uint64(1)


@inline
def _slot(value: np.uint64, slots: int) -> np.uint64:
    """Which of some equal parts of the range of hashes holds a hash."""
    return (value >> _32) * np.uint64(slots) >> _32


@inline
def _filter_bits(anchor: np.uint64) -> np.uint64:
    """The three bits that an anchor sets in its word of a filter."""
    bits = np.uint64(0)
    for shift in range(20, 38, 6):
        bits |= np.uint64(1) << (anchor >> np.uint64(shift) & np.uint64(63))
    return bits


@kernel
def _drop_repeated_items(hashes: Hashes, items: Int32s, item_count: int) -> int:
    """Move the distinct pairs of a hash and an item to the front, and return how many there are."""
    last_hashes = np.zeros(item_count, np.uint64)
    count = 0
    for place in range(len(hashes)):
        if last_hashes[items[place]] != hashes[place]:
            last_hashes[items[place]] = hashes[place]
            hashes[count], items[count] = hashes[place], items[place]
            count += 1
    return count


@kernel
def _widths(offsets: Ints, starts: Int32s, stops: Int32s) -> tuple[Bytes, int]:
    """The width of each pattern's anchor, and the length of the longest pattern."""
    widths, longest = np.empty(len(starts), np.uint8), 0
    for pattern in range(len(starts)):
        length = offsets[stops[pattern]] - offsets[starts[pattern]]
        longest = max(longest, length)
        for width in _WIDTHS:
            if width <= length:
                widths[pattern] = width
                break
    return widths, longest


@kernel
def _filter(words: Words, starts: Int32s, width: int, anchors_for_a_word: int) -> Hashes:
    """A Bloom filter of the anchors at some words."""
    bloom = np.zeros(len(starts) // anchors_for_a_word + 2**8, np.uint64)
    for word in starts:
        anchor = _anchor(words.letters, words.offsets[word], width)
        bloom[_slot(anchor, len(bloom))] |= _filter_bits(anchor)
    return bloom


@kernel
def _anchors(words: Words, starts: Int32s, stops: Int32s, widths: Bytes) -> Hashes:
    """Each pattern's anchor, with its length in the lowest bits."""
    anchors = np.empty(len(starts), np.uint64)
    for pattern, width in enumerate(widths):
        start, stop = words.offsets[starts[pattern]], words.offsets[stops[pattern]]
        anchor = _anchor(words.letters, start, int(width))
        anchors[pattern] = anchor & ~_LENGTH_MASK | np.uint64(stop - start)
    return anchors


@kernel
def _buckets(ascending: Hashes) -> Int32s:
    """Where each of some equal parts of the range of hashes starts, and then the end."""
    slots = len(ascending) // _KEYS_FOR_A_BUCKET + 1
    buckets = np.zeros(slots + 1, np.int32)
    for value in ascending:
        buckets[np.int64(_slot(value, slots)) + 1] += 1
    for slot in range(slots):
        buckets[slot + 1] += buckets[slot]
    return buckets


@inline
def _first_at_least(ascending: Hashes, buckets: Int32s, value: np.uint64) -> int:
    place = int(buckets[_slot(value, len(buckets) - 1)])
    while place < len(ascending) and ascending[place] < value:
        place += 1
    return place


@kernel
def _passing(words: Words, among: Ints, width: int, bloom: Hashes) -> Ints:
    """Those of some words whose anchors pass a filter."""
    letters, offsets, _ = words
    passing, count = np.empty(len(among), np.int64), 0
    for place in range(len(among)):
        anchor = _anchor(letters, offsets[np.uint64(among[place])], width)
        bits = _filter_bits(anchor)
        if bloom[_slot(anchor, len(bloom))] & bits == bits:
            passing[count] = among[place]
            count += 1
    return passing[:count]


@kernel
def _matches(
    words: Words,
    likely: Ints,
    width: int,
    anchors: Hashes,
    anchor_buckets: Int32s,
    hashes: Hashes,
    hash_buckets: Int32s,
) -> Ints:
    """The patterns that start at some words: a text's number * 2**32 + a place in `hashes`."""
    letters, offsets, bounds = words
    found, count, text = np.empty(2**8, np.int64), 0, 0
    for word in likely:
        while bounds[text + 1] <= word:
            text += 1
        start, stop, last = offsets[word], word, bounds[text + 1]
        anchor = _anchor(letters, start, width) & ~_LENGTH_MASK
        for entry in anchors[_first_at_least(anchors, anchor_buckets, anchor) :]:
            end = start + np.int64(entry & _LENGTH_MASK)
            if entry & ~_LENGTH_MASK != anchor or end > offsets[last]:
                break
            while offsets[stop] < end:
                stop += 1
            if offsets[stop] != end:
                continue
            value = _hash(letters, start, end)
            place = _first_at_least(hashes, hash_buckets, value)
            if place < len(hashes) and hashes[place] == value:
                if count == len(found):
                    found = np.concatenate((found, found))
                found[count] = text << 32 | place
                count += 1
    return found[:count]
