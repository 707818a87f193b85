"""MinHash: a text's shingles, which are hashes of its word n-grams, and a key for each band.

Stored attributes and stored keys depend on every bit, so the hashing is frozen. A run of words
hashes as a polynomial of its letters, so it does not matter where the words are divided.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.words import Words, in_windows
from tokenmill.prepare.kernels import Bytes, drop_repeats, inline, kernel, mixed
from tokenmill.randomness import GOLDEN, Hashes, hashes, key_for, mix

BANDS = 14  # FineWeb's
_HASHES_FOR_A_THRESHOLD = 256
_MOST_ROWS = 20
_FOUND_AT_THE_THRESHOLD = 0.7

_BASE = GOLDEN + 6  # of the polynomial; it is 3 modulo 8, for the longest period
_TABLED = 2**9  # powers of the base, and of its inverse
_POWERS = np.uint64(_BASE) ** np.arange(_TABLED + 1, dtype=np.uint64)
_INVERSE_POWERS = np.uint64(pow(_BASE, -1, 2**64)) ** np.arange(_TABLED, dtype=np.uint64)
_BLOCK = 2**12  # shingles permuted at a time, so that they stay in the processor's first cache


@dataclass(frozen=True, kw_only=True)
class MinHash:
    """Two texts of Jaccard similarity s share a key with probability 1 - (1 - s**rows)**bands."""

    ngram: int
    bands: int
    rows: int
    seed: int

    def keys(self, texts: Texts, scored: Texts) -> Hashes:
        """A row of keys for each text: one for each band of its scored text, and one more.

        The last is a hash of the whole text. Equal texts then find each other, even if many other
        documents have the keys of all their bands.
        """
        keys = np.empty((len(texts), self.bands + 1), np.uint64)
        minima = np.full((len(texts), len(self._factors)), 2**32 - 1, np.uint32)
        for first, shingles, bounds in self._windows(scored):
            _lower_minima(minima[first:], shingles, bounds, self._factors)
        bands = hashes(key_for(self.seed, "bands"), np.arange(self.bands))
        for row in np.split(minima, self.rows, axis=1):
            bands = mix(bands + row)
        keys[:, :-1] = bands
        keys[:, -1] = [xxhash.xxh3_64_intdigest(texts.utf8(n)) for n in range(len(texts))]
        return keys

    def shingles(self, texts: Texts) -> list[Hashes]:
        """Each text's distinct shingles, in ascending order."""
        parts: list[list[Hashes]] = [[] for _ in range(len(texts))]
        for first, shingles, bounds in self._windows(texts):
            for number, (start, stop) in enumerate(pairwise(bounds.tolist()), first):
                parts[number].append(shingles[start:stop])
        found = []
        for own in parts:
            shingles = np.concatenate(own)
            own.clear()
            shingles.sort()
            shingles.resize(drop_repeats(shingles), refcheck=False)
            found.append(shingles)
        return found

    def _windows(self, texts: Texts) -> Iterator[tuple[int, Hashes, Ints]]:
        """For each window: its first text's number, its shingles, and where each text's begin."""
        for first, words in in_windows(texts, words=self.ngram):
            shingles, bounds = _shingles(words, self.ngram)
            for number in np.flatnonzero(words.bounds[1:] == words.bounds[:-1]).tolist():
                symbols = "".join(str(texts.utf8(first + number), "utf-8").split())  # such as emoji
                shingles[bounds[number]] = xxhash.xxh3_64_intdigest(symbols.encode())
            yield first, shingles, bounds

    @cached_property
    def _factors(self) -> NDArray[np.uint32]:
        """An odd factor permutes the odd numbers. The shingles are random, so that is enough."""
        factors = hashes(key_for(self.seed, "minhash"), np.arange(self.bands * self.rows))
        return factors.astype(np.uint32) | np.uint32(1)


