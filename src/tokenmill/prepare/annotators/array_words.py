"""Normalized words, and hashes of runs of them, for whole batches of texts.

A word is a run of letters and digits, without case or accents. A run of words hashes as its
letters alone, so "don't" equals "dont" and "1,000" equals "1000".

Stored attributes depend on every bit, so all of this is frozen. Characters are classed by
Unicode 3.2, the one version that every Python carries unchanged.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from unicodedata import ucd_3_2_0 as unicode

import numpy as np
import pyarrow as pa

from tokenmill.arrays import Ints, Tokens, bounds_of, ranges
from tokenmill.randomness import GOLDEN, Hashes, mix

# Accents, Hebrew and Arabic vowel points, kana's voicing marks and variation selectors.
_IGNORED = (0x300, 0x36F), (0x591, 0x5BD), (0x64B, 0x65F), (0x3099, 0x309A), (0xFE00, 0xFE0F)
# Han and kana have no spaces, and each character counts as a word.
_IDEOGRAPHS = (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)
# Nor have Thai, Lao, Myanmar and Khmer. One letter in four of their alphabets starts a word.
_UNSPACED = (0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF)
# A character newer than Unicode 3.2 is a letter, except in these blocks of symbols and emoji.
_NEWER_SYMBOLS = (0x2000, 0x2BFF), (0x2E00, 0x2E7F), (0xFE10, 0xFE1F), (0x1F000, 0x1FBFF)
_NEWER_CASED = (0, 0x52F), (0x1C90, 0x1CBA), (0x1E00, 0x1EFF)

_BASE = GOLDEN + 6  # of the polynomial; it is 3 modulo 8, for the longest period
_BLOCK = 2**16  # letters summed at a time, so that the arrays stay in the processor's cache
_GROUP_CHARACTERS, _GROUP_TEXTS = 2**19, 2**12
_BLANK = re.compile("[ \n]")
_SPACE = ord(" ")
_ASCII = bytes(ord(chr(c).lower()) if chr(c).isalnum() else _SPACE for c in range(128)).ljust(256)


class Words:
    """The words of some texts, numbered through all of them."""

    def __init__(self, texts: Sequence[str]) -> None:
        parts = normalized(texts)
        spaced = b" ".join([b"", *parts, b""])
        is_letter = np.frombuffer(spaced, np.uint8) != _SPACE
        edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])
        text_starts = bounds_of(np.fromiter(map(len, parts), np.int64, len(parts)) + 1)
        self.letters = spaced.translate(None, b" ")  # UTF-8
        self.offsets = bounds_of(edges[1::2] - edges[::2])  # of each word in `letters`, and the end
        self.bounds: Ints = edges.searchsorted(text_starts - 1, "right") // 2  # each text's first
        self.counts = np.diff(self.bounds)
        self._sums, self._inverses = prefix_sums(
            np.frombuffer(self.letters, np.uint8), self.offsets
        )

    def hashes(self, starts: Ints | slice, stops: Ints | slice) -> Hashes:
        """A hash of each run of words. It does not depend on where the run lies."""
        return mix((self._sums[stops] - self._sums[starts]) * self._inverses[starts])

    def ngrams(self, n: int) -> tuple[Ints, Ints]:
        """The first word of every n-gram that lies within one text, and how many each text has."""
        counts = np.maximum(self.counts - n + 1, 0)
        return ranges(self.bounds[:-1], counts), counts


def in_groups(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Runs of texts that are small enough for `Words` to work in the processor's cache."""
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text)
        if size >= _GROUP_CHARACTERS or stop - start == _GROUP_TEXTS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0


def in_windows(
    texts: Sequence[str], *, words: int = 0, letters: int = 0
) -> Iterator[tuple[Ints, Words]]:
    """The words of some texts in groups, with the text that each of a group's is from.

    A long text becomes several, so that memory stays level. They overlap so far that any run of so
    many words, or bytes of letters, lies whole in one.
    """
    windows = [list(_windows(text, words, letters)) for text in texts]
    owners, first = np.arange(len(texts)).repeat(list(map(len, windows))), 0
    for group in in_groups(list(chain.from_iterable(windows))):
        yield owners[first : first + len(group)], Words(group)
        first += len(group)


def _windows(text: str, words: int, letters: int) -> Iterator[str]:
    def space_from(place: int) -> int:
        return found.start() if (found := _BLANK.search(text, place)) else len(text)

    start = 0
    while len(text) - start > 2 * _GROUP_CHARACTERS:
        cut = stop = space_from(start + _GROUP_CHARACTERS)
        while stop < len(text):
            stop = space_from(2 * stop - cut + 1 + max(words, letters))
            overlap = normalized([text[cut:stop]])[0].split()
            if len(overlap) >= words and sum(map(len, overlap)) >= letters:
                break
        if stop == len(text):
            break
        yield text[start:stop]
        start = cut
    yield text[start:]


def normalized(texts: Sequence[str]) -> list[bytes]:
    """Each text as UTF-8 words with one or more spaces between them."""
    others = iter(_beyond_ascii([text for text in texts if not text.isascii()]))
    return [text.encode().translate(_ASCII) if text.isascii() else next(others) for text in texts]


def _beyond_ascii(texts: Sequence[str]) -> list[bytes]:
    if not texts:
        return []
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    rare = np.flatnonzero(codes > 127)
    distinct, places = np.unique(codes[rare], return_inverse=True)
    rows = codes.copy()
    rows[rare] = places + 128
    table = pa.array(map(_character, [*range(128), *distinct.tolist()]), pa.large_binary())
    _, offsets, data = table.take(rows).buffers()
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    at, view = (
        np.frombuffer(offsets, np.int64)[bounds_of(lengths)].tolist(),
        memoryview(data or b""),
    )
    return [bytes(view[at[n] : at[n + 1]]) for n in range(len(texts))]


@cache
def _character(code: int) -> bytes:
    if unicode.category(chr(code)) == "Cn" and not _within(code, _NEWER_CASED):
        return _plain(chr(code)).encode()
    folded = unicode.normalize("NFKD", unicode.normalize("NFKD", chr(code)).casefold())
    return "".join(map(_plain, folded)).encode()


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


def prefix_sums(values: Tokens, offsets: Ints) -> tuple[Hashes, Hashes]:
    """At each offset: the sum of value * base**place before it, and base**-offset."""
    sums, inverses = np.empty(len(offsets), np.uint64), np.empty(len(offsets), np.uint64)
    powers, inverse_powers = _powers(_BASE), _powers(pow(_BASE, -1, 2**64))
    local, before = np.zeros(_BLOCK + 1, np.uint64), 0
    for start in range(0, len(values) + 1, _BLOCK):
        block = values[start : start + _BLOCK]
        np.cumsum(block * powers[: len(block)], out=local[1 : len(block) + 1])
        own = slice(*offsets.searchsorted([start, start + _BLOCK]))
        places, scale = offsets[own] - start, pow(_BASE, start, 2**64)
        sums[own] = local.take(places) * np.uint64(scale) + np.uint64(before)
        inverses[own] = inverse_powers.take(places) * np.uint64(pow(scale, -1, 2**64))
        before = (before + int(local[len(block)]) * scale) % 2**64
    return sums, inverses


@cache
def _powers(base: int) -> Hashes:
    factors = np.full(_BLOCK, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)
