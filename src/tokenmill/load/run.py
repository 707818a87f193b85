"""A whole run, as a pure function from a step and some of its rows to a batch."""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.reader import Cache
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.layouts import LAYOUTS
from tokenmill.load.batching.objective import Batch, Setting
from tokenmill.load.batching.rows import Assembler, Rows, Selection
from tokenmill.load.cache_supply import CacheSupply
from tokenmill.load.prefetch import Prefetch
from tokenmill.load.settings import Settings
from tokenmill.load.state import Course, State
from tokenmill.load.supply import Chunk, Demand, Pick, Resumption, SequentialSupply, Supply
from tokenmill.load.timeline import Timeline

_TOKENS_AHEAD = 2**23
_ROWS_AHEAD = 2**15  # enough that each source of a mixture gets a long read


class Piece(NamedTuple):
    """A part of a row: the ids `cache[document][start : start + length]`."""

    source: str | None
    """Its name in a mixture. None for a lone cache."""
    document: int
    start: int
    length: int


class Run:
    """It has no ranks and no current step, and never changes."""

    def __init__(self, settings: Settings, ranks: int, state: State | None = None) -> None:
        """`ranks` is only a hint of how many processes are making this run at once."""
        self.settings = settings
        self._lanes = state.course.lanes if state else max(settings.batch_sizes.values())
        if state:
            state.check_settings(settings.fixed(self._lanes))
        self.timeline = _timeline(settings.batch_sizes, state)
        self.supply = self._open_supply(ranks, state)
        self.steps = self._count_steps()  # None if the run is endless, or its end is not known
        self._remote = not self.supply.sequential and any(
            packer.store.remote for packer in self.supply.packers.values()
        )

        ids = self.supply.vocabulary
        pad_id = next(i for i in (ids.pad_id, ids.eos_id, 0) if i is not None)
        labeller = settings.objective._prepare(
            Setting(
                packing=settings.packing,
                layout=settings.layout,
                seed=settings.seed,
                vocabulary=ids,
                word_starts=self.supply.word_starts,
            )
        )
        self._layout = LAYOUTS[settings.layout](labeller, pad_id, settings.position_offset)
        self._assembler = Assembler(
            seq_len=settings.seq_len,
            dtype=ids.dtype,
            pad_id=pad_id,
            isolated=labeller.isolated,
            reads_following=self._layout.reads_following,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.supply.sequential:  # it has learnt where its steps are, and holds no open file
            return object.__new__, (Run,), vars(self)
        return Run, (self.settings, 1, State.from_dict(self.state(0).to_dict()))

    def for_ranks(self, rank: int | None, world_size: int | None) -> "Run":
        """Itself, unless each rank has data of its own."""
        if not self.supply.per_rank:
            return self
        other = copy.copy(self)
        other.supply = self.supply.for_ranks(rank, world_size)
        return other

    def position(self, step: int) -> int:
        """How many rows the run takes before a step."""
        position, total = self.timeline.position(step), self.supply.total_rows
        return position if total is None else min(position, total)

    def state(self, step: int) -> State:
        """The state from which `step` is the next."""
        course = Course(
            settings=self.settings.fixed(self._lanes),
            lanes=self._lanes,
            batch_sizes=self.settings.batch_sizes,
            phases=self.timeline.phases,
            data=self.supply.saved(self.position(step)),
        )
        return State(step, self.position(step), course)

    def batches(self, steps: Iterable[int], pick: Pick) -> Iterator[Batch]:
        """The batches of some steps. It looks ahead in `steps`, and reads many at a time."""
        with (
            closing(self._chunks(steps, pick)) as selected,
            closing(Prefetch(self._assemble, selected)) as chunks,
        ):
            for parts in chunks:
                for rows in parts:
                    yield self._layout.batch(rows)
                    if self._remote:
                        chunks.start()  # only now, so that a peek reads nothing more

    def positions(self, step: int, pick: Pick) -> Ints:
        """The positions of some rows of a step; -1 for those that are padding."""
        first, stop, size = self.timeline.span(step)
        rows = pick(size)
        if isinstance(rows, range):
            positions = np.arange(first + rows.start, first + rows.stop, rows.step)
        else:
            positions = first + np.asarray(rows, np.int64)
        if self.supply.total_rows is not None:
            stop = min(stop, self.supply.total_rows)
        if stop < first + size:
            positions[positions >= stop] = -1
        return positions

    def select(self, positions: Ints) -> list[Selection]:
        real = np.flatnonzero(positions >= 0)
        selections = self.supply.select(positions[real]) if len(real) else []
        return [selection._replace(slots=real[selection.slots]) for selection in selections]

    def trace(self, step: int, pick: Pick) -> list[list[Piece]]:
        positions = self.positions(step, pick)
        traced: list[list[Piece]] = [[] for _ in positions]
        for source, packer, rows, slots in self.select(positions):
            pieces = packer.pieces(rows)
            table = np.stack([slots[pieces.row], pieces.document, pieces.start, pieces.length], 1)
            for slot, *piece in table.tolist():
                traced[slot].append(Piece(source, *piece))
        return traced

    def _assemble(self, chunk: Chunk) -> Iterator[Rows]:
        return self._assembler.assemble(chunk.positions, chunk.selections)

    def _chunks(self, steps: Iterable[int], pick: Pick) -> Generator[Chunk, None, None]:
        """Several steps at a time. Chunks start small, for a quick first batch."""
        most = min(_TOKENS_AHEAD // self.settings.seq_len, _ROWS_AHEAD)
        if isinstance(self.supply, SequentialSupply):
            yield from self.supply.read(steps, pick, most)
            return
        chunk: list[Ints] = []
        rows, wanted, window = 0, 1, None
        for step in steps:
            previous, window = window, self.supply.window(self.timeline.position(step))
            if rows >= wanted and (window is None or window != previous):
                yield Chunk(chunk, self.select(np.concatenate(chunk)))
                chunk, rows, wanted = [], 0, max(min(4 * rows, most), 1)
            chunk.append(self.positions(step, pick))
            rows += len(chunk[-1])
        if chunk:
            yield Chunk(chunk, self.select(np.concatenate(chunk)))

    def _open_supply(self, ranks: int, state: State | None) -> Supply:
        settings = self.settings
        demand = Demand(
            seq_len=settings.seq_len,
            packing=settings.packing,
            order=settings.order(self._lanes),
            seed=settings.seed,
            timeline=self.timeline,
            epochs=settings.epochs,
            steps=settings.steps,
            drop_last=settings.drop_last,
            index_dir=settings.index_dir,
            ranks=ranks,
        )
        resumption = Resumption(data=state.course.data, step=state.step) if state else None
        if isinstance(settings.data, Cache):
            return CacheSupply(settings.data, demand, resumption)
        return settings.data._supply(demand, resumption)

    def _count_steps(self) -> int | None:
        total = self.supply.total_rows
        if total is None:
            return self.settings.steps
        step, row = (int(array[0]) for array in self.timeline.locate(np.array([total])))
        steps = step + (row > 0 and not self.settings.drop_last)
        if not steps:
            raise TokenmillError(
                f"The run has {total:,} rows of {self.settings.seq_len:,} tokens, less than one "
                f"global batch of {self.timeline.span(0)[2]:,}. Use a global_batch_size of at most "
                f"{total:,}, a shorter seq_len, more epochs, or drop_last=False to pad the batch."
            )
        return steps


def _timeline(batch_sizes: dict[int, int], state: State | None) -> Timeline:
    if state is None:
        return Timeline([]).continued(0, 0, batch_sizes)
    saved = Timeline(state.course.phases)
    if (state.course.batch_sizes, state.position) == (batch_sizes, saved.position(state.step)):
        return saved
    return saved.continued(state.step, state.position, batch_sizes)
