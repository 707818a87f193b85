"""A mixture's weights over time, as a series of blends.

Each interleaves some sources by whole-number weights of rows, and takes each source up at the turn
where the earlier blends left it. They are worked out when first needed, as there may be thousands.
"""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import NamedTuple, TypeAlias

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.frozen import TOTAL_WEIGHT, RowWeights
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


class Blends:
    """The blend of each entry of a schedule. One that changes no weight continues the last."""

    def __init__(self, entries: LazyWeights, schedule: BatchSchedule, owed: dict[str, int]) -> None:
        self._entries, self._owed = list(entries.items()), owed
        self.firsts = np.array([schedule.position(step) for step in entries])
        self._made: dict[int, Blend] = {}  # two threads may add the same one

    def __getitem__(self, index: int) -> Blend:
        for number in range(len(self._made), index + 1):
            self._made[number] = self._make(number)
        return self._made[index]

    def indices(self, positions: Ints | int) -> Ints:
        return np.asarray(self.firsts.searchsorted(positions, side="right") - 1)

    def at(self, position: int) -> Blend:
        return self[int(self.indices(position))]

    def weights(self, before: float = math.inf) -> RowWeights:
        """Of the blends that begin before a step."""
        begun = (self[n] for n, (step, _) in enumerate(self._entries) if step < before)
        return {blend.step: blend.weights for blend in begun}

    def _make(self, number: int) -> Blend:
        step, make_weights = self._entries[number]
        weights, position, used, owed = make_weights(), int(self.firsts[number]), {}, self._owed
        if number:
            last = self._made[number - 1]
            if last.weights == weights:
                return last
            used, owed = last.used_before(position), last.owed_at(position)
        interleaving = Interleaving(list(weights.values()), [owed.get(n, 0) for n in weights])
        return Blend(step, position, weights, interleaving, used, owed)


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
