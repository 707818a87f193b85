"""Leaving out the patterns that any page may hold, such as a count from 1 to 14."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, ranges, starts_of
from tokenmill.prepare.annotators.array_words import Words
from tokenmill.prepare.annotators.contamination.patterns import Patterns

# Words that lists are made of, beside numbers and single letters.
_LIST_WORDS = """
    and or ii iii iv vi vii viii ix xi xii xiii xiv xv xvi xvii xviii xix xx
    january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec
    monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri sat sun
"""
_LEAST_DIFFERENT = 3  # words in a whole string, so that "true, false, true, ..." is none
_LEAST_DIGITS, _MOST_DIGITS = 3, 18


def informative(words: Words, patterns: Patterns, *, ngram: int, min_words: int) -> Patterns:
    """The patterns with enough different key words: half of `min_words` for an n-gram, else one."""
    starts, stops, texts = patterns
    hashes = words.hashes(slice(0, -1), slice(1, None))
    is_key, earlier = _key_words(words, hashes), _earlier_copies(hashes)
    is_whole = (stops - starts != ngram) | (words.counts[texts] == ngram)

    # A word counts in the n-grams that hold it and not its last copy.
    keys = np.flatnonzero(is_key)
    changes = -np.bincount(keys + 1, minlength=len(hashes) + 1)
    changes += np.bincount(np.maximum(keys - ngram, earlier[keys]) + 1, minlength=len(changes))
    kept = changes.cumsum()[starts] >= (min_words + 1) // 2

    starts, lengths = starts[is_whole], (stops - starts)[is_whole]
    places, firsts = ranges(starts, lengths), starts_of(lengths)
    different = np.add.reduceat(earlier[places] < starts.repeat(lengths), firsts, dtype=np.int64)
    has_key = np.logical_or.reduceat(is_key[places], firsts)
    kept[is_whole] = has_key & (different >= min(_LEAST_DIFFERENT, min_words))
    return Patterns(*(each[kept] for each in patterns))


def _key_words(words: Words, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """For each word, whether it says something: it is no number, single letter or word of lists.

    A long number also does if it is above or below both of the numbers beside it. Data rises and
    falls, but well-known series, such as years, primes and powers of two, do not.
    """
    if not len(hashes):
        return np.zeros(0, bool)
    letters, firsts = np.frombuffer(words.letters, np.uint8), words.offsets[:-1]
    lengths = np.diff(words.offsets)
    is_number = np.maximum.reduceat(letters, firsts) <= ord("9")
    of_lists = np.isin(hashes, Words([_LIST_WORDS]).hashes(slice(0, -1), slice(1, None)))
    is_key: NDArray[np.bool_] = ~is_number & ~of_lists & (lengths > 1)

    numbers = np.flatnonzero(is_number)
    values = np.zeros(len(numbers), np.int64)
    for digit in range(_MOST_DIGITS):
        own = np.flatnonzero(lengths[numbers] > digit)
        values[own] = values[own] * 10 + letters[firsts[numbers[own]] + digit] - ord("0")
    texts = words.bounds.searchsorted(numbers, "right")
    slopes = np.sign(np.diff(values)) * (np.diff(numbers) == 1) * (np.diff(texts) == 0)
    turns = (slopes[:-1] * slopes[1:] < 0) & (values[1:-1] >= 10 ** (_LEAST_DIGITS - 1))
    is_key[numbers[1:-1][turns]] = True
    return is_key


def _earlier_copies(hashes: NDArray[np.uint64]) -> Ints:
    """For each word, the place of the last equal one before it, or -1."""
    order = hashes.argsort(kind="stable")
    repeats = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
    earlier = np.full(len(hashes), -1, np.int64)
    earlier[order[repeats + 1]] = order[repeats]
    return earlier
