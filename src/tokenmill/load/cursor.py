"""One rank's place in a run. A loader and its adapters share it."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from tokenmill.errors import TokenmillError, TokenmillWarning, whole_number
from tokenmill.load.config import RunConfig
from tokenmill.load.ranks import Ranks, find_ranks, likely_world_size
from tokenmill.load.run import Run
from tokenmill.load.state import LoaderState

T = TypeVar("T")


class RunCursor:
    """A run, the ranks that read it, and the step that comes next."""

    def __init__(self, config: RunConfig, rank: int | None, world_size: int | None) -> None:
        _check_ranks(rank, world_size, config)
        self.run = Run(replace(config, processes=likely_world_size(world_size)))
        self.bind(rank, world_size)
        self.step = self._start = 0
        self._moves = 0  # seeks and loads, which a running loop follows

    @cached_property
    def ranks(self) -> Ranks:
        """The environment is read at first use, since an adapter may rebind the ranks till then."""
        ranks = find_ranks(*self.given_ranks)
        ranks.check_divides(self.run.config.batch_sizes.values())
        return ranks

    def bind(self, rank: int | None, world_size: int | None) -> None:
        _check_ranks(rank, world_size, self.run.config)
        self.run = self.run.for_ranks(rank, world_size)
        self.given_ranks = rank, world_size
        vars(self).pop("ranks", None)

    def seek(self, step: int) -> None:
        at_end = whole_number("step", step, least=0) == self.run.steps
        self.step = self._start = operator.index(step) if at_end else self.run.checked_step(step)
        self._moves += 1

    def load(self, state: Mapping[str, Any]) -> None:
        saved = LoaderState.from_dict(state)
        processes = likely_world_size(self.given_ranks[1])
        run = Run(replace(self.run.config, processes=processes), saved)
        if run.steps is not None and saved.step > run.steps:
            raise TokenmillError(
                f"The state is at step {saved.step:,}, past the end of this run's {run.steps:,} "
                "steps. Raise steps= or epochs=."
            )
        self.run = run.for_ranks(*self.given_ranks)
        self.seek(saved.step)

    def loop(self, produce: Callable[[Run, Iterable[int]], Iterable[T]]) -> Iterator[T]:
        """Begin a loop over what `produce` makes of the steps, and count what it hands out."""
        if self.run.config.shuffle and self.step > self._start + 1:
            warnings.warn(
                f"This loop starts again at step {self._start:,}, so it repeats the same batches "
                "in the same order. A loader is the whole run: for more passes, each in a new "
                "order, pass epochs= and loop once.",
                TokenmillWarning,
                stacklevel=3,  # the loop, past its `__iter__`
            )
        self.step = self._start
        return self._hand_out(produce)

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


def _check_ranks(rank: int | None, world_size: int | None, config: RunConfig) -> None:
    if world_size is not None:
        whole_number("world_size", world_size, least=1)
    if rank is not None and world_size is not None:
        find_ranks(rank, world_size).check_divides(config.batch_sizes.values())
