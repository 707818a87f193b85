"""The features of a linear model: a document's token ids, and their n-grams hashed into buckets.

A model has a row of weights for each id, and after those for each bucket. Its output is its bias,
plus the mean of the rows of a document's features. Stored models depend on every bit of the hash.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.prepare.kernels import inline, kernel
from tokenmill.tokenization.vocabulary import Vocabulary

Floats: TypeAlias = NDArray[np.float64]
Weights: TypeAlias = NDArray[np.float32]  # a row for each feature, and a column for each output
RowNumbers: TypeAlias = NDArray[np.uint32]

_MULTIPLIER = 0x9E3779B1
_BLOCK_TOKENS = 2**10  # their row numbers stay in the processor's cache


class Hashing(NamedTuple):
    """Which n-grams are features, and how many buckets they share."""

    ids: int  # the size of the vocabulary
    order: int  # the longest n-gram
    bits: int  # of a bucket's number

    @property
    def rows(self) -> int:
        return self.ids + (1 << self.bits)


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
    """For each document, the mean of its features' rows of weights."""
    means = np.zeros((len(starts), weights.shape[1]))
    rows = np.empty(hashing.order * _BLOCK_TOKENS, np.uint32)
    for document in range(len(starts)):
        end, total = ends[document], 0
        for start in range(starts[document], end, _BLOCK_TOKENS):
            count = find_rows(tokens[start:end], _BLOCK_TOKENS, hashing, rows)
            add_rows(weights, rows[:count], means[document])
            total += count
        means[document] /= max(total, 1)
    return means


@inline
def find_rows(tokens: Tokens, most: int, hashing: Hashing, out: RowNumbers) -> int:
    """Write the rows of the ids and n-grams that begin in the first `most` tokens, and count them.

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
    shift, ids, hashed = np.uint32(32 - hashing.bits), np.uint32(hashing.ids), out[size:count]
    for place in range(len(hashed)):
        hashed[place] = ids + (hashed[place] >> shift)
    highest = np.uint32(hashing.ids - 1)  # another tool's file may hold any number
    for place in range(size):
        out[place] = min(np.uint32(tokens[place]), highest)
    return count


@inline
def add_rows(weights: Weights, rows: RowNumbers, sums: Floats) -> None:
    """Add some rows of the weights to `sums`, always in the same order."""
    if weights.shape[1] > 1:
        for row in rows:
            for output in range(len(sums)):
                sums[output] += weights[row, output]
        return
    # Four sums at once, since each addition would otherwise wait for the one before.
    column, whole = weights.ravel(), len(rows) // 4
    a = b = c = d = np.float32(0)
    for four in range(whole):
        place = 4 * four
        a += column[rows[place]]
        b += column[rows[place + 1]]
        c += column[rows[place + 2]]
        d += column[rows[place + 3]]
    for row in rows[4 * whole :]:
        a += column[row]
    sums[0] += (a + b) + (c + d)
