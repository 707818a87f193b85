"""Splitting texts into normalized words.

A word is a run of letters and digits, without case or accents. The words' letters are kept with
nothing between them, so that runs of words can be compared by their letters alone: "don't" then
equals "dont", and "1,000" equals "1000".

Stored attributes depend on all of this, so it is frozen. Characters are classed by Unicode 3.2, the
one version that every Python carries unchanged.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unicodedata import ucd_3_2_0 as unicode

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, distinct
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.kernels import Bytes, append_bytes, eight_bytes, kernel, put_sixteen_bytes

# Accents, Hebrew and Arabic vowel points, kana's voicing marks and variation selectors.
_IGNORED = (0x300, 0x36F), (0x591, 0x5BD), (0x64B, 0x65F), (0x3099, 0x309A), (0xFE00, 0xFE0F)
# Han and kana have no spaces, and each character counts as a word.
_IDEOGRAPHS = (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)
# Nor have Thai, Lao, Myanmar and Khmer. One letter in four of their alphabets starts a word.
_UNSPACED = (0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF)
# A character newer than Unicode 3.2 is a letter, except in these blocks of symbols and emoji.
_NEWER_SYMBOLS = (0x2000, 0x2BFF), (0x2E00, 0x2E7F), (0xFE10, 0xFE1F), (0x1F000, 0x1FBFF)
_NEWER_CASED = (0, 0x52F), (0x1C90, 0x1CBA), (0x1E00, 0x1EFF)

_WINDOW_BYTES = 2**18  # split at a time, so that the arrays stay in the processor's cache
_SPARE_BYTES = 40  # after the last letter, so that a kernel can read several at a time
_SCANNED_BYTES = 64
_SEPARATOR = re.compile(rb"[^0-9A-Za-z\x80-\xff]")
_LONGEST_REPLACEMENT = 40  # bytes

_A, _ZERO = b"a0"
_GATHER_BITS = np.uint64(0x0102040810204080)  # moves each byte's lowest bit into the top byte
# For each value of a byte: how many of its bits are set, and their places, which come first.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIT_COUNTS = _BITS.sum(axis=1, dtype=np.uint8)
_SET_BITS = np.ascontiguousarray((1 - _BITS).argsort(axis=1, kind="stable"))


class Replacements(NamedTuple):
    """Short strings. String n is `rows[n, : sizes[n]]`."""

    rows: Bytes
    sizes: NDArray[np.int8]

    @staticmethod
    def of(strings: Sequence[bytes]) -> "Replacements":
        rows = np.array(strings, f"S{_LONGEST_REPLACEMENT}").view(np.uint8)
        sizes = np.array([len(each) for each in strings], np.int8)
        return Replacements(rows.reshape(-1, _LONGEST_REPLACEMENT), sizes)


# What `folded` gives for each code point. A size is -1 until a text first holds that character.
_FOLDED = Replacements(
    np.zeros((0x110000, _LONGEST_REPLACEMENT), np.uint8), np.full(0x110000, -1, np.int8)
)


class Words(NamedTuple):
    """The words of some texts, numbered through all of them."""

    letters: Bytes  # in UTF-8, and then spare zeros
    offsets: Ints  # where each word starts in `letters`, and then the end
    bounds: Ints  # each text's first word, and then the total


def split_words(texts: Texts) -> Words:
    """The words of all the texts at once. `in_windows` takes less memory."""
    texts = _with_folded_characters(texts)
    data = texts.data[texts.bounds[0] : texts.bounds[-1]]
    lowered = np.empty(len(data) + _SPARE_BYTES, np.uint8)
    edges = np.empty(len(data) + len(texts) + 8, np.int64)  # only the start is ever written
    bounds = _find_words(data, texts.bounds - texts.bounds[0], lowered, edges)
    letters = np.empty(len(lowered), np.uint8)
    offsets = _join_words(lowered, edges[: 2 * bounds[-1]].reshape(-1, 2), letters)
    letters = letters[: offsets[-1] + _SPARE_BYTES]
    letters[offsets[-1] :] = 0
    return Words(letters, offsets, bounds)


def in_windows(texts: Texts, *, words: int = 0, letters: int = 0) -> Iterator[tuple[int, Words]]:
    """The words of a few consecutive texts at a time, with the number of the first text.

    A long text comes alone, in several windows. They overlap so far that any run of so many words,
    or bytes of letters, lies whole in one.
    """
    first = 0
    while first < len(texts):
        stop = int(texts.bounds.searchsorted(texts.bounds[first] + _WINDOW_BYTES, "right")) - 1
        if stop > first:
            yield first, split_words(texts[first:stop])
        else:
            stop = first + 1
            start, end = texts.bounds[first : stop + 1].tolist()
            for window in _windows(texts.data, start, end, words, letters):
                yield first, window
        first = stop


def _windows(data: Bytes, start: int, end: int, words: int, letters: int) -> Iterator[Words]:
    def separator_from(place: int) -> int:
        found = _SEPARATOR.search(data.data, place, end)
        return found.start() if found else end

    def words_between(start: int, stop: int) -> Words:
        return split_words(Texts(data, np.array([start, stop])))

    while True:
        reach = 16 * words + 2 * letters + 1  # a guess at the bytes that must overlap
        cut = stop = separator_from(start + max(_WINDOW_BYTES, reach))
        while stop < end:
            stop = separator_from(cut + reach)
            overlap = words_between(cut, stop)
            if overlap.bounds[-1] >= words and overlap.offsets[-1] >= letters:
                break
            reach *= 2
        yield words_between(start, stop)
        if stop == end:
            return
        start = cut


@kernel
def _find_words(data: Bytes, text_bounds: Ints, lowered: Bytes, edges: Ints) -> Ints:
    """Fill `edges` with each word's start and stop, and return each text's first word.

    Any byte beyond ASCII is a letter by now. `lowered` gets the data in lower case.
    """
    flags = np.zeros(len(data) + 8, np.uint8)
    for place in range(len(data)):
        byte = data[place]
        is_alphabetic = np.uint8((byte | 0x20) - _A) < 26
        lowered[place] = byte | 0x20 if is_alphabetic else byte
        flags[place] = is_alphabetic | (np.uint8(byte - _ZERO) < 10) | (byte >= 0x80)

    bounds, count = np.zeros(len(text_bounds), np.int64), np.uint64(0)
    for text in range(len(text_bounds) - 1):
        end, before = text_bounds[text + 1], np.uint64(0)
        for start in range(text_bounds[text], end + 1, 8):
            # Eight flags become eight bits, and a table lists those that differ from the last.
            bits = eight_bytes(flags, start) * _GATHER_BITS >> np.uint64(56)
            bits &= (np.uint64(1) << np.uint64(min(end - start, 8))) - np.uint64(1)
            changes = np.uint8(bits ^ (bits << np.uint64(1) | before))
            for n in range(8):
                edges[count + np.uint64(n)] = start + _SET_BITS[changes, n]
            count += _BIT_COUNTS[changes]
            before = bits >> np.uint64(7)
        bounds[text + 1] = count // np.uint64(2)
    return bounds


@kernel
def _join_words(text: Bytes, spans: Ints, letters: Bytes) -> Ints:
    """Copy the words to `letters`, and return their offsets there."""
    offsets = np.empty(len(spans) + 1, np.int64)
    size = offsets[0] = 0
    for word in range(len(spans)):
        size += spans[word, 1] - spans[word, 0]
        offsets[word + 1] = size
    for word in range(len(spans)):  # what goes beyond a word is overwritten by the next
        start, stop, place = spans[word, 0], spans[word, 1], offsets[word]
        while start < stop:
            put_sixteen_bytes(
                letters, place, eight_bytes(text, start), eight_bytes(text, start + 8)
            )
            start += 16
            place += 16
    return offsets


def places_of(texts: Texts, lowest: int, highest: int) -> Ints:
    """Where in `texts.data` the texts hold a byte of some range. It is quick if few are."""
    return _places_of(texts.data, texts.bounds[0], texts.bounds[-1], lowest, highest - lowest)


@kernel
def _places_of(data: Bytes, first: int, end: int, lowest: int, spread: int) -> Ints:
    places, count = np.empty(2**10, np.int64), 0
    least, most = np.uint8(lowest), np.uint8(spread)
    for start in range(first, end, _SCANNED_BYTES):
        stop, nearest = min(start + _SCANNED_BYTES, end), np.uint8(255)
        if stop - start == _SCANNED_BYTES:
            for n in range(_SCANNED_BYTES):
                nearest = min(nearest, np.uint8(data[np.uint64(start + n)] - least))
            if nearest > most:
                continue
        if count + _SCANNED_BYTES > len(places):
            places = np.concatenate((places, places))
        for place in range(start, stop):
            places[np.uint64(count)] = place
            count += 1 if np.uint8(data[np.uint64(place)] - least) <= most else 0
    return places[:count]


def replace_spans(
    texts: Texts, starts: Ints, stops: Ints, choices: Ints, replacements: Replacements
) -> Texts:
    """The texts with a chosen replacement for each of some ascending ranges of `texts.data`."""
    if not len(starts):
        return texts
    growth = bounds_of(replacements.sizes[choices] - (stops - starts))
    bounds = texts.bounds - texts.bounds[0] + growth[starts.searchsorted(texts.bounds)]
    data = np.empty(bounds[-1] + _SPARE_BYTES, np.uint8)
    _splice(texts.data, texts.bounds, starts, stops, choices, *replacements, data)
    return Texts(data, bounds)


@kernel
def _splice(
    data: Bytes,
    bounds: Ints,
    starts: Ints,
    stops: Ints,
    choices: Ints,
    rows: Bytes,
    sizes: NDArray[np.int8],
    out: Bytes,
) -> None:
    read, written = bounds[0], 0
    for span, choice in enumerate(choices):
        written = append_bytes(out, written, data[read : starts[span]])
        written = append_bytes(out, written, rows[choice, : sizes[choice]])
        read = stops[span]
    append_bytes(out, written, data[read : bounds[-1]])


def _with_folded_characters(texts: Texts) -> Texts:
    """The texts with each character beyond ASCII as `folded` gives it."""
    starts = places_of(texts, 0xC0, 0xFF)
    stops, codes = _characters(texts.data, starts)
    if len(new := codes[_FOLDED.sizes[codes] < 0]):
        new = distinct(new)
        rows, sizes = Replacements.of([folded(code) for code in new.tolist()])
        _FOLDED.rows[new] = rows
        _FOLDED.sizes[new] = sizes
    return replace_spans(texts, starts, stops, codes, _FOLDED)


@kernel
def _characters(data: Bytes, starts: Ints) -> tuple[Ints, Ints]:
    """For characters of two or more bytes of UTF-8: where each ends, and its code point."""
    stops, codes = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    for number, start in enumerate(starts):
        size = 2 + (data[start] >= 0xE0) + (data[start] >= 0xF0)
        code = np.int64(data[start]) & (0x7F >> size)
        for place in range(start + 1, start + size):
            code = code << 6 | np.int64(data[place]) & 0x3F
        stops[number], codes[number] = start + size, code
    return stops, codes


def folded(code: int) -> bytes:
    """A character's normalized letters in UTF-8, with a space wherever it ends a word."""
    if unicode.category(chr(code)) == "Cn" and not _within(code, _NEWER_CASED):
        return _plain(chr(code)).encode()
    parts = unicode.normalize("NFKD", unicode.normalize("NFKD", chr(code)).casefold())
    return "".join(map(_plain, parts)).encode()


def _plain(character: str) -> str:
    code, category = ord(character), unicode.category(character)
    if _within(code, _IGNORED) or code == 0xAD or (category == "Cf" and code != 0x200B):
        return ""
    if is_newer_symbol(code) if category == "Cn" else category[0] not in "LMN":
        return " "
    if _within(code, _IDEOGRAPHS):
        return f" {character} "
    if code == 0x131:  # Turkish dotless i, whose capital is the plain one
        return "i"
    return f" {character}" if code % 4 == 0 and _within(code, _UNSPACED) else character


def is_newer_symbol(code: int) -> bool:
    """Whether a character that Unicode 3.2 lacks is a symbol, and not a letter."""
    return _within(code, _NEWER_SYMBOLS)


def _within(code: int, blocks: Sequence[tuple[int, int]]) -> bool:
    return any(first <= code <= last for first, last in blocks)
