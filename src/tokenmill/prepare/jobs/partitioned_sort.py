"""The partitioned sort, which brings records together in bounded memory.

The input is cut into runs, and the range of its keys into partitions. Each fits in memory. A run is
spilled as one file with a slice for each partition, and a partition gathers its slice of every
file. The caller orders the records within a run and within a partition.

That makes a slice for every pair of a run and a partition. Where those would be too many, a run is
only cut into bands of partitions. Each further pass joins one band's slices from a group of files,
and cuts them into narrower bands.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.documents import Documents
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.spill import SpillFolder

_FAN_OUT = 256


@dataclass(frozen=True)
class Records:
    """Arrays with one value for each record, and perhaps a document for each."""

    arrays: Sequence[NDArray[Any]]
    documents: Documents | None = None

    @staticmethod
    def concatenate(parts: Sequence["Records"]) -> "Records":
        arrays = [np.concatenate(each) for each in zip(*(p.arrays for p in parts), strict=True)]
        documents = [part.documents for part in parts if part.documents is not None]
        return Records(arrays, Documents.concatenate(documents) if documents else None)

    def take(self, order: Ints) -> "Records":
        """The same records in another order."""
        if not len(order):
            return self
        documents = None if self.documents is None else self.documents.take(order)
        return Records([array[order] for array in self.arrays], documents)


class Run(NamedTuple):
    """A run's records, in the order of their partitions."""

    records: Records
    starts: Ints  # the index of the first record of each partition but the first


@dataclass(frozen=True, kw_only=True)
class PartitionedSort:
    """Call `spill_runs` once, and then `read` for each partition, in any process."""

    folder: SpillFolder  # the sort's own. Its name must cover all that decides the runs
    runs: int
    partitions: int
    empty: Records  # no records, but their types and columns
    fan_out: int | None = None  # about the most slices in a file; by default 256

    def spill_runs(self, job: Job, label: str, make_run: Callable[[int], Run], size: int) -> None:
        """Call `make_run` for each run that is not spilled yet. `size` is the bytes of them all."""
        complete = [level for level in range(self._levels) if self._is_complete(level)]
        for level in range(max(complete, default=-1) + 1, self._levels):
            step = partial(self._regroup, level) if level else partial(self._spill_run, make_run)
            title = f"{label}, regrouping" if level else label
            self._level(level).fill(job, title, step, self._files(level), size)
            if level:
                self._level(level - 1).clear()

    def is_spilled(self) -> bool:
        return self._is_complete(self._levels - 1)

    def read(self, partition: int) -> Records:
        """A partition's records, in the order of their runs, and then as each run gave them."""
        return Records.concatenate(list(self.read_slices(partition)))

    def read_slices(self, partition: int) -> Iterator[Records]:
        """The same records, one file's at a time. The arrays are read-only."""
        return self._gather(self._levels, 0, partition)

    def clear(self) -> None:
        for level in range(self._levels):
            self._level(level).clear()

    def _spill_run(self, make_run: Callable[[int], Run], run: int) -> list[NDArray[Any]]:
        records, starts = make_run(run)
        bounds = np.concatenate([[0], starts, [len(records.arrays[0])]]).astype(np.int64)
        if self._levels > 1:  # the last array is then each record's partition
            partitions = np.arange(self.partitions, dtype=np.uint32).repeat(np.diff(bounds))
            records = Records([*records.arrays, partitions], records.documents)
        edges = np.minimum(np.arange(self._slices + 1) * self._band(1), self.partitions)
        return self._sliced(records, bounds[edges])

    def _regroup(self, level: int, file: int) -> list[NDArray[Any]]:
        group, band = divmod(file, self._bands(level))
        records = Records.concatenate(list(self._gather(level, group, band)))
        slices = records.arrays[-1] // self._band(level + 1) % self._slices
        order = np.argsort(slices.astype(np.min_scalar_type(self._slices)), kind="stable")
        records = records.take(order)
        if level + 1 == self._levels:
            records = Records(records.arrays[:-1], records.documents)
        return self._sliced(records, slices[order].searchsorted(np.arange(self._slices + 1)))

    def _sliced(self, records: Records, bounds: Ints) -> list[NDArray[Any]]:
        """The arrays of a file: those of its first slice, then of its second, and so on."""
        arrays: list[NDArray[Any]] = []
        for start, stop in pairwise(bounds.tolist()):
            arrays += [array[start:stop] for array in records.arrays]
            if records.documents is not None and self.empty.documents is not None:
                arrays += records.documents[start:stop].arrays(self.empty.documents.columns)
        return arrays

    def _gather(self, level: int, group: int, band: int) -> Iterator[Records]:
        """The records of a group of runs in a band of partitions, from the level below."""
        types: list[Any] = [array.dtype for array in self.empty.arrays]
        if level < self._levels:
            types.append(np.uint32)
        count, template = len(types), self.empty.documents
        if template is not None:
            types += Documents.array_types(template.tokens.dtype, template.columns)
        wider_band, index = divmod(band, self._slices)
        below, bands = self._level(level - 1), self._bands(level - 1)
        first = group * self._joined
        for source in range(first, min(first + self._joined, self._groups(level - 1))):
            arrays = below.read(str(source * bands + wider_band), index * len(types), types)
            if template is None:
                yield Records(arrays)
            else:
                documents = Documents.from_arrays(arrays[count:], template.columns)
                yield Records(arrays[:count], documents)

    @cached_property
    def _levels(self) -> int:
        """How many times each record is spilled."""
        levels = 1
        while (self.fan_out or _FAN_OUT) ** (2 * levels) < self.runs * self.partitions:
            levels += 1
        return levels

    @cached_property
    def _joined(self) -> int:
        """How many files of one level a file of the next is made from."""
        return _root(self.runs, self._levels)

    @cached_property
    def _slices(self) -> int:
        return _root(self.partitions, self._levels)

    def _band(self, level: int) -> int:
        """How many partitions a file of a level covers."""
        return int(self._slices ** (self._levels - level))

    def _bands(self, level: int) -> int:
        return -(-self.partitions // self._band(level))

    def _groups(self, level: int) -> int:
        return -(-self.runs // int(self._joined**level))

    def _files(self, level: int) -> int:
        return self._groups(level) * self._bands(level)

    def _level(self, level: int) -> SpillFolder:
        return self.folder / f"level-{level}"

    def _is_complete(self, level: int) -> bool:
        return self._level(level).is_filled(self._files(level))


def even_starts(keys: NDArray[np.uint64], partitions: int) -> Ints:
    """`Run.starts` for ascending hashes, whose range is cut into equal partitions."""
    step = np.uint64((2**64 - 1) // partitions)
    return keys.searchsorted(np.arange(1, partitions, dtype=np.uint64) * step)


def _root(number: int, degree: int) -> int:
    """The least whole number whose power of `degree` reaches `number`."""
    root = max(math.floor(number ** (1 / degree)), 1)
    while root**degree < number:
        root += 1
    return root
