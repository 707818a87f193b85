"""The steps that make a view. Each changes how many times the view holds each document."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.errors import TokenmillError, counted
from tokenmill.randomness import hashes, key_for
from tokenmill.storage.home import home

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

MOST_REPEATS = 10_000
_LONGEST_EXPRESSION = 2**16
_MEANING = 2  # raised when an expression may give other values, so that no old index is used


class ViewStep(ABC):
    """One call of `where`, `select`, `sample`, `without` or `repeat`."""

    @abstractmethod
    def apply(self, counts: Ints, start: int) -> Ints:
        """The new counts of the documents from `start` on."""

    def key(self) -> Any:
        """All that decides the step's result, for the name of an index."""
        return str(self)


class Formula:
    """An SQL expression, over the attributes as they were when it was given."""

    def __init__(self, text: Any, attributes: AttributeReader, kind: str) -> None:
        if not isinstance(text, str) or not text.strip() or len(text) > _LONGEST_EXPRESSION:
            raise TokenmillError(
                "A condition is an SQL expression of up to 65,536 characters, such as "
                f'"score >= 3", not {text!r:.80}. For a list of documents, use select().'
            )
        self.text, self._attributes, self._kind = text, attributes, kind
        # Any attribute that the text mentions counts, so that naming an index needs no parser.
        words = text.lower().replace('""', '"')
        named = (
            n for n in attributes.names if re.search(rf"(?<!\w){re.escape(n.lower())}(?!\w)", words)
        )
        self.key = [_MEANING, text, kind, {name: attributes.digest(name) for name in named}]
        # Once it has been checked, a loader that finds the view's index never imports DuckDB.
        checked = home() / "conditions" / checksum(to_json(self.key))
        if not checked.exists():
            _ = self._expression
            with suppress(OSError):
                checked.parent.mkdir(parents=True, exist_ok=True)
                checked.touch()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_expression"}

    def evaluate(self, counts: Ints, start: int, null: bool | float) -> Any:
        """A value for each count. It never sees a document that an earlier step has left out."""
        held, values = counts > 0, np.full(len(counts), null)
        if held.any():
            found = self._expression.evaluate(start, held).fill_null(null).to_numpy()
            values[slice(None) if len(found) == len(held) else held] = found
        return values

    @cached_property
    def _expression(self) -> "Expression":
        from tokenmill.cache.views.conditions import Expression

        return Expression(self.text, self._attributes, self._kind)


@dataclass(frozen=True)
class Where(ViewStep):
    condition: Formula

    def apply(self, counts: Ints, start: int) -> Ints:
        kept: Ints = self.condition.evaluate(counts, start, null=False)
        return counts * kept

    def key(self) -> Any:
        return ["where", self.condition.key]

    def __str__(self) -> str:
        return f"where({self.condition.text!r})"


@dataclass(frozen=True)
class Select(ViewStep):
    numbers: Ints  # ascending and distinct

    @classmethod
    def of(cls, documents: Any, count: int) -> "Select":
        listed = not hasattr(documents, "__array__") and isinstance(documents, Iterable)
        numbers = np.asarray(list(documents) if listed else documents)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise TokenmillError(
                f"Documents are given as a list of their numbers, not {documents!r:.80}. For a "
                "mask, pass np.flatnonzero(mask)."
            )
        if len(wrong := numbers[(numbers < 0) | (numbers >= count)]):
            raise TokenmillError(f"There is no document {wrong[0]}: the cache has {count:,}.")
        return cls(np.unique(numbers.astype(np.int64)))

    def apply(self, counts: Ints, start: int) -> Ints:
        low, high = self.numbers.searchsorted([start, start + len(counts)])
        return counts * np.bincount(self.numbers[low:high] - start, minlength=len(counts))

    def key(self) -> Any:
        return ["select", checksum(self.numbers.astype("<i8").tobytes())]

    def __str__(self) -> str:
        return f"select({counted(len(self.numbers), 'document')})"


@dataclass(frozen=True)
class Sample(ViewStep):
    fraction: float
    seed: int

    def apply(self, counts: Ints, start: int) -> Ints:
        kept = _uniform(key_for(self.seed, "sample"), start, len(counts)) < self.fraction
        return np.where(kept, counts, 0)

    def __str__(self) -> str:
        return f"sample({self.fraction}, seed={self.seed})"


@dataclass(frozen=True)
class Without(ViewStep):
    steps: tuple[ViewStep, ...]  # of the other view

    def apply(self, counts: Ints, start: int) -> Ints:
        other = np.minimum(counts, 1)
        for step in self.steps:
            other = step.apply(other, start)
        return np.where(other == 0, counts, 0)

    def key(self) -> Any:
        return ["without", [step.key() for step in self.steps]]

    def __str__(self) -> str:
        return f"without({'.'.join(map(str, self.steps)) or 'the whole cache'})"


@dataclass(frozen=True)
class Repeat(ViewStep):
    """A fraction of a copy is decided by a hash of the document."""

    times: float | Formula
    seed: int
    earlier: int = field(default=0)  # repeats in the chain, so that each has hashes of its own

    def __post_init__(self) -> None:
        if not isinstance(times := self.times, Formula) and (
            isinstance(times, bool) or not isinstance(times, Real) or not 0 <= times <= MOST_REPEATS
        ):
            raise TokenmillError(
                f"repeat takes a number from 0 to {MOST_REPEATS:,}, or an SQL expression that "
                f"gives one, not {times!r}."
            )

    def apply(self, counts: Ints, start: int) -> Ints:
        times: Any = self.times
        if isinstance(times, Formula):
            times = times.evaluate(counts, start, null=math.nan)
        with np.errstate(invalid="ignore"):
            exact = np.where(counts > 0, counts * times, 0)
        if len(wrong := np.flatnonzero(~((exact >= 0) & (exact <= MOST_REPEATS)))):
            value = "null" if math.isnan(exact[wrong[0]]) else f"{exact[wrong[0]]:g}"
            raise TokenmillError(
                f"{self} gives {value} for document {start + wrong[0]}, and must give a number "
                f"from 0 to {MOST_REPEATS:,}. COALESCE(..., 1) replaces a null."
            )
        whole, key = np.floor(exact), key_for(self.seed, "repeat", str(self.earlier))
        rounded: Ints = (whole + (_uniform(key, start, len(counts)) < exact - whole)).astype(
            np.int64
        )
        return rounded

    def key(self) -> Any:
        times = self.times.key if isinstance(self.times, Formula) else float(self.times)
        return ["repeat", times, self.seed]

    def __str__(self) -> str:
        return f"repeat({self.times.text if isinstance(self.times, Formula) else self.times!r})"


def sample_seeds(steps: tuple[ViewStep, ...]) -> set[int]:
    nested = (sample_seeds(step.steps) for step in steps if isinstance(step, Without))
    return {step.seed for step in steps if isinstance(step, Sample)}.union(*nested)


def _uniform(key: Any, start: int, count: int) -> Any:
    return (hashes(key, np.arange(start, start + count)) >> np.uint64(11)) * 2.0**-53
