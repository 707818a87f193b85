"""Joining short records, k at a time, within a file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import xxhash

from tokenmill.prepare.cleaning.step import has_text
from tokenmill.prepare.sources.records import Block, ReadOptions, Records, Row


class _OpenBlock:
    """A block with the groups that start in it. The last may still grow from later blocks."""

    def __init__(self, block: Block, records: Records) -> None:
        self.records = records.with_rows([])  # its text is in the groups
        self.block = replace(block, content=self.records)
        self.rows: list[Row] = []
        self.groups: dict[int, list[str]] = {}  # by their first record's number
        self.digest = xxhash.xxh3_128(block.digest())

    def finish(self) -> Block:
        kept = [
            (number, "\n".join(self.groups[number]) if number in self.groups else value, fields)
            for number, value, fields in self.rows
        ]
        # Where the groups start depends on everything before them in the file.
        self.digest.update(repr(list(self.groups)).encode())
        content = self.records.with_rows(kept)
        return replace(self.block, checksum=self.digest.digest(), content=content)


@dataclass
class JoinStep:
    """Makes one record of every `size` that have text, with the number and fields of the first.

    Groups are counted from the start of a file, so each file must be read whole and in order.
    Under `validation_key` a group also ends where the side changes, so that no record leaks.
    """

    identity: str
    size: int
    reads_fields = False

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        for _, own in groupby(blocks, attrgetter("file")):
            yield from self._file(own)

    def _file(self, blocks: Iterable[Block]) -> Iterator[Block]:
        waiting: list[_OpenBlock] = []  # from the block in which the open group starts
        group: list[str] = []
        held_out = False  # the open group's side
        for block in blocks:
            if waiting:
                waiting[0].digest.update(block.digest())
                waiting[0].block.other_faults |= block.other_faults
            records = block.records()
            current = _OpenBlock(block, records)
            for number, value, fields in records.rows():
                if not has_text(value):
                    current.rows.append((number, value, fields))
                elif 0 < len(group) < self.size and held_out == (number in records.held_out):
                    group.append(value)
                else:
                    group = current.groups[number] = [value]
                    current.rows.append((number, None, fields))
                    held_out = number in records.held_out
            waiting.append(current)
            is_open = 0 < len(group) < self.size
            if not is_open or current.groups:
                ready = len(waiting) - is_open
                yield from (done.finish() for done in waiting[:ready])
                del waiting[:ready]
        yield from (done.finish() for done in waiting)
