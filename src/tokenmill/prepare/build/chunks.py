"""Cutting the work: units into lanes, and a unit's blocks into chunks that become shards."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter

import xxhash

from tokenmill.prepare.sources.records import Block
from tokenmill.prepare.sources.units import Unit

_MOST_LANES = 16  # more would only wait for the decompressor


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
                digest.update(block.digest())
                count += block.count
            runs.append((file, count, digest.hexdigest()))
        return runs

    @property
    def consumed(self) -> int:
        return sum(block.consumed for block in self.blocks)


def gather(blocks: Iterable[Block], limit: float) -> Iterator[list[Block]]:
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
