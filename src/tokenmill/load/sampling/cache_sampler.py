"""Samplers over stored caches: what one cache and a mixture share, and one cache on its own."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.arrays import Ints, runs, starts_of
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import RowSelection
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import SavedCache, SavedSource
from tokenmill.load.sampling.masked_sources import (
    refuse_cuts,
    refuse_earlier_cuts,
    require_targets,
    warn_of_saved_cuts,
)
from tokenmill.load.sampling.overlaps import refuse_copies
from tokenmill.load.sampling.sampler import RowSampler
from tokenmill.load.sampling.source_order import EarlierStages, SourceOrder
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.source import Source
from tokenmill.load.state import LoaderState
from tokenmill.tokenization.agreement import breadth

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer


class StoredSampler(RowSampler):
    """Sources that take turns. A subclass says whose turn each position is."""

    def __init__(
        self,
        sources: Mapping[Any, Source],
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        saved: Mapping[Any, SavedSource],
        step: int,
    ) -> None:
        """If several sources have the same rows, only the first continues an earlier stage's order.

        Those of a state come first, in its order, so that one added on resuming moves no other.
        `step` is that state's.
        """
        self.config, self.schedule, self._earlier = config, schedule, earlier
        datasets = (source.dataset for source in sources.values())
        self._widest = max(datasets, key=lambda each: breadth(each.vocabulary))
        made: dict[str | None, SourceOrder] = {}
        for name in dict.fromkeys([*(name for name in saved if name in sources), *sources]):
            siblings = [*made.values()]
            made[name] = SourceOrder(
                name, sources[name], config, earlier, siblings, saved.get(name), self._widest
            )
        self.sources = {name: made[name] for name in sources}
        orders = self.sources.values()
        self._finished = config.finished_at(step)
        # A state may have cut them already, so it is too early to refuse that.
        self.may_change = any(each.must_stay_whole and each.packer.cut_documents for each in orders)
        self.may_change |= any(map(self._ranks_may_differ, orders))
        self._names = [each.name for each in orders for _ in each.parts]
        self._packers = [part.packer for each in orders for part in each.parts]
        self._sizes = np.array([packer.num_rows for packer in self._packers])
        self._keys = np.concatenate([part.key for each in orders for part in each.parts])
        self._last_parts = np.cumsum([len(each.parts) for each in orders]) - 1
        self._rests = np.array([each.rest for each in orders])
        self._first_turns = np.array([each.first_turn for each in orders])
        if config.epochs is not None:
            self.total_rows = sum(each.turns_in(config.epochs) for each in orders)

    @abstractmethod
    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The number of the source at each position, or one for all; and that source's turn."""

    def select(self, positions: Ints) -> list[RowSelection]:
        sources, turns = self.locate(positions)
        parts, turns = self._last_parts[sources], turns + self._first_turns[sources]
        if self._rests.any():
            in_rest = turns < self._rests[sources]
            parts, turns = parts - in_rest, turns - self._rests[sources] * ~in_rest
        if parts.min() == parts.max():
            parts = parts[:1]
        rows = self.config.order.rows_at(turns, self._sizes[parts], self._keys[parts])
        slots = np.argsort(starts_of(self._sizes)[parts] + rows)
        rows = rows[slots]
        present, bounds = runs(parts[slots]) if len(parts) > 1 else (parts, [0, len(rows)])
        return [
            RowSelection(self._names[part], self._packers[part], rows[low:high], slots[low:high])
            for part, (low, high) in zip(present, pairwise(bounds), strict=True)
        ]

    def check(self) -> None:
        for name, source in self._weighted().items():
            what = "the cache" if name is None else f"the source {name!r}"
            if self._ranks_may_differ(source):
                raise TokenmillError(
                    f"This machine's index of {what} is from before documents were erased, and "
                    "`erase` did not see it, so ranks on other machines could get another order. "
                    "Load a state of the run, or run `tokenmill erase CACHE` on this machine, "
                    "which erases nothing more and records what the view held. For a new run, "
                    "you can also delete the index folder."
                )
            if source.must_stay_whole:
                refuse_cuts(source.packer, what)
                history = self._earlier.history(source.reader.parts)
                if source.first_turn < source.rest and any(
                    order.packer.cut_documents and not order.keeps_saved_cuts
                    for order, _, _ in history
                ):
                    refuse_earlier_cuts(what)
            if source.keeps_saved_cuts and source.packer.cut_documents and not self._finished:
                warn_of_saved_cuts(what)
            require_targets(source.packer, what)
        if not self.config.allow_repeats:
            refuse_copies(self._weighted(), self._earlier, self.config)

    def _ranks_may_differ(self, source: SourceOrder) -> bool:
        """Whether only this machine's index, and no state, says which erased documents it holds."""
        is_open = self.config.processes > 1 and not source.is_confirmed
        return is_open and source.reader.has_unrecorded_index

    def _weighted(self) -> Mapping[str | None, SourceOrder]:
        """The sources that have a share at some step."""
        return self.sources

    def tokenizer(self) -> "Tokenizer":
        return self._widest.tokenizer


class CacheSampler(StoredSampler):
    """One cache's rows, epoch after epoch."""

    def __init__(
        self,
        source: Source,
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> None:
        saved = {None: state.data(SavedCache).cache} if state else {}
        super().__init__(
            {None: source}, config, schedule, earlier, saved, state.step if state else 0
        )
        self._source = self.sources[None]
        self.vocabulary = self._source.reader.vocabulary
        if state:
            self._source.check(saved[None], "the cache")

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        return np.zeros(1, np.int64), positions

    def window(self, position: int) -> Hashable:
        if not (size := self.config.order.window):
            return None
        source, turn = self._source, position + self._source.first_turn
        epoch, index = divmod(turn - source.rest, source.packer.num_rows)
        return (-1, turn // size) if epoch < 0 else (epoch, index // size)

    def saved(self, position: int) -> Any:
        return SavedCache(self._source.saved())

    def rows_used(self, stop: int) -> dict[str | None, int]:
        return {None: stop}

    def positions_of(self, source: str | None, turns: Ints) -> Ints:
        return turns
