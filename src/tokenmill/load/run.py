"""A whole run, as a pure function from a step and some of its rows to a batch."""

import itertools
import operator
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tokenmill.cache.reader import Cache, open_reader
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.batching.batcher import Batcher
from tokenmill.load.batching.gather import RowSelection
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import RowContext, Rows
from tokenmill.load.cache_sampler import CacheSampler
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import SavedRun
from tokenmill.load.packing.packer import Packer
from tokenmill.load.prefetch import Prefetch
from tokenmill.load.sampler import Pick, RowSampler, SequentialSampler
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState

_TOKENS_AHEAD = 2**23
_ROWS_AHEAD = 2**15  # enough that each source of a mixture gets a long read


class Piece(NamedTuple):
    """A part of a row: the ids `cache[document][start : start + length]`."""

    source: str | None
    """Its name in a mixture. None for a lone cache."""
    document: int
    start: int
    length: int


class Usage(NamedTuple):
    """What a run takes from one source."""

    rows: int
    epochs: float


class Use(NamedTuple):
    """A place where a run uses a document."""

    step: int
    row: int
    """Counted through the global batch, not one rank's slice."""


class Run:
    """Every batch of a config. It has no ranks and no current step, and never changes."""

    def __init__(self, config: RunConfig, state: LoaderState | None = None) -> None:
        if state:
            config = replace(config, lanes=state.run.lanes)
            state.check_settings(config.saved())
        self.config = config
        self.schedule = _schedule(config.batch_sizes, state)
        self.sampler: RowSampler = (
            CacheSampler(open_reader(config.data), config, self.schedule, state)
            if isinstance(config.data, Cache)
            else config.data._sampler(config, self.schedule, state)
        )
        self.steps = self._count_steps()  # None if the run is endless, or its end is not known
        self._remote = not self.sampler.sequential and any(
            packer.store.remote for packer in self.sampler.packers.values()
        )
        context = RowContext(
            seq_len=config.seq_len,
            packing=config.packing,
            layout=config.layout,
            position_offset=config.position_offset or 0,
            seed=config.seed,
            vocabulary=self.sampler.vocabulary,
            read_word_starts=self.sampler.word_starts,
            numbers_documents=not self.sampler.sequential,
        )
        self.batcher = Batcher(context, config.transforms, config.objective)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # a user's transform may be a lambda, or come from a recipe's file

        if self.sampler.sequential:  # it has learnt where its steps are, and holds no open file
            return _restored, (cloudpickle.dumps(vars(self)),)
        state = LoaderState.from_dict(self.state(0).to_dict())
        return _remade, (cloudpickle.dumps(replace(self.config, processes=1)), state)

    def for_ranks(self, rank: int | None, world_size: int | None) -> "Run":
        """Itself, unless each rank has data of its own."""
        if not self.sampler.per_rank:
            return self
        other = object.__new__(Run)
        vars(other).update(vars(self), sampler=self.sampler.for_ranks(rank, world_size))
        return other

    def position(self, step: int) -> int:
        """How many rows the run takes before a step."""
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
        )
        return LoaderState(step, self.position(step), saved)

    def checked_step(self, step: int) -> int:
        """A step of the run, counted from 0. A negative one counts from the end."""
        if not hasattr(step, "__index__"):
            raise _NoSuchStep(f"A step is a whole number, not {step!r}.")
        step, steps = operator.index(step), self.steps
        if steps is not None and -steps <= step < steps:
            return step % steps
        if steps is None and step >= 0 and self.position(step) < 2**60:
            return step
        extent = "an endless run counts from 0" if steps is None else f"the run has {steps:,}"
        raise _NoSuchStep(f"There is no step {step:,}: {extent}.")

    def batches(self, steps: Iterable[int], pick: Pick) -> Iterator[Batch]:
        with closing(self.rows(steps, pick)) as gathered:
            yield from map(self.batcher.batch, gathered)

    def rows(self, steps: Iterable[int], pick: Pick) -> Generator[Rows, None, None]:
        """The transformed rows of some steps. It looks ahead in `steps`, and reads many at once."""
        steps, ahead = itertools.tee(steps)
        most = min(_TOKENS_AHEAD // self.config.seq_len, _ROWS_AHEAD)
        with (
            closing(self.sampler.read(ahead, pick, most)) as groups,
            closing(Prefetch(self.batcher.gather, groups)) as grids,
        ):
            for grid in grids:
                for rows in self.batcher.rows(grid, steps):
                    yield rows
                    if self._remote:
                        grids.start()  # only now, so that a peek reads nothing more

    def select(self, step: int, pick: Pick) -> list[RowSelection]:
        """Whose rows a step holds, without reading them."""
        self.require_random_access()
        return next(self.sampler.read([step], pick, 1)).selections

    def trace(self, step: int, pick: Pick) -> list[list[Piece]]:
        traced: list[list[Piece]] = [[] for _ in pick(self.schedule.batch_size(step))]
        for source, packer, rows, slots in self.select(step, pick):
            pieces = packer.pieces(rows)
            table = np.stack([slots[pieces.row], pieces.document, pieces.start, pieces.length], 1)
            for slot, *piece in table.tolist():
                traced[slot].append(Piece(source, *piece))
        return traced

    def find(self, document: int, source: str | None, before: int | None) -> list[Use]:
        packer = self.packer(source)
        if whole_number("document", document, least=0) >= packer.store.num_documents:
            raise TokenmillError(
                f"There is no document {document}: the source has {packer.store.num_documents:,}."
            )
        stop = self._position_before(before)
        positions = self.sampler.positions_of(source, packer.rows_of(document), stop)
        steps, rows = self.schedule.locate(positions)
        return list(map(Use, steps.tolist(), rows.tolist()))

    def usage(self, before: int | None = None) -> dict[str | None, Usage]:
        packers = self.sampler.packers
        used = self.sampler.rows_used(self._position_before(before))
        return {name: Usage(used[name], used[name] / packers[name].num_rows) for name in packers}

    def packer(self, source: str | None) -> Packer:
        packers = self.sampler.packers
        if source not in packers:
            names = ", ".join(map(repr, packers))
            raise TokenmillError(f"source must be one of {names}, not {source!r}.")
        return packers[source]

    def require_random_access(self) -> None:
        if isinstance(self.sampler, SequentialSampler):
            self.sampler.refuse()

    def _position_before(self, step: int | None) -> int:
        if step is not None:
            step = whole_number("before", step, least=0)
            return self.position(step if self.steps is None else min(step, self.steps))
        if self.steps is None:
            raise TokenmillError("The run is endless. Say how far to look with before=STEP.")
        return self.position(self.steps)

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
                f"{total:,}, a shorter seq_len, more epochs, or drop_last=False to pad the batch."
            )
        return steps


class _NoSuchStep(TokenmillError, IndexError):
    pass


def _schedule(batch_sizes: dict[int, int], state: LoaderState | None) -> BatchSchedule:
    if state is None:
        return BatchSchedule([]).continued(0, 0, batch_sizes)
    saved = BatchSchedule(state.run.phases)
    if (state.run.batch_sizes, state.position) == (batch_sizes, saved.position(state.step)):
        return saved
    return saved.continued(state.step, state.position, batch_sizes)


def _remade(config: bytes, state: LoaderState) -> Run:
    return Run(pickle.loads(config), state)


def _restored(members: bytes) -> Run:
    run = object.__new__(Run)
    vars(run).update(pickle.loads(members))
    return run
