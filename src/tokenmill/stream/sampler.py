"""A stream's rows, step by step, and its part of a saved state."""

import copy
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, warn
from tokenmill.load.batching.gather import RowSelection, StepGroup
from tokenmill.load.config import RunConfig
from tokenmill.load.ordering.orders import StoredOrder
from tokenmill.load.run.ranks import Ranks, find_ranks
from tokenmill.load.sampling.masked_sources import WHOLE_DOCUMENTS, warn_of_saved_cuts
from tokenmill.load.sampling.sampler import Pick, SequentialSampler
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState
from tokenmill.randomness import hashes, key_for
from tokenmill.stream.fingerprint import check_same_stream
from tokenmill.stream.frozen import ROW_ORDER, SavedWindow, StreamState, WindowStart
from tokenmill.stream.inputs import StreamInput
from tokenmill.stream.windows import ShuffleWindow, WindowBuilder
from tokenmill.tokenization.tokenizer import Tokenizer

_KEPT_WINDOWS = 2**15  # more than any read-ahead; an earlier step is read up to from the start
_first_row = attrgetter("start.row")
_LONG_WAIT = 3.0  # seconds, in all
_WAITING_SHARE = 0.1


class _StepRows(NamedTuple):
    positions: Ints  # in the run; -1 for padding
    rows: Ints  # the same, among the rows that this rank packs


class StreamSampler(SequentialSampler):
    """Takes each step's rows from the shuffle windows, and remembers where those began."""

    def __init__(
        self,
        inputs: StreamInput,
        config: RunConfig,
        schedule: BatchSchedule,
        state: LoaderState | None,
    ) -> None:
        saved = state.data(StreamState) if state else None
        reading = inputs.config.reading
        has_masks = reading.conversations and reading.loss_on != "all"
        self._whole = has_masks and not config.packing_given
        self._keeps_saved_cuts = self._whole and saved is not None and not saved.whole
        if self._keeps_saved_cuts:
            self._whole, config = False, replace(config, packing_given=True)
        elif self._whole:
            config = replace(config, packing=WHOLE_DOCUMENTS)
        self._inputs, self.config, self.schedule = inputs, config, schedule
        self._given_ranks: tuple[int | None, int | None] = None, None
        self._saved_by: Ranks | None = None
        self._known: dict[Ranks | None, list[SavedWindow]] = defaultdict(list)
        self.vocabulary = inputs.converter.vocabulary
        self.per_rank = inputs.config.shard
        if self.per_rank and config.steps is None:
            raise TokenmillError(
                "With shard=True the ranks' files end at different steps, so the run needs a "
                "length of its own. Pass steps=N to the loader."
            )
        if self.per_rank and config.balance_attention:
            raise TokenmillError(
                "balance_attention=True moves rows between ranks, and with shard=True each rank "
                "reads only its own. Leave out one of them."
            )
        WindowBuilder(inputs, config, None).check()
        if saved:
            self._resume(saved)

    def check(self) -> None:
        if self._keeps_saved_cuts:
            warn_of_saved_cuts("the stream")

    def for_ranks(self, rank: int | None, world_size: int | None) -> "StreamSampler":
        other = copy.copy(self)
        other._given_ranks = rank, world_size
        vars(other).pop("_ranks", None)
        if rank is not None and world_size is not None:
            other._ranks = other._find_ranks()
        return other

    def read(self, steps: Iterable[int], pick: Pick, rows: int) -> Generator[StepGroup, None, None]:
        held: list[ShuffleWindow] = []
        group: list[_StepRows] = []
        rows_ahead, windows = 0, None
        try:
            for step in steps:
                first, stop, size = self.schedule.span(step)
                own_first, own_stop = self._own(first), self._own(stop)
                if group and (rows_ahead >= rows or held[-1].stop.row < own_stop):
                    yield self._group(group, held)
                    group, rows_ahead = [], 0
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
                group.append(self._step(first, stop, size, pick))
                rows_ahead += len(group[-1].positions)
            if group:
                yield self._group(group, held)
        finally:
            if windows:
                windows.close()

    def saved(self, position: int) -> Any:
        window = self._window_before(self._own(position))
        return StreamState(self._inputs.fingerprint, self._ranks, window, self._whole)

    def tokenizer(self) -> Tokenizer:
        if (tokenizer := self._inputs.converter.tokenizer) is None:
            raise TokenmillError("Finding where words start needs the stream's tokenizer=.")
        return tokenizer

    def _resume(self, saved: StreamState) -> None:
        check_same_stream(saved.source, self._inputs.fingerprint)
        if saved.whole and not self._whole:
            raise TokenmillError(
                "The state was saved with no packing given, so its conversations were packed "
                "whole. Leave out packing=, or start without this state."
            )
        self._saved_by = Ranks(*saved.ranks) if saved.ranks else None
        if saved.window:
            epoch, epochs = saved.window.start.epoch, self.config.epochs
            if epochs is not None and epoch >= epochs:
                raise TokenmillError(
                    f"The state is in epoch {epoch + 1:,} of the stream, past the end of this "
                    f"run's {epochs:,}. Raise epochs=, or pass steps=."
                )
            self._known[self._saved_by].append(saved.window)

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

    def _window_before(self, row: int) -> SavedWindow | None:
        known = self._known[self._ranks]
        index = bisect_left(known, row, key=_first_row)
        return known[index - 1] if index else None

    def _windows_from(self, row: int) -> Generator[ShuffleWindow, None, None]:
        """The windows from the last known one that starts before a row."""
        known = self._window_before(row)
        builder = WindowBuilder(self._inputs, self.config, self._ranks)
        windows = builder.prefetched(known.start if known else WindowStart())
        with closing(_with_warnings(windows, self.config, self.per_rank, row)) as windows:
            for window in windows:
                if known and window.start == known.start and window.digest != known.digest:
                    raise TokenmillError(
                        "The source or the tokenizer has changed since the state was saved: the "
                        "text at that place now gives other tokens. Use those that the run began "
                        "with, or start without this state."
                    )
                if window.size:
                    self._remember(SavedWindow(window.start, window.digest))
                self._inputs.dropped = dict(window.dropped)
                yield window

    def _remember(self, window: SavedWindow) -> None:
        # A new list, since an adapter's thread may read batches while another saves the state.
        known = self._known[self._ranks]
        index = bisect_left(known, window.start.row, key=_first_row)
        if index == len(known) or known[index].start.row != window.start.row:
            kept = [*known[:index], window, *known[index:]]
            if len(kept) > _KEPT_WINDOWS:
                del kept[1 if index > 1 else -1]  # the first is where a resumed run starts
            self._known[self._ranks] = kept

    def _ends_before(self, step: int, rows: int, size: int) -> bool:
        """Whether the run ends before a step that has only `rows` of its `size` rows."""
        if step == 0 and self.config.drop_last:
            raise TokenmillError(
                f"The stream has {rows:,} rows of {self.config.seq_len:,} tokens, less than one "
                f"global batch of {size:,}. Use a global_batch_size of at most {rows:,}, a shorter "
                "seq_len, more epochs, or drop_last=False to pad the batch."
            )
        return rows <= 0 or self.config.drop_last

    def _step(self, first: int, stop: int, size: int, pick: Pick) -> _StepRows:
        picked = np.asarray(pick(size), np.int64)
        positions = np.where(first + picked < stop, first + picked, -1)
        if not self._ranks:
            return _StepRows(positions, positions)
        own = self._ranks.rows(size)
        if not np.isin(picked, own).all():
            raise TokenmillError("With shard=True, a rank can build only its own rows of a batch.")
        return _StepRows(positions, self._own(first) + picked - own.start)

    def _group(self, group: list[_StepRows], held: list[ShuffleWindow]) -> StepGroup:
        numbers = np.concatenate([step.rows for step in group])
        key, selections = key_for(self.config.seed, ROW_ORDER), []
        for window in held:
            first_row = np.array([window.start.row])
            slots = np.flatnonzero((numbers >= first_row) & (numbers < window.stop.row))
            if len(slots):
                indices, size = numbers[slots] - first_row, np.array([window.size])
                rows = self.config.order.rows(indices, size, hashes(key, first_row))
                order = np.argsort(rows)
                rows = rows[order] + window.start.repeats_row
                selections.append(RowSelection(None, window.packer, rows, slots[order]))
        return StepGroup([step.positions for step in group], selections)


