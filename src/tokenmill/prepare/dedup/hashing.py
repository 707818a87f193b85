"""Two 64-bit hashes for each of the things that may repeat: documents, or windows of tokens."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.arrays import Tokens
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.format import MASK
from tokenmill.prepare.dedup.intervals import Mask, covered, text_in
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
from tokenmill.randomness import Hashes, hashes, key_for, mix

_BLOCK = 2**14  # windows hashed at a time, so that the arrays stay in the processor's cache
_LINEAR_STEPS = 4
# Each is 3 modulo 4, so that swapping two halves of a window costs its hash only one bit.
_MULTIPLIERS = hashes(key_for(0, "windows"), np.arange(64)).reshape(2, 32, 1) | np.uint64(3)


class ItemHashes(NamedTuple):
    """Two hashes for each position: the first sorts it, and the second confirms a match."""

    keys: Hashes
    checks: Hashes
    real: Mask | None = None  # the positions that hold an item, unless all do


@dataclass(frozen=True)
class WholeDocuments:
    """A position is a document's number. The ids before and after its text do not count."""

    dtype: np.dtype[Any]
    with_masks: bool = False  # documents are equal only if they also score the same tokens
    width = 1
    label = "Finding duplicate documents"

    def count(self, cache: Dataset) -> int:
        return cache.num_documents

    def hash(self, cache: Dataset, start: int, stop: int) -> ItemHashes:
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
        return ItemHashes(keys, checks)


@dataclass(frozen=True)
class TokenWindows:
    """A position is a token's offset. It holds an item if `width` tokens of text start there."""

    dtype: np.dtype[Any]
    width: int
    label = "Finding repeated spans"

    def count(self, cache: Dataset) -> int:
        return cache.num_tokens

    def hash(self, cache: Dataset, start: int, stop: int) -> ItemHashes:
        store = cache.open_store()
        end = min(stop + self.width - 1, store.num_tokens)
        tokens = store.read(start, end).astype(self.dtype, copy=False)
        first, last = store.documents_at(np.array([start, end - 1])).tolist()
        bounds = store.bounds(first, last + 1) - start
        text = text_in(tokens, bounds, cache.vocabulary)
        others = np.flatnonzero(~text)
        keys, checks = hash_windows(tokens, self.width)
        starts, ends = np.append(others, bounds) - self.width + 1, np.append(others + 1, bounds)
        return ItemHashes(keys, checks, ~covered(starts, ends, size=len(keys)))


def hash_windows(tokens: Tokens, width: int) -> tuple[Hashes, Hashes]:
    """Hash every window of `width` tokens, in about log2(width) steps over the array.

    Each step joins the hashes of two shorter windows, with a multiplier of its own, and every few
    steps they are scrambled. Without that, this would be a polynomial modulo 2**64, under which
    long patterns such as the Thue-Morse string collide whatever the multipliers.
    """
    count = max(len(tokens) - width + 1, 0)
    lanes = np.empty(count, np.uint64), np.empty(count, np.uint64)
    packed = min(8 // tokens.itemsize, width)
    padded = np.append(tokens, np.zeros(4, tokens.dtype))
    words = np.ndarray(len(tokens) - packed + 1 if count else 0, "<u8", padded, 0, tokens.strides)
    own_bits = np.uint64(2 ** (8 * tokens.itemsize * packed) - 1)
    step = max(_BLOCK, 4 * width)
    for start in range(0, count, step):
        leaves = mix(words[start : start + step + width - packed] & own_bits)
        for lane, multipliers in zip(lanes, _MULTIPLIERS, strict=True):
            values, reach = leaves, packed
            for level, multiplier in enumerate(multipliers):
                if not (shift := min(reach, width - reach)):
                    break
                if level and level % _LINEAR_STEPS == 0:
                    mix(values)
                joined = values[:-shift] * multiplier
                joined += values[shift:]
                values, reach = joined, reach + shift
            lane[start : start + step] = values
    return lanes
