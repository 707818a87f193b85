"""Which positions each step takes. A position counts rows from the start of the run."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.frozen import BatchPhase

T = TypeVar("T")


class BatchSchedule:
    """The batch size and the first position of every step."""

    def __init__(self, phases: Iterable[BatchPhase]) -> None:
        self.phases = list(phases)
        self._steps = [phase.step for phase in self.phases]

    def continued(
        self, step: int, position: int, batch_sizes: Mapping[int, int]
    ) -> "BatchSchedule":
        """This schedule before a step, and from there other sizes, starting at a position."""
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


def batch_sizes_of(setting: object) -> dict[int, int]:
    """The `global_batch_size` setting, as the size from each step on."""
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
