"""Choosing the patterns: the runs of words that stand for evaluation items.

They are n-grams, whole texts, and the stretches between a text's boilerplate. Runs that any page
may hold, such as a count from 1 to 14, are left out.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.contamination.pattern_index import Int32s, hash_runs
from tokenmill.prepare.annotators.words import Words, split_words
from tokenmill.prepare.kernels import Bytes, inline, kernel
from tokenmill.randomness import Hashes

Flags: TypeAlias = NDArray[np.bool_]

# Words that lists are made of, beside numbers and single letters.
_LIST_WORDS = """
    and or ii iii iv vi vii viii ix xi xii xiii xiv xv xvi xvii xviii xix xx
    january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec
    monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri sat sun
"""
_LEAST_DIFFERENT = 3  # words in a whole string, so that "true, false, true, ..." is none
_LEAST_DATUM = 100  # the least number that can be a key word
_MOST_DIGITS = 18
_ZERO, _NINE = b"09"


class Patterns(NamedTuple):
    """Runs of words, each with the item that it is from."""

    starts: Int32s
    stops: Int32s
    items: Int32s

    def take(self, chosen: Flags) -> "Patterns":
        return Patterns(self.starts[chosen], self.stops[chosen], self.items[chosen])


def unshared_patterns(
    words: Words, owners: Ints, *, ngram: int, min_words: int, max_shared: int
) -> tuple[Patterns, Flags]:
    """The patterns that boilerplate leaves, and whether each is a whole text or stretch.

    `owners` is each text's item. Boilerplate is any run of `min_words` that more than `max_shared`
    different items share.
    """
    bounds = words.bounds.astype(np.int32)
    wholes = hash_runs(words, bounds[:-1], bounds[1:])
    contents = np.zeros(owners.max(initial=0) + 1, np.uint64)
    np.add.at(contents, owners, wholes)
    # Copies of an item are one holder.
    holders = np.unique(contents, return_inverse=True)[1].astype(np.int32)[owners]
    is_whole_shared = _are_shared(wholes, wholes.argsort(), holders, max_shared)

    counts = np.diff(words.bounds)
    starts = np.arange(bounds[-1], dtype=np.int32)
    starts = starts[starts + min_words <= bounds[1:].repeat(counts)]
    runs = hash_runs(words, starts, starts + min_words)
    holders = holders.repeat(np.maximum(counts - min_words + 1, 0))
    starts_boilerplate = np.zeros(bounds[-1], bool)
    starts_boilerplate[starts] = _are_shared(runs, runs.argsort(), holders, max_shared)
    del starts, runs, holders

    *patterns, is_whole = _list_patterns(
        words.bounds, owners, starts_boilerplate, is_whole_shared, ngram, min_words
    )
    return Patterns(*patterns), is_whole


@kernel
def _are_shared(values: Hashes, order: Ints, holders: Int32s, most: int) -> Flags:
    """For each value, whether more than `most` different holders have it. `order` sorts them."""
    count = 0
    for holder in holders:
        count = max(count, holder + 1)
    counted_at = np.full(count, -1)  # where the value starts for which a holder was last counted
    is_shared = np.zeros(len(values), np.bool_)
    start = 0
    while start < len(order):
        stop, different = start, 0
        while stop < len(order) and values[order[stop]] == values[order[start]]:
            different += counted_at[holders[order[stop]]] != start
            counted_at[holders[order[stop]]] = start
            stop += 1
        if different > most:
            for place in order[start:stop]:
                is_shared[place] = True
        start = stop
    return is_shared


@kernel
def _list_patterns(
    bounds: Ints,
    owners: Ints,
    starts_boilerplate: Flags,
    is_whole_shared: Flags,
    ngram: int,
    min_words: int,
) -> tuple[Int32s, Int32s, Int32s, Flags]:
    is_own = np.ones(bounds[-1], np.bool_)
    for word in range(bounds[-1]):
        if starts_boilerplate[word]:
            is_own[word : word + min_words] = False

    most = 2 * bounds[-1] + len(owners)  # what is never written takes no memory
    found, is_whole = np.empty((3, most), np.int32), np.empty(most, np.bool_)
    count = 0
    for text, item in enumerate(owners):
        first, end = bounds[text], bounds[text + 1]
        before = count
        if end - first >= min_words and not is_whole_shared[text]:
            count = _add(found, count, first, end, item)
        own_in_ngram, stretch_start = 0, first
        for stop in range(first + 1, end + 1):
            own_in_ngram += is_own[stop - 1]
            if stop - first > ngram:
                own_in_ngram -= is_own[stop - 1 - ngram]
            if stop - first >= ngram and own_in_ngram >= min_words:
                count = _add(found, count, stop - ngram, stop, item)
            if not is_own[stop - 1]:
                stretch_start = stop
            elif (stop == end or not is_own[stop]) and stop - stretch_start >= min_words:
                count = _add(found, count, stretch_start, stop, item)
        for own in range(before, count):
            is_whole[own] = found[1, own] - found[0, own] != ngram or end - first == ngram
    return found[0, :count], found[1, :count], found[2, :count], is_whole[:count]


@inline
def _add(patterns: Int32s, count: int, start: int, stop: int, item: int) -> int:
    patterns[0, count], patterns[1, count], patterns[2, count] = start, stop, item
    return count + 1


def are_informative(words: Words, patterns: Patterns, is_whole: Flags, min_words: int) -> Flags:
    """Whether each pattern has enough different key words: half of `min_words`, or one if whole."""
    hashes = _word_hashes(words)
    is_key = _key_words(*words, hashes, _word_hashes(split_words(Texts.of([_LIST_WORDS]))))
    return _are_informative(hashes, is_key, patterns.starts, patterns.stops, is_whole, min_words)


def _word_hashes(words: Words) -> Hashes:
    numbers = np.arange(len(words.offsets), dtype=np.int32)
    return hash_runs(words, numbers[:-1], numbers[1:])


@kernel
def _key_words(
    letters: Bytes, offsets: Ints, bounds: Ints, hashes: Hashes, of_lists: Hashes
) -> Flags:
    """For each word, whether it says something: it is no number, single letter or word of lists.

    A long number also does if it is above or below both of the numbers beside it. Data rises and
    falls, but well-known series, such as years, primes and powers of two, do not.
    """
    is_key = np.zeros(bounds[-1], np.bool_)
    for text in range(len(bounds) - 1):
        before = middle = -1  # the values of the last two words
        for word in range(bounds[text], bounds[text + 1]):
            value = _number(letters[offsets[word] : offsets[word + 1]])
            if value < 0 and offsets[word + 1] - offsets[word] > 1:
                listed = 0
                for place in range(len(of_lists)):
                    listed += of_lists[place] == hashes[word]
                is_key[word] = not listed
            elif value >= 0 and before >= 0 and middle >= _LEAST_DATUM:
                is_key[word - 1] = middle > max(before, value) or middle < min(before, value)
            before, middle = middle, value
    return is_key


@inline
def _number(word: Bytes) -> int:
    """The value of a word's first digits, or -1 if it is not all digits."""
    value = 0
    for place, letter in enumerate(word):
        if letter > _NINE:
            return -1
        if place < _MOST_DIGITS:
            value = 10 * value + int(letter) - _ZERO
    return value


@kernel
def _are_informative(
    hashes: Hashes, is_key: Flags, starts: Int32s, stops: Int32s, is_whole: Flags, min_words: int
) -> Flags:
    kept = np.zeros(len(starts), np.bool_)
    for pattern, start in enumerate(starts):
        if is_whole[pattern]:
            missing, has_key = min(_LEAST_DIFFERENT, min_words), False
        else:
            missing, has_key = (min_words + 1) // 2, True
        for word in range(start, stops[pattern]):
            if missing and (is_whole[pattern] or is_key[word]) and _is_first(hashes, start, word):
                missing -= 1
            has_key |= is_key[word]
            if has_key and not missing:
                kept[pattern] = True
                break
    return kept


@inline
def _is_first(hashes: Hashes, start: int, word: int) -> bool:
    """Whether no word from `start` on equals this one before it."""
    earlier = word - 1
    while earlier >= start and hashes[earlier] != hashes[word]:
        earlier -= 1
    return earlier < start
