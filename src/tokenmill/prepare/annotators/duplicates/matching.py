"""Finding the documents that share a band's key, in bounded memory.

1. Each unit of the job stages its documents' keys. The tasks of a job array share this pass.
2. The keys are cut into runs. Each is sorted, and spills its own links and its distinct keys.
3. The keys' range is cut into partitions. Each gathers its slice of every run, and spills the
   links between runs.

Keys are numbered through all documents. A link joins a key to the first that equals it, so n copies
of a document make n links a band.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.annotate.annotator import AnnotationJob, StagedFile
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.prepare.jobs.spill import FORMAT, SpillFolder
from tokenmill.randomness import Hashes

_LEAST_RUN = 2**19  # keys
_KEY_BYTES = 8


class StagedKeys(NamedTuple):
    """The keys of consecutive documents."""

    file: StagedFile
    first: int  # the first document, numbered through all the splits


def find_links(
    run: AnnotationJob, readers: Sequence[Dataset], minhash: MinHash
) -> Iterator[list[Ints]]:
    """Pairs of equal keys, some at a time. A document has `bands + 1` consecutive keys."""
    width = minhash.bands + 1
    total = sum(reader.num_documents for reader in readers) * width
    capacity = _capacity(total)
    runs: dict[int, list[StagedKeys]] = {}
    first = 0
    for reader in readers:
        for file in run.staged[reader]:
            staged = StagedKeys(file, first)
            runs.setdefault(first * width // capacity, []).append(staged)
            first += file.documents
    spill = (run.spill / "keys").only(f"{FORMAT}-{capacity}")
    sorter = _KeySorter(spill, width, len(runs), -(-total // capacity))

    def spilled(label: str, kind: str, function: Any, inputs: Sequence[Any]) -> list[str]:
        units = {f"{kind}-{number}": each for number, each in enumerate(inputs)}
        size, done = total * _KEY_BYTES // len(units), spill.names()
        list(run.job.map(label, function, [*units.items()], lambda _: size, lambda u: u[0] in done))
        return list(units)

    names = spilled("Sorting", "run", sorter.sort_run, list(runs.values()))
    if len(runs) > 1:
        names += spilled("Matching", "partition", sorter.match_partition, range(sorter.partitions))
    return (spill.read(name, 0, [np.int64] * 2) for name in names)


def _capacity(total: int) -> int:
    """The keys in a run. Every partition reads from every run, so slices must not be tiny."""
    return max(_LEAST_RUN, int(128 * total**0.5))


@dataclass(frozen=True)
class _KeySorter:
    """Each file that it spills starts with two arrays of links."""

    spill: SpillFolder
    width: int  # keys for each document
    runs: int
    partitions: int

    def sort_run(self, unit: tuple[str, Sequence[StagedKeys]]) -> None:
        name, files = unit
        tables = (table for each in files for table in each.file.tables())
        keys = np.concatenate([table["keys"].to_numpy() for table in tables])
        links, keys, firsts = _grouped(keys, files[0].first * self.width + np.arange(len(keys)))
        starts = [(n << 64) // self.partitions for n in range(1, self.partitions)]
        cuts = keys.searchsorted(np.array(starts, np.uint64))
        slices = zip(np.split(keys, cuts), np.split(firsts, cuts), strict=True)
        self.spill.write(name, [*links, *(array for pair in slices for array in pair)])

    def match_partition(self, unit: tuple[str, int]) -> None:
        name, number = unit
        types = np.uint64, np.int64
        slices = [self.spill.read(f"run-{n}", 2 + 2 * number, types) for n in range(self.runs)]
        links, _, _ = _grouped(*map(np.concatenate, zip(*slices, strict=True)))
        self.spill.write(name, links)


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