@kernel
def _shingles(words: Words, ngram: int) -> tuple[Hashes, Ints]:
    """A hash of each n-gram, and where each text's begin. A shorter text is its own one shingle."""
    letters, offsets, word_bounds = words
    suffixes = _suffixes(letters, offsets)
    shingles = np.empty(len(offsets) + len(word_bounds), np.uint64)
    bounds = np.zeros(len(word_bounds), np.int64)
    for text in range(len(word_bounds) - 1):
        first, count = word_bounds[text], word_bounds[text + 1] - word_bounds[text]
        out = shingles[bounds[text] : bounds[text] + max(count - ngram + 1, 1)]
        for number in range(len(out)):
            start, stop = np.uint64(first + number), np.uint64(first + number + min(ngram, count))
            power = _power(np.uint64(offsets[stop] - offsets[start]))
            out[number] = mixed(suffixes[start] - suffixes[stop] * power)
        bounds[text + 1] = bounds[text] + len(out)
    return shingles[: bounds[-1]], bounds


@inline
def _suffixes(letters: Bytes, offsets: Ints) -> Hashes:
    """For each offset, the polynomial of all the letters from there on.

    Within a block of letters it is a plain sum with a table of powers, which is then scaled back.
    """
    suffixes, sums = np.zeros(len(offsets), np.uint64), np.empty(_TABLED, np.uint64)
    total, word = np.uint64(0), len(offsets) - 2
    for start in range(offsets[-1] // _TABLED * _TABLED, -1, -_TABLED):
        block = letters[start : min(start + _TABLED, offsets[-1])]
        total *= _POWERS[_TABLED]
        for back in range(len(block)):
            place = np.uint64(len(block) - 1 - back)
            sums[place] = total = total + np.uint64(block[place]) * _POWERS[place]
        while word >= 0 and offsets[np.uint64(word)] >= start:
            place = np.uint64(offsets[np.uint64(word)] - start)
            suffixes[np.uint64(word)] = sums[place] * _INVERSE_POWERS[place]
            word -= 1
    return suffixes


@inline
def _power(exponent: np.uint64) -> np.uint64:
    """The base to any power."""
    power = _POWERS[exponent % np.uint64(_TABLED)]
    for _ in range(exponent // np.uint64(_TABLED)):
        power *= _POWERS[_TABLED]
    return np.uint64(power)


@kernel
def _lower_minima(
    minima: NDArray[np.uint32], shingles: Hashes, bounds: Ints, factors: NDArray[np.uint32]
) -> None:
    """Lower each text's row of `minima` to its least shingle under each permutation."""
    odd = np.empty(_BLOCK, np.uint32)
    for text in range(len(bounds) - 1):
        for start in range(bounds[text], bounds[text + 1], _BLOCK):
            block = shingles[start : min(start + _BLOCK, bounds[text + 1])]
            for place in range(len(block)):
                odd[place] = np.uint32(block[place]) | 1
            for column, factor in enumerate(factors):
                least = minima[text, column]
                for place in range(len(block)):
                    least = min(least, np.uint32(odd[place] * factor))
                minima[text, column] = least


def rows_for(threshold: float, bands: int) -> int:
    """The most rows with which the bands still find most pairs at the threshold.

    A pair that is found by mistake costs only its check.
    """
    for rows in range(_MOST_ROWS, 1, -1):
        if 1 - (1 - threshold**rows) ** bands >= _FOUND_AT_THE_THRESHOLD:
            return rows
    return 1


def unchecked_shape(threshold: float) -> tuple[int, int]:
    """The bands and rows whose curve has the least area between it and a step at the threshold."""
    similarity = (np.arange(1000) + 0.5) / 1000

    def area(shape: tuple[int, int]) -> float:
        missed = (1 - similarity ** shape[1]) ** shape[0]
        return float(np.where(similarity < threshold, 1 - missed, missed).sum())

    most = _HASHES_FOR_A_THRESHOLD
    return min(((b, r) for b in range(1, most + 1) for r in range(1, most // b + 1)), key=area)
