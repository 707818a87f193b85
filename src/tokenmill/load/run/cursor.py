"""One rank's place in a run. A loader and its adapters share it."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.config import RunConfig
from tokenmill.load.run.ranks import Ranks, find_ranks, framework_ranks, likely_world_size
from tokenmill.load.run.run import Run
from tokenmill.load.state import decode_state

T = TypeVar("T")


class RunCursor:
    """A run, the ranks that read it, and the step that comes next."""

    recipe: str | None = None  # resolved, if the run came from one
    _ranks: Ranks | None
    _frameworks: dict[str, Ranks]  # what they said when the ranks were found

    def __init__(self, configs: list[RunConfig], rank: int | None, world_size: int | None) -> None:
        _check_ranks(rank, world_size, [n for each in configs for n in each.batch_sizes.values()])
        self.run = Run(configs, processes=likely_world_size(world_size))
        if not any(stage.sampler.may_change for stage in self.run.stages):
            self.run.check()  # otherwise once a state is loaded, or at the first batch
        self.bind(rank, world_size)
        self.step = self._start = 0
        self.reached = 0  # the furthest step that a state, or serving in order, has led to
        self._saved_stages = 0  # those that a loaded state has
        self._moves = 0  # seeks and loads, which a running loop follows
        self._handed_out = 0  # batches, since the last of those
        self._ended = False  # a loop has run to the end since then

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

    def pad_last_batch(self) -> None:
        """Change a run of whole epochs so that it pads its last batch, and drops no row."""
        *earlier, last = self.run.configs
        if last.drop_last and last.epochs and (last.steps, last.tokens) == (None, None):
            self.run = Run([*earlier, replace(last, drop_last=False)])
            self.bind(*self.given_ranks)

    def seek(self, step: int) -> None:
        at_end = whole_number("step", step, least=0) == self.run.steps
        self.step = self._start = operator.index(step) if at_end else self.run.checked_step(step)
        self._moves, self._handed_out, self._ended = self._moves + 1, 0, False

    def load(self, state: Mapping[str, Any]) -> None:
        stages = decode_state(state)
        run = self.run.resumed(stages, likely_world_size(self.given_ranks[1]))
        self.run = run.for_ranks(*self._ranks or self.given_ranks)
        self.seek(sum(stage.step for stage in stages))
        self.reached, self._saved_stages = self.step, len(stages)

    def _reach(self, step: int) -> None:
        """Refuse to jump to a step if an erasure may have changed the order of those before it."""
        if step > self.reached:
            if view := self._uncertain_view(step):
                raise TokenmillError(
                    f"Cannot go to step {step:,} without a state: documents were erased from "
                    f"{view.location}, and its view {view} may have had another order before. "
                    "Load the run's state, or run `tokenmill erase CACHE --index-dir FOLDER` with "
                    "the indexes that the run had before the erasure. If the run began after the "
                    f"last erasure, or another order will do, call loader.seek({step}) and then "
                    "loader.load_state_dict(loader.state_dict())."
                )
            self.reached = step

    def _uncertain_view(self, step: int) -> Dataset | None:
        """A view that is read before a step, and whose erased places no state or record gives."""
        known = set()
        for number, stage in enumerate(self.run.stages):
            for view in (source.reader for source in stage.sampler.sources.values()):
                if number < self._saved_stages:
                    known.add(view.fingerprint)
                is_open = stage.first_step < step and view.fingerprint not in known
                if is_open and not view.is_as_before_erasure:
                    return view
        return None

    def loop(self, produce: Callable[[Run, Iterable[int]], Iterable[T]]) -> Iterator[T]:
        """Begin a loop over what `produce` makes of the steps, and count what it hands out."""
        self.run.check()
        self._refuse_restart()
        self._reach(self._start)
        self.step = self._start
        return self._hand_out(produce)

    def _refuse_restart(self) -> None:
        """Refuse a loop that would serve batches again.

        A look at one batch is allowed, and so is evaluating again from step 0 in the stored order.
        """
        is_peek = self._handed_out <= (0 if self._ended else 1)
        if is_peek or not (self._start or any(each.shuffle for each in self.run.configs)):
            return
        raise TokenmillError(
            f"This loop would start again at step {self._start:,}, and repeat the same batches in "
            "the same order. A loader is the whole run: for several passes, pass epochs= and loop "
            "once. To go on after a break, call seek(loader.step) first. To repeat the batches on "
            f"purpose, call seek({self._start}), or for evaluation pass shuffle=False."
        )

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
            self._reach(start)
            steps = itertools.count(start) if stop is None else range(start, stop)
            for step, item in enumerate(produce(self.run, steps), start):
                self.step, self._handed_out = step + 1, self._handed_out + 1
                self.reached = max(self.reached, self.step)
                yield item
                if moves != self._moves:
                    break
        self._ended = True


def _check_ranks(rank: int | None, world_size: int | None, batch_sizes: Iterable[int]) -> None:
    if world_size is not None:
        whole_number("world_size", world_size, least=1)
    if rank is not None and world_size is not None:
        find_ranks(rank, world_size).check_divides(batch_sizes)
