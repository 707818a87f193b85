"""How a build's input is cut: files into units, units into lanes, and their blocks into chunks.

A unit is the work of one worker, or of several if it has lanes. A chunk becomes a shard.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import xxhash

from tokenmill.prepare.build.config import BuildConfig
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import Listing, report_passed_over
from tokenmill.prepare.sources.records import Block
from tokenmill.prepare.sources.units import FileRange, Unit, cut_into_units, regroup_by_name

VALIDATION = "validation"
_MOST_LANES = 16  # more would only wait for the decompressor


class SizeCap(NamedTuple):
    """What a cap on a split's size still allows."""

    documents: float = math.inf
    tokens: float = math.inf

    def less(self, documents: int, tokens: int) -> "SizeCap":
        return SizeCap(self.documents - documents, self.tokens - tokens)

    def left_per_used(self, whole: "SizeCap") -> float:
        """The ratio of what is left of the `whole` cap to what has been used of it."""
        limits = [(left, cap) for left, cap in zip(self, whole, strict=True) if cap < math.inf]
        return min(left / max(cap - left, 1) for left, cap in limits)


@dataclass(frozen=True)
class BuildInput:
    """The files of a build, and the units that they are cut into."""

    files: list[SourceFile]
    units: list[Unit]
    shard_bytes: int
    cap: SizeCap

    @classmethod
    def of(cls, listing: Listing, config: BuildConfig) -> "BuildInput":
        cap = SizeCap(config.max_documents or math.inf, config.max_tokens or math.inf)
        shard_bytes = config.shard_bytes or _default_shard_bytes(listing.files)
        report_passed_over(listing)
        units = cut_into_units(listing.files, shard_bytes, config.reading)
        units = regroup_by_name(units, shard_bytes)
        if config.cleaning.needs_whole_files:
            units = _uncut(units)
        return cls(listing.files, units, shard_bytes, cap)

    @property
    def in_memory(self) -> bool:
        return any(file.in_memory for file in self.files)

    @property
    def in_order(self) -> bool:
        """Whether one process has to read the units one after another."""
        return not self.is_stable or self.cap != SizeCap()

    @property
    def is_stable(self) -> bool:
        """Whether any process can read the files, and tell that they have not changed."""
        return not self.in_memory and all(file.version is not None for file in self.files)

    @property
    def main_split(self) -> str:
        return "train" if any(unit.split == "train" for unit in self.units) else self.units[0].split


def _uncut(units: list[Unit]) -> list[Unit]:
    """The units, with all the ranges of a file made into one, to be read like a compressed file."""
    ranges = Counter(unit.parts[0].file.name for unit in units)
    whole = []
    for unit in units:
        file = unit.parts[0].file
        if count := ranges.pop(file.name, 0):
            whole.append(
                unit if count == 1 else Unit((FileRange(file, 0, None, file.size),), False)
            )
    return whole


def _default_shard_bytes(files: list[SourceFile]) -> int:
    """Input for a shard: 4 MiB in small corpora, 16 MiB at 1 GiB, and 256 MiB from 256 GiB on."""
    total = sum(file.size for file in files) or 2**30
    return 1 << min(max((total.bit_length() - 1) // 2 + 9, 22), 28)


@dataclass(frozen=True)
class UnitLane:
    """Every `lanes`-th chunk of a unit.

    A compressed file can only be read from its start. To put several cores on one, each
    decompresses all of it and tokenizes a share. The shards do not depend on the lanes.
    """

    unit: Unit
    lane: int = 0
    lanes: int = 1

    @property
    def size(self) -> int:
        return self.unit.size // self.lanes


@dataclass(frozen=True)
class ShardInput:
    """A chunk of a unit: the blocks that become one shard in each split."""

    blocks: list[Block]

    @cached_property
    def runs(self) -> list[tuple[str, int, str]]:
        """For each file in the chunk: its name, its number of records here, and their hash."""
        runs = []
        for file, group in groupby(self.blocks, attrgetter("file")):
            digest, count = xxhash.xxh3_128(), 0
            for block in group:
                digest.update(block.digest)
                count += block.count
            runs.append((file, count, digest.hexdigest()))
        return runs

    @property
    def consumed(self) -> int:
        return sum(block.consumed for block in self.blocks)


def block_runs(blocks: Iterable[Block], limit: float) -> Iterator[list[Block]]:
    """Runs of blocks, each closed once it holds `limit` bytes."""
    run: list[Block] = []
    size = 0
    for block in blocks:
        run.append(block)
        size += block.size
        if size >= limit:
            yield run
            run, size = [], 0
    if run:
        yield run


def spread(tasks: Sequence[UnitLane], workers: int, shard_bytes: int) -> list[UnitLane]:
    """Divide the units that would keep one worker busy while the others idle."""
    total = sum(task.size for task in tasks) or 1
    result = []
    for task in tasks:
        likely_chunks = 4 * task.size // shard_bytes
        ways = min(round(workers * task.size / total), likely_chunks, _MOST_LANES // task.lanes)
        ways = 1 if task.unit.bounded else max(ways, 1)
        result += [
            replace(task, lane=task.lane + task.lanes * way, lanes=task.lanes * ways)
            for way in range(ways)
        ]
    return result
