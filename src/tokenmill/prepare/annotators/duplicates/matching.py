"""Finding the documents that share a band's key, in bounded memory.

Keys are numbered through all documents. A link joins a key to an earlier one that equals it, so n
copies of a document make n links a band.

Each run of a partitioned sort links its own equal keys, and passes on only the first of each. So
no partition is swollen by a key that millions share. Each partition then links the runs. The sort
has one more partition for each run, which only carries that run's own links.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.stored.commits import key_of
from tokenmill.prepare.annotators.duplicates.key_files import KeyFile, read_keys
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run, even_starts
from tokenmill.prepare.jobs.spill import FORMAT, SpillFolder
from tokenmill.randomness import Hashes

_LEAST_RUN = 2**19  # keys
_KEY_BYTES = 8


class PlacedKeys(NamedTuple):
    """The keys of consecutive documents."""

    file: KeyFile
    first: int  # the first document, numbered through all the splits


def find_links(
    job: Job, spill: SpillFolder, files: Sequence[PlacedKeys], width: int
) -> Iterator[Sequence[Ints]]:
    """The numbers of pairs of equal keys, some at a time. A document has `width` keys."""
    total = sum(each.file.documents for each in files) * width
    capacity = _capacity(total)
    by_run: dict[int, list[PlacedKeys]] = {}
    for each in files:
        by_run.setdefault(each.first * width // capacity, []).append(each)
    runs, partitions = list(by_run.values()), -(-total // capacity)
    spill = spill.only(key_of([FORMAT, partitions, [own[0].first for own in runs]]))
    sort = PartitionedSort(
        folder=spill / "sort",
        runs=len(runs),
        partitions=partitions + len(runs),
        empty=Records([np.empty(0, np.uint64), np.empty(0, np.int64)]),
    )
    size = total * _KEY_BYTES
    sort.spill_runs(job, "Sorting", partial(_sorted_run, runs, width, partitions), size)
    links = spill / "links"
    links.fill(job, "Matching", partial(_links_of, sort, partitions), sort.partitions, size)
    return (links.read(str(n), 0, [np.int64, np.int64]) for n in range(sort.partitions))


def _capacity(total: int) -> int:
    """The keys in a run. Every partition reads from every run, so slices must not be tiny."""
    return max(_LEAST_RUN, int(128 * total**0.5))


def _sorted_run(runs: Sequence[Sequence[PlacedKeys]], width: int, partitions: int, run: int) -> Run:
    """A run's distinct keys with their first numbers, and then its links."""
    keys = np.concatenate([read_keys(each.file).ravel() for each in runs[run]])
    (ones, others), keys, firsts = _grouped(keys, runs[run][0].first * width + np.arange(len(keys)))
    records = Records([np.append(keys, ones.view(np.uint64)), np.append(firsts, others)])
    link_starts = np.where(np.arange(len(runs)) <= run, len(keys), len(keys) + len(ones))
    return Run(records, np.append(even_starts(keys, partitions), link_starts))


def _links_of(sort: PartitionedSort, key_partitions: int, partition: int) -> Sequence[Ints]:
    keys, numbers = sort.read(partition).arrays
    if partition >= key_partitions:
        return keys.view(np.int64), numbers
    return _grouped(keys, numbers)[0]


def _grouped(keys: Hashes, numbers: Ints) -> tuple[list[Ints], Hashes, Ints]:
    """The links, the distinct keys in order, and the first number of each."""
    order = keys.argsort()
    keys, numbers = keys[order], numbers[order]
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(is_new)
    firsts = np.minimum.reduceat(numbers, starts)
    targets = firsts.repeat(np.diff(starts, append=len(keys)))
    linked = numbers != targets
    return [numbers[linked], targets[linked]], keys[starts], firsts
