"""The steps that make a view. Each changes how many times the view holds each document."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.parts.union import Parts, SharedRange
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.views.sample_keys import SampleKey
from tokenmill.errors import TokenmillError, counted
from tokenmill.randomness import Hashes, hashes, key_for
from tokenmill.storage.home import remembered

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

MOST_REPEATS = 10_000
MOST_GROUPS = 30_000
_LONGEST_EXPRESSION = 2**16
_MEANING = 2  # raised when an expression may give other values, so that no old index is used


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


class Classes(NamedTuple):
    """The values that a formula gives in a block, as text."""

    names: list[str]
    codes: Ints  # each document's place in `names`, or -1 if it is null or not held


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
        digests = {name: attributes.digest(name) for name in named}
        self.key = [_MEANING, text, kind, digests]
        self.reads_values = any(name in attributes.stored_names for name in digests)
        # Once it has been checked, a loader that finds the view's index never imports DuckDB.
        remembered("conditions", checksum(to_json(self.key)), lambda: str(self._expression.names))

    @classmethod
    def of(cls, given: Any, attributes: AttributeReader, kind: str) -> "Formula":
        """The formula of an attribute's name, which then needs no quotes, or of an expression."""
        if not isinstance(given, str):
            raise TokenmillError(
                f"Name an attribute, or give an SQL expression over some, not {given!r:.80}."
            )
        if given.lower() in map(str.lower, attributes.names):
            given = '"' + given.replace('"', '""') + '"'
        return cls(given, attributes, kind)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_expression"}

    @property
    def label(self) -> str:
        """Its text, without the quotes around a lone name."""
        return self.text[1:-1] if re.fullmatch(r'"[^"]*"', self.text) else self.text

    def evaluate(self, counts: Ints, start: int, null: bool | float) -> Any:
        """A value for each count. It never sees a document that an earlier step has left out."""
        held, values = counts > 0, np.full(len(counts), null)
        if held.any():
            found = self._expression.evaluate(start, held).fill_null(null).to_numpy()
            values[slice(None) if len(found) == len(held) else held] = found
        return values

    def classes(self, counts: Ints, start: int) -> Classes:
        """The same for a formula of text, which may have up to `MOST_GROUPS` values."""
        held, codes = counts > 0, np.full(len(counts), -1)
        if not held.any():
            return Classes([], codes)
        found = self._expression.evaluate(start, held).combine_chunks().dictionary_encode()
        self.check_count(len(found.dictionary))
        own = found.indices.fill_null(-1).to_numpy()
        codes[slice(None) if len(own) == len(held) else held] = own
        return Classes(found.dictionary.to_pylist(), codes)

    def check_count(self, values: int) -> None:
        if values > MOST_GROUPS:
            raise TokenmillError(
                f"{self.label!r} has more than {MOST_GROUPS:,} values, which is too many groups. "
                "Group by an expression with fewer, such as floor(score * 10)."
            )

    @cached_property
    def _expression(self) -> "Expression":
        from tokenmill.cache.views.conditions import Expression

        return Expression(self.text, self._attributes, self._kind)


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


class Draw(NamedTuple):
    """Samples with an equal one favour the same documents."""

    seed: int
    number: int
    key: tuple[str, ...]


class Without(ViewStep):
    """Views may be built on each other to any depth, so nothing here walks one of them twice."""

    def __init__(self, steps: tuple[ViewStep, ...]) -> None:
        self.steps = steps  # of the other view
        self.draws = sample_draws(steps)
        self._digest = checksum(to_json([step.key() for step in steps]))
        self._reads_values = any(step.reads_values for step in steps)

    @property
    def reads_values(self) -> bool:
        return self._reads_values

    @classmethod
    def of(cls, other: tuple[ViewStep, ...], own: tuple[ViewStep, ...]) -> "Without":
        """Steps that both views begin with are skipped: every document still held passed them."""
        shared = 0
        for theirs, ours in zip(other[:-1], own, strict=False):
            # A later repeat rounds by the number of copies, so repeats must be applied again.
            if any_repeats([theirs]) or (theirs is not ours and theirs.key() != ours.key()):
                break
            shared += 1
        return cls(other[shared:])

    def apply(self, counts: Ints, block: Block) -> Ints:
        if self._digest not in block.answers:
            block.answers[self._digest] = np.full(len(counts), -1, np.int8)
        held = block.answers[self._digest]
        if (new := (counts > 0) & (held < 0)).any():
            other = new.astype(np.int64)
            for step in self.steps:
                other = step.apply(other, block)
            held[new] = other[new] > 0
        return np.where(held == 0, counts, 0)

    def key(self) -> Any:
        return ["without", self._digest]

    def __str__(self) -> str:
        inner = (each for step in self.steps if isinstance(step, Without) for each in step.steps)
        if any(isinstance(each, Without) for each in inner):
            return "without(...)"
        return f"without({'.'.join(map(str, self.steps)) or 'the whole cache'})"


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


class Member(NamedTuple):
    """A cache or a view in a union."""

    parts: Parts
    steps: tuple[ViewStep, ...]


