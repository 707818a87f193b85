"""A mixture's weights over time, as a series of blends.

Each interleaves some sources by whole-number weights of rows, and takes each source up at the turn
where the earlier blends left it. They are worked out when first needed, as there may be thousands.
"""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.frozen import TOTAL_WEIGHT, RowWeights, SavedBlend
from tokenmill.load.ordering.interleaving import Interleaving
from tokenmill.load.schedule import BatchSchedule

LazyWeights: TypeAlias = Mapping[int, Callable[[], dict[str, int]]]  # by ascending step


class Blend(NamedTuple):
    step: int
    position: int
    weights: dict[str, int]
    interleaving: Interleaving
    used: dict[str, int]  # before it, also of sources that it lacks
    owed: dict[str, int]  # likewise

    def used_before(self, position: int) -> dict[str, int]:
        counts, used = self.interleaving.counts(position - self.position), self.used
        return used | {
            name: used.get(name, 0) + n for name, n in zip(self.weights, counts, strict=True)
        }

    def owed_at(self, position: int) -> dict[str, int]:
        owed = self.interleaving.owed(position - self.position)
        return self.owed | dict(zip(self.weights, owed, strict=True))

    def saved(self) -> SavedBlend:
        return SavedBlend(self.step, self.position, self.used, self.owed)


class Blends:
    """The blend of each entry of a schedule. One that changes no weight continues the last."""

    def __init__(self, entries: LazyWeights, schedule: BatchSchedule, owed: dict[str, int]) -> None:
        self._entries, self._owed = [(step, cache(make)) for step, make in entries.items()], owed
        self.firsts = np.array([schedule.position(step) for step in entries])
        self._made: dict[int, Blend] = {}  # two threads may add the same one

    def __getitem__(self, index: int) -> Blend:
        known = next((n for n in range(index, -1, -1) if n in self._made), -1)
        for number in range(known + 1, index + 1):
            self._made[number] = self._make(number)
        return self._made[index]

    def take_up(self, saved: SavedBlend) -> None:
        """Take a blend from a state, so that those before it are worked out only if asked for."""
        number = int(self.indices(saved.position))
        if (self._entries[number][0], self.firsts[number]) == (saved.step, saved.position):
            self._made[number] = self._begin(number, saved.used, saved.owed)

    def indices(self, positions: Ints | int) -> Ints:
        return np.asarray(self.firsts.searchsorted(positions, side="right") - 1)

    def at(self, position: int) -> Blend:
        return self[int(self.indices(position))]

    def weights(self, before: float = math.inf) -> RowWeights:
        """Of the blends that begin before a step."""
        return changes({step: make for step, make in self._entries if step < before})

    def _make(self, number: int) -> Blend:
        if not number:
            return self._begin(0, {}, self._owed)
        last, position = self._made[number - 1], int(self.firsts[number])
        if last.weights == self._entries[number][1]():
            return last
        return self._begin(number, last.used_before(position), last.owed_at(position))

    def _begin(self, number: int, used: dict[str, int], owed: dict[str, int]) -> Blend:
        step, weights = self._entries[number][0], self._entries[number][1]()
        interleaving = Interleaving(list(weights.values()), [owed.get(n, 0) for n in weights])
        return Blend(step, int(self.firsts[number]), weights, interleaving, used, owed)


def changes(entries: LazyWeights) -> RowWeights:
    """The entries whose weights differ from those before."""
    made = [(-1, {}), *((step, make()) for step, make in entries.items())]
    return {step: new for (_, old), (step, new) in pairwise(made) if new != old}


def row_weights(rows: Mapping[str, int], shares: Mapping[str, float] | None) -> dict[str, int]:
    """Weights that add up to about `TOTAL_WEIGHT`: as `rows`, each multiplied by any share."""
    parts = dict(rows)
    if shares is not None:
        # Read as decimals, so that 0.7 and 0.3 are the same weights as 7 and 3.
        ratios = {name: Decimal(repr(n)).as_integer_ratio() for name, n in shares.items()}
        common = math.lcm(*{below for _, below in ratios.values()})
        parts = {name: rows[name] * (n * common // below) for name, (n, below) in ratios.items()}
    total, weights = sum(parts.values()), {}
    for name, part in parts.items():
        whole, rest = divmod(part * TOTAL_WEIGHT, total)
        weights[name] = max(whole + (2 * rest + whole % 2 > total), 1)  # a half rounds to even
    return weights
