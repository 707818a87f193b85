"""The built-in transforms, which take some targets out of the loss."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import whole_number
from tokenmill.load.batching.rows import Rows, left_of
from tokenmill.randomness import GOLDEN, Hashes, key_for, mix, threshold


@dataclass(frozen=True, kw_only=True)
class Goldfish:
    """Leave one target in `k` out of the loss, chosen by a hash of the tokens before it.

    This is the goldfish loss (Hans et al. 2024). A passage loses the same targets wherever it
    occurs, under any seed, so a model cannot recite it.

    Args:
        k: About one target in this many is dropped.
        context: How many tokens are hashed. A token with fewer before it in its segment is kept.
    """

    k: int = 4
    context: int = 13

    def __post_init__(self) -> None:
        whole_number("k", self.k, least=2)
        whole_number("context", self.context, least=1)

    def __call__(self, rows: Rows) -> None:
        context, width = self.context, rows.tokens.shape[1]
        if context >= width:
            return
        # A window's hash is a polynomial in its tokens: a difference of running sums, scaled back.
        powers, inverses = _powers(width)
        sums = np.zeros(rows.tokens.shape, np.uint64)
        np.cumsum(rows.tokens[:, :-1].astype(np.uint64) * powers[:-1], axis=1, out=sums[:, 1:])
        windows = (sums[:, context:] - sums[:, :-context]) * inverses[:-context]
        kept = mix(windows + key_for(0, "goldfish")) >= threshold(1 / self.k)
        rows.scored[:, context:] &= kept | (rows.positions[:, context:] < context)


@lru_cache(maxsize=4)
def _powers(count: int) -> tuple[Hashes, Hashes]:
    """The first powers of an odd number, and of its inverse, modulo 2**64."""
    bases = np.array([[GOLDEN], [pow(GOLDEN, -1, 2**64)]], np.uint64)
    powers, inverses = bases.repeat(count, axis=1).cumprod(axis=1)
    return powers, inverses


@dataclass(frozen=True, kw_only=True)
class SkipRepetitive:
    """Score nothing in a row in which a few tokens come again and again, back to back.

    This is OLMo's filter, for the rows that it found in the batches of its loss spikes.

    Args:
        repeats: How many times in a row they must come.
        max_period: The most tokens that may make up one repeat.
    """

    repeats: int = 32
    max_period: int = 13

    def __post_init__(self) -> None:
        whole_number("repeats", self.repeats, least=2)
        whole_number("max_period", self.max_period, least=1)

    def __call__(self, rows: Rows) -> None:
        width = rows.context.seq_len  # without the last target, so that all layouts agree
        tokens = rows.tokens[:, :width].astype(np.int32)
        if (lengths := rows.lengths).min() < width:  # padding must not look like a repeat
            np.copyto(tokens, ~np.arange(width), where=~left_of(lengths.clip(max=width), width))
        np.copyto(tokens, ~np.arange(width), where=rows.excluded[:, :width])
        for period in range(1, min(self.max_period, width // self.repeats) + 1):
            same = tokens[:, period:] == tokens[:, :-period]
            if (found := _run_starts(same, (self.repeats - 1) * period)).any():
                rows.scored[found.any(axis=1)] = False


def _run_starts(true: NDArray[np.bool_], length: int) -> NDArray[np.bool_]:
    """Where `length` true values in a row begin. Each pass doubles the length that is checked."""
    checked = 1
    while checked < length and true.any():
        step = min(checked, length - checked)
        true, checked = true[:, step:] & true[:, :-step], checked + step
    return true
