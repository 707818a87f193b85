"""The things that may repeat, which are whole documents or windows of tokens, and their hashes."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, intervals_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.format import MASK
from tokenmill.prepare.dedup.copies import INDEX
from tokenmill.prepare.dedup.intervals import Mask, covered, text_in
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
from tokenmill.prepare.kernels import kernel, mixed
from tokenmill.randomness import Hashes, hashes, key_for

_BLOCK = 2**10  # windows that are hashed at a time, so that they stay in the processor's cache
_LINEAR_STEPS = 4
# Each is 3 modulo 4, so that swapping two halves of a window costs its hash only one bit.
_MULTIPLIERS = hashes(key_for(0, "windows"), np.arange(64)).reshape(2, 32) | np.uint64(3)


class ItemHashes(NamedTuple):
    """The hashes of the items in a range of positions."""

    keys: Hashes  # for each item, 40 bits of hash over its index in the range
    checks: Hashes  # 64 more bits


@dataclass(frozen=True)
class WholeDocuments:
    """Documents as items. The ids before and after a document's text do not count."""

    dtype: np.dtype[Any]  # one for all the caches that are compared
    with_masks: bool = False  # documents are equal only if they also score the same tokens
    width = 1
    label = "Finding duplicate documents"

    def count(self, cache: Dataset) -> int:
        return cache.num_documents

    def hash(self, cache: Dataset, start: int, stop: int, wanted: Mask | None) -> ItemHashes:
        store, ids = cache.open_store(), cache.vocabulary
        head, tail = len(ids.before), len(ids.after)
        bounds = store.bounds(start, stop)
        firsts = np.flatnonzero(np.diff(bounds[:-1] // BATCH_TOKENS, prepend=-1))
        digests, mask_digests = bytearray(), bytearray()
        for low, high in pairwise([*firsts.tolist(), stop - start]):
            tokens = store.read(int(bounds[low]), int(bounds[high]))
            data = tokens.astype(self.dtype, copy=False).data
            spans = list(pairwise((bounds[low : high + 1] - bounds[low]).tolist()))
            digests += b"".join(
                [xxhash.xxh3_128_digest(data[a + head : b - tail]) for a, b in spans]
            )
            if self.with_masks:
                mask = store.read(int(bounds[low]), int(bounds[high]), MASK).data
                mask_digests += b"".join([xxhash.xxh3_128_digest(mask[a:b]) for a, b in spans])
        words = np.frombuffer(digests, np.uint64)
        if self.with_masks:
            words = words + np.frombuffer(mask_digests, np.uint64)
        keys, checks = words.reshape(-1, 2).T.copy()
        keys = keys & ~INDEX | np.arange(len(keys), dtype=np.uint64)
        return (
            ItemHashes(keys, checks) if wanted is None else ItemHashes(keys[wanted], checks[wanted])
        )


@dataclass(frozen=True)
class TokenWindows:
    """Windows as items. One starts at each token that begins `width` tokens of a text."""

    width: int
    label = "Finding repeated spans"

    def count(self, cache: Dataset) -> int:
        return cache.num_tokens

    def hash(self, cache: Dataset, start: int, stop: int, wanted: Mask | None) -> ItemHashes:
        store = cache.open_store()
        end = min(stop + self.width - 1, store.num_tokens)
        tokens = store.read(start, end)
        first, last = store.documents_at(np.array([start, end - 1])).tolist()
        bounds = store.bounds(first, last + 1) - start
        special = np.flatnonzero(~text_in(tokens, bounds, cache.vocabulary))
        # No window holds a special token, or reaches across the end of a document.
        starts, ends = np.append(special, bounds) - self.width + 1, np.append(special + 1, bounds)
        windows = ~covered(starts, ends, size=max(len(tokens) - self.width + 1, 0))
        if wanted is not None:
            windows &= wanted[: len(windows)]
        return hash_windows(tokens.astype(np.uint32, copy=False), self.width, windows)


def hash_windows(tokens: NDArray[np.uint32], width: int, windows: Mask) -> ItemHashes:
    """Hash the windows of `width` tokens that start where a mask says."""
    starts, stops = (each.copy() for each in intervals_of(windows))
    keys = np.empty(int((stops - starts).sum()), np.uint64)
    checks = np.empty_like(keys)
    _hash_ranges(tokens, width, starts, stops, _MULTIPLIERS, keys, checks)
    return ItemHashes(keys, checks)


@kernel
def _hash_ranges(
    tokens: NDArray[np.uint32],
    width: int,
    starts: Ints,
    stops: Ints,
    multipliers: Hashes,
    keys: Hashes,
    checks: Hashes,
) -> None:
    block = max(_BLOCK, width)
    buffers = np.empty((3, block + width), np.uint64)
    pairs, one, other = buffers[0], buffers[1], buffers[2]
    done = 0
    for number in range(len(starts)):
        for start in range(starts[number], stops[number], block):
            count = min(block, stops[number] - start)
            own = _hash_pairs(tokens[start : start + count + width - 1], min(width, 2), pairs)
            values = _window_hashes(own, width, multipliers[0], one, other)
            own_keys, own_checks = keys[done : done + count], checks[done : done + count]
            for i in range(count):
                own_keys[i] = values[i] & ~INDEX | np.uint64(start + i)
            values = _window_hashes(own, width, multipliers[1], one, other)
            for i in range(count):
                own_checks[i] = values[i]
            done += count


@kernel
def _hash_pairs(tokens: NDArray[np.uint32], width: int, buffer: Hashes) -> Hashes:
    """A distinct value for each distinct window of one or two tokens."""
    following = tokens[width - 1 :]
    out = buffer[: len(following)]
    for i in range(len(out)):
        out[i] = mixed(np.uint64(tokens[i]) << np.uint64(32) | np.uint64(following[i]))
    return out


@kernel
def _window_hashes(
    pairs: Hashes, width: int, multipliers: Hashes, free: Hashes, other: Hashes
) -> Hashes:
    """Hash every window, in about log2(width) steps that take turns with two buffers.

    Each step joins the hashes of two shorter windows, with a multiplier of its own, and every few
    steps they are scrambled. Without that, this would be a polynomial modulo 2**64, under which
    long patterns such as the Thue-Morse string collide whatever the multipliers.
    """
    values, step = pairs, 0
    reach = 2  # the tokens that each value covers
    while reach < width:
        if step and step % _LINEAR_STEPS == 0:
            _scramble(values)
        shift = min(reach, width - reach)
        values = _join(values, values[shift:], multipliers[step], free)
        free, other = other, free
        reach += shift
        step += 1
    return values


# As kernels of their own, these two loops are compiled to vector instructions.
@kernel
def _scramble(values: Hashes) -> None:
    for i in range(len(values)):
        values[i] = mixed(values[i])


@kernel
def _join(earlier: Hashes, later: Hashes, multiplier: np.uint64, buffer: Hashes) -> Hashes:
    out = buffer[: len(later)]
    for i in range(len(out)):
        out[i] = earlier[i] * multiplier + later[i]
    return out
