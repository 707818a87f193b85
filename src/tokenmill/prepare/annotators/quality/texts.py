"""Texts as the rules see them: a class for each character, and their lines and words."""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np

from tokenmill.arrays import Ints, distinct
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.quality.characters import (
    DOT,
    IS_LETTER,
    IS_PUNCTUATION,
    IS_SPACE,
    LINE_FEED,
    Classes,
    Places,
    class_of,
)
from tokenmill.prepare.annotators.quality.splitting import MARGIN, split_words
from tokenmill.prepare.kernels import Bytes, Records, inline, kernel
from tokenmill.randomness import GOLDEN, Hashes

LONGEST_PART = 2**20  # characters; a longer text is measured in parts, which bounds the memory
_WINDOW_BYTES = 2**18  # read at a time, so that the arrays stay in the processor's cache

# A line lies between line feeds, and a text that ends in one has an empty last line. Without the
# whitespace around it, it reaches from `left` to `right`.
LINE = np.dtype([(name, np.int64) for name in ("start", "stop", "left", "right")])
# A word, or a punctuation mark.
WORD = np.dtype(
    [("hash", np.uint64), ("length", np.int32), ("is_mark", bool), ("has_letter", bool)], align=True
)

# The hash of some characters is the sum of code * _BASE**place, modulo 2**64.
_BASE = GOLDEN + 6  # it is 3 modulo 8, for the longest period
_INVERSE = np.uint64(pow(_BASE, -1, 2**64))

_UNKNOWN = 255  # the class of a code point until a text first holds it
_CLASSES = np.full(0x110000, _UNKNOWN, np.uint8)
_CLASSES[:128] = range(128)
_CARRIAGE_RETURN, _SPACE = b"\r "


class TextArray:
    """Some texts in one array, with a line feed after each and "\\n" in place of "\\r\\n".

    Lines and words are found on first use, and shared by the rules that need them. Text n has the
    characters, lines or words from `bounds[n]` to `bounds[n + 1]` of their own bounds.
    """

    def __init__(self, texts: Texts) -> None:
        self.classes, sums, self.bounds, new = _read(texts.data, texts.bounds, _CLASSES)
        if len(new):
            new = distinct(new)
            _CLASSES[new] = [class_of(code) for code in new.tolist()]
            self.classes, sums, self.bounds, _ = _read(texts.data, texts.bounds, _CLASSES)
        self.sums, self.powers = sums, _powers(LONGEST_PART)  # for `hash_between`

    @cached_property
    def lines(self) -> tuple[Records, Ints]:
        """Each `LINE`, and the texts' bounds among them."""
        lines = _lines(self.classes, np.flatnonzero(self.classes == LINE_FEED))
        return lines, lines["start"].searchsorted(self.bounds)

    @cached_property
    def words(self) -> tuple[Records, Ints]:
        """Each `WORD`, and the texts' bounds among them."""
        starts, stops = split_words(self.classes)
        words = _words(self.classes, self.sums, self.powers, starts, stops)
        return words, starts.searchsorted(self.bounds.astype(starts.dtype))


def in_windows(texts: Texts) -> Iterator[tuple[slice, TextArray]]:
    """A few consecutive texts at a time, with their numbers. A long one comes alone, in parts."""
    first = 0
    while first < len(texts):
        reach = texts.bounds[first] + min(_WINDOW_BYTES, LONGEST_PART)
        stop = int(texts.bounds.searchsorted(reach, "right")) - 1
        if stop > first:
            yield slice(first, stop), TextArray(texts[first:stop])
        else:
            stop = first + 1
            for part in _parts(texts.data, *texts.bounds[first : stop + 1].tolist()):
                yield slice(first, stop), TextArray(part)
        first = stop


def _parts(data: Bytes, start: int, stop: int) -> Iterator[Texts]:
    while start < stop:
        end = part_end(data, start, stop, LONGEST_PART)
        yield Texts(data, np.array([start, end]))
        start = end


@kernel
def part_end(data: Bytes, start: int, stop: int, longest: int) -> int:
    """Where a part of at most so many characters ends: after its last line feed, if it has one."""
    if stop - start <= longest:
        return stop
    place, after_line = start, 0
    for _ in range(longest):
        code, place = _character(data, place, stop)
        if place == stop:
            return stop
        if code == LINE_FEED:
            after_line = place
    return after_line or place


