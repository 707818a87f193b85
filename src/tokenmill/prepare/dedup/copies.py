"""Kernels that find the copies among hashed items.

An item has 104 bits of hash. Its key holds 40 of them over 24 bits of index, because NumPy sorts
plain integers several times faster than it finds their order. Its check holds the other 64.

A spilled record has the check, and a place: the item's position in the corpus, under as many of
the key's bits as fit. The bits that do not fit are the highest, which its partition implies.
"""

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.dedup.intervals import Mask
from tokenmill.prepare.kernels import inline, kernel
from tokenmill.randomness import Hashes

INDEX_BITS = 24
INDEX = np.uint64(2**INDEX_BITS - 1)
NO_COPY = -1
_WORD_SHIFT = np.uint64(24)


def previous_copies(
    keys: Hashes, checks: Hashes, index_mask: np.uint64 = INDEX
) -> tuple[NDArray[np.int32], Mask]:
    """Sort the keys in place, which brings the copies of an item together in their order.

    Returns:
        At each item's index, the index of the copy before it or `NO_COPY`. And for each of the
        sorted keys, whether it has a copy before it.
    """
    keys.sort()
    previous, is_repeat = np.full(len(checks), NO_COPY, np.int32), np.zeros(len(keys), bool)
    _link(keys, checks, index_mask, previous, is_repeat)
    return previous, is_repeat


def previous_records(places: Hashes, checks: Hashes, position_bits: int) -> NDArray[np.int32]:
    """For each record of one partition, the index of the copy before it or `NO_COPY`."""
    keys, other_bits = np.empty_like(checks), np.empty_like(checks)
    # All the copies of an item go to one partition, so it may have more records than any run.
    index_mask = np.uint64(2 ** max(len(checks).bit_length(), INDEX_BITS) - 1)
    _keys_of_records(places, checks, position_bits, index_mask, keys, other_bits)
    return previous_copies(keys, other_bits, index_mask)[0]


@kernel
def _link(
    keys: Hashes,
    checks: Hashes,
    index_mask: np.uint64,
    previous: NDArray[np.int32],
    is_repeat: Mask,
) -> None:
    for i in range(1, len(keys)):
        before = i - 1
        while before >= 0 and keys[before] ^ keys[i] <= index_mask:  # few items share a key
            index, earlier = keys[i] & index_mask, keys[before] & index_mask
            if checks[earlier] == checks[index]:
                previous[index] = earlier
                is_repeat[i] = True
                break
            before -= 1


@kernel
def _keys_of_records(
    places: Hashes,
    checks: Hashes,
    position_bits: int,
    index_mask: np.uint64,
    keys: Hashes,
    other_bits: Hashes,
) -> None:
    shift = np.uint64(position_bits)
    for i in range(len(checks)):
        keys[i] = checks[i] & ~index_mask | np.uint64(i)
        other_bits[i] = (places[i] >> shift << shift) ^ (checks[i] & index_mask)


@kernel
def drop_keys(keys: Hashes, dropped: Mask, least_index: int) -> int:
    """Move the keys that are not dropped, nor below an index, to the front. Return how many."""
    count = 0
    for i in range(len(keys)):
        key = keys[i]
        keys[count] = key
        count += (not dropped[i]) & (key & INDEX >= np.uint64(least_index))
    return count


@kernel
def make_records(
    keys: Hashes, checks: Hashes, first: int, position_bits: int, out_checks: Hashes
) -> None:
    """Turn keys into places, where index 0 is position `first`, and gather their checks."""
    for i in range(len(keys)):
        index = keys[i] & INDEX
        out_checks[i] = checks[index]
        hash_bits = keys[i] >> np.uint64(INDEX_BITS) << np.uint64(position_bits)
        keys[i] = hash_bits | index + np.uint64(first)


@kernel
def repeated_intervals(previous: NDArray[np.int32], first: int, width: int, out: Ints) -> int:
    """Write the start and end of each stretch that repeats cover. Return how many numbers.

    Items before the index `first` do not count. An item that overlaps the copy before it, as in
    "aaaa", leaves that copy whole.
    """
    count = 0
    for index in range(first, len(previous)):
        if previous[index] != NO_COPY:
            start = max(index, previous[index] + width)
            while count and out[count - 1] >= start:
                count -= 2
                start = min(start, out[count])
            out[count], out[count + 1] = start, index + width
            count += 2
    return count


@kernel
def judge_records(
    places: Hashes,
    previous: NDArray[np.int32],
    position_bits: int,
    held_out: int,
    every_copy: bool,
    out: Ints,
) -> int:
    """Write a verdict for each of the split's records that repeats. Return how many.

    The first `held_out` positions are held-out text. A verdict is twice the position in the split,
    plus one if the copy before it is held out, or with `every_copy` if any copy is.
    """
    position_mask = (np.uint64(1) << np.uint64(position_bits)) - np.uint64(1)
    own = 0  # the split's first record
    while own < len(places) and np.int64(places[own] & position_mask) < held_out:
        own += 1
    leaked = np.zeros(len(places) if every_copy else 0, np.bool_)
    count = 0
    for i in range(own, len(places)):
        is_held_out = previous[i] < own
        if every_copy and previous[i] != NO_COPY:
            leaked[i] = is_held_out = is_held_out or leaked[previous[i]]
        out[count] = 2 * (np.int64(places[i] & position_mask) - held_out) + is_held_out
        count += previous[i] != NO_COPY
    return count


@kernel
def possible_matches(checks: Hashes, sought: Hashes, out: Ints) -> int:
    """Write the index of each check that is among those sought, and a few more. Return how many."""
    words = 1
    while 2 * words < len(sought):
        words *= 2
    bloom_filter, last_word = np.zeros(words, np.uint64), np.uint64(words - 1)
    for check in sought:
        bloom_filter[check >> _WORD_SHIFT & last_word] |= _two_bits(check)
    count = 0
    for i in range(len(checks)):
        bits = _two_bits(checks[i])
        out[count] = i
        count += bloom_filter[checks[i] >> _WORD_SHIFT & last_word] & bits == bits
    return count


@inline
def _two_bits(check: np.uint64) -> np.uint64:
    first, second = check >> np.uint64(58), check >> np.uint64(52) & np.uint64(63)
    return np.uint64(1) << first | np.uint64(1) << second
