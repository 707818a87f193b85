"""Joining short records, k at a time, within a file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import xxhash

from tokenmill.prepare.cleaning.step import Step, dropped_from, entries, has_text, records_of
from tokenmill.prepare.sources.records import Block, Fields, ReadOptions, Records, Value


class _Draft:
    """A block that owns the groups that start in it. The last may still grow from later blocks."""

    def __init__(self, block: Block, records: Records) -> None:
        self.block = replace(block, content=Records([], []))  # its text is in the groups
        self.dropped, self.passed_over = dropped_from(records), records.passed_over
        self.entries: list[tuple[int, Value, Fields]] = []
        self.groups: dict[int, list[str]] = {}  # by their first record's number
        self.digest = xxhash.xxh3_128(block.digest())

    def finish(self) -> Block:
        kept = [
            (number, "\n".join(self.groups[number]) if number in self.groups else value, fields)
            for number, value, fields in self.entries
        ]
        # Where the groups start depends on everything before them in the file.
        self.digest.update(repr(list(self.groups)).encode())
        records = records_of(kept, self.dropped, passed_over=self.passed_over)
        return replace(self.block, checksum=self.digest.digest(), content=records)


@dataclass
class Join(Step):
    """Makes one record of every `size` that have text, with the number and fields of the first.

    Groups are counted from the start of a file, so each file must be read whole and in order.
    """

    identity: str
    size: int

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        for _, own in groupby(blocks, attrgetter("file")):
            yield from self._file(own)

    def _file(self, blocks: Iterable[Block]) -> Iterator[Block]:
        waiting: list[_Draft] = []  # from the block in which the open group starts
        group: list[str] = []
        for block in blocks:
            if waiting:
                waiting[0].digest.update(block.digest())
            records = block.records()
            draft = _Draft(block, records)
            for number, value, fields in entries(records):
                if not has_text(value):
                    draft.entries.append((number, value, fields))
                elif 0 < len(group) < self.size:
                    group.append(value)
                else:
                    group = draft.groups[number] = [value]
                    draft.entries.append((number, None, fields))
            waiting.append(draft)
            is_open = 0 < len(group) < self.size
            if not is_open or draft.groups:
                ready = len(waiting) - is_open
                yield from (done.finish() for done in waiting[:ready])
                del waiting[:ready]
        yield from (done.finish() for done in waiting)