@kernel
def _read(data: Bytes, byte_bounds: Ints, known: Classes) -> tuple[Classes, Hashes, Ints, Ints]:
    """The classes, the sums for hashes, the texts' bounds, and the code points not yet `known`."""
    most = byte_bounds[-1] - byte_bounds[0] + len(byte_bounds) + 2 * MARGIN
    classes, sums = np.full(most, _SPACE, np.uint8), np.empty(most, np.uint64)
    bounds, new = np.empty_like(byte_bounds), np.empty(most // 2, np.int64)
    size, news = MARGIN, 0
    for text in range(len(byte_bounds) - 1):
        bounds[text] = size
        place, stop, total = byte_bounds[text], byte_bounds[text + 1], np.uint64(0)
        while place < stop:
            code = own = data[np.uint64(place)]
            if code < 0x80 and code != _CARRIAGE_RETURN:
                place += 1
            else:
                code, place = _character(data, place, stop)
                own = known[code]
                if own == _UNKNOWN:
                    new[news] = code
                    news += 1
            classes[np.uint64(size)], sums[np.uint64(size)] = own, total
            total = (total + np.uint64(code)) * _INVERSE
            size += 1
        classes[size], sums[size] = LINE_FEED, total
        size += 1
    bounds[-1] = size
    return classes[: size + MARGIN], sums, bounds, new[:news]


@inline
def _character(data: Bytes, place: int, stop: int) -> tuple[int, int]:
    """The code point at a place of UTF-8, and the place of the next. "\\r\\n" is a line feed."""
    code = int(np.int64(data[np.uint64(place)]))
    if code == _CARRIAGE_RETURN and place + 1 < stop and data[place + 1] == LINE_FEED:
        return LINE_FEED, place + 2
    if code < 0x80:
        return code, place + 1
    code = code << 6 | data[place + 1] & 0x3F
    if data[place] < 0xE0:
        return code & 0x7FF, place + 2
    code = code << 6 | data[place + 2] & 0x3F
    if data[place] < 0xF0:
        return code & 0xFFFF, place + 3
    return (code << 6 | data[place + 3] & 0x3F) & 0x1FFFFF, place + 4


@inline
def hash_between(sums: Hashes, powers: Hashes, start: int, stop: int) -> np.uint64:
    """The hash of some characters of one text, however many they are."""
    found: np.uint64 = sums[stop] * powers[stop - start] - sums[start]
    return found


def hash_of(text: str) -> np.uint64:
    """What `hash_between` gives for these characters."""
    return np.uint64(sum(ord(each) * _BASE**place for place, each in enumerate(text)) % 2**64)


@cache
def _powers(highest: int) -> Hashes:
    factors = np.full(highest + 1, _BASE, np.uint64)
    factors[0] = 1
    return np.cumprod(factors, out=factors)


@kernel
def _lines(classes: Classes, line_feeds: Ints) -> Records:
    lines, start = np.empty(len(line_feeds), LINE), MARGIN
    for number, stop in enumerate(line_feeds):
        left, right = start, stop
        while left < right and IS_SPACE[classes[right - 1]]:
            right -= 1
        while left < right and IS_SPACE[classes[left]]:
            left += 1
        line = lines[number]
        line["start"], line["stop"], line["left"], line["right"] = start, stop, left, right
        start = stop + 1
    return lines


@kernel
def _words(
    classes: Classes, sums: Hashes, powers: Hashes, starts: Places, stops: Places
) -> Records:
    words = np.empty(len(starts), WORD)
    for number in range(len(words)):
        word, start, stop = words[number], starts[number], stops[number]
        word["hash"], word["length"] = hash_between(sums, powers, start, stop), stop - start
        word["is_mark"], word["has_letter"] = False, True
        if not IS_LETTER[classes[start]]:
            word["is_mark"] = is_mark(classes, start, stop)
            word["has_letter"] = _has_letter(classes, start, stop)
    return words


@inline
def _has_letter(classes: Classes, start: int, stop: int) -> bool:
    while start < stop - 1 and not IS_LETTER[classes[start]]:
        start += 1
    return bool(IS_LETTER[classes[start]])


@inline
def is_mark(classes: Classes, start: int, stop: int) -> bool:
    """Whether a word is nothing but punctuation."""
    while start < stop - 1 and IS_PUNCTUATION[classes[start]]:
        start += 1
    return bool(IS_PUNCTUATION[classes[start]])


@inline
def ends_with_dots(classes: Classes, stop: int) -> bool:
    """Whether the three characters before a place are "..."."""
    return bool(classes[stop - 1] == DOT and classes[stop - 2] == DOT and classes[stop - 3] == DOT)
