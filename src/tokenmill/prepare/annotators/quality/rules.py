"""`RuleSet`: what is counted in a text, the signals made of that, and the limits of each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.texts import TextArray
from tokenmill.prepare.kernels import Records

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
    """Rules that give one verdict. Each text has a record of `counters`, which starts at 0."""

    name: str  # of its verdict
    counters: np.dtype[np.void]
    count: Callable[[TextArray, Records], None]  # adds to the records, so a text can come in parts
    signals: Callable[[Records], Signals]
    limits: Mapping[str, Limits]

    def failures(self, signals: Signals) -> Signals:
        """For each signal that has limits, the texts that lie outside them."""
        return {
            name: (signals[name] < least) | (signals[name] > most)
            for name, (least, most) in self.limits.items()
        }


def counters(*names: str) -> np.dtype[np.void]:
    """The type of a record with a whole number for each name."""
    return np.dtype([(name, np.int64) for name in names])


def ratio(part: Ints, whole: Ints) -> NDArray[np.float64]:
    """A part over its whole, or 0 for a text that has nothing to count."""
    return part / np.maximum(whole, 1)
