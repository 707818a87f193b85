"""An index of the patterns of evaluation items, and finding them in batches of texts.

A pattern matches by its letters alone, from the start of a word to the end of one. So the words in
between may be divided in any way, and a text's patterns cannot be listed by counting words:

1. At every word, the next letters are hashed as an anchor, which a Bloom filter mostly turns away.
2. A table gives the lengths of the patterns that start with that anchor.
3. Where such a length ends at the end of a word, another table gives the items for those letters.

The index is a few plain arrays, about 25 bytes for each pattern, so that workers can share it.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, distinct, ranges
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.words import Words, in_windows
from tokenmill.prepare.kernels import Bytes, drop_repeats, inline, kernel, mixed
from tokenmill.randomness import GOLDEN, Hashes

Int32s: TypeAlias = NDArray[np.int32]

_WIDEST = 32  # bytes in an anchor. A shorter pattern has the greatest power of two that it fills
_ANCHORS_FOR_A_FILTER_WORD = 3
_KEYS_FOR_A_BUCKET = 4
_LENGTH_MASK = np.uint64(2**31 - 1)  # the bits of an anchor that hold its pattern's length instead
_GOLDEN = np.uint64(GOLDEN)
_32 = np.uint64(32)


class PatternIndex(NamedTuple):
    """`anchors` and `hashes` ascend. Their buckets tell where to start looking for a value."""

    widths: Ints  # of the anchors that occur
    filters: Hashes  # a Bloom filter for each width, one after another
    filter_bounds: Ints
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

        counts, longest = _count_by_width(words.offsets, starts, stops)
        widths = np.flatnonzero(counts)
        bounds = np.append(0, np.cumsum(counts[widths] // _ANCHORS_FOR_A_FILTER_WORD + 2**8))
        filters = np.zeros(bounds[-1], np.uint64)
        anchors = _anchors(words.letters, words.offsets, starts, stops, widths, filters, bounds)
        anchors.sort()
        anchors = anchors[: drop_repeats(anchors)]
        tables = anchors, _buckets(anchors), hashes, _buckets(hashes), items
        for table in filters, *tables:
            table.flags.writeable = False  # so that workers share it
        return PatternIndex(widths, filters, bounds, longest, *tables)

    def find(self, texts: Texts) -> tuple[Ints, Ints]:
        """A text's number and an item, for each of the item's patterns that is in the text."""
        found = [np.empty(0, np.int64)]
        tables = self.anchors, self.anchor_buckets, self.hashes, self.hash_buckets
        for first, words in in_windows(texts, letters=self.longest):
            for number, width in enumerate(self.widths.tolist()):
                bloom = self.filters[self.filter_bounds[number] : self.filter_bounds[number + 1]]
                likely = _likely_starts(words.letters, words.offsets, width, bloom)
                matches = _matches(words, likely, width, *tables)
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
        value = mixed(value + _eight_bytes(letters, start))
        start += 8
    return mixed(value + (_eight_bytes(letters, start) & _mask(stop - start)))


@inline
def _anchor(letters: Bytes, start: int, width: int) -> np.uint64:
    """A quick hash of the `width` bytes from `start` on. Two anchors may share one."""
    value = _eight_bytes(letters, start)
    if width < 8:
        value &= _mask(width)
    if width >= 16:
        value = _stirred(value) + _eight_bytes(letters, start + 8)
    if width >= 32:
        value = _stirred(value) + _eight_bytes(letters, start + 16)
        value = _stirred(value) + _eight_bytes(letters, start + 24)
    return _stirred(_stirred(value))


@inline
def _stirred(value: np.uint64) -> np.uint64:
    value *= _GOLDEN
    return value ^ (value >> _32)


@inline
def _eight_bytes(letters: Bytes, start: int) -> np.uint64:
    """Eight bytes as a little-endian number. The compiler makes this one read."""
    value = np.uint64(0)
    for byte in range(8):
        value |= np.uint64(letters[np.uint64(start + byte)]) << np.uint64(8 * byte)
    return value


@inline
def _mask(size: int) -> np.uint64:
    """The bits of the first `size` of eight bytes, for a size below eight."""
    return (np.uint64(1) << np.uint64(8 * size)) - np.uint64(1)


@inline
def _width_for(length: int) -> int:
    width = _WIDEST
    while width > length:
        width //= 2
    return width


@inline
def _slot(value: np.uint64, slots: int) -> np.uint64:
    """Which of some equal parts of the range of hashes holds a hash."""
    return (value >> _32) * np.uint64(slots) >> _32


@inline
def _filter_bits(anchor: np.uint64) -> np.uint64:
    """The three bits that an anchor sets in its word of a filter."""
    bits = np.uint64(0)
    for shift in range(0, 18, 6):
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
def _count_by_width(offsets: Ints, starts: Int32s, stops: Int32s) -> tuple[Ints, int]:
    """How many patterns have an anchor of each width, and the length of the longest pattern."""
    counts, longest = np.zeros(_WIDEST + 1, np.int64), 0
    for pattern in range(len(starts)):
        length = offsets[stops[pattern]] - offsets[starts[pattern]]
        counts[_width_for(length)] += 1
        longest = max(longest, length)
    return counts, longest


@kernel
def _anchors(
    letters: Bytes,
    offsets: Ints,
    starts: Int32s,
    stops: Int32s,
    widths: Ints,
    filters: Hashes,
    filter_bounds: Ints,
) -> Hashes:
    """Each pattern's anchor with its length. The anchors are also added to the filters."""
    anchors = np.empty(len(starts), np.uint64)
    for number, width in enumerate(widths):
        bloom = filters[filter_bounds[number] : filter_bounds[number + 1]]
        for pattern in range(len(starts)):
            start = offsets[starts[pattern]]
            length = offsets[stops[pattern]] - start
            if _width_for(length) == width:
                anchor = _anchor(letters, start, width)
                bloom[_slot(anchor, len(bloom))] |= _filter_bits(anchor)
                anchors[pattern] = anchor & ~_LENGTH_MASK | np.uint64(length)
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
def _likely_starts(letters: Bytes, offsets: Ints, width: int, bloom: Hashes) -> Ints:
    """The words whose anchors pass a filter."""
    likely, count = np.empty(len(offsets), np.int64), np.uint64(0)
    for word in range(len(offsets) - 1):
        anchor = _anchor(letters, offsets[word], width)
        bits = _filter_bits(anchor)
        likely[count] = word
        count += np.uint64(bloom[_slot(anchor, len(bloom))] & bits == bits)
    return likely[:count]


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
