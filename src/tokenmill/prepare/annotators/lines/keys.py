"""Cutting texts into lines, with a 128-bit key for each, and finding the equal keys."""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.kernels import Bytes, eight_bytes, inline, kernel, mixed
from tokenmill.randomness import Hashes

LENGTH_BITS = 31
_LINE_FEED = ord("\n")
_IS_SPACE = np.array([bytes([code]).isspace() for code in range(256)])
_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_LINE_FEEDS = np.uint64(0x0A0A0A0A0A0A0A0A)
_SEEDS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


@kernel
def long_lines(data: Bytes, bounds: Ints, min_length: int) -> tuple[Hashes, Ints]:
    """The lines of `min_length` characters, as two rows of keys and two of texts and extents.

    The key and `min_length` leave out the whitespace around a line. Its extent is its start and its
    length in characters, with that whitespace and the line feed.
    """
    most = (bounds[-1] - bounds[0]) // (min_length + 1) + len(bounds)
    keys, places = np.empty((2, most), np.uint64), np.empty((2, most), np.int64)
    count = 0
    for text in range(len(bounds) - 1):
        place, start = bounds[text], 0
        while place < bounds[text + 1]:
            stop, characters = _line_end(data, place, bounds[text + 1])
            left, right = place, stop
            while left < right and _IS_SPACE[data[left]]:
                left += 1
            while left < right and _IS_SPACE[data[right - 1]]:
                right -= 1
            if characters - (left - place) - (stop - right) >= min_length:
                keys[0, count], keys[1, count] = _key(data, left, right)
                places[0, count], places[1, count] = text, (start << LENGTH_BITS) + characters
                count += 1
            place, start = stop, start + characters
    return keys[:, :count].copy(), places[:, :count].copy()


@inline
def _line_end(data: Bytes, start: int, limit: int) -> tuple[int, int]:
    """The place after a line's line feed, and the characters up to there."""
    place, continuations = start, 0
    while place + 8 <= limit:  # eight bytes at a time, while none is a line feed
        word = eight_bytes(data, place)
        others = word ^ _LINE_FEEDS
        if (others - _ONES) & ~others & _HIGH_BITS:
            break
        marks = (word & ~(word << np.uint64(1)) & _HIGH_BITS) >> np.uint64(7)  # bytes 10xxxxxx
        continuations += int(np.int64(marks * _ONES >> np.uint64(56)))
        place += 8
    while place < limit:
        byte = data[place]
        continuations += byte & 0xC0 == 0x80
        place += 1
        if byte == _LINE_FEED:
            break
    return place, place - start - continuations


@inline
def _key(data: Bytes, start: int, stop: int) -> tuple[np.uint64, np.uint64]:
    size = np.uint64(stop - start)
    high, low = mixed(_SEEDS[0] + size), mixed(_SEEDS[1] + size)
    for place in range(start, stop, 8):
        word = eight_bytes(data, place) << np.uint64(8 * max(place + 8 - stop, 0))
        high, low = mixed(high ^ word), mixed(low + word)
    return high, low


@kernel
def first_equal(high: Hashes, low: Hashes) -> Ints:
    """For each key, the index of the first that equals it."""
    size = 2
    while size < 2 * len(high):
        size *= 2
    table, firsts = np.full(size, -1, np.int32), np.empty(len(high), np.int64)
    for index in range(len(high)):
        slot = np.int64(low[index] & np.uint64(size - 1))
        held = table[slot]
        while held >= 0 and (low[held] != low[index] or high[held] != high[index]):
            slot = (slot + 1) & (size - 1)
            held = table[slot]
        if held < 0:
            table[slot] = index
        firsts[index] = table[slot]
    return firsts
