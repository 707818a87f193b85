"""One stage of a run: its schedule, its sampler and its batcher. A plain loader has one."""

import itertools
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.stored.format import MASK
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.balancing import balanced_orders, picked
from tokenmill.load.batching.batcher import Batcher
from tokenmill.load.batching.gather import RowSelection, StepGroup, TokenGrid
from tokenmill.load.batching.rows import RowContext, StepRows
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import SavedMixture, SavedRun
from tokenmill.load.run.exclusions import Exclusion, resumed
from tokenmill.load.run.prefetch import Prefetch
from tokenmill.load.sampling.cache_sampler import CacheSampler
from tokenmill.load.sampling.sampler import Pick, RowSampler, SampledData
from tokenmill.load.sampling.source_order import EarlierStages, SourceOrder
from tokenmill.load.schedule import BatchSchedule, before_step
from tokenmill.load.source import CompositeData, Source
from tokenmill.load.state import LoaderState
from tokenmill.option_names import option

_TOKENS_AHEAD = 2**23
_ROWS_AHEAD = 2**15  # enough that each source of a mixture gets a long read


class StageRun:
    """One stage's batches. Its steps and positions count from its own start."""

    def __init__(
        self,
        config: RunConfig,
        earlier: EarlierStages,
        state: LoaderState | None,
        exclusions: list[Exclusion],
    ) -> None:
        self.first_step, self.first_position = earlier.step, earlier.position
        self.schedule = _schedule(config.batch_sizes, state)
        if config.tokens is not None:
            rows = np.array([-(-config.tokens // config.seq_len) - 1])
            config = replace(config, steps=int(self.schedule.locate(rows)[0][0]) + 1)
        if state:
            state.check_settings(config.saved())
            if config.finished_at(state.step):
                _check_same_past(state, config)
        self.config, self._earlier, data = config, earlier, config.data
        self.sampler: RowSampler
        if isinstance(data, SampledData):
            self.sampler = data.make_sampler(config, self.schedule, earlier, state)
        else:
            assert not isinstance(data, CompositeData)
            source = data if isinstance(data, Source) else Source(data)
            self.sampler = CacheSampler(source, config, self.schedule, earlier, state)
        self.steps = self._count_steps()  # None if it is endless, or its end is not known
        sources = self.sampler.sources
        self._remote = any(source.packer.store.remote for source in sources.values())
        saved = state.run.exclusions if state else []
        # Those of a source that was removed are kept, for the day that it is put back.
        self._idle_exclusions = [each for each in saved if each.source not in sources]
        if state:
            taken = range(self.first_step, self.first_step + state.step)
            exclusions = resumed(exclusions, [e for e in saved if e.source in sources], taken)
        self.exclusions = exclusions
        parts = {name: source.reader.parts for name, source in sources.items()}
        self._with_erased = {name: each for name, each in parts.items() if len(each.erased)}
        packings = tuple(source.packing for source in sources.values())
        context = RowContext(
            seq_len=config.seq_len,
            input_len=config.input_len,
            packings=packings or (self.sampler.config.packing,),
            layout=config.layout,
            position_offset=config.position_offset or 0,
            seed=config.seed,
            vocabulary=self.sampler.vocabulary,
            read_tokenizer=self.sampler.tokenizer,
            source_names=config.source_names,
            limits_scoring=bool(config.transforms or exclusions or self._with_erased)
            or any(each.transforms or each.packer.store.has(MASK) for each in sources.values()),
            numbers_documents=not self.sampler.sequential,
        )
        own = {name: source.transforms for name, source in sources.items() if source.transforms}
        self.batcher = Batcher(context, own, config.transforms, config.objective, config.extras)

    @property
    def context(self) -> RowContext:
        """The settings that its rows share: the vocabulary, the packings and the layout."""
        return self.batcher.context

    @property
    def isolated(self) -> bool:
        """Whether the documents of a row are kept from attending to each other."""
        return self.batcher.isolated

    @property
    def sources(self) -> Mapping[str | None, SourceOrder]:
        """Its sources by name. A lone cache has the name None, and a stream has no source."""
        return self.sampler.sources

    @property
    def next_first_step(self) -> int | None:
        """Where the next stage starts, if there is one."""
        return None if self.config.last else self.first_step + (self.steps or 0)

    def handed_on(self) -> EarlierStages:
        """The history that the next stage starts from."""
        assert self.steps is not None
        rows, earlier = self.position(self.steps), self._earlier
        used, removed = self.sampler.rows_used(rows), dict(earlier.removed)
        orders = earlier.orders_after(self.sampler.sources, used)
        if isinstance(saved := self.sampler.saved(rows), SavedMixture):
            for name in saved.sources:
                if name not in self.sampler.sources and used[name]:
                    removed |= dict.fromkeys(saved.caches_of(name), name)
        owed = earlier.owed | self.sampler.owed(rows)
        return EarlierStages(
            earlier.step + self.steps, earlier.position + rows, orders, owed, removed
        )

    def position(self, step: int) -> int:
        """How many rows the stage takes before a step."""
        position, total = self.schedule.position(step), self.sampler.total_rows
        return position if total is None else min(position, total)

    def state(self, step: int) -> LoaderState:
        """The state from which `step` is the next."""
        saved = SavedRun(
            settings=self.config.saved(),
            lanes=self.config.lanes,
            batch_sizes=self.config.batch_sizes,
            phases=self.schedule.phases,
            data=self.sampler.saved(self.position(step)),
            exclusions=[each.saved for each in self.exclusions] + self._idle_exclusions,
        )
        return LoaderState(step, self.position(step), saved)

    def rows(self, steps: Iterable[int], pick: Pick) -> Generator[StepRows, None, None]:
        """The transformed rows of some steps. It looks ahead in `steps`, and reads many at once."""
        steps, ahead = itertools.tee(steps)
        # Each source of a group costs as much as many rows, so hundreds of them get larger groups.
        times = min(1 + len(self.sampler.sources) // 100, 4)
        most = times * min(_TOKENS_AHEAD // self.config.seq_len, _ROWS_AHEAD)
        in_run = (self.first_step + step for step in steps)
        erased = self.erased if self._with_erased else None
        with (
            closing(self._read(ahead, pick, most)) as groups,
            closing(Prefetch(self._gather, groups)) as grids,
        ):
            for grid in grids:
                for rows in self.batcher.rows(grid, in_run, erased):
                    if self.exclusions or erased:
                        rows.exclude(partial(self.excluded, rows.step))
                    yield rows
                    if self._remote:
                        grids.start()  # only now, so that a peek reads nothing more

    def excluded(self, step: int, source: str | None, documents: Ints) -> NDArray[np.bool_]:
        """Which of a source's documents are left out of a step, counted through the whole run."""
        found = self.erased(source, documents)
        for exclusion in self.exclusions:
            if exclusion.saved.source == source and exclusion.holds_at(step):
                found |= exclusion.holds(documents)
        return found

    def erased(self, source: str | None, documents: Ints) -> NDArray[np.bool_]:
        """Which of a source's documents are erased. They are left out of every step."""
        parts = self._with_erased.get(source)
        return parts.is_erased(documents) if parts else np.zeros(len(documents), bool)

    def select(self, step: int, pick: Pick) -> list[RowSelection]:
        """The source and row of each of a step's rows. This reads no tokens."""
        return next(self._read([step], pick, 1)).selections

    def row_in_batch(self, step: int, row: int) -> int:
        """The row of a step's batch that holds the step's position with this index."""
        if not self.config.balance_attention:
            return row
        return int(np.argmax(self._orders(next(self.sampler.read([step], range, 1)))[0] == row))

    def _read(
        self, steps: Iterable[int], pick: Pick, rows: int
    ) -> Generator[StepGroup, None, None]:
        if not self.config.balance_attention:
            yield from self.sampler.read(steps, pick, rows)
            return
        with closing(self.sampler.read(steps, range, rows)) as groups:  # every rank's rows
            for group in groups:
                yield picked(group, self._orders(group), pick)

    def _orders(self, group: StepGroup) -> list[Ints]:
        return balanced_orders(group, self.config.seq_len, isolated=self.batcher.isolated)

    def _gather(self, group: StepGroup) -> TokenGrid:
        grid = self.batcher.gather(group)
        grid.positions[grid.positions >= 0] += self.first_position  # they key the random draws
        return grid

    def _count_steps(self) -> int | None:
        total, config = self.sampler.total_rows, self.config
        if total is None:
            return config.steps
        step, row = (int(array[0]) for array in self.schedule.locate(np.array([total])))
        steps = step + (row > 0 and not config.drop_last)
        if not steps:
            raise TokenmillError(
                f"The run has {total:,} rows of {config.seq_len:,} tokens, less than one global "
                f"batch of {self.schedule.batch_size(0):,}. Use a global_batch_size of at most "
                f"{total:,}, a shorter seq_len, more epochs, or {option('drop_last', False)} to "
                "pad the batch."
            )
        return steps


def _schedule(batch_sizes: dict[int, int], state: LoaderState | None) -> BatchSchedule:
    if state is None:
        return BatchSchedule([]).continued(0, 0, batch_sizes)
    saved = BatchSchedule(state.run.phases)
    if (state.run.batch_sizes, state.position) == (batch_sizes, saved.position(state.step)):
        return saved
    return saved.continued(state.step, state.position, batch_sizes)


def _check_same_past(state: LoaderState, config: RunConfig) -> None:
    was, now = (
        before_step(each, state.step) for each in (state.run.batch_sizes, config.batch_sizes)
    )
    # Cutting a stage short makes its `Ramp` steeper. The state says when the size really grew.
    if was != now and not (config.ramp and all(map(config.ramp.reaches, was.values()))):
        raise TokenmillError(
            f"The state has finished this stage, with a global_batch_size of {was} by step, and "
            f"it is now {now}. Put that back, and change only later stages."
        )
