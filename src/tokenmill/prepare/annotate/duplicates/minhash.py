"""MinHash signatures of whole batches of texts, as one key for each band.

Stored attributes depend on every bit of a key, so the hashing is frozen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, ranges
from tokenmill.prepare.annotate.words import Words, in_windows
from tokenmill.randomness import Hashes, hashes, key_for, mix

_BLOCK = 2**15  # shingles permuted at a time, so that they stay in the processor's cache
_HASHES_FOR_A_THRESHOLD = 256


@dataclass(frozen=True, kw_only=True)
class MinHash:
    """Two texts of Jaccard similarity s share a key with probability 1 - (1 - s**rows)**bands."""

    ngram: int
    bands: int
    rows: int
    seed: int

    def keys(self, texts: Sequence[str]) -> Hashes:
        """A row of keys for each text. Keys of different bands differ."""
        owners, found = [], []
        for own, words in in_windows(texts, words=self.ngram):
            shingles, bounds = _shingles(words, self.ngram)
            for number in np.flatnonzero(words.counts == 0):  # symbols alone, such as emoji
                symbols = "".join(texts[own[number]].split()).encode(errors="surrogatepass")
                shingles[bounds[number]] = xxhash.xxh3_64_intdigest(symbols)
            owners.append(own)
            found.append(self._minima(_odd(shingles), bounds))
        minima = np.hstack(found)
        if minima.shape[1] > len(texts):
            minima = np.minimum.reduceat(
                minima, np.hstack(owners).searchsorted(range(len(texts))), 1
            )
        keys = hashes(key_for(self.seed, "bands"), np.arange(self.bands))[:, None]
        for row in minima.reshape(self.rows, self.bands, -1):
            keys = mix(keys + row)
        return keys.T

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


def bands_for(threshold: float) -> tuple[int, int]:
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


def _odd(values: Hashes) -> NDArray[np.uint32]:
    return values.astype(np.uint32) | np.uint32(1)
