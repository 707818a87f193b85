"""Kernels that find the copies among hashed items.

An item has 104 bits of hash. Its key holds 40 of them over 24 bits of index, and its check holds
the other 64. Items are first grouped by their keys' highest bits. Each group then goes through a
hash table that is small enough for the processor's cache.

A spilled record has the check, and a place: the item's position in the corpus, under as many of
the key's bits as fit. The bits that do not fit are the highest, which its partition implies.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.dedup.intervals import Mask
from tokenmill.prepare.kernels import inline, kernel
from tokenmill.randomness import Hashes

Indexes: TypeAlias = NDArray[np.int32]

INDEX_BITS = 24
INDEX = np.uint64(2**INDEX_BITS - 1)
NO_COPY = -1
_GROUPS = 256  # writing to many more places at once is slower
_SLOTS_PER_ITEM = 4
_WORD_SHIFT = np.uint64(24)


class Groups(NamedTuple):
    """Items in the order of their groups, and within each in the order that they had."""

    keys: Hashes
    checks: Hashes
    bounds: Ints


def grouped(keys: Hashes, checks: Hashes, partitions: int = 1) -> Groups:
    """Group items by ranges of their keys. Each partition gets the same number of groups."""
    wanted = min(len(keys) // _GROUPS + 1, _GROUPS)
    count = -(-wanted // partitions) * partitions
    groups = Groups(np.empty_like(keys), np.empty_like(checks), np.zeros(count + 1, np.int64))
    _counting_sort(keys, checks, *groups)
    return groups


def previous_copies(
    groups: Groups, indexes: int, index_mask: np.uint64 = INDEX
) -> tuple[Indexes, Mask]:
    """Link each item to the copy before it. The keys hold indexes below `indexes`.

    Returns:
        At each item's index, the index of the copy before it or `NO_COPY`. And for each of the
        grouped items, whether it has a copy before it.
    """
    previous, is_repeat = np.full(indexes, NO_COPY, np.int32), np.zeros(len(groups.keys), bool)
    table = np.zeros(_table_size(int(np.diff(groups.bounds).max())), np.uint32)
    _link(*groups, index_mask, table, previous, is_repeat)
    return previous, is_repeat


def previous_records(places: Hashes, checks: Hashes, position_bits: int) -> Indexes:
    """For each record of one partition, the index of the copy before it or `NO_COPY`.

    It overwrites the checks.
    """
    # All the copies of an item go to one partition, so it may have more records than any run.
    index_mask = np.uint64(2 ** max(len(checks).bit_length(), INDEX_BITS) - 1)
    keys = np.empty_like(checks)
    _records_as_items(places, checks, position_bits, index_mask, keys)
    return previous_copies(grouped(keys, checks), len(keys), index_mask)[0]


@kernel
def _counting_sort(
    keys: Hashes, checks: Hashes, out_keys: Hashes, out_checks: Hashes, bounds: Ints
) -> None:
    count = np.uint64(len(bounds) - 1)
    sizes = bounds[1:]
    for key in keys:
        sizes[_group_of(key, count)] += 1
    for group in range(1, len(bounds)):
        bounds[group] += bounds[group - 1]
    free = bounds.astype(np.uint32)
    for i in range(len(keys)):
        key = keys[i]
        place = free[_group_of(key, count)]
        free[_group_of(key, count)] = place + 1
        out_keys[place], out_checks[place] = key, checks[i]


@inline
def _group_of(key: np.uint64, groups: np.uint64) -> np.uint64:
    return (key >> np.uint64(32)) * groups >> np.uint64(32)


@inline
def _table_size(items: int) -> int:
    size = 1
    while size < _SLOTS_PER_ITEM * items:
        size *= 2
    return size


@kernel
def _link(
    keys: Hashes,
    checks: Hashes,
    bounds: Ints,
    index_mask: np.uint64,
    table: NDArray[np.uint32],
    previous: Indexes,
    is_repeat: Mask,
) -> None:
    """A slot holds one more than its item's number, so those of earlier groups count as empty."""
    one = np.uint64(1)
    for group in range(len(bounds) - 1):
        start, stop = np.uint64(bounds[group]), np.uint64(bounds[group + 1])
        last_slot = np.uint64(_table_size(bounds[group + 1] - bounds[group]) - 1)
        for i in range(start, stop):
            key, check = keys[i], checks[i]
            slot = check & last_slot
            while table[slot] > start:
                earlier = table[slot] - one
                if checks[earlier] == check and keys[earlier] ^ key <= index_mask:
                    previous[key & index_mask] = keys[earlier] & index_mask
                    is_repeat[i] = True
                    break
                slot = (slot + one) & last_slot
            table[slot] = i + one


@kernel
def _records_as_items(
    places: Hashes, checks: Hashes, position_bits: int, index_mask: np.uint64, keys: Hashes
) -> None:
    """A partition's places differ little in their highest bits, so the checks become the keys."""
    shift = np.uint64(position_bits)
    for i in range(len(checks)):
        keys[i] = checks[i] & ~index_mask | np.uint64(i)
        checks[i] = (places[i] >> shift << shift) ^ (checks[i] & index_mask)


@kernel
def make_records(
    keys: Hashes,
    checks: Hashes,
    bounds: Ints,
    dropped: Mask,
    least_index: int,
    first: int,
    position_bits: int,
) -> None:
    """Turn grouped items into records in place, where index 0 is the position `first`.

    Those that are dropped or below an index are left out, and the bounds move to match.
    """
    start, count = np.uint64(0), np.uint64(0)
    for group in range(1, len(bounds)):
        stop = np.uint64(bounds[group])
        for i in range(start, stop):
            index = keys[i] & INDEX
            hash_bits = keys[i] >> np.uint64(INDEX_BITS) << np.uint64(position_bits)
            keys[count], checks[count] = hash_bits | (index + np.uint64(first)), checks[i]
            count += np.uint64((not dropped[i]) & (index >= np.uint64(least_index)))
        start, bounds[group] = stop, count


@kernel
def repeated_intervals(previous: Indexes, first: int, width: int, out: Ints) -> int:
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
    previous: Indexes,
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
def mark_verdicts(verdicts: NDArray[np.uint32], marks: Mask) -> None:
    """Mark each position in the first row if it is repeated, and in the second if held out."""
    for verdict in verdicts:
        marks[verdict & 1, verdict >> 1] = True


class BloomFilter:
    """A set of checks that also seems to hold a few others."""

    def __init__(self, checks: Hashes) -> None:
        self._words = np.zeros(2 ** (len(checks) // 2).bit_length(), np.uint64)
        _add_to_filter(self._words, checks)

    def may_hold(self, checks: Hashes) -> Ints:
        """The indexes of those of some checks that pass."""
        out = np.empty(len(checks), np.int64)
        return out[: _find_in_filter(self._words, checks, out)]


@kernel
def _add_to_filter(words: Hashes, checks: Hashes) -> None:
    last_word = np.uint64(len(words) - 1)
    for check in checks:
        words[check >> _WORD_SHIFT & last_word] |= _two_bits(check)


@kernel
def _find_in_filter(words: Hashes, checks: Hashes, out: Ints) -> int:
    last_word, count = np.uint64(len(words) - 1), 0
    for i in range(len(checks)):
        bits = _two_bits(checks[i])
        if words[checks[i] >> _WORD_SHIFT & last_word] & bits == bits:
            out[count] = i
            count += 1
    return count


@inline
def _two_bits(check: np.uint64) -> np.uint64:
    first, second = check >> np.uint64(58), check >> np.uint64(52) & np.uint64(63)
    return np.uint64(1) << first | np.uint64(1) << second
