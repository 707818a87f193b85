"""Finding the items that have occurred before, in bounded memory.

1. The positions are cut into runs. Each is grouped by hash, which shows its own repeats, and the
   first copy of each of its items goes into a partitioned sort by hash.
2. Each partition shows the repeats between runs. Its verdicts go into a second partitioned sort,
   which takes them back to their runs.
3. Each run turns its verdicts into intervals. Only those stay on disk.

Held-out text comes first, as runs of its own, so all that it shares with the split is a repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.arrays import Ints, bounds_of, intervals_of
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.dedup import copies
from tokenmill.prepare.dedup.intervals import Mask, covered, merged
from tokenmill.prepare.dedup.items import TokenWindows, WholeDocuments, hash_windows
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run
from tokenmill.prepare.jobs.progress import size
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.randomness import Hashes

MOST_WIDTH = 2**20
_BYTES_PER_ITEM = 64  # at the peak of a run or a partition
_MOST_ITEMS = 2**23  # a key has room for the indexes of a run and of the windows before it
_MOST_RUNS = 2**21  # each is a file, and a unit that the job keeps track of
_RUN_TOKENS = 2**24  # of whole documents: enough to be worth a task
_LEAST_SLICE = 2**11  # records that are worth a read of their own
_LEAST_FAN_OUT = 256


class Candidates(Protocol):
    """The only items of a split that need to be searched."""

    @property
    def most(self) -> int:
        """A number that their count does not exceed."""

    def within(self, start: int, stop: int) -> Mask:
        """Which of a range of positions are candidates."""


class Found(NamedTuple):
    """For a range of positions, which are covered by repeats."""

    repeated: Mask  # by items that occur earlier in the split
    held_out: Mask  # by items that occur in held-out text


@dataclass(frozen=True)
class Repeats:
    """The result of a search, as a file of intervals for each run."""

    folder: SpillFolder
    run_length: int
    runs: int
    width: int

    def within(self, start: int, stop: int) -> Found:
        kinds: tuple[list[Ints], list[Ints]] = [], []
        first = max(start - self.width + 1, 0) // self.run_length
        for run in range(first, min((stop - 1) // self.run_length + 1, self.runs)):
            arrays = self.folder.read(str(run), 0, [np.int64, np.int64])
            for kind, array in zip(kinds, arrays, strict=True):
                starts, ends = both = array.reshape(2, -1)
                kind.append(both[:, ends.searchsorted(start) : starts.searchsorted(stop)] - start)
        return Found(*(covered(*np.hstack(kind), size=stop - start) for kind in kinds))


class RepeatSearch:
    """A search of one split. Call `run`, and `discard_hashes` when they are of no more use."""

    def __init__(
        self,
        items: WholeDocuments | TokenWindows,
        split: Dataset,
        held_out: Sequence[Dataset],
        folder: SpillFolder,
        memory: int,
        *,
        candidates: Candidates | None = None,
        every_copy: bool = False,
    ) -> None:
        """`memory` is in bytes, for each worker.

        Of an item that is in held-out text, the split's first copy is marked so, or `every_copy`.
        """
        self.items, self.held_out = items, held_out
        self._candidates, self._every_copy = candidates, every_copy
        self._datasets = [*held_out, split]
        counts = [items.count(each) for each in self._datasets]
        self._capacity = _capacity(memory, sum(counts))
        self._run_lengths = [
            min(self._capacity, max(count * _RUN_TOKENS // each.num_tokens, 1))
            for count, each in zip(counts, self._datasets, strict=True)
        ]
        # Positions and runs are numbered through all the datasets, of which the split is the last.
        self._first_positions = bounds_of(np.array(counts)).tolist()
        self._first_runs = bounds_of(-(-np.array(counts) // self._run_lengths)).tolist()
        self._position_bits = max(sum(counts).bit_length(), copies.INDEX_BITS)
        self.run_length = self._run_lengths[-1]
        self._own_runs = self._first_runs[-1] - self._first_runs[-2]
        self._bytes = sum(each.num_tokens * each.store.dtype.itemsize for each in self._datasets)

        searched = min(counts[-1], candidates.most) if candidates else counts[-1]
        self._partitions = max(-(-(sum(counts[:-1]) + searched) // self._capacity), 1)
        self.folder = folder / str(self._capacity)
        self._hashes = self._sort_by_hash(self.folder / "hashes", self._first_runs[-1])
        self._own_repeats = self.folder / "own-repeats"

    def run(self, job: Job) -> Repeats:
        if not job.options.in_array:  # whose other tasks may have more memory, or less
            SpillFolder(self.folder.path.parent).only(self.folder.path.name)
        found, label = self.folder / "found", self.items.label
        verdicts = self._sort_by_run(self.folder / "verdicts")
        if not found.is_filled(self._own_runs):
            if not verdicts.is_spilled():
                self._spill_hashes(job)
                verdicts.spill_runs(job, f"{label} (2 of 3)", self._judge, self._bytes)
            collect = partial(self._collect, verdicts)
            found.fill(job, f"{label} (3 of 3)", collect, self._own_runs, self._bytes)
        verdicts.clear()
        self._own_repeats.clear()
        return Repeats(found, self.run_length, self._own_runs, self.items.width)

    def discard_hashes(self) -> None:
        self._hashes.clear()

    def look_up(self, job: Job, other: Dataset, sought: Candidates) -> "FirstCopies":
        """Find where some items of a dataset, which is no longer than the split, first occur in it.

        This reads the hashes that `run` has left, and does not hash or sort the split again.
        """
        matches = self._sort_by_run(self.folder / "matches")
        runs = -(-self.items.count(other) // self._capacity)
        queries = self._sort_by_hash(self.folder / "sought", runs)
        if not matches.is_spilled():
            self._spill_hashes(job)  # in case any were lost
            hash_run = partial(self._hash_sought, other, sought)
            size = other.num_tokens * other.store.dtype.itemsize
            queries.spill_runs(job, "Checking the joins (1 of 2)", hash_run, size)
            match = partial(self._match, queries)
            matches.spill_runs(job, "Checking the joins (2 of 2)", match, self._bytes)
        queries.clear()
        return FirstCopies(matches, self.run_length)

    def _spill_hashes(self, job: Job) -> None:
        self._hashes.spill_runs(job, f"{self.items.label} (1 of 3)", self._hash_run, self._bytes)

    def _hash_run(self, run: int) -> Run:
        """The first copies in a run. If it is one of the split's, its own repeats are spilled."""
        number = int(np.searchsorted(self._first_runs, run, side="right")) - 1
        dataset, length = self._datasets[number], self._run_lengths[number]
        is_split = number == len(self.held_out)
        own_run = run - self._first_runs[number]
        start = own_run * length
        stop = min(start + length, self.items.count(dataset))
        # The windows that overlap the run's first are hashed with it, but belong to another run.
        base = max(start - self.items.width + 1, 0)
        wanted = self._candidates.within(base, stop) if is_split and self._candidates else None
        groups = copies.grouped(*self.items.hash(dataset, base, stop, wanted), self._partitions)
        previous, is_repeat = copies.previous_copies(groups, stop - base)
        if is_split:
            edges = np.empty(len(previous) + 2, np.int64)
            count = copies.repeated_intervals(previous, start - base, self.items.width, edges)
            self._own_repeats.write(str(own_run), [edges[:count] + base])
            del edges
        if self._every_copy:
            is_repeat[:] = False
        return self._by_hash(groups, is_repeat, start - base, self._first_positions[number] + base)

    def _hash_sought(self, other: Dataset, sought: Candidates, run: int) -> Run:
        start = run * self._capacity
        stop = min(start + self._capacity, self.items.count(other))
        hashed = self.items.hash(other, start, stop, sought.within(start, stop))
        groups = copies.grouped(*hashed, self._partitions)
        _, is_repeat = copies.previous_copies(groups, stop - start)
        return self._by_hash(groups, is_repeat, 0, start)

    def _by_hash(self, groups: copies.Groups, dropped: Mask, least_index: int, first: int) -> Run:
        """The records of grouped items, whose index 0 is the position `first`."""
        copies.make_records(*groups, dropped, least_index, first, self._position_bits)
        places, checks, bounds = groups
        starts = bounds[:-1].reshape(self._partitions, -1)[1:, 0]
        return Run(Records([places[: bounds[-1]], checks[: bounds[-1]]]), starts)

    def _judge(self, partition: int) -> Run:
        """The verdicts on a partition's records that repeat those of earlier runs."""
        places, checks = self._hashes.read(partition).arrays
        previous = copies.previous_records(places, checks, self._position_bits)
        verdicts = np.empty(len(places), np.int64)
        held_out = self._first_positions[-2]
        count = copies.judge_records(
            places, previous, self._position_bits, held_out, self._every_copy, verdicts
        )
        return self._by_run(verdicts[:count], 2 * self.run_length)

    def _match(self, queries: PartitionedSort, partition: int) -> Run:
        """The positions of the first copies in the split of a partition's sought items."""
        sought = queries.read(partition)
        bloom_filter, near = copies.BloomFilter(sought.arrays[1]), []
        for records in self._hashes.read_slices(partition):
            chosen = bloom_filter.may_hold(records.arrays[1])
            near.append(Records([array[chosen] for array in records.arrays]))
        known = Records.concatenate(near)
        del near
        places, checks = Records.concatenate([sought, known]).arrays
        first_known = len(sought.arrays[0])
        previous = copies.previous_records(places, checks, self._position_bits)[first_known:]
        is_first = (previous != copies.NO_COPY) & (previous < first_known)
        positions = (known.arrays[0][is_first] & np.uint64(2**self._position_bits - 1)).view("i8")
        positions -= self._first_positions[-2]
        return self._by_run(positions[positions >= 0], self.run_length)

    def _by_run(self, values: Ints, run_length: int) -> Run:
        """Values whose runs ascend, each counted from the start of its run."""
        run_starts = np.arange(self._own_runs) * run_length
        bounds = np.append(values.searchsorted(run_starts), len(values))
        values -= run_starts.repeat(np.diff(bounds))
        return Run(Records([values.astype(np.uint32)]), bounds[1:-1])

    def _collect(self, verdicts: PartitionedSort, run: int) -> list[Ints]:
        """The intervals that a run's repeats cover, and those that held-out text does."""
        if not self._own_repeats.has(str(run)):  # it was lost
            self._hash_run(self._first_runs[-2] + run)
        (own_repeats,) = self._own_repeats.read(str(run), 0, [np.int64])
        marks = np.zeros((2, self.run_length), bool)
        copies.mark_verdicts(verdicts.read(run).arrays[0], marks)
        found = []
        for marked in marks:
            starts, ends = intervals_of(marked) + run * self.run_length
            found.append(np.stack([starts, ends + self.items.width - 1]))
        found[0] = np.hstack([found[0], own_repeats.reshape(-1, 2).T])
        return [merged(*intervals).ravel() for intervals in found]

    def _sort_by_hash(self, folder: SpillFolder, runs: int) -> PartitionedSort:
        nothing: Hashes = np.empty(0, np.uint64)
        return self._sort(folder, runs, self._partitions, Records([nothing, nothing]))

    def _sort_by_run(self, folder: SpillFolder) -> PartitionedSort:
        empty = Records([np.empty(0, np.uint32)])
        return self._sort(folder, self._partitions, self._own_runs, empty)

    def _sort(
        self, folder: SpillFolder, runs: int, partitions: int, empty: Records
    ) -> PartitionedSort:
        fan_out = max(self._capacity // _LEAST_SLICE, _LEAST_FAN_OUT)
        return PartitionedSort(
            folder=folder, runs=runs, partitions=partitions, empty=empty, fan_out=fan_out
        )


@dataclass(frozen=True)
class FirstCopies:
    """The positions that `RepeatSearch.look_up` has found."""

    sort: PartitionedSort
    run_length: int

    def in_run(self, run: int) -> Ints:
        positions: Ints = self.sort.read(run).arrays[0].astype(np.int64)
        return positions + run * self.run_length


def compile_kernels(*, windows: bool) -> None:
    """Call each kernel that a search uses, on no items."""
    hashes, numbers, mask = np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, bool)
    previous = copies.previous_records(hashes, hashes, copies.INDEX_BITS)
    copies.repeated_intervals(previous, 0, 1, numbers)
    copies.make_records(hashes, hashes, numbers, mask, 0, 0, copies.INDEX_BITS)
    copies.judge_records(hashes, previous, copies.INDEX_BITS, 0, False, numbers)
    copies.mark_verdicts(np.empty(0, np.uint32), np.empty((2, 0), bool))
    if windows:
        hash_windows(np.empty(0, np.uint32), 1, mask)
        copies.BloomFilter(hashes).may_hold(np.frombuffer(b"", np.uint64))  # as spill is: read-only


def _capacity(memory: int, total: int) -> int:
    """The items in a run or a partition.

    Short runs sort faster, but every partition reads from many runs, so slices must not be tiny.
    """
    best = max(2**21, int(128 * total**0.5))
    capacity = min(memory // _BYTES_PER_ITEM, best, _MOST_ITEMS)
    needed = max(min(-(-total // 256), int(total**0.5)), -(-total // _MOST_RUNS))
    needed = min(needed, _MOST_ITEMS)
    if capacity < needed:
        raise TokenmillError(
            f"A cache of this size needs at least {size(needed * _BYTES_PER_ITEM * 21 // 20)} for "
            f"each worker. Raise {option('memory')}, or lower {option('workers')}."
        )
    return capacity
