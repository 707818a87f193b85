"""Repeating documents by their percentile, on OLMo 3's curve, until they meet a budget of tokens.

At a distance d above the dropped part, a document has `scale * d**power * exp(growth * d)` copies.
Power and growth are 2 unless the best documents would then pass the cap: first the growth is
lowered, and then the power, down to a level line. One pass counts the tokens at each percentile,
which gives the curve. A hash rounds each document's copies, and a second pass finds the threshold
for those hashes at which the budget is just met.

Sums are exact, and floats only meet +, -, *, / and square roots. Unlike `pow` and `exp`, those give
the same bits on every machine.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.views.formulas import Formula
from tokenmill.cache.views.steps import MOST_REPEATS, Block, Group, ViewStep
from tokenmill.errors import TokenmillError, count_of_tokens, share, whole_number
from tokenmill.option_names import option_name
from tokenmill.randomness import hashes, key_for

Floats: TypeAlias = NDArray[np.float64]
# For each block of a view: its first document, and each document's copies and length.
Blocks: TypeAlias = Callable[[], Iterable[tuple[int, Ints, Ints]]]

DROP, MAX_REPEATS = 0.4, 7  # the defaults, which are OLMo 3's
# Frozen, since a view's documents depend on them.
_LEVELS = 1000  # of the percentiles that are not dropped
_THRESHOLDS = 2048
_GROWTH_STEPS, _POWER_STEPS = 256, 512  # in which each is lowered from 2 to 0


class Budget(NamedTuple):
    """The tokens that a view must hold, and those that it should hold if the cap allows."""

    needed: int
    wanted: int

    @classmethod
    def of(cls, tokens: Any) -> "Budget":
        return tokens if isinstance(tokens, Budget) else cls(*[count_of_tokens(tokens)] * 2)


class Curve(NamedTuple):
    """All that the data decides of a group's repeats."""

    flattening: int  # steps by which the growth, and then the power, were lowered
    scale: float
    threshold: int = 0  # a document whose draw is below it is rounded up


class SavedCurve(NamedTuple):
    """What a loader's state keeps of an upsampled view. A new fit would lack erased documents."""

    budget: Budget
    curve: Curve


