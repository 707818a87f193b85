"""The steps that hold other views' steps, and the questions that must look inside those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.parts.union import Parts, SharedRange
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.views.steps import Block, Repeat, Sample, ViewStep
from tokenmill.errors import counted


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
