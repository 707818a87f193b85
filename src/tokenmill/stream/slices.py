"""Blocks of records cut smaller, so that even a small window draws on several files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tokenmill.load.ranks import Ranks
from tokenmill.prepare.sources.records import Block, ReadOptions, Records
from tokenmill.prepare.sources.units import Part


class Slice(NamedTuple):
    block: Block  # only some of its records, under the numbers that they have in the whole
    part: Part
    first: int  # record numbers that the part takes up before the block

    def place(self, number: int, options: ReadOptions) -> str:
        """Where a record is, for a message. It reads the file up to there."""
        number += self.part.records_before(options) + self.first + 1
        return f"{self.part.file.location}, {self.block.noun} {number}"


def slices(part: Part, blocks: Iterable[Block], size: int, share: Ranks) -> Iterator[Slice]:
    """Slices of about `size` bytes, with every n-th record if n ranks share the part.

    Nothing is parsed until a slice's records are asked for, so passing over one is cheap.
    """
    first = 0
    for block in blocks:
        records = cache(block.records)
        own = slice((share.rank - first) % share.world_size, None, share.world_size)
        own_size = block.size // share.world_size
        count = max(min(own_size // size, block.count), 1)
        for index in range(count):
            content = partial(_some, records, own, index, count)
            yield Slice(replace(block, size=own_size // count, content=content), part, first)
        first += block.count


def _some(read: Callable[[], Records], own: slice, index: int, count: int) -> Records:
    records = read()
    held = range(len(records.values))[own]
    held = held[len(held) * index // count : len(held) * (index + 1) // count]
    chosen = slice(held.start, held.stop, held.step)
    values, numbers = records.values[chosen], records.numbers[chosen]
    if index:
        return Records(values, numbers)
    # The first slice also reports what the block as a whole left out.
    return replace(records, values=values, numbers=numbers, fields=None)