@dataclass(frozen=True, kw_only=True)
class Upsample(ViewStep):
    """Each group has a budget and a curve of its own. Without `by`, the one group is named ""."""

    percentile: Formula
    by: Formula | None
    budgets: Mapping[str, Budget]
    drop: float
    max_repeats: int
    seed: int
    curves: tuple[Curve, ...] = ()  # for each budget, once it is fitted

    repeats = True

    @classmethod
    def of(
        cls,
        percentile: Formula,
        by: Formula | None,
        tokens: Any,
        *,
        drop: float = DROP,
        max_repeats: int = MAX_REPEATS,
        seed: int = 0,
    ) -> "Upsample":
        """A step that is not yet fitted. With `by`, `tokens` are by group."""
        if share("drop", drop) == 1:
            raise TokenmillError(f"{option_name('drop')} must be below 1, or nothing is left.")
        if whole_number("max_repeats", max_repeats, least=1) > MOST_REPEATS:
            raise TokenmillError(f"{option_name('max_repeats')} can be {MOST_REPEATS:,} at most.")
        named = tokens if by else {"": tokens}
        return cls(
            percentile=percentile,
            by=by,
            budgets={name: Budget.of(named[name]) for name in sorted(named)},
            drop=float(drop),
            max_repeats=int(max_repeats),
            seed=whole_number("seed", seed, least=0),
        )

    @property
    def reads_values(self) -> bool:
        return self.percentile.reads_values or bool(self.by and self.by.reads_values)

    def apply(self, counts: Ints, block: Block) -> Ints:
        kept, groups, levels = self._placed(counts, block.start)
        whole, draws = self._rounded(block.start + kept, groups, levels)
        thresholds = np.array([curve.threshold for curve in self.curves])
        copies = np.zeros_like(counts)
        copies[kept] = whole + (draws < thresholds[groups])
        return copies

    def key(self) -> Any:
        return ["upsample", self._digest]

    def __str__(self) -> str:
        tokens = f"by {self.by.label}" if self.by else f"tokens={self.budgets[''].wanted}"
        return (
            f"upsample({self.percentile.label!r}, {tokens}, drop={self.drop}, "
            f"max_repeats={self.max_repeats})"
        )

    def fit(self, blocks: Blocks) -> tuple[Curve, ...]:
        """The curves that meet the budgets in a view. This passes over it twice."""
        by_level = np.zeros((len(self.budgets), _LEVELS), np.int64)
        for _, groups, levels, lengths in self._kept(blocks):
            np.add.at(by_level.ravel(), groups * _LEVELS + levels, lengths)
        targets = list(map(self._target, self.budgets, by_level.sum(axis=1).tolist()))
        curves = tuple(map(self._curve, by_level, targets))

        shaped, certain = replace(self, curves=curves), np.zeros(len(curves), np.int64)
        by_draw = np.zeros((len(curves), _THRESHOLDS + 1), np.int64)
        for documents, groups, levels, lengths in self._kept(blocks):
            whole, draws = shaped._rounded(documents, groups, levels)
            np.add.at(certain, groups, whole * lengths)
            np.add.at(by_draw.ravel(), groups * (_THRESHOLDS + 1) + draws, lengths)
        return tuple(
            curve._replace(threshold=int(bounds_of(tokens)[:_THRESHOLDS].searchsorted(missing)))
            for curve, tokens, missing in zip(curves, by_draw, targets - certain, strict=True)
        )

    def _kept(self, blocks: Blocks) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """The number, group, level and length of the documents that are not dropped."""
        for start, counts, lengths in blocks():
            kept, groups, levels = self._placed(counts, start)
            yield start + kept, groups, levels, lengths[kept]

    def _placed(self, counts: Ints, start: int) -> tuple[Ints, Ints, Ints]:
        """Which of a block's documents are not dropped, and the group and the level of each."""
        values = self.percentile.evaluate(counts, start, null=math.nan)
        if len(wrong := np.flatnonzero((values < 0) | (values > 1))):
            raise TokenmillError(
                f"upsample takes percentiles, from 0 to 1, and {self.percentile.label!r} is "
                f"{values[wrong[0]]:g} for document {start + wrong[0]}. Make them from a score "
                "with the annotator Percentile."
            )
        groups = np.where(values >= self.drop, 0, -1)
        if self.by:
            names, codes = self.by.classes(groups + 1, start)
            groups = np.array([*(self._numbers.get(name, -1) for name in names), -1])[codes]
        kept = np.flatnonzero(groups >= 0)
        levels = ((values[kept] - self.drop) / (1 - self.drop) * _LEVELS).astype(np.int64)
        return kept, groups[kept], np.minimum(levels, _LEVELS - 1)

    def _rounded(self, documents: Ints, groups: Ints, levels: Ints) -> tuple[Ints, Ints]:
        """Each document's whole copies, and its draw for one more.

        A draw is below the middle threshold with the probability of the fraction that is left.
        """
        exact = self._copies[groups, levels]
        whole = np.floor(exact)
        bits = hashes(key_for(self.seed, "upsample"), documents) >> np.uint64(12)
        uniform = (bits + 0.5) * 2.0**-52
        draws = uniform / (uniform + (exact - whole)) * _THRESHOLDS
        return whole.astype(np.int64), draws.astype(np.int64)

    def _target(self, name: str, tokens: int) -> int:
        """What a group is to hold, given its tokens that are not dropped."""
        (needed, wanted), most = self.budgets[name], tokens * self.max_repeats
        if needed > most:
            whose = f" of the group {name!r}" if self.by else ""
            raise TokenmillError(
                f"upsample cannot give {needed:,} tokens{whose}. The most is {most:,}: "
                f"{self.max_repeats} copies of the {tokens:,} tokens for which "
                f"{self.percentile.label} is at least {self.drop}. Ask for fewer, lower "
                f"{option_name('drop')}, or raise {option_name('max_repeats')}."
            )
        return min(wanted, most)

    def _curve(self, by_level: Ints, target: int) -> Curve:
        """The steepest curve that gives so many tokens within the cap."""
        if not target:
            return Curve(0, 0.0)
        best = np.flatnonzero(by_level)[-1]

        def scale_of(shape: Floats) -> float:
            return target / math.fsum((shape * by_level).tolist())

        def fits(flattening: int) -> bool:
            shape = _shape(flattening, self.drop)
            return bool(scale_of(shape) * shape[best] <= self.max_repeats)

        flattening = bisect_left(range(_GROWTH_STEPS + _POWER_STEPS), True, key=fits)
        return Curve(flattening, scale_of(_shape(flattening, self.drop)))

    @cached_property
    def _digest(self) -> str:
        """Worked out once, since each of many groups asks for it."""
        formulas = [self.percentile.key, self.by and self.by.key]
        settings = [self.budgets, self.drop, self.max_repeats, self.seed]
        return checksum(to_json([*formulas, *settings, self.curves]))

    @cached_property
    def _copies(self) -> Floats:
        """By group and level, before rounding."""
        copies = [curve.scale * _shape(curve.flattening, self.drop) for curve in self.curves]
        capped: Floats = np.minimum(copies, self.max_repeats)
        return capped

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.budgets)}


