"""A mixture's weights over time, as a series of blends.

Each interleaves some sources by whole-number weights of rows, and takes each source up at the turn
where the earlier blends left it. They are worked out when first needed, as there may be thousands.

A blend ends at the next entry of the schedule, or where a source has given its remainder. The
remainder's rows hold another amount of padding, so the same share takes another number of them.
"""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from tokenmill.load.frozen import (
    REMAINDER_SCALE,
    TOTAL_WEIGHT,
    RowWeights,
    SavedBlend,
    SavedRemainder,
)
from tokenmill.load.mixtures.interleaving import Interleaving
from tokenmill.load.schedule import BatchSchedule, from_step

LazyWeights: TypeAlias = Mapping[int, Callable[[], dict[str, int]]]  # by ascending step

_NEVER = 2**61  # past any position


class Blend(NamedTuple):
    step: int
    position: int
    weights: dict[str, int]  # for rows of whole epochs
    interleaving: Interleaving
    used: dict[str, int]  # before it, also of sources that it lacks
    owed: dict[str, int]  # likewise
    stop: int  # the position where the first of its sources' remainders ends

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
    """The blends of each entry of a schedule. One that changes no weight continues the last."""

    def __init__(
        self,
        entries: LazyWeights,
        schedule: BatchSchedule,
        owed: dict[str, int],
        remainders: Mapping[str, SavedRemainder],
    ) -> None:
        self._owed, self._remainders = owed, remainders
        self._remainder_steps = {each.step for each in remainders.values()}
        added = {step: from_step(entries, step)[step] for step in self._remainder_steps}
        entries = dict(sorted({**entries, **added}.items()))
        self._entries = [(step, cache(make)) for step, make in entries.items()]
        self._firsts = np.array([schedule.position(step) for step in entries])
        self._made: dict[int, Blend] = {}  # each entry's first. Two threads may add the same one
        self._successors: dict[int, Blend] = {}  # by the position where a remainder ends

    def take_up(self, saved: SavedBlend) -> None:
        """Take a blend from a state, so that those before it are worked out only if asked for."""
        number = self._entry_at(saved.position)
        if (self._entries[number][0], self._firsts[number]) == (saved.step, saved.position):
            self._made[number] = self._begin(number, saved.used, saved.owed)

    def first_of_entry(self, position: int) -> Blend:
        """The blend with which the entry that holds at a position begins."""
        index = self._entry_at(position)
        known = next((n for n in range(index, -1, -1) if n in self._made), -1)
        for number in range(known + 1, index + 1):
            self._made[number] = self._make(number)
        return self._made[index]

    def at(self, position: int) -> Blend:
        return self._followed_to(self.first_of_entry(position), position)

    def span(self, position: int) -> tuple[Blend, int]:
        """The blend at a position, and a later position before which it holds."""
        blend, following = self.at(position), self._entry_at(position) + 1
        return blend, min([blend.stop, *self._firsts[following : following + 1].tolist()])

    def weights(self, before: float = math.inf) -> RowWeights:
        """The weights of the schedule's entries that begin before a step."""
        return changes({step: make for step, make in self._entries if step < before})

    def _entry_at(self, position: int) -> int:
        return int(self._firsts.searchsorted(position, side="right")) - 1

    def _followed_to(self, blend: Blend, position: int) -> Blend:
        while (stop := blend.stop) <= position < _NEVER:
            if stop not in self._successors:
                used, owed = blend.used_before(stop), blend.owed_at(stop)
                self._successors[stop] = self._blend(blend.step, stop, blend.weights, used, owed)
            blend = self._successors[stop]
        return blend

    def _make(self, number: int) -> Blend:
        if not number:
            return self._begin(0, {}, self._owed)
        (step, weights), position = self._entries[number], int(self._firsts[number])
        last = self._followed_to(self._made[number - 1], position)
        if last.weights == weights() and step not in self._remainder_steps:
            return last
        return self._begin(number, last.used_before(position), last.owed_at(position))

    def _begin(self, number: int, used: dict[str, int], owed: dict[str, int]) -> Blend:
        step, weights = self._entries[number]
        return self._blend(step, int(self._firsts[number]), weights(), used, owed)

    def _blend(
        self,
        step: int,
        position: int,
        weights: dict[str, int],
        used: dict[str, int],
        owed: dict[str, int],
    ) -> Blend:
        left = {
            name: each.turns - used.get(name, 0)
            for name, each in self._remainders.items()
            if name in weights and each.step <= step and each.turns > used.get(name, 0)
        }
        scaled, stop = weights, _NEVER
        if left:
            scales = {name: self._remainders[name].scale for name in left}
            parts = {name: n * scales.get(name, REMAINDER_SCALE) for name, n in weights.items()}
            scaled = row_weights(parts, None)
        interleaving = Interleaving(list(scaled.values()), [owed.get(n, 0) for n in weights])
        if left:
            lasts, name = min((Fraction(left[n] * TOTAL_WEIGHT, scaled[n]), n) for n in left)
            if lasts < _NEVER // 2:
                last_turn = np.array([left[name] - 1])
                last_row = interleaving.positions(list(weights).index(name), last_turn)
                stop = position + int(last_row[0]) + 1
        return Blend(step, position, weights, interleaving, used, owed, stop)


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
