"""Finding the items that have occurred before, in bounded memory, by sorting their hashes.

1. The positions are cut into runs. Each is sorted by hash, which shows its own repeats. The first
   copy of each item is spilled: 40 bits of hash over 24 of position, and 64 more bits of hash.
2. The hashes are cut into partitions. Each gathers its slice of every run, which shows the
   repeats between runs, and spills a byte of verdict for each record.
3. Each run turns its verdicts into intervals. Only those stay on disk.

Held-out text comes first, as runs of its own, so all that it shares with the split is a repeat.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints, bounds_of, intervals_of
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.dedup.hashing import TokenWindows, WholeDocuments
from tokenmill.prepare.dedup.intervals import Mask, covered, merged
from tokenmill.prepare.dedup.sorting import partition_starts, positions_in, sorted_blocks
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.progress import size
from tokenmill.prepare.jobs.spill import SpillFolder, SpillLost
from tokenmill.randomness import Hashes

MOST_WIDTH = 2**20
_BYTES_PER_ITEM = 64  # at the peak of a run or a partition
_MOST_ITEMS = 2**23  # a key has room for the positions of a run and its context
_RUN_TOKENS = 2**24  # of whole documents: enough to be worth a task
_ATTEMPTS = 3
_REPEATED, _HELD_OUT = 1, 2


class SortedRun(NamedTuple):
    """A range of positions that is sorted in memory."""

    cache: int  # its place among the held-out caches and the split, which is last
    start: int
    stop: int


@dataclass(frozen=True)
class Repeats:
    """The positions that repeat earlier ones, and those whose first copy is in held-out text."""

    spill: SpillFolder
    run_length: int
    runs: int
    width: int

    def within(self, start: int, stop: int) -> tuple[Mask, Mask]:
        found: tuple[list[Ints], list[Ints]] = [], []
        first = max(start - self.width + 1, 0) // self.run_length
        for run in range(first, min((stop - 1) // self.run_length + 1, self.runs)):
            arrays = self.spill.read(f"found-{run}", 0, [np.int64] * 2)
            for kind, array in zip(found, arrays, strict=True):
                starts, ends = both = array.reshape(2, -1)
                kind.append(both[:, ends.searchsorted(start) : starts.searchsorted(stop)] - start)
        repeated, held_out = (covered(*np.hstack(kind), size=stop - start) for kind in found)
        return repeated, held_out

    def any_held_out(self) -> bool:
        return any(
            self.spill.read(f"found-{run}", 1, [np.int64])[0].size for run in range(self.runs)
        )


class RepeatSearch:
    def __init__(
        self,
        items: WholeDocuments | TokenWindows,
        cache: Dataset,
        held_out: Sequence[Dataset],
        memory: int,
        *,
        every_copy: bool = False,
    ) -> None:
        """`memory` is in bytes, for each worker.

        Of an item that is in held-out text, the split's first copy is marked so, or `every_copy`.
        """
        self._items, self._every_copy = items, every_copy
        self._caches = [*held_out, cache]
        total = sum(map(items.count, self._caches))
        capacity = _capacity(memory, total)
        self._runs: list[SortedRun] = []
        for number, each in enumerate(self._caches):
            count = items.count(each)
            length = min(capacity, max(count * _RUN_TOKENS // each.num_tokens, 1))
            self._held_out = len(self._runs)
            self._runs += [
                SortedRun(number, at, min(at + length, count)) for at in range(0, count, length)
            ]
        self._run_length = length
        self._partitions = -(-total // capacity)
        self._capacity = capacity

    def run(self, job: Job, folder: SpillFolder) -> Repeats:
        spill = folder.only(str(self._capacity))
        own = len(self._runs) - self._held_out
        steps = [
            ("run", self._sort_run, len(self._runs)),
            ("verdicts", self._judge_partition, self._partitions),
            ("found", self._collect_run, own),
        ]
        total = sum(cache.num_tokens for cache in self._caches) * self._items.dtype.itemsize
        wanted = {f"found-{run}" for run in range(own)}
        for number, (kind, step, count) in [*enumerate(steps, 1)] * _ATTEMPTS:
            if wanted <= (present := spill.names()):
                break
            label = f"{self._items.label} ({number} of {len(steps)})"
            units = [(n, total // count, f"{kind}-{n}" in present) for n in range(count)]
            function = partial(_unless_lost, step, spill)
            list(job.map(label, function, units, itemgetter(1), itemgetter(2)))
        spill.delete(name for name in spill.names() if name.startswith(("run-", "verdicts-")))
        return Repeats(spill, self._run_length, own, self._items.width)

    def _sort_run(self, spill: SpillFolder, number: int) -> None:
        run, width = self._runs[number], self._items.width
        # The windows that overlap the run's first are sorted with it, but belong to another run.
        base = self._base(run)
        context = run.start - base
        keys, checks, real = self._items.hash(self._caches[run.cache], base, run.stop)
        repeated, overlapping, firsts = np.zeros(len(keys), bool), [], []
        for block in sorted_blocks(keys, checks, real):
            later, earlier = block.copies()
            # A window that overlaps the copy before it, as in "aaaa", leaves that copy whole.
            apart = later - earlier >= width
            repeated[later] = apart
            near = ~apart & (later >= context)
            overlapping.append(merged(earlier[near] + width, later[near] + width))
            chosen = np.flatnonzero(
                (~block.repeats | self._every_copy) & (block.positions >= context)
            )
            firsts.append((block.keys.take(chosen), block.checks.take(chosen)))
        repeated[:context] = False
        own_repeats = merged(*np.hstack([self._reach(repeated), *overlapping])) + base
        del keys, checks
        keys, checks = _joined(firsts)
        cuts = keys.searchsorted(partition_starts(self._partitions))
        slices = zip(np.split(keys, cuts), np.split(checks, cuts), strict=True)
        spill.write(f"run-{number}", [own_repeats.ravel(), *(a for pair in slices for a in pair)])

    def _judge_partition(self, spill: SpillFolder, number: int) -> None:
        names = (f"run-{run}" for run in range(len(self._runs)))
        slices = [spill.read(name, 1 + 2 * number, [np.uint64] * 2) for name in names]
        bounds = bounds_of(np.array([len(keys) for keys, _ in slices]))
        keys, checks = _joined(slices)
        del slices
        verdicts, first = np.zeros(len(keys), np.uint8), 0
        for block in sorted_blocks(keys, checks):
            later, earlier = block.copies()
            verdicts[later] = np.where(earlier < bounds[self._held_out], _HELD_OUT, _REPEATED)
            if self._every_copy:
                firsts = np.append(first, block.positions[~block.repeats])
                first, firsts = firsts[-1], firsts[np.cumsum(~block.repeats)]
                verdicts[block.positions[firsts < bounds[self._held_out]]] = _HELD_OUT
        spill.write(f"verdicts-{number}", np.split(verdicts, bounds[self._held_out : -1])[1:])

    def _collect_run(self, spill: SpillFolder, number: int) -> None:
        run = self._held_out + number
        base = self._base(self._runs[run])
        marks = np.zeros(self._runs[run].stop - base, np.uint8)
        for partition in range(self._partitions):
            (verdicts,) = spill.read(f"verdicts-{partition}", number, [np.uint8])
            (keys,) = spill.read(f"run-{run}", 1 + 2 * partition, [np.uint64])
            marks[positions_in(keys)] = verdicts
        own_repeats = spill.read(f"run-{run}", 0, [np.int64])[0].reshape(2, -1)
        repeated, held_out = (self._reach(marks == kind) + base for kind in (_REPEATED, _HELD_OUT))
        repeated = merged(*np.hstack([repeated, own_repeats]))
        spill.write(f"found-{number}", [repeated.ravel(), held_out.ravel()])

    def _reach(self, marked: Mask) -> Ints:
        """The intervals that the items at the marked positions cover."""
        starts, ends = intervals_of(marked)
        return merged(starts, ends + self._items.width - 1)

    def _base(self, run: SortedRun) -> int:
        return max(run.start - self._items.width + 1, 0)


def _unless_lost(
    step: Callable[[SpillFolder, int], None], spill: SpillFolder, unit: tuple[int, ...]
) -> None:
    with suppress(SpillLost):  # the next attempt makes the file again, if it is still needed
        step(spill, unit[0])


def _joined(pairs: Sequence[Sequence[Hashes]]) -> list[Hashes]:
    return [np.concatenate([np.empty(0, np.uint64), *(p[n] for p in pairs)]) for n in range(2)]


def _capacity(memory: int, total: int) -> int:
    """The items in a run or a partition.

    Short runs sort faster, but every partition reads from every run, so slices must not be tiny.
    """
    best = max(2**21, int(128 * total**0.5))
    capacity = min(memory // _BYTES_PER_ITEM, best, _MOST_ITEMS)
    needed = min(-(-total // 256), int((32 * total) ** 0.5))
    if needed > _MOST_ITEMS:
        raise TokenmillError(
            f"One search takes at most {_MOST_ITEMS**2 // 32:,} tokens or documents, and this has "
            f"{total:,}. Build the corpus as several caches."
        )
    if capacity < needed:
        raise TokenmillError(
            f"A cache of this size needs at least {size(needed * _BYTES_PER_ITEM * 21 // 20)} for "
            f"each worker. Raise {option('memory')}, or lower {option('workers')}."
        )
    return capacity