class Members(ViewStep):
    """The first step of a union with views among its members. Each selects from its own parts."""

    def __init__(self, members: tuple[Member, ...]) -> None:
        self.members = members
        self.firsts = bounds_of(np.array([each.parts.num_documents for each in members]))

    @property
    def reads_values(self) -> bool:
        return any(step.reads_values for each in self.members for step in each.steps)

    def apply(self, counts: Ints, block: Block) -> Ints:
        selected = np.zeros_like(counts)
        low, high = self.firsts.searchsorted([block.start, block.start + len(counts) - 1], "right")
        for number in range(low - 1, high):
            parts, steps = self.members[number]
            place = SharedRange(int(self.firsts[number]), 0, parts.num_documents)
            _add_selected(selected, counts, block, place, steps)
        return selected

    def key(self) -> Any:
        keys = [[step.key() for step in each.steps] for each in self.members]
        return ["members", self.firsts.tolist(), keys]

    def __str__(self) -> str:
        views = sum(bool(each.steps) for each in self.members)
        return f"union(with {counted(views, 'view')})"


@dataclass(frozen=True)
class Shared(ViewStep):
    """What a dataset of other parts holds of the documents that it shares with these."""

    parts: Parts
    steps: tuple[ViewStep, ...]
    ranges: Sequence[SharedRange]

    @property
    def reads_values(self) -> bool:
        return any(step.reads_values for step in self.steps)

    def apply(self, counts: Ints, block: Block) -> Ints:
        selected = np.zeros_like(counts)
        for place in self.ranges:
            _add_selected(selected, counts, block, place, self.steps)
        return selected

    def key(self) -> Any:
        return ["shared", self.ranges, [step.key() for step in self.steps]]

    def __str__(self) -> str:
        return ".".join([self.parts.name, *map(str, self.steps)])


def _add_selected(
    selected: Ints, counts: Ints, block: Block, place: SharedRange, steps: Sequence[ViewStep]
) -> None:
    """Apply steps that number some of a block's documents in their own way."""
    here, there, documents = place.clipped(block.start, block.start + len(counts))
    if documents:
        within = slice(here - block.start, here - block.start + documents)
        own, own_block = counts[within], Block(there)
        for step in steps:
            own = step.apply(own, own_block)
        selected[within] += own


def block_starts(steps: Sequence[ViewStep], documents: int, size: int) -> Sequence[int]:
    """Where the blocks of a view's index begin.

    Copies of documents are ordered within each block. So a member that repeats its documents keeps
    its own blocks, and has in a union the order that it has alone.
    """
    starts = range(0, documents, size)
    if not (steps and isinstance(union := steps[0], Members)):
        return starts
    found = set(starts)
    for (first, stop), member in zip(pairwise(union.firsts.tolist()), union.members, strict=True):
        if any_repeats(member.steps):
            found -= set(starts[-(-first // size) : -(-stop // size)])
            found |= {first + own for own in block_starts(member.steps, stop - first, size)} | {
                stop
            }
    return sorted(found - {documents})


def any_repeats(steps: Sequence[ViewStep]) -> bool:
    members = (each for step in steps if isinstance(step, Members) for each in step.members)
    return any(step.repeats for step in steps) or any(any_repeats(m.steps) for m in members)


def _same_numbering(steps: Sequence[ViewStep]) -> list[ViewStep]:
    """The steps, with those inside them that hash the same documents' numbers as they do."""
    found: list[ViewStep] = []
    for step in steps:
        found.append(step)
        if isinstance(step, Members):
            found += _same_numbering(step.members[0].steps)
        elif isinstance(step, Shared) and any(each.here == each.there for each in step.ranges):
            found += _same_numbering(step.steps)
    return found


def earlier_repeats(steps: Sequence[ViewStep]) -> int:
    return sum(isinstance(step, Repeat) for step in _same_numbering(steps))


def sample_draws(steps: Sequence[ViewStep]) -> set[Draw]:
    """The draw of each sample that has shaped a view."""
    draws: set[Draw] = set()
    for step in _same_numbering(steps):
        if isinstance(step, Sample):
            draws.add(Draw(step.seed, step.draw, step.by.names if step.by else ()))
        elif isinstance(step, Without):
            draws |= step.draws
        elif isinstance(step, Members | Shared):  # a key's hash is the same under any numbering
            views = (
                [each.steps for each in step.members] if isinstance(step, Members) else [step.steps]
            )
            draws |= {draw for view in views for draw in sample_draws(view) if draw.key}
    return draws


def with_one_draw(steps: tuple[ViewStep, ...]) -> tuple[ViewStep, ...]:
    """The same steps, as if each sample with no seed had been given seed=0."""
    changed: list[ViewStep] = []
    for step in steps:
        if isinstance(step, Sample):
            step = replace(step, draw=0)
        elif isinstance(step, Without) and any(draw.number for draw in step.draws):
            step = Without(with_one_draw(step.steps))
        changed.append(step)
    return tuple(changed)


def _uniform(key: Any, start: int, count: int) -> Any:
    return _as_fraction(hashes(key, np.arange(start, start + count)))


def _as_fraction(values: Hashes) -> Any:
    return (values >> np.uint64(11)) * 2.0**-53