def saved_curve(steps: Sequence[ViewStep]) -> SavedCurve | None:
    """The budget and the curve of a view that is upsampled, or is one group of such a view."""
    step, name = _own_group(steps)
    if step is None:
        return None
    return SavedCurve(step.budgets[name], step.curves[step._numbers[name]])


def with_saved_curve(steps: tuple[ViewStep, ...], saved: SavedCurve) -> tuple[ViewStep, ...]:
    """The steps with that curve. They are unchanged if they have it, or ask for another budget."""
    step, name = _own_group(steps)
    if step is None or saved == saved_curve(steps):
        return steps
    needed, wanted = budget = step.budgets[name]
    # A budget that comes from a run has room to spare, and an erasure can move it a little.
    if budget != saved.budget and not (needed < wanted and needed <= saved.budget.wanted):
        return steps
    curves = dict(zip(step.budgets, step.curves, strict=True)) | {name: saved.curve}
    changed = replace(
        step, budgets={**step.budgets, name: saved.budget}, curves=(*curves.values(),)
    )
    return tuple(changed if each is step else each for each in steps)


def _own_group(steps: Sequence[ViewStep]) -> tuple[Upsample | None, str]:
    """A view's step that upsamples, if any, and the name of the view's own curve in that."""
    for step, after in pairwise([*steps, None]):
        if isinstance(step, Upsample) and not step.by:
            return step, ""
        if isinstance(step, Upsample) and isinstance(after, Group):
            return step, after.name
    return None, ""


def _shape(flattening: int, drop: float) -> Floats:
    """The curve at the middle of each level, but for its scale."""
    distances = (np.arange(_LEVELS) + 0.5) / _LEVELS * (1 - drop)
    root = distances
    for _ in range(8):
        root = np.sqrt(root)  # ends as the power of 2 / _POWER_STEPS
    exponential = _power(1 + distances * 2.0**-27, 2**20)  # of distances * 2 / _GROWTH_STEPS
    growth = max(_GROWTH_STEPS - flattening, 0)
    power = _POWER_STEPS - max(flattening - _GROWTH_STEPS, 0)
    return _power(root, power) * _power(exponential, growth)


def _power(values: Floats, exponent: int) -> Floats:
    """By repeated squaring."""
    result = np.ones(len(values))
    for bit in f"{exponent:b}":
        result = result * result * values if bit == "1" else result * result
    return result
