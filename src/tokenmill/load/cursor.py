"""One rank's place in a run. A loader and its adapters share it."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from tokenmill.errors import TokenmillError, TokenmillWarning, whole_number
from tokenmill.load.config import RunConfig
from tokenmill.load.ranks import Ranks, find_ranks, framework_ranks, likely_world_size
from tokenmill.load.run import Run
from tokenmill.load.state import decode_state

T = TypeVar("T")


class RunCursor:
    """A run, the ranks that read it, and the step that comes next."""

    _ranks: Ranks | None
    _frameworks: dict[str, Ranks]  # what they said when the ranks were found

    def __init__(self, configs: list[RunConfig], rank: int | None, world_size: int | None) -> None:
        _check_ranks(rank, world_size, [n for each in configs for n in each.batch_sizes.values()])
        self.run = Run(configs, processes=likely_world_size(world_size))
        if not any(stage.sampler.may_change for stage in self.run.stages):
            self.run.check()  # otherwise once a state is loaded, or at the first batch
        self.bind(rank, world_size)
        self.step = self._start = 0
        self._moves = 0  # seeks and loads, which a running loop follows

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, so it takes the ranks along."""
        with suppress(TokenmillError):  # a copy may be about to get ranks of its own
            self._follow_frameworks()
        return vars(self)

    @property
    def ranks(self) -> Ranks:
        """The environment is read at first use, since an adapter may rebind the ranks till then."""
        self._follow_frameworks()
        self._ranks = self._ranks or self._find_ranks()
        return self._ranks

    def rewind(self) -> None:
        """Go back to where a new loop begins: step 0, or that of the last seek or load."""
        self.seek(self._start)

    def bind(self, rank: int | None, world_size: int | None) -> None:
        _check_ranks(rank, world_size, self.run.batch_sizes)
        self.run = self.run.for_ranks(rank, world_size)
        self.given_ranks = rank, world_size
        self._ranks, self._frameworks = None, {}

    def seek(self, step: int) -> None:
        at_end = whole_number("step", step, least=0) == self.run.steps
        self.step = self._start = operator.index(step) if at_end else self.run.checked_step(step)
        self._moves += 1

    def load(self, state: Mapping[str, Any]) -> None:
        stages = decode_state(state)
        run = self.run.resumed(stages, likely_world_size(self.given_ranks[1]))
        self.run = run.for_ranks(*self._ranks or self.given_ranks)
        self.seek(sum(stage.step for stage in stages))

    def loop(self, produce: Callable[[Run, Iterable[int]], Iterable[T]]) -> Iterator[T]:
        """Begin a loop over what `produce` makes of the steps, and count what it hands out."""
        self.run.check()
        if self.run.configs[0].shuffle and self.step > self._start + 1:
            warnings.warn(
                f"This loop starts again at step {self._start:,}, so it repeats the same batches "
                "in the same order. A loader is the whole run: for more passes, each in a new "
                "order, pass epochs= and loop once.",
                TokenmillWarning,
                stacklevel=3,  # the loop, past its `__iter__`
            )
        self.step = self._start
        return self._hand_out(produce)

    def _find_ranks(self) -> Ranks:
        ranks = find_ranks(*self.given_ranks)
        ranks.check_divides(self.run.batch_sizes)
        return ranks

    def _follow_frameworks(self) -> None:
        """A process group may start after a first look at a batch, or be another process's."""
        frameworks = framework_ranks() if None in self.given_ranks else {}
        if frameworks and frameworks != self._frameworks:
            ranks = self._find_ranks()
            self.run, self._ranks, self._frameworks = self.run.for_ranks(*ranks), ranks, frameworks

    def _hand_out(self, produce: Callable[[Run, Iterable[int]], Iterable[T]]) -> Iterator[T]:
        moves = None
        while moves != self._moves:
            moves, start, stop = self._moves, self._start, self.run.steps
            steps = itertools.count(start) if stop is None else range(start, stop)
            for step, item in enumerate(produce(self.run, steps), start):
                self.step = step + 1
                yield item
                if moves != self._moves:
                    break


def _check_ranks(rank: int | None, world_size: int | None, batch_sizes: Iterable[int]) -> None:
    if world_size is not None:
        whole_number("world_size", world_size, least=1)
    if rank is not None and world_size is not None:
        find_ranks(rank, world_size).check_divides(batch_sizes)
