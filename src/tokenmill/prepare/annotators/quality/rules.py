"""What a set of rules is: counts, the signals made of them, and the limits of each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.texts import TextArray

Counts: TypeAlias = dict[str, Ints]  # of each text; those of its parts add up
Signals: TypeAlias = dict[str, NDArray[Any]]


class Limits(NamedTuple):
    """The values of a signal that pass, both ends included."""

    least: float = -math.inf
    most: float = math.inf

    def condition(self, signal: str) -> str:
        """The same, in SQL."""
        if self.least == -math.inf:
            return f"{signal} <= {self.most}"
        if self.most == math.inf:
            return f"{signal} >= {self.least}"
        return f"{signal} BETWEEN {self.least} AND {self.most}"


@dataclass(frozen=True, kw_only=True)
class RuleSet:
    name: str  # of its verdict
    count: Callable[[TextArray], Counts]
    signals: Callable[[Counts], Signals]
    limits: Mapping[str, Limits]

    def failures(self, signals: Signals) -> Signals:
        """For each signal that has limits, the texts that lie outside them."""
        return {
            name: (signals[name] < least) | (signals[name] > most)
            for name, (least, most) in self.limits.items()
        }


def ratio(part: Ints, whole: Ints) -> NDArray[np.float64]:
    """It is 0 for a text that has nothing to count."""
    return part / np.maximum(whole, 1)
