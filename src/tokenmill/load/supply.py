"""The seam between a run's steps and its data: what is at each position?"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.rows import Selection
from tokenmill.load.ordering.orders import Order
from tokenmill.load.packing.packer import Corpus, Packer, Packing
from tokenmill.load.timeline import Timeline
from tokenmill.storage.home import home
from tokenmill.tokenization.vocabulary import Vocabulary

_INDEX_FORMAT = 1

# Given the size of a global batch, the rows of it to build.
Pick: TypeAlias = Callable[[int], Sequence[int]]


class Chunk(NamedTuple):
    """Some steps that are read together."""

    positions: list[Ints]  # of each step's rows; -1 for padding
    selections: list[Selection]  # whose slots count through all the steps


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a run asks of its data."""

    seq_len: int
    packing: Packing
    order: Order
    seed: int
    timeline: Timeline
    epochs: int | None
    steps: int | None
    drop_last: bool
    index_dir: Path | None
    ranks: int

    def pack(self, cache: Cache) -> Packer:
        inside = reader_of(cache)
        corpus = Corpus(
            store=inside.store,
            vocabulary=inside.vocabulary,
            has_line_ends=inside.manifest.line_ends,
            index_folder=(self.index_dir or home() / "indexes")
            / f"v{_INDEX_FORMAT}-{cache.fingerprint}",
            ranks=self.ranks,
        )
        packer = self.packing._pack(corpus, self.seq_len)
        if not packer.num_rows:
            raise TokenmillError(f"{cache!r} has no text to make rows from. Load another split.")
        return packer


@dataclass(frozen=True, kw_only=True)
class Resumption:
    """The data's part of a saved state, and the step at which it was saved."""

    data: Any  # what `Supply.saved` returned
    step: int


class Supply(ABC):
    """The rows of a run, by position. It is made anew when a state is loaded."""

    vocabulary: Vocabulary
    packers: Mapping[str | None, Packer]  # by source; a lone cache has no name
    total_rows: int | None = None  # None if it never runs out
    sequential = False  # it can be read only in order, by one process for each rank
    per_rank = False  # each rank has rows, and so a state, of its own

    def for_ranks(self, rank: int | None, world_size: int | None) -> "Supply":
        """This supply as one rank has it. What is None comes from the environment at first use."""
        return self

    @abstractmethod
    def select(self, positions: Ints) -> list[Selection]:
        """Whose rows are at these positions. A selection's slots index `positions`."""

    @abstractmethod
    def window(self, position: int) -> Hashable:
        """Positions with the same window are best read together. None if it makes no difference."""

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
    def word_starts(self) -> NDArray[np.bool_]: ...


class SequentialSupply(Supply):
    """Rows that are known only once they are read. `total_rows` is set if a batch is padded."""

    sequential = True

    @abstractmethod
    def read(self, steps: Iterable[int], pick: Pick, rows: int) -> Generator[Chunk, None, None]:
        """Ascending steps, about `rows` rows at a time, until they or the data end."""

    def refuse(self, *_: object) -> NoReturn:
        raise TokenmillError(
            "A stream is read in order, so it has no loader[step], trace, find, counts or usage. "
            "Loop over the loader, or build a cache with tokenmill.build."
        )

    select = rows_used = positions_of = refuse  # type: ignore[assignment]
    packers = property(refuse)

    def window(self, position: int) -> Hashable:
        return None


class Data(ABC):
    """What a loader takes in place of a cache."""

    @abstractmethod
    def _supply(self, demand: Demand, resumption: Resumption | None) -> Supply: ...
