"""Which positions each step takes. A position counts rows from the start of the run."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Any, TypeVar

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, share, whole_number
from tokenmill.load.frozen import BatchPhase
from tokenmill.option_names import option

T = TypeVar("T")

_MOST_SIZES = 100_000


@dataclass(frozen=True, kw_only=True)
class Ramp:
    """A `global_batch_size` that grows linearly over a share of the run.

    Args:
        size: The final batch size.
        increment: The first batch size, and how much it grows by each time.
        share: How much of the run's `steps`, or of its `tokens`, the growth takes.
    """

    size: int
    increment: int
    share: float

    def __post_init__(self) -> None:
        size = whole_number("The ramp's size", self.size, least=1)
        increment = whole_number("The ramp's increment", self.increment, least=1)
        share("The ramp's share", self.share)
        if not increment <= size <= increment * _MOST_SIZES:
            raise TokenmillError(
                f"The ramp's size, {size:,}, must be 1 to {_MOST_SIZES:,} times its increment, "
                f"{increment:,}. Change the increment."
            )

    def reaches(self, size: int) -> bool:
        return size == self.size or (size < self.size and size % self.increment == 0)

    def _batch_sizes(self, steps: int | None, rows: Fraction | None) -> dict[int, int]:
        """Each step's batch size: the first multiple of `increment` above the ramp's line."""
        if (length := rows if steps is None else steps) is None:
            raise TokenmillError(
                f"A ramp over a share of the run needs the run's length. Pass {option('steps')} "
                f"or {option('tokens')}."
            )
        size, increment = int(self.size), int(self.increment)
        sizes, step, done = {0: increment}, 0, 0  # `done` is in the unit of `length`
        for passed in range(increment, size, increment):
            pace = sizes[step] if steps is None else 1
            due = Fraction(str(self.share)) * length * passed / size
            wait = max(ceil((due - done) / pace), 0)
            step, done = step + wait, done + wait * pace
            sizes[step] = min(passed + increment, size)
        return sizes


class BatchSchedule:
    """The batch size and the first position of every step."""

    def __init__(self, phases: Iterable[BatchPhase]) -> None:
        self.phases = list(phases)
        self._steps = [phase.step for phase in self.phases]

    def continued(
        self, step: int, position: int, batch_sizes: Mapping[int, int]
    ) -> "BatchSchedule":
        """A schedule that is this one before a step, and has other batch sizes from there on."""
        phases = [phase for phase in self.phases if phase.step < step]
        for first, size in from_step(batch_sizes, step).items():
            reached = _position(phases[-1], first) if phases else 0
            position = position if first == step else reached
            if not phases or (reached, phases[-1].batch_size) != (position, size):
                phases.append(BatchPhase(first, position, size))
        return BatchSchedule(phases)

    def position(self, step: int) -> int:
        return self.span(step)[0]

    def batch_size(self, step: int) -> int:
        return self.span(step)[2]

    def span(self, step: int) -> tuple[int, int, int]:
        """A step's first position, the position where its rows end, and its batch size.

        A step has fewer rows than its size if it was padded at the end of a run that later went on.
        """
        index = bisect_right(self._steps, step)
        phase = self.phases[index - 1]
        first = _position(phase, step)
        is_last = index < len(self.phases) and self._steps[index] == step + 1
        stop = self.phases[index].position if is_last else first + phase.batch_size
        return first, stop, phase.batch_size

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The step of each position, and its row in that step's global batch."""
        phases = np.array(self.phases)
        step, first, size = phases[phases[:, 1].searchsorted(positions, side="right") - 1].T
        steps, rows = np.divmod(positions - first, size)
        return step + steps, rows


def is_ramp_table(setting: object) -> bool:
    """Whether a setting spells a `Ramp`, and not sizes by step."""
    return isinstance(setting, Mapping) and bool(setting.keys() & {"size", "increment", "share"})


def batch_sizes_of(setting: Any, steps: int | None, rows: Fraction | None) -> dict[int, int]:
    """The `global_batch_size` setting, as the size from each step on, for a run of this length."""
    if isinstance(setting, Ramp):
        return setting._batch_sizes(steps, rows)
    given = setting if isinstance(setting, Mapping) else {0: setting}
    sizes = {
        whole_number("A step of global_batch_size", step, least=0): whole_number(
            "global_batch_size", size, least=1
        )
        for step, size in given.items()
    }
    if 0 not in sizes:
        raise TokenmillError(
            "A schedule of batch sizes must begin at step 0, as in {0: 64, 1000: 512}."
        )
    return dict(sorted(sizes.items()))


def from_step(schedule: Mapping[int, T], step: int) -> dict[int, T]:
    """The part of an ascending schedule that holds from a step on."""
    return {max(first, step): value for first, value in schedule.items()}


def before_step(schedule: Mapping[int, T], step: int) -> dict[int, T]:
    return {first: value for first, value in schedule.items() if first < step}


def _position(phase: BatchPhase, step: int) -> int:
    return phase.position + (step - phase.step) * phase.batch_size
