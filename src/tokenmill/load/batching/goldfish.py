"""The goldfish loss (Hans et al. 2024): a model cannot recite what it was never scored on."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tokenmill.errors import whole_number
from tokenmill.load.batching.rows import Rows
from tokenmill.randomness import GOLDEN, Hashes, key_for, mix, threshold


@dataclass(frozen=True, kw_only=True)
class Goldfish:
    """Leave one target in `k` out of the loss, chosen by a hash of the tokens before it.

    A passage loses the same targets wherever it occurs, under any seed.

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
        rows.scored[:, context:] &= kept | (rows._narrow_positions(0)[:, context:] < context)


@lru_cache(maxsize=4)
def _powers(count: int) -> tuple[Hashes, Hashes]:
    """The first powers of an odd number, and of its inverse, modulo 2**64."""
    bases = np.array([[GOLDEN], [pow(GOLDEN, -1, 2**64)]], np.uint64)
    powers, inverses = bases.repeat(count, axis=1).cumprod(axis=1)
    return powers, inverses
