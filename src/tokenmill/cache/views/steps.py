"""The steps that make a view. Each changes how many times the view holds each document."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.stored.manifest import checksum
from tokenmill.cache.views.formulas import Formula
from tokenmill.cache.views.sample_keys import SampleKey
from tokenmill.errors import TokenmillError, counted
from tokenmill.randomness import Hashes, hashes, key_for

MOST_REPEATS = 10_000


@dataclass(frozen=True)
class Block:
    """The documents from `start` on, while a view's steps are applied to them."""

    start: int
    # By the digest of a `Without`: whether its view holds each document, or -1 if not yet asked.
    answers: dict[str, NDArray[np.int8]] = field(default_factory=dict)


class ViewStep(ABC):
    """One call of a method that makes a view, such as `where`, or a union's views."""

    repeats = False  # it may give a document several copies

    @property
    def reads_values(self) -> bool:
        """Whether its result depends on stored attributes, which an erased document has lost."""
        return False

    @abstractmethod
    def apply(self, counts: Ints, block: Block) -> Ints:
        """The new counts of a block's documents."""

    @abstractmethod
    def key(self) -> Any:
        """All that decides the step's result, for the name of an index."""


@dataclass(frozen=True)
class Where(ViewStep):
    condition: Formula

    @property
    def reads_values(self) -> bool:
        return self.condition.reads_values

    def apply(self, counts: Ints, block: Block) -> Ints:
        kept: Ints = self.condition.evaluate(counts, block.start, null=False)
        return counts * kept

    def key(self) -> Any:
        return ["where", self.condition.key]

    def __str__(self) -> str:
        return f"where({self.condition.text!r})"


class Grouping:
    """A formula that names each document's group. The groups' views share it, and their index."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.opened: dict[Path, Any] = {}  # each `GroupIndex`, by its folder

    def __reduce__(self) -> tuple[Any, ...]:
        return Grouping, (self.formula,)


@dataclass(frozen=True)
class Group(ViewStep):
    grouping: Grouping
    name: str

    @property
    def reads_values(self) -> bool:
        return self.grouping.formula.reads_values

    def apply(self, counts: Ints, block: Block) -> Ints:
        names, codes = self.grouping.formula.classes(counts, block.start)
        kept: Ints = counts * (self.name in names and codes == names.index(self.name))
        return kept

    def key(self) -> Any:
        return ["group", self.grouping.formula.key, self.name]

    def __str__(self) -> str:
        return f"groups({self.grouping.formula.label!r})[{self.name!r}]"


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

    def apply(self, counts: Ints, block: Block) -> Ints:
        start = block.start
        low, high = self.numbers.searchsorted([start, start + len(counts)])
        return counts * np.bincount(self.numbers[low:high] - start, minlength=len(counts))

    def key(self) -> Any:
        return ["select", checksum(self.numbers.astype("<i8").tobytes())]

    def __str__(self) -> str:
        return f"select({counted(len(self.numbers), 'document')})"


@dataclass(frozen=True)
class NotErased(ViewStep):
    """Leaves out the erased documents. It is the last step of what a job reads."""

    numbers: Ints

    def apply(self, counts: Ints, block: Block) -> Ints:
        return counts - Select(self.numbers).apply(counts, block)

    def key(self) -> Any:
        return ["not erased", checksum(self.numbers.astype("<i8").tobytes())]

    def __str__(self) -> str:
        return "without(erased documents)"


@dataclass(frozen=True)
class Sample(ViewStep):
    fraction: float
    seed: int
    draw: int = 0  # samples with no seed take draws 0, 1, ... of seed 0, which are independent
    by: SampleKey | None = None  # what is hashed in place of a document's number

    @property
    def reads_values(self) -> bool:
        return self.by is not None and self.by.is_stored

    def apply(self, counts: Ints, block: Block) -> Ints:
        key = key_for(self.seed, "sample", *([str(self.draw)] if self.draw else []))
        if self.by is None:
            return np.where(_uniform(key, block.start, len(counts)) < self.fraction, counts, 0)
        held, chance = np.flatnonzero(counts), np.zeros(len(counts))
        chance[held] = _as_fraction(self.by.hashes(key, block.start + held))
        return np.where(chance < self.fraction, counts, 0)

    def key(self) -> Any:
        by = [list(self.by.digests.items())] if self.by else []
        return ["sample", self.fraction, self.seed, self.draw, *by]

    def __str__(self) -> str:
        seed = "" if self.draw else f", seed={self.seed}"
        by = f", key={', '.join(self.by.names)!r}" if self.by else ""
        return f"sample({self.fraction}{seed}{by})"


@dataclass(frozen=True)
class Repeat(ViewStep):
    """A fraction of a copy is decided by a hash of the document."""

    times: float | Formula
    seed: int
    earlier: int = field(default=0)  # repeats in the chain, so that each has hashes of its own

    repeats = True

    def __post_init__(self) -> None:
        if not isinstance(times := self.times, Formula) and (
            isinstance(times, bool) or not isinstance(times, Real) or not 0 <= times <= MOST_REPEATS
        ):
            raise TokenmillError(
                f"repeat takes a number from 0 to {MOST_REPEATS:,}, or an SQL expression that "
                f"gives one, not {times!r}."
            )

    @property
    def reads_values(self) -> bool:
        return isinstance(self.times, Formula) and self.times.reads_values

    def apply(self, counts: Ints, block: Block) -> Ints:
        times: Any = self.times
        start = block.start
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
        return ["repeat", times, self.seed, self.earlier]

    def __str__(self) -> str:
        return f"repeat({self.times.text if isinstance(self.times, Formula) else self.times!r})"


def _uniform(key: Any, start: int, count: int) -> Any:
    return _as_fraction(hashes(key, np.arange(start, start + count)))


def _as_fraction(values: Hashes) -> Any:
    return (values >> np.uint64(11)) * 2.0**-53
