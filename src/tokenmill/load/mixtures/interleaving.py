"""Taking turns among sources in proportion to whole-number weights, in closed form.

The sources are the leaves of a balanced tree. Of the first p positions that reach a node,
round(p * left weight / weight) go left. Each count therefore only ever rises by one, and strays
from its exact share by at most half a row for each level.

When the weights change, each source is still owed a part of a turn. That tilts the rounding under
the next weights, or a rare source would get no turn at all from weights that change often.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.frozen import TOTAL_WEIGHT


class Interleaving:
    def __init__(self, weights: Sequence[int], owed: Sequence[int] | None = None) -> None:
        """The weights are positive. `owed` counts in turns divided by `TOTAL_WEIGHT`."""
        self._weights, self._count = weights, len(weights)
        self._owed = [0] * self._count if owed is None else owed
        self._sums = [0, *accumulate(weights)]
        self._tilts = [0] * (self._count + 1)  # what a node adds before it rounds down, by middle
        self._tilt([0, *accumulate(self._owed)], 0, self._count)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The source at each position, and how many turns it has had before."""
        sums, tilts = np.array(self._sums), np.array(self._tilts)
        low, high = np.zeros_like(positions), np.full_like(positions, self._count)
        for _ in range((self._count - 1).bit_length()):
            middle = (low + high + 1) // 2  # at a leaf, everything goes left
            left, total = sums[middle] - sums[low], sums[high] - sums[low]
            gone_left, remainder = _divide(positions, left, tilts[middle] * (left < total), total)
            goes_left = remainder + left >= total
            positions = np.where(goes_left, gone_left, positions - gone_left)
            low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return low, positions

    def counts(self, stop: int) -> list[int]:
        """How many rows each source has given before a position."""
        return self._counts(stop, 0, self._count)

    def owed(self, stop: int) -> list[int]:
        """How far each source is behind its exact share at a position."""
        return [
            owed + stop * weight * TOTAL_WEIGHT // self._sums[-1] - count * TOTAL_WEIGHT
            for owed, weight, count in zip(
                self._owed, self._weights, self.counts(stop), strict=True
            )
        ]

    def positions(self, source: int, turns: Ints) -> Ints:
        """The inverse of `locate`, for one source."""
        return self._positions(source, turns, 0, self._count)

    def _tilt(self, debts: list[int], low: int, high: int) -> None:
        if high - low == 1:
            return
        middle, left, total = self._node(low, high)
        behind = (debts[middle] - debts[low]) * total - (debts[high] - debts[low]) * left
        self._tilts[middle] = min(max(total // 2 + behind // TOTAL_WEIGHT, 0), total - 1)
        self._tilt(debts, low, middle)
        self._tilt(debts, middle, high)

    def _counts(self, stop: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [stop]
        middle, left, total = self._node(low, high)
        gone_left = (stop * left + self._tilts[middle]) // total
        return self._counts(gone_left, low, middle) + self._counts(stop - gone_left, middle, high)

    def _positions(self, source: int, turns: Ints, low: int, high: int) -> Ints:
        if high - low == 1:
            return turns
        middle, left, total = self._node(low, high)
        if source < middle:
            turns = self._positions(source, turns, low, middle)
            return _divide(turns, total, total - self._tilts[middle] - 1, left)[0]
        turns = self._positions(source, turns, middle, high)
        return _divide(turns, total, self._tilts[middle], total - left)[0]

    def _node(self, low: int, high: int) -> tuple[int, int, int]:
        middle = (low + high + 1) // 2
        return middle, self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]


def _divide(a: Ints, b: Ints | int, c: Ints | int, d: Ints | int) -> tuple[Ints, Ints]:
    """divmod(a * b + c, d), exactly, although the product overflows.

    Floats give a quotient that is nearly right. What it leaves over is small, so arithmetic that
    wraps around still gets that right.
    """
    estimate = (a * (b / d)).astype(np.int64)
    correction, remainder = np.divmod(a * b + c - estimate * d, d)
    return estimate + correction, remainder
