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
from tokenmill.prepare.kernels import inline, kernel, mixed
from tokenmill.randomness import Hashes, hashes, key_for

_BLOCK = 2**10  # windows that are hashed at a time, so that they stay in the processor's cache
_LINEAR_STEPS = 4
# Each is 3 modulo 4, so that swapping two halves of a window costs its hash only one bit.
_MULTIPLIERS = hashes(key_for(0, "windows"), np.arange(64)).reshape(2, 32) | np.uint64(3)


class ItemHashes(NamedTuple):
    """The hashes of the items in a range of positions."""

    keys: Hashes  # for each item, 40 bits of hash over its index in the range
    checks: Hashes  # 64 more bits, at the index of each item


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
        return ItemHashes(keys if wanted is None else keys[wanted], checks)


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
    checks = np.empty(len(windows), np.uint64)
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
    one, other = np.empty(block + width, np.uint64), np.empty(block + width, np.uint64)
    done = 0
    for number in range(len(starts)):
        for start in range(starts[number], stops[number], block):
            count = min(block, stops[number] - start)
            own = tokens[start : start + count + width - 1]
            for lane in range(2):
                values = _window_hashes(own, width, multipliers[lane], one, other)
                if lane == 0:
                    own_keys = keys[done : done + count]
                    for i in range(count):
                        own_keys[i] = values[i] & ~INDEX | np.uint64(start + i)
                else:
                    own_checks = checks[start : start + count]
                    for i in range(count):
                        own_checks[i] = values[i]
            done += count


@inline
def _window_hashes(
    tokens: NDArray[np.uint32], width: int, multipliers: Hashes, values: Hashes, spare: Hashes
) -> Hashes:
    """Hash every window, in about log2(width) steps. The result begins one of the two buffers.

    Each step joins the hashes of two shorter windows, with a multiplier of its own, and every few
    steps they are scrambled. Without that, this would be a polynomial modulo 2**64, under which
    long patterns such as the Thue-Morse string collide whatever the multipliers.
    """
    reach = min(width, 2)  # the tokens that each value covers
    count = len(tokens) - reach + 1
    following = tokens[reach - 1 :]
    for i in range(count):
        values[i] = mixed(np.uint64(tokens[i]) << np.uint64(32) | np.uint64(following[i]))
    step = 0
    while reach < width:
        if step and step % _LINEAR_STEPS == 0:
            for i in range(count):
                values[i] = mixed(values[i])
        shift = min(reach, width - reach)
        multiplier, later = multipliers[step], values[shift:]
        count -= shift
        for i in range(count):
            spare[i] = values[i] * multiplier + later[i]
        values, spare = spare, values
        reach += shift
        step += 1
    return values