def _with_warnings(
    windows: Generator[ShuffleWindow, None, None], run: RunConfig, shard: bool, first_row: int
) -> Generator[ShuffleWindow, None, None]:
    """Pass the windows on, and give each kind of warning once, in the caller's thread.

    Waiting for the windows is timed once the loop's first row is ready.
    """
    given: set[str] = set()
    began, asked, waited = None, 0.0, 0.0
    with closing(windows):
        for window in windows:
            now, messages = time.monotonic(), dict(window.warnings)
            if began is None:
                began = now if window.stop.row > first_row else None
            elif (waited := waited + now - asked) > max(_LONG_WAIT, _WAITING_SHARE * (now - began)):
                messages["waiting"] = (
                    f"The loop has waited for the stream for {waited:.0f} of its {now - began:.0f} "
                    "seconds: reading and tokenizing do not keep up. Build a cache with "
                    f"tokenmill.build{'' if shard else ', or with several ranks pass shard=True'}."
                )
            if window.start.epoch and run.steps is not None:
                order = "the same order" if isinstance(run.order, StoredOrder) else "a new order"
                messages["repeat"] = (
                    f"steps={run.steps:,} takes more than the stream holds, so it repeats its "
                    f"data, in {order}. This is epoch {window.start.epoch + 1:,}."
                )
            for kind in sorted(messages.keys() - given):
                given.add(kind)
                warn(messages[kind])
            yield window
            asked = time.monotonic()
