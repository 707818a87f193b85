"""Counting each line's occurrences in a corpus, in bounded memory.

The lines are cut into runs, and each run counts its own. A partitioned sort brings each distinct
line's counts together, so a line that millions of documents share is only one record for each run.
A second sort takes the totals of the lines that several runs hold back to those runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.conversion import plain_array
from tokenmill.prepare.annotate.annotator import StagedFile
from tokenmill.prepare.annotators.lines.keys import LENGTH_BITS, first_equal
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.randomness import Hashes


class Lines(NamedTuple):
    """The lines of consecutive documents. These are also the columns of the staged tables."""

    high: Hashes
    low: Hashes
    documents: Ints  # places in the split or view
    extents: Ints  # the start shifted up by `LENGTH_BITS`, plus the length: one column is faster

    def table(self) -> pa.Table:
        return pa.table([plain_array(each.view(np.int64), int) for each in self], self._fields)

    def ranges(self, chosen: Ints) -> tuple[Ints, Ints]:
        """The starts and the ends of some of the lines."""
        starts, lengths = np.divmod(self.extents[chosen], 2**LENGTH_BITS)
        return starts, starts + lengths


@dataclass(frozen=True)
class LineCounts:
    """Call `count` once, and then `of_run` for each run, in any process."""

    runs: Sequence[Sequence[StagedFile]]  # in the order that decides which occurrence is the first
    spill: SpillFolder

    def count(self, job: Job, size: int) -> None:
        """`size` is the bytes that the progress bars show."""
        if not self._totals.is_spilled():
            self._distinct.spill_runs(job, "Sorting", self._distinct_lines, size)
            self._totals.spill_runs(job, "Counting", self._shared_lines, size)
        self._distinct.clear()

    def of_run(self, run: int) -> tuple[Lines, Ints, NDArray[np.bool_]]:
        """A run's lines, how often the corpus has each, and whether this is its first place."""
        lines, firsts, counts = self._counted(run)
        is_first = counts > 0
        for totals in self._totals.read_slices(run):
            places, total, comes_first = totals.arrays
            counts[places], is_first[places] = total, comes_first
        return lines, counts[firsts], is_first

    def _counted(self, run: int) -> tuple[Lines, Ints, Ints]:
        """A run's lines, where each is first in the run, and at those places how often it is."""
        tables = [table for file in self.runs[run] for table in file.tables()]
        high, low, *places = map(_numbers, pa.concat_tables(tables).columns)
        lines = Lines(high.view(np.uint64), low.view(np.uint64), *places)
        firsts = first_equal(lines.high, lines.low)
        return lines, firsts, np.bincount(firsts, minlength=len(firsts))

    def _distinct_lines(self, run: int) -> Run:
        """Each distinct line's key, run, first place and count, by the partition of its key."""
        lines, _, counts = self._counted(run)
        places = np.flatnonzero(counts)
        high, runs = lines.high[places], np.full(len(places), run, np.uint32)
        own = [each.astype(np.uint32) for each in (places, counts[places])]
        return self._by_partition([high, lines.low[places], runs, *own], high % len(self.runs))

    def _shared_lines(self, partition: int) -> Run:
        """The place, total and precedence of each line that another run has too, by its run."""
        high, low, runs, places, counts = self._distinct.read(partition).arrays
        firsts = first_equal(high, low)
        totals = np.bincount(firsts, counts).astype(np.int64)[firsts]
        shared = np.flatnonzero(totals > counts)
        arrays = [places[shared], totals[shared], firsts[shared] == shared]
        return self._by_partition(arrays, runs[shared])

    def _by_partition(self, arrays: Sequence[NDArray[Any]], partitions: NDArray[Any]) -> Run:
        narrow = partitions.astype(np.min_scalar_type(len(self.runs)))  # NumPy then sorts by radix
        order = np.argsort(narrow, kind="stable")
        starts = narrow[order].searchsorted(np.arange(1, len(self.runs), dtype=narrow.dtype))
        return Run(Records(arrays).take(order), starts)

    @cached_property
    def _distinct(self) -> PartitionedSort:
        return self._sort("distinct", [np.uint64, np.uint64, np.uint32, np.uint32, np.uint32])

    @cached_property
    def _totals(self) -> PartitionedSort:
        return self._sort("totals", [np.uint32, np.int64, np.bool_])

    def _sort(self, name: str, types: Sequence[type]) -> PartitionedSort:
        empty = Records([np.empty(0, each) for each in types])
        count = len(self.runs)
        return PartitionedSort(folder=self.spill / name, runs=count, partitions=count, empty=empty)


def _numbers(column: pa.ChunkedArray) -> Ints:
    """`to_numpy` would first import pandas, which takes longer than a run."""
    chunks = (np.from_dlpack(chunk) for chunk in column.chunks)
    return np.concatenate([np.empty(0, np.int64), *chunks])
