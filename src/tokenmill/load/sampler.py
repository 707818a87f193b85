"""Row samplers: which row of which source comes at each position of a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.documents import LINE_ENDS
from tokenmill.cache.index import index_folder
from tokenmill.cache.reader import CacheReader
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import RowSelection, StepGroup
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.load.config import RunConfig


# Given the size of a global batch, the rows of it to build.
Pick: TypeAlias = Callable[[int], Sequence[int]]


class Dataset(ABC):
    """What a loader takes in place of a cache."""

    @abstractmethod
    def _sampler(
        self, config: "RunConfig", schedule: BatchSchedule, state: LoaderState | None
    ) -> "RowSampler": ...


class RowSampler(ABC):
    """The rows of a run, by position. It is made anew when a state is loaded."""

    config: "RunConfig"
    schedule: BatchSchedule
    vocabulary: Vocabulary
    packers: Mapping[str | None, Packer]  # by source; a lone cache has no name
    total_rows: int | None = None  # None if it never runs out
    sequential = False  # it can be read only in order, by one process for each rank
    per_rank = False  # each rank has rows, and so a state, of its own

    def for_ranks(self, rank: int | None, world_size: int | None) -> "RowSampler":
        """This sampler as one rank has it. What is None comes from the environment at first use."""
        return self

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
        """Whose rows are at these positions. A selection's slots index `positions`."""

    def window(self, position: int) -> Hashable:
        """Positions with the same window are best read together. None if it makes no difference."""
        return None

    @abstractmethod
    def saved(self, position: int) -> Any:
        """What identifies the data, and what else it needs to go on from a position, for JSON."""

    @abstractmethod
    def rows_used(self, stop: int) -> dict[str | None, int]:
        """How many rows each source gives before a position."""

    @abstractmethod
    def positions_of(self, source: str | None, rows: Ints, stop: int) -> Ints:
        """The positions before `stop` that hold one of a source's rows, in order."""

    @abstractmethod
    def word_starts(self) -> NDArray[np.bool_]:
        """For each id, whether it starts a word. This loads the tokenizer."""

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

    def refuse(self, *_: object) -> NoReturn:
        raise TokenmillError(
            "A stream is read in order, so it has no loader[step], trace, find, counts or usage. "
            "Loop over the loader, or build a cache with tokenmill.build."
        )

    select = rows_used = positions_of = refuse  # type: ignore[assignment]
    packers = property(refuse)


def pack(reader: CacheReader, packing: BasePacking, config: "RunConfig") -> Packer:
    """A cache's rows at a run's length, with any index in the run's folder for those."""
    corpus = Corpus(
        store=reader.store,
        vocabulary=reader.vocabulary,
        has_line_ends=LINE_ENDS in reader.columns,
        index_folder=index_folder(config.index_dir, reader.fingerprint),
        ranks=config.processes,
    )
    packer = packing._pack(corpus, config.seq_len)
    if not packer.num_rows:
        raise TokenmillError(
            f"{reader.as_cache()!r} has no text to make rows from. Load another split."
        )
    return packer
