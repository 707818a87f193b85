"""What all cleaning steps share: each turns a stream of blocks into another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple, TypeGuard

from tokenmill.prepare.sources.records import Bad, Block, Fields, ReadOptions, Records, Value


class Dropped(NamedTuple):
    reason: str


@dataclass(frozen=True)
class CleanedRecords(Records):
    dropped: list[tuple[int, str]] = field(default_factory=list)  # record number and reason


def dropped_from(records: Records) -> list[tuple[int, str]]:
    return records.dropped if isinstance(records, CleanedRecords) else []


def has_text(value: Value) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and not value.isspace()


def entries(records: Records) -> Iterator[tuple[int, Value, Fields]]:
    fields = records.fields or [None] * len(records.values)
    return zip(records.numbers, records.values, fields, strict=True)


def records_of(
    kept: list[tuple[int, Value, Fields]], dropped: list[tuple[int, str]], *, passed_over: int
) -> CleanedRecords:
    numbers, values, fields = (
        ([*column] for column in zip(*kept, strict=True)) if kept else [[]] * 3
    )
    return CleanedRecords(values, numbers, fields, passed_over, dropped)


class Step(ABC):
    identity: str  # stored among the cache's settings, and given as the reason for a drop
    reads_fields: ClassVar[bool] = False

    @abstractmethod
    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]: ...


class RecordStep(Step):
    """A step that sees one record at a time. It runs only when a block's records are asked for."""

    @abstractmethod
    def apply(self, text: str, fields: Fields, options: ReadOptions) -> str | Dropped | Bad: ...

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        return (replace(b, content=partial(self._records, b, options)) for b in blocks)

    def _records(self, block: Block, options: ReadOptions) -> Records:
        records = block.records()
        kept, dropped = [], [*dropped_from(records)]
        for number, value, fields in entries(records):
            # Empty and bad records pass every step, to be counted as what they are.
            result = self.apply(value, fields, options) if has_text(value) else value
            if isinstance(result, Dropped):
                dropped.append((number, result.reason))
            elif has_text(value) and isinstance(result, str) and not has_text(result):
                dropped.append((number, f"empty after {self.identity}"))
            else:
                kept.append((number, result, fields))
        return records_of(kept, dropped, passed_over=records.passed_over)


@dataclass
class Transform(RecordStep):
    identity: str
    function: Callable[[str], str]

    def apply(self, text: str, fields: Fields, options: ReadOptions) -> str:
        return self.function(text)
