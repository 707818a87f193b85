"""MinHash signatures of whole batches of texts, as one key for each band.

Stored attributes depend on every bit of a key, so the hashing is frozen.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, ranges
from tokenmill.prepare.annotators.array_words import Words, in_windows
from tokenmill.randomness import Hashes, hashes, key_for, mix

_BLOCK = 2**15  # shingles permuted at a time, so that they stay in the processor's cache
_HASHES_FOR_A_THRESHOLD = 256
BANDS = 14  # FineWeb's
_MOST_ROWS = 20
_FOUND_AT_THE_THRESHOLD = 0.7


class _Windows(NamedTuple):
    """The shingles of some texts, or of parts of long ones."""

    owners: Ints  # the text that each window is from
    shingles: Hashes
    bounds: Ints  # where each window's shingles begin, and the end


@dataclass(frozen=True, kw_only=True)
class MinHash:
    """Two texts of Jaccard similarity s share a key with probability 1 - (1 - s**rows)**bands."""

    ngram: int
    bands: int
    rows: int
    seed: int

    def keys(self, texts: Sequence[str], scored: Sequence[str]) -> Hashes:
        """A row of keys for each text: one for each band of its scored text, and one more.

        The last is a hash of the whole text. Equal texts then find each other, even if many other
        documents have the keys of all their bands.
        """
        return self._keys(texts, self._windows(scored))

    def shingles(self, texts: Sequence[str]) -> list[Hashes]:
        """Each text's distinct shingles, in ascending order."""
        return _distinct_shingles(len(texts), self._windows(texts))

    def shingles_and_keys(
        self, texts: Sequence[str], scored: Sequence[str]
    ) -> tuple[list[Hashes], Hashes]:
        """`shingles(scored)` and `keys(texts, scored)`, with the words split only once."""
        windows = list(self._windows(scored))
        return _distinct_shingles(len(texts), windows), self._keys(texts, windows)

    def _windows(self, texts: Sequence[str]) -> Iterator[_Windows]:
        for owners, words in in_windows(texts, words=self.ngram):
            shingles, bounds = _shingles(words, self.ngram)
            for number in np.flatnonzero(words.counts == 0):  # symbols alone, such as emoji
                shingles[bounds[number]] = _hash("".join(texts[owners[number]].split()))
            yield _Windows(owners, shingles, bounds)

    def _keys(self, texts: Sequence[str], windows: Iterable[_Windows]) -> Hashes:
        owners, found = [], []
        for each in windows:
            owners.append(each.owners)
            found.append(self._minima(_odd(each.shingles), each.bounds))
        minima = np.hstack(found)
        if minima.shape[1] > len(texts):
            minima = np.minimum.reduceat(
                minima, np.hstack(owners).searchsorted(range(len(texts))), 1
            )
        keys = hashes(key_for(self.seed, "bands"), np.arange(self.bands))[:, None]
        for row in minima.reshape(self.rows, self.bands, -1):
            keys = mix(keys + row)
        return np.vstack([keys, np.fromiter(map(_hash, texts), np.uint64, len(texts))]).T

    def _minima(self, shingles: NDArray[np.uint32], bounds: Ints) -> NDArray[np.uint32]:
        """The least shingle of each text, under each permutation."""
        minima = np.full((len(self._factors), len(bounds) - 1), 2**32 - 1, np.uint32)
        for start in range(0, len(shingles), _BLOCK):
            block = shingles[start : start + _BLOCK]
            first = int(bounds.searchsorted(start, "right")) - 1
            own = slice(first, bounds.searchsorted(start + len(block)))
            cuts, permuted = np.maximum(bounds[own] - start, 0), np.empty_like(block)
            found = np.empty((len(minima), len(cuts)), np.uint32)
            for factor, row in zip(self._factors, found, strict=True):
                np.minimum.reduceat(np.multiply(block, factor, out=permuted), cuts, out=row)
            np.minimum(minima[:, own], found, out=minima[:, own])
        return minima

    @cached_property
    def _factors(self) -> NDArray[np.uint32]:
        """An odd factor permutes the odd numbers. The shingles are random, so that is enough."""
        return _odd(hashes(key_for(self.seed, "minhash"), np.arange(self.bands * self.rows)))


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


def _shingles(words: Words, ngram: int) -> tuple[Hashes, Ints]:
    """A hash of each n-gram, and where each text's begin. A shorter text is its own one shingle."""
    counts = np.maximum(words.counts - ngram + 1, 1)
    starts, bounds = ranges(words.bounds[:-1], counts), bounds_of(counts)
    stops = starts + ngram
    stops[bounds[1:] - 1] = words.bounds[1:]
    return words.hashes(starts, stops), bounds


def _distinct_shingles(count: int, windows: Iterable[_Windows]) -> list[Hashes]:
    parts: list[list[Hashes]] = [[] for _ in range(count)]
    for owners, shingles, bounds in windows:
        for owner, (start, stop) in zip(owners.tolist(), pairwise(bounds.tolist()), strict=True):
            parts[owner].append(shingles[start:stop])
    found = []
    for own in parts:
        shingles = np.concatenate(own)
        shingles.sort()
        is_new = np.ones(len(shingles), bool)
        np.not_equal(shingles[1:], shingles[:-1], out=is_new[1:])
        found.append(shingles[is_new])
    return found


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def _odd(values: Hashes) -> NDArray[np.uint32]:
    return values.astype(np.uint32) | np.uint32(1)
