"""A stream's rows, step by step, and its place in a saved state."""

import copy
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.rows import Selection
from tokenmill.load.ranks import Ranks, find_ranks
from tokenmill.load.state import decode_part
from tokenmill.load.supply import Chunk, Demand, Pick, Resumption, SequentialSupply
from tokenmill.randomness import hashes, key_for
from tokenmill.stream.ahead import Ahead, Check
from tokenmill.stream.identity import Identity
from tokenmill.stream.notices import Notices
from tokenmill.stream.source import Source
from tokenmill.stream.windows import Mark, Window, Windows

_KEPT_PLACES = 2**15  # more than any read-ahead; for an earlier step, a stream reads from the start


class _Place(NamedTuple):
    """A window that has been made."""

    mark: Mark
    digest: str


class _Step(NamedTuple):
    positions: Ints  # in the run; -1 for padding
    rows: Ints  # the same, among the rows that this rank packs


class _Saved(msgspec.Struct, tag="stream", tag_field="kind"):
    source: Identity
    ranks: Ranks | None  # whose own state it is, under `shard=True`
    place: _Place | None  # of the last row that was used


class StreamSupply(SequentialSupply):
    def __init__(self, source: Source, demand: Demand, resumption: Resumption | None) -> None:
        self._source, self._demand = source, demand
        self._given_ranks: tuple[int | None, int | None] = None, None
        self._saved_by: Ranks | None = None
        self._places: dict[Ranks | None, list[_Place]] = defaultdict(list)
        self.vocabulary = source.portions.conversion.vocabulary
        self.per_rank = source.shard
        if self.per_rank and demand.steps is None:
            raise TokenmillError(
                "With shard=True the ranks' files end at different steps, so the run needs a "
                "length of its own. Pass steps=N to the loader."
            )
        Windows(source, demand, None).prepare()
        if resumption:
            self._resume(decode_part(resumption.data, _Saved))

    def for_ranks(self, rank: int | None, world_size: int | None) -> "StreamSupply":
        other = copy.copy(self)
        other._given_ranks = rank, world_size
        vars(other).pop("_ranks", None)
        if rank is not None and world_size is not None:
            other._ranks = other._find_ranks()
        return other

    def read(self, steps: Iterable[int], pick: Pick, rows: int) -> Generator[Chunk, None, None]:
        held: list[Window] = []
        chunk: list[_Step] = []
        rows_ahead, windows = 0, None
        try:
            for step in steps:
                first, stop, size = self._demand.timeline.span(step)
                own_first, own_stop = self._own(first), self._own(stop)
                if chunk and (rows_ahead >= rows or held[-1].stop.row < own_stop):
                    yield self._chunk(chunk, held)
                    chunk, rows_ahead = [], 0
                windows = windows or self._windows_from(own_first)
                # A rank reads to the end of the global batch, so that all agree on the last step.
                while not held or held[-1].stop.row < own_stop:
                    held = [window for window in held if window.stop.row > own_first]
                    if (window := next(windows, None)) is None:
                        break
                    held.append(window)
                end = held[-1].stop.row if held else own_first
                if end < own_stop:
                    if self._ends_before(step, end - first, size):
                        return
                    self.total_rows = stop = end
                chunk.append(self._step(first, stop, size, pick))
                rows_ahead += len(chunk[-1].positions)
            if chunk:
                yield self._chunk(chunk, held)
        finally:
            if windows:
                windows.close()

    def saved(self, position: int) -> Any:
        return _Saved(self._source.identity, self._ranks, self._place_before(self._own(position)))

    def word_starts(self) -> NDArray[np.bool_]:
        if (tokenizer := self._source.portions.conversion.tokenizer) is None:
            raise TokenmillError("Finding where words start needs the stream's tokenizer=.")
        return tokenizer.word_starts()

    def _resume(self, saved: _Saved) -> None:
        saved.source.check(self._source.identity)
        self._saved_by = saved.ranks
        if saved.place:
            epoch, epochs = saved.place.mark.epoch, self._demand.epochs
            if epochs is not None and epoch >= epochs:
                raise TokenmillError(
                    f"The state is in epoch {epoch + 1:,} of the stream, past the end of this "
                    f"run's {epochs:,}. Raise epochs=, or pass steps=."
                )
            self._places[saved.ranks].append(saved.place)

    @cached_property
    def _ranks(self) -> Ranks | None:
        """None where every rank reads everything."""
        return self._find_ranks() if self.per_rank else None

    def _find_ranks(self) -> Ranks:
        ranks = find_ranks(*self._given_ranks)
        if (saved := self._saved_by) and saved != ranks:
            raise TokenmillError(
                "With shard=True each rank has its own state. This one was saved by rank "
                f"{saved.rank} with a world size of {saved.world_size}, and this is rank "
                f"{ranks.rank} with a world size of {ranks.world_size}. Keep the world size, and "
                "load each rank's own state. If that is lost, seek(step) reads up to the step."
            )
        return ranks

    def _own(self, position: int) -> int:
        """How many of the rows that this rank packs come before a step's first position."""
        return position // self._ranks.world_size if self._ranks else position

    def _place_before(self, row: int) -> _Place | None:
        places = self._places[self._ranks]
        index = bisect_left(places, row, key=_first_row)
        return places[index - 1] if index else None

    def _windows_from(self, row: int) -> Generator[Window, None, None]:
        """The windows from the last known place before a row."""
        place, maker = self._place_before(row), Windows(self._source, self._demand, self._ranks)

        def make(last: Window | None, check: Check) -> Generator[Window, None, None]:
            return maker.from_mark(last.stop if last else place.mark if place else Mark(), check)

        notices = Notices(self._demand, self.per_rank, row)
        with closing(Ahead(make)) as ahead:
            while window := notices.timed(ahead.take):
                if place and window.start == place.mark and window.digest != place.digest:
                    raise TokenmillError(
                        "The source or the tokenizer has changed since the state was saved: the "
                        "text at that place now gives other tokens. Use those that the run began "
                        "with, or start without this state."
                    )
                if window.size:
                    self._note(_Place(window.start, window.digest))
                self._source.dropped = dict(window.dropped)
                notices.give(window)
                yield window

    def _note(self, place: _Place) -> None:
        # A new list, since an adapter's thread may read batches while another saves the state.
        places = self._places[self._ranks]
        index = bisect_left(places, place.mark.row, key=_first_row)
        if index == len(places) or places[index].mark.row != place.mark.row:
            kept = [*places[:index], place, *places[index:]]
            if len(kept) > _KEPT_PLACES:
                del kept[1 if index > 1 else -1]  # the first is where a resumed run starts
            self._places[self._ranks] = kept

    def _ends_before(self, step: int, rows: int, size: int) -> bool:
        """Whether a step for which only some rows are left is no part of the run."""
        if step == 0 and self._demand.drop_last:
            raise TokenmillError(
                f"The stream has {rows:,} rows of {self._demand.seq_len:,} tokens, less than one "
                f"global batch of {size:,}. Use a global_batch_size of at most {rows:,}, a shorter "
                "seq_len, more epochs, or drop_last=False to pad the batch."
            )
        return rows <= 0 or self._demand.drop_last

    def _step(self, first: int, stop: int, size: int, pick: Pick) -> _Step:
        picked = np.asarray(pick(size), np.int64)
        positions = np.where(first + picked < stop, first + picked, -1)
        if not self._ranks:
            return _Step(positions, positions)
        own = self._ranks.rows(size)
        if not np.isin(picked, own).all():
            raise TokenmillError("With shard=True, a rank can build only its own rows of a batch.")
        return _Step(positions, self._own(first) + picked - own.start)

    def _chunk(self, chunk: list[_Step], held: list[Window]) -> Chunk:
        numbers = np.concatenate([step.rows for step in chunk])
        key, selections = key_for(self._demand.seed, "stream rows"), []
        for window in held:
            first_row = np.array([window.start.row])
            slots = np.flatnonzero((numbers >= first_row) & (numbers < window.stop.row))
            if len(slots):
                indices, size = numbers[slots] - first_row, np.array([window.size])
                rows = self._demand.order.rows(indices, size, hashes(key, first_row))
                order = np.argsort(rows)
                rows = rows[order] + window.start.repeats_row
                selections.append(Selection(None, window.packer, rows, slots[order]))
        return Chunk([step.positions for step in chunk], selections)


def _first_row(place: _Place) -> int:
    return place.mark.row
