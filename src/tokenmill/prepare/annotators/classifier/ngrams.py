"""The features of a linear model: a document's token ids and their n-grams, hashed into buckets.

A model has a row of weights for each bucket. Its output for a document is its bias, plus the mean
of the rows of all the document's n-grams. Stored models depend on every bit of the hash.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.prepare.kernels import inline, kernel
from tokenmill.tokenization.vocabulary import Vocabulary

Floats: TypeAlias = NDArray[np.float64]
Weights: TypeAlias = NDArray[np.float32]  # a row for each bucket, and a column for each output
Buckets: TypeAlias = NDArray[np.uint32]

_MULTIPLIER = 0x9E3779B1
_BLOCK_TOKENS = 2**10  # their buckets stay in the processor's cache


class Hashing(NamedTuple):
    """Which n-grams are features, and how many buckets they share."""

    order: int  # the longest n-gram
    bits: int  # of a bucket's number


def text_spans(
    tokens: Tokens, lengths: Ints, vocabulary: Vocabulary, max_tokens: int | None
) -> tuple[Ints, Ints]:
    """Where the tokens that a model reads of each document start and end.

    The special tokens around a document are left out, or they would give away its build.
    """
    special = [*vocabulary.special_ids, *vocabulary.before, *vocabulary.after, vocabulary.eos_id]
    ids = np.array([each for each in special if each is not None], np.int64)
    bounds = bounds_of(lengths)
    starts, ends = bounds[:-1].copy(), bounds[1:].copy()
    while (more := (starts < ends) & np.isin(tokens.take(starts, mode="clip"), ids)).any():
        starts += more
    while (more := (starts < ends) & np.isin(tokens.take(ends - 1, mode="clip"), ids)).any():
        ends -= more
    return starts, ends if max_tokens is None else np.minimum(ends, starts + max_tokens)


@kernel
def mean_rows(
    tokens: Tokens, starts: Ints, ends: Ints, hashing: Hashing, weights: Weights
) -> Floats:
    """For each document, the mean of its n-grams' rows of weights."""
    means = np.zeros((len(starts), weights.shape[1]))
    buckets = np.empty(hashing.order * _BLOCK_TOKENS, np.uint32)
    for document in range(len(starts)):
        end, total = ends[document], 0
        for start in range(starts[document], end, _BLOCK_TOKENS):
            count = hash_ngrams(tokens[start:end], _BLOCK_TOKENS, hashing, buckets)
            add_rows(weights, buckets[:count], means[document])
            total += count
        means[document] /= max(total, 1)
    return means


@inline
def hash_ngrams(tokens: Tokens, most: int, hashing: Hashing, out: Buckets) -> int:
    """Write the buckets of the n-grams that begin in the first `most` tokens, and count them.

    Each n-gram's hash comes from that of the shorter one, in loops that the compiler vectorizes.
    """
    multiplier, size = np.uint32(_MULTIPLIER), min(most, len(tokens))
    for place in range(size):
        out[place] = np.uint32(tokens[place] + 1) * multiplier
    shorter, count = out[:size], size
    for last in range(1, min(hashing.order, len(tokens))):
        following = tokens[last : last + most]
        longer = out[count : count + len(following)]
        for place in range(len(following)):
            longer[place] = np.uint32(shorter[place] ^ following[place]) * multiplier
        shorter, count = longer, count + len(following)
    shift = np.uint32(32 - hashing.bits)
    for place in range(count):
        out[place] >>= shift
    return count


@inline
def add_rows(weights: Weights, buckets: Buckets, sums: Floats) -> None:
    """Add the buckets' rows to `sums`, always in the same order."""
    if weights.shape[1] > 1:
        for bucket in buckets:
            for output in range(len(sums)):
                sums[output] += weights[bucket, output]
        return
    # Four sums at once, since each addition would otherwise wait for the one before.
    column, whole = weights.ravel(), len(buckets) // 4
    a = b = c = d = np.float32(0)
    for four in range(whole):
        place = 4 * four
        a += column[buckets[place]]
        b += column[buckets[place + 1]]
        c += column[buckets[place + 2]]
        d += column[buckets[place + 3]]
    for bucket in buckets[4 * whole :]:
        a += column[bucket]
    sums[0] += (a + b) + (c + d)
