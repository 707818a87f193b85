"""Row samplers: which row of which source comes at each position of a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import RowSelection, StepGroup
from tokenmill.load.config import RunConfig
from tokenmill.load.sampling.source_order import EarlierStages, SourceOrder
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.source import CompositeData
from tokenmill.load.state import LoaderState
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer


# Given the size of a global batch, the rows of it to build.
Pick: TypeAlias = Callable[[int], Sequence[int]]


class SampledData(CompositeData, ABC):
    """Data that chooses its own rows."""

    @abstractmethod
    def make_sampler(
        self,
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> "RowSampler": ...


class RowSampler(ABC):
    """The rows of a run, by position. It is made anew when a state is loaded."""

    config: RunConfig
    schedule: BatchSchedule
    vocabulary: Vocabulary
    sources: Mapping[str | None, SourceOrder]  # a lone cache has no name, and a stream is none
    total_rows: int | None = None  # None if it never runs out
    sequential = False  # it can be read only in order, by one process for each rank
    may_change = False  # a state that is still to be loaded may change its past
    per_rank = False  # each rank has rows, and so a state, of its own

    def for_ranks(self, rank: int | None, world_size: int | None) -> "RowSampler":
        """This sampler as one rank has it. What is None comes from the environment at first use."""
        return self

    def check(self) -> None:
        """Refuse, or warn of, what is wrong only with the run as it now stands."""
        return

    def owed(self, stop: int) -> dict[str, int]:
        """How far each source is behind its share at a position, for the next stage."""
        return {}

    def read(self, steps: Iterable[int], pick: Pick, rows: int) -> Generator[StepGroup, None, None]:
        """Steps in groups of up to about `rows` rows. They start small, for a quick first batch."""
        group: list[Ints] = []
        held, wanted, window = 0, 1, None
        for step in steps:
            previous, window = window, self.window(self.schedule.position(step))
            if held >= wanted and (window is None or window != previous):
                yield self._selected(group)
                group, held, wanted = [], 0, max(min(4 * held, rows), 1)
            group.append(self._positions(step, pick))
            held += len(group[-1])
        if group:
            yield self._selected(group)

    @abstractmethod
    def select(self, positions: Ints) -> list[RowSelection]:
        """The source and row at each of these positions. A selection's slots index `positions`."""

    def window(self, position: int) -> Hashable:
        """Positions with the same window are best read together. None if it makes no difference."""
        return None

    @abstractmethod
    def saved(self, position: int) -> Any:
        """The sampler's part of a state: the data's identity, and its progress at a position."""

    @abstractmethod
    def rows_used(self, stop: int) -> dict[str | None, int]:
        """How many rows each source gives before a position."""

    @abstractmethod
    def positions_of(self, source: str | None, turns: Ints) -> Ints:
        """The positions of some of a source's turns, which ascend."""

    @abstractmethod
    def tokenizer(self) -> "Tokenizer":
        """The data's tokenizer, which only some objectives and extras load."""

    def _positions(self, step: int, pick: Pick) -> Ints:
        """The positions of some rows of a step; -1 for those that are padding."""
        first, stop, size = self.schedule.span(step)
        rows = pick(size)
        if isinstance(rows, range):
            positions = np.arange(first + rows.start, first + rows.stop, rows.step)
        else:
            positions = first + np.asarray(rows, np.int64)
        if self.total_rows is not None:
            stop = min(stop, self.total_rows)
        if stop < first + size:
            positions[positions >= stop] = -1
        return positions

    def _selected(self, group: list[Ints]) -> StepGroup:
        positions = np.concatenate(group)
        real = np.flatnonzero(positions >= 0)
        selections = self.select(positions[real]) if len(real) else []
        return StepGroup(group, [each._replace(slots=real[each.slots]) for each in selections])


class SequentialSampler(RowSampler):
    """Rows that are known only once they are read. `total_rows` is set if a batch is padded."""

    sequential = True
    sources = MappingProxyType({})

    def refuse(self, *_: object) -> NoReturn:
        raise TokenmillError(
            "A stream is read in order, so it has no loader[step], trace, find, counts, usage or "
            "seen. Loop over the loader, or build a cache with tokenmill.build."
        )

    select = rows_used = positions_of = refuse  # type: ignore[assignment]
